"""The columns of a stream that 0.1.0 began.

In the lakehouse it named a column with no alias after its text, and computed doubles where Spark has exact numbers.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from importlib.util import find_spec

from sqlglot import exp
from sqlglot.errors import SqlglotError

from airflow_refresh_provider.errors import RefreshError
from airflow_refresh_provider.model.pipeline import Pipeline
from airflow_refresh_provider.sql.fields import Field
from airflow_refresh_provider.sql.lexicon import SPARK_DIALECTS
from airflow_refresh_provider.sql.parsing import parse_to_rewrite, parse_to_translate
from airflow_refresh_provider.sql.plain.postgres_names import unnamed_columns
from airflow_refresh_provider.sql.spark import syntax
from airflow_refresh_provider.sql.spark.column_names import column_name

_HAD_ITS_OWN_NAME = (exp.Alias, exp.Aliases, exp.Column, exp.Star, exp.Dot, exp.UDTF, exp.Explode)


def first_columns(pipeline: Pipeline, stored: list[Field]) -> dict[str, Field]:
    """Return ``Checkpoint.stored_as``, given the columns that the target has."""
    if pipeline.dialect not in SPARK_DIALECTS:
        return {}
    old_names = {column.name: column.name for column in pipeline.columns if column.generated or not column.type}
    for flow in pipeline.all_flows:
        old_names |= _computed_columns(flow.query.render(lambda _: "t"), pipeline.dialect, [it.name for it in stored])
    stored_types, stored_as = dict(stored), {}
    for name, old_name in old_names.items():
        was_renamed = old_name in stored_types and name not in stored_types
        if stored_types.get(old_name) == "DOUBLE" and (was_renamed or name == old_name):
            stored_as[name] = Field(old_name, "DOUBLE")
        elif was_renamed:
            stored_as[name] = Field(old_name, "")
    return stored_as


def columns_named_by_duckdb(pipeline: Pipeline, stored: list[Field]) -> dict[str, Field]:
    """Return ``Checkpoint.stored_as`` for a stream in PostgreSQL's or DuckDB's SQL.

    Both releases let DuckDB name its columns, after sqlglot had written the query in its own spelling.
    """
    old_names: dict[str, str] = {}
    for flow in pipeline.all_flows:
        with suppress(SqlglotError, RefreshError):
            tree = parse_to_translate(sql := flow.query.render(lambda _: "t"), pipeline.dialect)
            named = unnamed_columns(tree, sql) if pipeline.dialect == "postgres" else _named_as_written(tree, sql)
            old_names |= {name: _duckdb_s_name(item) for item, name in named}
    return {name: Field(old, "") for name, old in old_names.items() if old in dict(stored) and name not in dict(stored)}


def _named_as_written(tree: exp.Expr, sql: str) -> Iterator[tuple[exp.Expr, str]]:
    """Yield each computed column of a query in DuckDB's SQL that has no alias, with the name that it gets today."""
    as_written = parse_to_rewrite(sql, "duckdb")
    for select, written in zip(*(it.find_all(exp.Select, bfs=False) for it in (tree, as_written)), strict=False):
        for item, written_item in zip(select.selects, written.selects, strict=False):
            if not isinstance(written_item, _HAD_ITS_OWN_NAME):
                yield item, _duckdb_s_name(written_item)


def _computed_columns(sql: str, dialect: str, stored: list[str]) -> dict[str, str]:
    """Return the name that 0.1.0 gave each column that a query computes, by its name today."""
    try:
        now, then = syntax.parse(sql, dialect), parse_to_translate(sql, dialect)
    except (SqlglotError, RefreshError):
        return {}
    names = {it.alias: it.alias for it in then.find_all(exp.Alias) if not isinstance(it.this, exp.Column)}
    in_subqueries: dict[str, exp.Expr] = {}
    for select_now, select_then in zip(now.find_all(exp.Select), then.find_all(exp.Select), strict=False):
        is_outermost = isinstance(then, exp.Query) and select_then.selects is then.selects
        for today, first in zip(select_now.selects, select_then.selects, strict=False):
            if isinstance(first, _HAD_ITS_OWN_NAME) or (name := column_name(today)) in names:
                continue
            names[name] = (
                first.sql("databricks", normalize_functions="lower") if is_outermost else _duckdb_s_name(first)
            )
            if not is_outermost and names[name] not in stored:
                in_subqueries[name] = first
    # 0.1.0 wrapped some expressions, such as casts, in more SQL. Their names still have the columns that they read.
    for name, expression in in_subqueries.items():
        read = {column.name.lower() for column in expression.find_all(exp.Column)}
        free = (it for it in stored if "(" in it and it not in names and it not in names.values())
        names[name] = next((it for it in free if all(column in it.lower() for column in read)), "")
    return names


def _duckdb_s_name(expression: exp.Expr) -> str:
    """In a subquery, 0.1.0 left the naming to DuckDB. Without DuckDB, the stream isn't one of the lakehouse."""
    if not find_spec("duckdb"):
        return ""
    import duckdb

    try:
        return duckdb.SQLExpression(expression.sql("duckdb")).get_name()
    except duckdb.Error:  # Then 0.1.0 couldn't have run it.
        return ""
