"""Places where sqlglot's translation from Spark's SQL would run in DuckDB and give another answer."""

from __future__ import annotations

import sqlglot
from sqlglot import exp

from airflow_refresh_provider.definitions.trees import from_items

_WHOLE_NUMBERS = {exp.DType.TINYINT, exp.DType.SMALLINT, exp.DType.INT, exp.DType.BIGINT}
# DuckDB rounds where Spark cuts off. ``typeof`` is settled when the query is planned.
_TRUNCATING_CAST = """CASE
    WHEN typeof(:value) IN ('DOUBLE', 'FLOAT') THEN {cast}(trunc(CAST(:value AS DOUBLE)) AS {type})
    WHEN starts_with(typeof(:value), 'DECIMAL') THEN {cast}(trunc(CAST(:value AS DECIMAL(38, 18))) AS {type})
    WHEN starts_with(typeof(:value), 'TIMESTAMP') THEN {cast}(floor(epoch(CAST(:value AS TIMESTAMPTZ))) AS {type})
    ELSE {cast}(:value AS {type}) END"""
_MOST_COPIED_NODES = 500


def keep_spark_meaning(tree: exp.Expr) -> exp.Expr:
    for projection in tree.selects if isinstance(tree, exp.Query) else ():
        if not isinstance(
            projection, exp.Alias | exp.Aliases | exp.Column | exp.Star | exp.Dot | exp.UDTF | exp.Explode
        ):
            projection.replace(
                exp.alias_(projection.copy(), projection.sql("databricks", normalize_functions="lower"), quoted=True)
            )
    holder = exp.Paren(this=tree)
    for node in reversed(list(tree.walk())):
        if (better := _adjusted(node)) is not None:
            node.replace(better)
    return holder.this.pop()  # type: ignore[no-any-return]


def hide_from_stars(tree: exp.Expr, column: str, tables: set[str]) -> None:
    """Make ``column`` of these tables one that a query gets only by naming it."""
    for select in tree.find_all(exp.Select):
        aliases = {item.alias_or_name.lower() for item in from_items(select) if item.name in tables}
        for projection in select.expressions if aliases else ():
            is_qualified = isinstance(projection, exp.Column) and projection.table.lower() in aliases
            if isinstance(star := projection.this if is_qualified else projection, exp.Star):
                star.append("except_", exp.column(column))


def _duckdb(template: str, value: exp.Expr) -> exp.Expr:
    return exp.replace_placeholders(sqlglot.parse_one(template.replace(":value", "$value"), read="duckdb"), value=value)


def _adjusted(node: exp.Expr) -> exp.Expr | None:
    if (
        isinstance(node, exp.Cast)
        and node.to.this in _WHOLE_NUMBERS
        and sum(1 for _ in node.walk()) < _MOST_COPIED_NODES
    ):
        cast = "TRY_CAST" if isinstance(node, exp.TryCast) else "CAST"
        return _duckdb(_TRUNCATING_CAST.format(cast=cast, type=node.to.sql("duckdb")), node.this)
    if isinstance(node, exp.DataType) and node.this == exp.DType.DECIMAL and not node.expressions:
        return exp.DataType.build("DECIMAL(10, 0)")
    if isinstance(node, exp.StrToUnix) and node.text("format").replace("strict", "") == "%Y-%m-%d %H:%M:%S":
        return _duckdb("CAST(floor(epoch(CAST(:value AS TIMESTAMPTZ))) AS BIGINT)", node.this)
    if isinstance(node, exp.DayOfWeek):
        return _duckdb("(isodow(CAST(:value AS DATE)) % 7 + 1)", node.this)
    if isinstance(node, exp.Bracket) and not node.args.get("source_offset") and not node.expressions[0].is_string:
        # Arrays count from 0 in Spark and from 1 here; a map's key stays as it is.
        return exp.Anonymous(this="_refresh_element", expressions=[node.this.copy(), node.expressions[0].copy()])
    return None


MACROS = {
    "_refresh_element": "(items, key) AS items[CASE WHEN starts_with(typeof(items), 'MAP') THEN key "
    "ELSE cast_to_type(TRY_CAST(key AS BIGINT) + 1, key) END]"
}
