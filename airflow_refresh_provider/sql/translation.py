"""Queries from the dialect that they are written in to an engine's own, as far as their meaning is known to stay."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache

from sqlglot import exp
from sqlglot.errors import ErrorLevel, SqlglotError

from airflow_refresh_provider.errors import QueryError, did_you_mean
from airflow_refresh_provider.sql.fields import Field
from airflow_refresh_provider.sql.lexicon import SPARK_DIALECTS
from airflow_refresh_provider.sql.parsing import parse_to_rewrite, parse_to_translate, written_back
from airflow_refresh_provider.sql.plain.postgres_names import unnamed_columns
from airflow_refresh_provider.sql.plain.queries import PlainCore
from airflow_refresh_provider.sql.spark import functions
from airflow_refresh_provider.sql.spark.backend import Backend
from airflow_refresh_provider.sql.spark.translator import Compiler
from airflow_refresh_provider.sql.spark.types import Unchecked
from airflow_refresh_provider.sql.trees import from_items, parse_type

Known = Mapping[str, Sequence[Field]]


class Untranslatable(QueryError):
    """A part of a query has no checked translation. ``ways_out`` are the remedies that only a definition has."""

    def __init__(self, cause: str, ways_out: str) -> None:
        super().__init__(cause, ways_out)
        self.cause = cause

    def __str__(self) -> str:
        return " ".join(self.args)


@dataclass
class Translator:
    """Translates for one engine. Spark's SQL is compiled if there is a ``backend``, and all else must be in the plain core."""

    runs_in: str
    table_columns: Callable[[tuple[str, ...]], Sequence[Field]]
    """Gives a table's columns by the parts of its name."""
    is_vouched: bool = False
    """Whether the user allows sqlglot's translation for a query that has no checked one."""
    backend: Backend | None = None
    hidden: Mapping[str, Collection[str]] = field(default_factory=dict)
    """By table, the columns that a query gets only by naming them."""
    names_given_by: Callable[[str], Sequence[Field]] | None = None
    """Describes a query, in an engine whose own names for a compiled query's columns are kept."""
    _cores: dict[str, PlainCore] = field(default_factory=dict)
    _translations: dict[tuple[str, str, str], str] = field(default_factory=dict)

    def translate(self, sql: str, dialect: str, known: Known | None = None) -> str:
        """``known`` has the columns of tables that don't exist yet. Under "" are those that a lone expression reads."""
        if dialect == self.runs_in or {dialect, self.runs_in} <= set(SPARK_DIALECTS):
            return self._with_columns_hidden(sql) if self.hidden else sql
        if (key := (sql, dialect, repr(known))) not in self._translations:
            try:
                self._translations[key] = self._as_far_as_allowed(sql, dialect, known or {})
            except SqlglotError as error:
                message = f"The query can't be translated from {dialect} to {self.runs_in}: {error}. Rewrite that part."
                raise QueryError(message) from None
            except RecursionError:
                raise QueryError("The query is too long a chain of operators. Split it into CTEs or views.") from None
        return self._translations[key]

    def _as_far_as_allowed(self, sql: str, dialect: str, known: Known) -> str:
        try:
            return self._checked(sql, dialect, known)
        except QueryError as error:
            if self.is_vouched:
                return self._written(parse_to_translate(sql, dialect))
            if isinstance(error, Unchecked):
                raise self._refusal(str(error), dialect) from None
            raise

    def _checked(self, sql: str, dialect: str, known: Known) -> str:
        described = cache(self.table_columns)

        def columns_of(table: exp.Table) -> Sequence[Field]:
            # A warehouse's plan knows no types for a table that is yet to be built. NULL's fits any use.
            planned = [it._replace(type=it.type or "NULL") for it in known.get(table.name, ())]
            return planned or described(tuple(part.name for part in table.parts))

        if not self.backend or dialect not in SPARK_DIALECTS:
            holder = exp.Paren(this=_without_hints(parse_to_translate(sql, dialect)))
            if (dialect, self.runs_in) == ("postgres", "duckdb"):
                for item, name in list(unnamed_columns(holder, sql)):
                    item.replace(named := exp.Alias(alias=exp.to_identifier(name, quoted=True)))
                    named.set("this", item)
            core = self._cores.setdefault(dialect, PlainCore(dialect, self.runs_in))
            core.check(holder.this, columns_of, known.get(""))
            return self._written(holder.this.pop())
        compiler = Compiler(self.backend, columns_of, self.hidden)
        if "" in known:
            return compiler.expression(sql, dialect, known[""])
        return compiler.query(sql, dialect, self._engine_s_names(sql, dialect))

    def _engine_s_names(self, sql: str, dialect: str) -> list[str]:
        """Return the engine's names for the columns, such as ``count`` for ``count(*)``, if some have no alias."""
        with suppress(QueryError, SqlglotError):
            if self.names_given_by and _leaves_columns_unnamed(tree := parse_to_translate(sql, dialect)):
                return [it.name for it in self.names_given_by(self._written(tree))]
        return []

    def _written(self, tree: exp.Expr) -> str:
        _hide_from_stars(tree, self.hidden)
        if self.runs_in == "snowflake":
            _spell_aliases_as_tables(tree)
        return _without_hints(tree).sql(self.runs_in, comments=False, unsupported_level=ErrorLevel.RAISE)

    def _with_columns_hidden(self, sql: str) -> str:
        try:
            _hide_from_stars(tree := parse_to_rewrite(sql, self.runs_in), self.hidden)
            return written_back(tree, self.runs_in)
        except SqlglotError as error:
            raise QueryError(f"The query can't be rewritten to read files: {error}. Rewrite that part.") from None

    def _refusal(self, construct: str, dialect: str) -> Untranslatable:
        name, names = construct.removesuffix("()"), functions.names()
        hint = did_you_mean(name, names) if construct.endswith("()") and name not in names else ""
        is_for_spark = self.backend and self.backend.is_duckdb and dialect in SPARK_DIALECTS
        other_way = "run it on Spark with 'refresh.compute'" if is_for_spark else f"use the dialect {self.runs_in}"
        return Untranslatable(
            f"The query uses {construct}, which isn't known to keep the meaning of {dialect} on {self.runs_in}.{hint}",
            f"Write it another way, or {other_way}. If you have checked that the whole query gives the right values "
            f"with the meanings of {self.runs_in}, set the property 'refresh.unchecked_translation' = 'true'.",
        )


