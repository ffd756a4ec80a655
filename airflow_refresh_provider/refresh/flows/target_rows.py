"""The target's own rows, for a refresh that judges or replaces some of them."""

from __future__ import annotations

from collections.abc import Collection

from airflow_refresh_provider.engines.abilities import ReadsTarget
from airflow_refresh_provider.incremental.workbench import typed
from airflow_refresh_provider.refresh.attempt import Attempt
from airflow_refresh_provider.sql.converting import converted
from airflow_refresh_provider.sql.fields import Field
from airflow_refresh_provider.sql.quoting import quote_name


def stored_rows(attempt: Attempt, fields: list[Field], looked_up_by: Collection[str]) -> str:
    """Return a query for the target's rows in these columns, some of which are about to be replaced."""
    writer = attempt.transaction.writer
    assert isinstance(writer, ReadsTarget)
    stored = attempt.compute.describe(writer.stored_rows())
    wanted = {name.lower() for name in looked_up_by}
    rows = writer.stored_rows(looked_up_by=[field.name for field in stored if field.name.lower() in wanted])
    return f"SELECT {', '.join(in_columns(stored, fields, attempt.compute.dialect))} FROM ({rows}) AS _stored"


def in_columns(stored: list[Field], fields: list[Field], dialect: str) -> list[str]:
    """Return the outputs that give stored rows these columns, which a write may widen or add."""
    by_name, values = {field.name.lower(): field for field in stored}, []
    for field in fields:
        old = by_name.get(field.name.lower())
        value = quote_name(old.name, dialect=dialect) if old else typed("NULL", field.type)
        if old and old.type != field.type:
            value = converted(value, old.type, field.type, dialect)
        values.append(f"{value} AS {quote_name(field.name, dialect=dialect)}")
    return values
