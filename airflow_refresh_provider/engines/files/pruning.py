"""Leaving out the files whose paths show that ``REPLACE WHERE`` matches none of their rows.

For ``REPLACE WHERE day >= current_date() - 7`` over ``SELECT CAST(dt AS DATE) AS day, ...``, the same cast and the same
condition are asked of one row for each file, which has only what its folder ``dt=...`` and its ``_metadata`` give.
"""

from __future__ import annotations

from collections.abc import Collection

from sqlglot import exp
from sqlglot.errors import SqlglotError

from airflow_refresh_provider.engines.duckdb.compute import DuckCompute
from airflow_refresh_provider.engines.duckdb.duck import METADATA, URL, Duck
from airflow_refresh_provider.errors import QueryError
from airflow_refresh_provider.model.pipeline import Pipeline
from airflow_refresh_provider.model.source import Source
from airflow_refresh_provider.sql.aggregates import has_aggregate
from airflow_refresh_provider.sql.parsing import parse_to_rewrite

_FILES = "_refresh_files"
_KEEP_ROWS_APART = {"expressions", "from_", "joins", "where", "group", "having", "order", "hint"}


def urls_that_may_match(
    pipeline: Pipeline, source: Source, duck: Duck, by_file: str, folder_columns: Collection[str]
) -> set[str] | None:
    """Return the URLs of the files to read, or None for all. ``by_file`` is a view with a row for each."""
    compute = DuckCompute(duck)
    try:
        query = _query_for_urls(pipeline, source, by_file, {METADATA, *map(str.lower, folder_columns)})
        return {url for (url,) in compute.fetch(compute.translate(query, pipeline.dialect))} if query else None
    except (QueryError, SqlglotError):  # The flow's own query will name any cause that is real.
        return None


def _query_for_urls(pipeline: Pipeline, source: Source, by_file: str, known: set[str]) -> str | None:
    flow, dialect = pipeline.main_flow, pipeline.dialect
    select = parse_to_rewrite(flow.query.render(lambda it: _FILES if it.source == source else "_other"), dialect)
    if flow.where is None or not isinstance(select, exp.Select) or (files := _leading_files(select)) is None:
        return None
    outputs = _outputs_from_paths(pipeline, select, files.alias_or_name.lower(), known)
    condition = parse_to_rewrite(flow.where.condition, dialect).unnest()
    parts = condition.flatten() if isinstance(condition, exp.And) else [condition]
    askable = [it for it in parts if all(column.name.lower() in outputs for column in it.find_all(exp.Column))]
    if not askable:
        return None
    # A file in no such folder gives NULL, and may have the column itself.
    listed = ", ".join([URL, *(it.sql(dialect) for it in outputs.values())])
    where = " AND ".join(f"({it.sql(dialect)}) IS NOT FALSE" for it in askable)
    return f"SELECT {URL} FROM (SELECT {listed} FROM {by_file} AS {files.alias_or_name}) AS _paths WHERE {where}"


def _leading_files(select: exp.Select) -> exp.Table | None:
    """Return the files' table if each row of the result comes from rows of it with that row's own values."""
    tables = [table for table in select.find_all(exp.Table) if table.name == _FILES]
    if len(tables) != 1 or tables[0].parent is not select.args.get("from_") or tables[0].alias_column_names:
        return None
    mixes_rows = select.find(exp.Window, exp.Pivot, exp.TableSample, exp.Rollup, exp.Cube, exp.GroupingSets)
    has_optional_rows = any(join.side in ("RIGHT", "FULL") for join in select.args.get("joins") or ())
    has_other_clauses = any(value and clause not in _KEEP_ROWS_APART for clause, value in select.args.items())
    return None if mixes_rows or has_optional_rows or has_other_clauses else tables[0]


def _outputs_from_paths(pipeline: Pipeline, select: exp.Select, alias: str, known: set[str]) -> dict[str, exp.Expr]:
    """Return, by name, the table's columns that a file's path decides, each as an output in its declared type."""

    def is_known(column: exp.Column) -> bool:
        first, *rest = (part.name.lower() for part in column.parts)
        return (rest[0] if first == alias and rest else first) in known

    values: dict[str, exp.Expr] = {}
    for output in select.expressions:
        if output.is_star:
            star = output.find(exp.Star)
            if star and not any(star.args.values()) and output.text("table").lower() in ("", alias):
                values |= {name: exp.column(name, quoted=True) for name in known - {METADATA}}
        elif (columns := list(output.find_all(exp.Column))) and all(map(is_known, columns)) and _is_plain(output):
            values[output.alias_or_name.lower()] = output.unalias()
    for column in pipeline.columns:
        if column.type and (name := column.name.lower()) in values:
            values[name] = exp.Cast(this=values[name].copy(), to=exp.DataType.build(column.type, pipeline.dialect))
    return {name: exp.alias_(value, name, quoted=True) for name, value in values.items()}


def _is_plain(output: exp.Expr) -> bool:
    """Whether an output gives one value for one row, and the same each time."""
    return not (has_aggregate(output) or output.find(exp.Anonymous, exp.Query, exp.UDTF, exp.Rand))
