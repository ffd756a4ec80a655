"""Giving a stored column a wider type. Delta can't do that in place here, so the rows are written again."""

from __future__ import annotations

from collections.abc import Collection

from airflow_refresh_provider.engines.lakehouse.duck import Duck, name
from airflow_refresh_provider.errors import QueryError
from airflow_refresh_provider.model.pipeline import Pipeline
from airflow_refresh_provider.sql.fields import Field
from airflow_refresh_provider.sql.spark.types import STRING, Type, declared_in, from_duckdb


def widened(stored: Field, wider: Field) -> str:
    """A stored column's values in the wider type."""
    value = name(stored.name)
    if from_duckdb(stored.type).is_floating and from_duckdb(wider.type).kind == "decimal":
        value = f"CAST({value} AS VARCHAR)"  # 0.1 must not become 0.100000000000000006.
    return f"CAST({value} AS {wider.type})"


def can_widen(duck: Duck, pipeline: Pipeline, rows: str, stored: Field, wider: Field) -> bool:
    old, new = from_duckdb(stored.type), from_duckdb(wider.type)
    is_asked_for = new == STRING and not old.is_nested and stored.name.lower() in _declared(pipeline)
    if not is_asked_for and not _is_wider(old, new):
        return False
    changes = f"CAST({widened(stored, wider)} AS {stored.type}) IS DISTINCT FROM {name(stored.name)}"
    try:
        return not duck.fetch(f"SELECT 1 FROM {rows} WHERE {changes} LIMIT 1")
    except QueryError:
        return False


def _declared(pipeline: Pipeline) -> Collection[str]:
    files = [source.files for source in pipeline.streams if source.files]
    paths = [path for options in files for text in (options.schema, options.hints) for path in declared_in(text)]
    return {path[0].lower() for path in paths} | {column.name.lower() for column in pipeline.columns if column.type}


def _is_wider(old: Type, new: Type) -> bool:
    if old.kind == new.kind == "struct":
        fields = {field.lower(): type_ for field, type_ in new.fields}
        return all(field.lower() in fields and _is_wider(type_, fields[field.lower()]) for field, type_ in old.fields)
    if old.kind == new.kind and old.parts:
        return all(map(_is_wider, old.parts, new.parts))
    # Text is also what a column is that has had no value yet.
    return old in (new, STRING) or (old.is_number and new.is_number)
