"""sqlglot's translation to DuckDB, with a few repairs, for SQL that has no checked translation.

That is any dialect other than Spark's, and the parts of Spark's for which the compiler raises ``Unchecked``. The result
runs with DuckDB's meanings wherever no repair applies, so its values can differ from those of the query's own dialect.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from functools import cache

import sqlglot
from sqlglot import exp
from sqlglot.errors import SqlglotError

from airflow_refresh_provider.errors import QueryError
from airflow_refresh_provider.sql import translation
from airflow_refresh_provider.sql.lexicon import SPARK_DIALECTS
from airflow_refresh_provider.sql.parsing import parse_to_rewrite
from airflow_refresh_provider.sql.trees import from_items

MACROS = {
    # Arrays count from 0 in Spark and from 1 here; a map's key stays as it is.
    "_refresh_element": "(items, key) AS items[CASE WHEN starts_with(typeof(items), 'MAP') THEN key "
    "ELSE cast_to_type(TRY_CAST(key AS BIGINT) + 1, key) END]"
}
# Templates in DuckDB's SQL. ``typeof`` is settled when the query is planned, so only one branch ever runs.
_TO_WHOLE_NUMBER = """CASE
    WHEN typeof($a) IN ('DOUBLE', 'FLOAT') THEN {cast}(trunc(CAST($a AS DOUBLE)) AS {type})
    WHEN starts_with(typeof($a), 'DECIMAL') THEN {cast}(trunc(CAST($a AS DECIMAL(38, 18))) AS {type})
    WHEN starts_with(typeof($a), 'TIMESTAMP') THEN {cast}(floor(epoch(CAST($a AS TIMESTAMPTZ))) AS {type})
    WHEN typeof($a) = 'VARCHAR' THEN {cast}(replace(CAST($a AS VARCHAR), '.', '. ') AS {type})
    ELSE {cast}($a AS {type}) END"""
_TO_TEXT = """CASE WHEN typeof($a) = 'TIMESTAMP WITH TIME ZONE' THEN CAST(CAST($a AS TIMESTAMP) AS VARCHAR)
    ELSE CAST($a AS VARCHAR) END"""
_TO_TIMESTAMP = """CASE WHEN typeof($a) IN ('INTEGER', 'BIGINT', 'DOUBLE') THEN to_timestamp({cast}($a AS DOUBLE))
    ELSE {cast}($a AS TIMESTAMPTZ) END"""
_DAY_OF_WEEK = "(isodow(CAST($a AS DATE)) % 7 + 1)"
_FUNCTIONS = {
    ("weekday", 1): "(isodow(CAST($a AS DATE)) - 1)",
    ("pmod", 2): "(CASE WHEN ($a) % ($b) < 0 THEN (($a) % ($b) + ($b)) % ($b) ELSE ($a) % ($b) END)",
    ("get", 2): "(CASE WHEN ($b) >= 0 THEN list_extract($a, ($b) + 1) END)",
}
_WHOLE_NUMBERS = {exp.DType.TINYINT, exp.DType.SMALLINT, exp.DType.INT, exp.DType.BIGINT}
_KEEPS_ITS_NAME = (exp.Alias, exp.Aliases, exp.Column, exp.Star, exp.Dot, exp.UDTF, exp.Explode)
_MOST_COPIED_NODES = 2000


def translate(sql: str, dialect: str, hidden: Mapping[str, Collection[str]]) -> str:
    """Return a query in DuckDB's SQL. ``hidden`` has, by table, the columns that ``*`` must leave out."""

    def adjust(tree: exp.Expr) -> exp.Expr:
        _hide_from_stars(tree, hidden)
        return _keep_spark_meaning(tree) if dialect in SPARK_DIALECTS else tree

    if dialect == "duckdb" and hidden:
        try:  # The names of stored states are made from this text, with sqlglot's spelling of calls.
            return adjust(parse_to_rewrite(sql, dialect, keeps_calls=False)).sql(dialect)
        except SqlglotError as error:
            raise QueryError(f"The query can't be rewritten to read files: {error}. Rewrite that part.") from None
    return translation.translate(sql, dialect, "duckdb", adjust)


def _keep_spark_meaning(tree: exp.Expr) -> exp.Expr:
    if isinstance(tree, exp.Query):
        _name_columns(tree)
    holder = exp.Paren(this=tree)
    for node in reversed(list(tree.walk())):
        if (better := _cast(node) if isinstance(node, exp.Cast) else _time(node) or _other(node)) is not None:
            node.replace(better)
    adjusted: exp.Expr = holder.this.pop()
    return adjusted


def _name_columns(query: exp.Query) -> None:
    """A column with no alias is named after its expression as it was written, not as it is translated."""
    for projection in query.selects:
        if not isinstance(projection, _KEEPS_ITS_NAME):
            name = projection.sql("databricks", normalize_functions="lower")
            projection.replace(exp.alias_(projection.copy(), name, quoted=True))


