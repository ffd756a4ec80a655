"""Conditions that pick the rows with certain keys, in the forms that engines run quickly."""

from __future__ import annotations

import re
from collections.abc import Sequence

from airflow_refresh_provider.incremental.workbench import Types, Workbench

_NESTED = re.compile(r"^(STRUCT|MAP|UNION|ARRAY)|\]$")


def among(values: Sequence[str], query: str) -> str:
    return f"({', '.join(values)}) IN ({query})"


def with_keys_of(bench: Workbench, keys: Types, rows: str) -> str:
    """A condition on these columns that holds for each key in a query's ``rows``, and perhaps for more.

    A NULL is a key like any other here. ``IN`` would miss it, and ``IS NOT DISTINCT FROM`` can use no index.
    """
    # Engines disagree on a NULL inside a nested value, so those are left out.
    if not (columns := [column for column, type_ in keys.items() if not _NESTED.search(type_)]):
        return "TRUE"
    table = bench.keep(f"SELECT DISTINCT {', '.join(columns)} FROM ({rows}) AS _rows")
    [nulls] = bench.fetch(f"SELECT {', '.join(f'count(*) - count({it})' for it in columns)} FROM {table}")
    nullable = [column for column, count in zip(columns, nulls, strict=True) if count]
    conditions = [f"({it} IN (SELECT {it} FROM {table}) OR {it} IS NULL)" for it in nullable]
    if others := [column for column in columns if column not in nullable]:
        conditions.append(among(others, f"SELECT {', '.join(others)} FROM {table}"))
    return " AND ".join(conditions)
