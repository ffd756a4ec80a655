"""Translating a query or an expression, and what becomes of the parts that aren't checked against Spark."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

from sqlglot import exp
from sqlglot.errors import SqlglotError

from airflow_refresh_provider.errors import QueryError, did_you_mean
from airflow_refresh_provider.sql.fields import Field
from airflow_refresh_provider.sql.spark import functions, syntax, types, unchecked
from airflow_refresh_provider.sql.spark.queries import Queries
from airflow_refresh_provider.sql.spark.relations import TypedQuery, converted, name
from airflow_refresh_provider.sql.spark.scopes import Scope, SqlColumn
from airflow_refresh_provider.sql.spark.types import BIGINT, DAYS_BETWEEN, Invalid, KnownWrong, Unchecked
from airflow_refresh_provider.sql.spark.values import SqlValue

_DUCKDB_S_OWN = re.compile(r"\b(U\w*INT(EGER)?|HUGEINT|UUID|ENUM|TIMESTAMP_[NM]?S|VARIANT)\b|\[\d+\]")


@dataclass
class Translator:
    dialect: str
    describe: Callable[[str], list[Field]]
    warn: Callable[[str], object]
    hidden: Mapping[str, Collection[str]]
    """By table, the columns that a query gets only by naming them."""
    known: Mapping[str, Sequence[Field]]
    """The columns of tables that don't exist yet, by name. Those under "" are the row that a lone expression reads."""

    def translate(self, sql: str) -> str:
        """Return the checked translation or, where there is none, the unchecked one, with a warning."""
        try:
            return self._bound(self._checked(sql))
        except KnownWrong as error:
            raise _refusal(error, error) from None
        except (QueryError, SqlglotError, RecursionError) as error:
            cause = error
        try:
            translated = self._bound(unchecked.translate(sql, self.dialect, self.hidden))
        except (QueryError, RecursionError) as error:
            raise _refusal(cause, error) from None
        why = f"The query uses {cause}, which isn't checked against Spark." if _names_a_part(cause) else str(cause)
        self.warn(f"{why} All of it runs with DuckDB's meanings, which can give other values than Spark's.")
        return translated

    def _checked(self, sql: str) -> str:
        tree, queries = syntax.parse(sql, self.dialect), Queries(self._table, self._unchecked_call)
        if "" in self.known:
            columns = [SqlColumn(field.name, _value(name(field.name), field.type)) for field in self.known[""]]
            return queries.expressions(Scope(columns)).value(tree).sql
        return self._storable(queries.query(tree), queries).sql

    def _storable(self, result: TypedQuery, queries: Queries) -> TypedQuery:
        if DAYS_BETWEEN in result.types:
            column = result.names[result.types.index(DAYS_BETWEEN)]
            self.warn(f"The column '{column}' is a number of days, where Spark gives an INTERVAL. Use datediff.")
        return converted(
            result, [BIGINT if type_ == DAYS_BETWEEN else type_ for type_ in result.types], queries.alias()
        )

    def _bound(self, sql: str) -> str:
        """Return the SQL unchanged, once DuckDB has accepted its names and types."""
        tables = [f"{table or '_row'} AS ({_no_rows(fields)})" for table, fields in self.known.items()]
        query = f"SELECT {sql} FROM _row" if "" in self.known else sql
        self.describe(f"WITH {', '.join(tables)} FROM ({query})" if tables else query)
        return sql

    def _table(self, table: str, alias: str) -> list[SqlColumn]:
        hidden = self.hidden.get(table, ())
        return [
            SqlColumn(
                it.name, _value(f"{alias}.{name(it.name)}", it.type), shown_by="name" if it.name in hidden else "*"
            )
            for it in self.known.get(table) or self.describe(f"FROM {name(table)}")
        ]

    def _unchecked_call(self, what: str, function: str, arguments: list[SqlValue]) -> SqlValue:
        """Return sqlglot's translation of one call, with a warning. Raises ``Unchecked`` if DuckDB refuses it."""
        names = {f"_refresh_argument_{index}": value for index, value in enumerate(arguments)}
        written = [_as_written(placeholder, value) for placeholder, value in names.items()]
        try:
            if not function.isidentifier():
                raise QueryError
            call = unchecked.translate(f"{function}({', '.join(written)})", self.dialect, {})
            if re.search(r"'[^']*_refresh_argument_", re.sub(r"'(?:(?!_refresh_argument_)[^'])*'", "", call)):
                raise QueryError  # sqlglot took the argument for a constant.
            fields = [Field(placeholder, value.type.sql) for placeholder, value in names.items()]
            [result] = self.describe(f"SELECT {call} FROM ({_no_rows(fields)})")
        except (QueryError, ValueError):
            raise Unchecked(what) from None
        self.warn(f"The query uses {what}, which isn't checked against Spark and can give other values.")
        return _value(f"({re.sub(r'_refresh_argument_[0-9]+', lambda it: names[it[0]].sql, call)})", result.type)


def _as_written(placeholder: str, value: SqlValue) -> str:
    """Return a constant argument as a literal, since sqlglot must see patterns, and any other as its placeholder."""
    return (
        exp.convert(value.known).sql("databricks")
        if value.type in (types.STRING, types.INT) and value.known is not None
        else placeholder
    )


def _no_rows(fields: Sequence[Field]) -> str:
    nulls = (f"{'NULL' if 'NULL' in type_ else f'CAST(NULL AS {type_})'} AS {name(column)}" for column, type_ in fields)
    return f"SELECT {', '.join(nulls) or 1}"


def _value(sql: str, duckdb_type: str) -> SqlValue:
    type_ = types.from_duckdb(duckdb_type)
    return SqlValue(f"CAST({sql} AS {type_.sql})" if _DUCKDB_S_OWN.search(duckdb_type) else sql, type_)


def _names_a_part(cause: Exception) -> bool:
    return isinstance(cause, Unchecked) and not isinstance(cause, Invalid)


def _refusal(cause: Exception, unchecked_error: Exception) -> QueryError:
    """Return the error for a query that neither translation can run. ``cause`` is why the checked one failed."""
    if _names_a_part(cause):
        name, known = str(cause).removesuffix("()"), functions.names()
        hint = did_you_mean(name, known) if name.isidentifier() and name not in known else ""
        return QueryError(
            f"The query uses {cause}, which the lakehouse doesn't support.{hint} "
            "Write it another way, or run it on Spark with the property 'refresh.compute'."
        )
    if isinstance(cause, RecursionError):
        return QueryError("The query is too long a chain of operators or unions. Split it into CTEs or views.")
    return QueryError(str(cause if isinstance(cause, QueryError) else unchecked_error))
