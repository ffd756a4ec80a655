"""Deleting given rows from Parquet files, which have no key: finding where they lie, and what their files keep."""

from __future__ import annotations

import re

from airflow_refresh_provider.engines.delta.snapshot import FILE, ROW
from airflow_refresh_provider.engines.duckdb.duck import Duck, name
from airflow_refresh_provider.engines.duckdb.workbench import DuckIdioms
from airflow_refresh_provider.errors import OutOfStep

_SIMPLE = re.compile(r"\w*INT(EGER)?|DATE|TIMESTAMP.*|VARCHAR|DECIMAL\(\d+,\d+\)")
_NARROWING_COLUMNS, _WORTH_NARROWING = 3, 2**16


def locate(duck: Duck, stored: str, unwanted: str, size: int) -> tuple[str, list[str]]:
    """A table of the places of a query's rows, each once, and their files. ``stored`` has ``size`` bytes, with places."""
    fields, spelling = duck.fields(unwanted), DuckIdioms().spelling
    row = f"row({', '.join(spelling(name(it.name), it.type) or name(it.name) for it in fields)})"
    narrowing = _narrowing(duck, unwanted) if size > _WORTH_NARROWING else "TRUE"
    found = duck.table(f"""
        SELECT {FILE}, {ROW} FROM (SELECT {FILE}, {ROW}, {row} AS whole FROM {stored} WHERE {narrowing}) AS stored
        JOIN (SELECT {row} AS whole, count(*) AS wanted FROM ({unwanted}) GROUP BY 1) AS unwanted
            ON stored.whole IS NOT DISTINCT FROM unwanted.whole
        QUALIFY row_number() OVER (PARTITION BY stored.whole) <= wanted""")
    [(missing, files)] = duck.fetch(
        f"SELECT (SELECT count(*) FROM ({unwanted})) - count(*), list(DISTINCT {FILE}) FROM {found}"
    )
    if missing:
        raise OutOfStep(f"{missing:,} of the rows to delete weren't stored as they are computed now")
    return found, sorted(files)


def _narrowing(duck: Duck, unwanted: str) -> str:
    """A condition on the columns that vary most, with which DuckDB skips most of each file. Numbers serve best."""
    simple = [field for field in duck.fields(unwanted) if _SIMPLE.fullmatch(field.type)]
    if not simple:
        return "TRUE"
    varieties = (
        f"CASE WHEN count({it}) = count(*) THEN approx_count_distinct({it}) END"
        for it in (name(it.name) for it in simple)
    )
    [counts] = duck.fetch(f"SELECT {', '.join(varieties)} FROM ({unwanted})")
    ranked = sorted(
        (it for it in zip(counts, simple, strict=True) if it[0]), key=lambda it: ("INT" not in it[1].type, -it[0])
    )
    columns = [name(field.name) for _, field in ranked[:_NARROWING_COLUMNS]]
    return " AND ".join(f"{column} IN (SELECT {column} FROM ({unwanted}))" for column in columns) or "TRUE"
