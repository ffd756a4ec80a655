"""Which wider types a stored column may be given, going by the types alone."""

from __future__ import annotations

from collections.abc import Collection
from functools import partial

from airflow_refresh_provider.model.pipeline import Pipeline
from airflow_refresh_provider.sql.fields import Field
from airflow_refresh_provider.sql.spark.types import STRING, Type, declared_in, from_duckdb


def may_widen(pipeline: Pipeline, stored: Field, wider: Field) -> bool:
    """The columns' types are spelled as DuckDB does."""
    is_declared = stored.name.lower() in _declared(pipeline)
    return _is_wider(from_duckdb(stored.type), from_duckdb(wider.type), is_declared=is_declared)


def _declared(pipeline: Pipeline) -> Collection[str]:
    files = [source.files for source in pipeline.streams if source.files]
    paths = [path for options in files for text in (options.schema, options.hints) for path in declared_in(text)]
    return {path[0].lower() for path in paths} | {column.name.lower() for column in pipeline.columns if column.type}


def _is_wider(old: Type, new: Type, *, is_declared: bool) -> bool:
    is_wider = partial(_is_wider, is_declared=is_declared)
    if old.kind == new.kind == "struct":
        fields = {field.lower(): type_ for field, type_ in new.fields}
        return all(field.lower() in fields and is_wider(type_, fields[field.lower()]) for field, type_ in old.fields)
    if old.kind == new.kind and old.parts:
        return all(map(is_wider, old.parts, new.parts))
    # Text is also what a column is that has had no value yet.
    is_asked_for = is_declared and (new == STRING or (old.is_time and new.is_time))
    return is_asked_for or old in (new, STRING) or (old.is_number and new.is_number)