def _hide_from_stars(tree: exp.Expr, hidden: Mapping[str, Collection[str]]) -> None:
    for select in tree.find_all(exp.Select):
        by_alias = {item.alias_or_name.lower(): hidden.get(item.name, ()) for item in from_items(select)}
        for projection in select.expressions:
            aliases = [projection.table.lower()] if isinstance(projection, exp.Column) else list(by_alias)
            if isinstance(star := projection.this if isinstance(projection, exp.Column) else projection, exp.Star):
                for column in sorted({column for alias in aliases for column in by_alias.get(alias, ())}):
                    star.append("except_", exp.column(column))


@cache
def _parsed(template: str) -> exp.Expr:
    return sqlglot.parse_one(template, read="duckdb")


def _duckdb(template: str, *arguments: exp.Expr) -> exp.Expr:
    return exp.replace_placeholders(
        _parsed(template), **{name: value.copy() for name, value in zip("ab", arguments, strict=False)}
    )


def _cast(node: exp.Cast) -> exp.Expr | None:
    cast, wanted = "TRY_CAST" if isinstance(node, exp.TryCast) else "CAST", node.to.this
    if sum(1 for _ in node.walk()) > _MOST_COPIED_NODES:  # Each template repeats its argument.
        return None
    if wanted in _WHOLE_NUMBERS:
        return _duckdb(_TO_WHOLE_NUMBER.format(cast=cast, type=node.to.sql("duckdb")), node.this)
    if wanted == exp.DType.TEXT:
        return _duckdb(_TO_TEXT, node.this)
    if wanted == exp.DType.TIMESTAMPTZ:
        return _duckdb(_TO_TIMESTAMP.format(cast=cast), node.this)
    return None


def _time(node: exp.Expr) -> exp.Expr | None:
    if isinstance(node, exp.StrToUnix):
        if node.text("format").replace("strict", "") == "%Y-%m-%d %H:%M:%S":
            return _duckdb("CAST(floor(epoch(CAST($a AS TIMESTAMPTZ))) AS BIGINT)", node.this)
        return _duckdb("CAST(floor($a) AS BIGINT)", node)
    if isinstance(node, exp.TsOrDsAdd | exp.AddMonths):
        return _duckdb("CAST($a AS DATE)", node)
    if isinstance(node, exp.DateDiff) and (unit := node.text("unit").lower()) not in ("", "day"):
        start, end = (_duckdb("CAST($a AS TIMESTAMP)", value) for value in (node.expression, node.this))
        return exp.Anonymous(this="date_sub", expressions=[exp.Literal.string(unit), start, end])
    if isinstance(node, exp.FromTimeZone | exp.AtTimeZone):
        node.set("this", _duckdb("CAST($a AS TIMESTAMP)", node.this))
    is_part = isinstance(node, exp.Anonymous) and node.name.lower() == "date_part" and len(node.expressions) == 2
    if is_part and node.expressions[0].name.lower() in ("dow", "dayofweek"):
        return _duckdb(_DAY_OF_WEEK, node.expressions[1])
    return None


def _other(node: exp.Expr) -> exp.Expr | None:
    if isinstance(node, exp.Anonymous) and (template := _FUNCTIONS.get((node.name.lower(), len(node.expressions)))):
        return _duckdb(template, *node.expressions)
    if isinstance(node, exp.ExplodeOuter) and not isinstance(node.parent, exp.Lateral):
        return _duckdb("unnest(CASE WHEN len($a) > 0 THEN $a ELSE [NULL] END)", node.this)
    if isinstance(node, exp.Count) and node.expressions:
        present = exp.and_(*(exp.paren(value).is_(exp.null()).not_() for value in (node.this, *node.expressions)))
        return exp.Count(this=exp.case().when(present, "1"))
    if isinstance(node, exp.DataType) and node.this == exp.DType.DECIMAL and not node.expressions:
        return exp.DataType.build("DECIMAL(10, 0)")
    if isinstance(node, exp.IntDiv):
        return _duckdb("CAST(trunc($a) AS BIGINT)", node)
    if isinstance(node, exp.ArrayPosition):
        return _duckdb("(CASE WHEN $b IS NOT NULL THEN coalesce($a, 0) END)", node, node.this)
    if (
        isinstance(node, exp.Like | exp.ILike)
        and not isinstance(node.parent, exp.Escape)
        and "\\" in node.expression.name
    ):
        return exp.Escape(this=node.copy(), expression=exp.Literal.string("\\"))
    if isinstance(node, exp.RegexpReplace) and (replacement := node.args.get("replacement")) and replacement.is_string:
        replacement.set(
            "this", re.sub(r"\\\$|\$(\d)", lambda found: f"\\{found[1]}" if found[1] else "$", replacement.name)
        )
    if isinstance(node, exp.Bracket) and not node.args.get("source_offset") and not node.expressions[0].is_string:
        return exp.Anonymous(this="_refresh_element", expressions=[node.this.copy(), node.expressions[0].copy()])
    return None
