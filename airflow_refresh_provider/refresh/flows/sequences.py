"""Refusing a sequence of text that would be put in the wrong order."""

from __future__ import annotations

from airflow_refresh_provider.engines.protocols import Compute
from airflow_refresh_provider.errors import SourceError
from airflow_refresh_provider.incremental.ordering import has_no_sure_order
from airflow_refresh_provider.sql.converting import family_of


def check_sure_order(compute: Compute, sql: str, column: str, type_: str, remedy: str) -> None:
    if family_of(type_, compute.dialect) != "text":
        return
    unsortable = f"SELECT {column} FROM ({sql}) AS _sequence WHERE {has_no_sure_order(column, compute.dialect)}"
    for (text,) in compute.fetch(f"{unsortable} LIMIT 1"):
        raise SourceError(
            f"A row has the text '{text[:80]}' as its sequence, which wouldn't sort as the number or the time that it "
            f"means. Nothing was written. {remedy}"
        )