def _leaves_columns_unnamed(tree: exp.Expr) -> bool:
    selects = (select for select in tree.find_all(exp.Select) if not select.find_ancestor(exp.Condition))
    return any(not isinstance(it, exp.Alias | exp.Column | exp.Star) for select in selects for it in select.expressions)


def _without_hints(tree: exp.Expr) -> exp.Expr:
    for hint in list(tree.find_all(exp.Hint)):
        hint.pop()
    return tree


def _spell_aliases_as_tables(tree: exp.Expr) -> None:
    """In ``FROM "ORDERS" AS "orders"``, Snowflake wouldn't find ``orders.id``, which it reads as ``ORDERS.ID``."""
    names = {it.alias for it in tree.find_all(exp.Table) if it.alias.islower() and it.alias.upper() == it.name}
    for name in tree.find_all(exp.Identifier) if names else ():
        names_a_table = isinstance(name.parent, exp.TableAlias) or name.arg_key == "table"
        if names_a_table and name.quoted and name.name in names:
            name.set("this", name.name.upper())


def _hide_from_stars(tree: exp.Expr, hidden: Mapping[str, Collection[str]]) -> None:
    for select in tree.find_all(exp.Select) if hidden else ():
        by_alias = {item.alias_or_name.lower(): hidden.get(item.name, ()) for item in from_items(select)}
        for projection in select.expressions:
            aliases = [projection.table.lower()] if isinstance(projection, exp.Column) else list(by_alias)
            if isinstance(star := projection.this if isinstance(projection, exp.Column) else projection, exp.Star):
                for column in sorted({column for alias in aliases for column in by_alias.get(alias, ())}):
                    star.append("except_", exp.column(column))


def cast(value: str, type_: str, dialect: str) -> str:
    """Return SQL that casts a value to a column's type. MySQL casts to only a few types, under other names."""
    if dialect == "mysql" and not (parsed := parse_type(type_, dialect)).is_type(exp.DType.UNKNOWN):
        return exp.Cast(this=exp.Var(this=value), to=parsed.copy()).sql(dialect)
    return f"CAST({value} AS {type_})"
