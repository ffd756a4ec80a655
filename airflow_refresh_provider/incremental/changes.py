"""Signed rows: each has a column ``_sign``, which is 1 if it was inserted and -1 if it was deleted."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from airflow_refresh_provider.incremental.workbench import Idioms, Types, Workbench
from airflow_refresh_provider.sql.fields import Field


class Changes(NamedTuple):
    """Signed rows in which no row is both inserted and deleted."""

    table: str
    """What to write in FROM."""
    inserted: int
    deleted: int

    def rows(self, columns: Iterable[str], sign: int) -> str:
        return f"SELECT {', '.join(columns)} FROM {self.table} AS _changes WHERE _sign = {sign}"

    def inserts_and_deletes(self, columns: Iterable[str]) -> tuple[str | None, str | None]:
        return self.rows(columns, 1) if self.inserted else None, self.rows(columns, -1) if self.deleted else None


def signed(columns: Iterable[str], sql: str, sign: int | str) -> str:
    """A query's rows with a sign, which may be an expression of its own ``_sign``."""
    return f"SELECT {', '.join(columns)}, {sign} AS _sign FROM ({sql}) AS _rows"


def netted(idioms: Idioms, types: Types, *parts: str) -> str:
    """The signed rows of these queries, after each inserted row has cancelled a deleted one that is the same."""
    spellings = {column: idioms.spelling(column, type_) for column, type_ in types.items()}
    values = [f"{idioms.spelled(it, types[it])} AS {it}" if spellings[it] else it for it in types]
    counted = (
        f"SELECT {', '.join(values)}, CAST(sum(_sign) AS INT) AS _net FROM ({' UNION ALL '.join(parts)}) AS _signed "
        f"GROUP BY {', '.join(spellings[it] or it for it in types)} HAVING sum(_sign) <> 0"
    )
    copies = f"SELECT *, {idioms.repeat('abs(_net)')} AS _copy FROM ({counted}) AS _counted"
    return signed(types, copies, "CASE WHEN _net > 0 THEN 1 ELSE -1 END")


def without(idioms: Idioms, types: Types, sql: str, unwanted: str) -> str:
    """``EXCEPT ALL``, for any types, and by the values' spellings."""
    net = netted(idioms, types, signed(types, sql, 1), signed(types, unwanted, -1))
    return f"SELECT {', '.join(types)} FROM ({net}) AS _left WHERE _sign = 1"


def counted(bench: Workbench, table: str) -> Changes | None:
    """Return a table of signed rows with its counts, or None if it is empty."""
    signs = "count(*) FILTER (WHERE _sign = 1), count(*) FILTER (WHERE _sign = -1)"
    [(inserted, deleted)] = bench.fetch(f"SELECT {signs} FROM {table} AS _changes")
    return Changes(table, inserted, deleted) if inserted or deleted else None


def net_changes(bench: Workbench, types: Types, *parts: str) -> Changes | None:
    return counted(bench, bench.keep(netted(bench.idioms, types, *parts)))


def difference(bench: Workbench, types: Types, new: str, old: str) -> Changes | None:
    """What turns the rows of ``old`` into those of ``new``."""
    return net_changes(bench, types, signed(types, new, 1), signed(types, old, -1))


def by_place(fields: Sequence[Field], *queries: str) -> tuple[dict[str, str], list[str]]:
    """Return some columns' types under plain names, and the queries with their columns under those."""
    types = {f"c{place}": field.type for place, field in enumerate(fields)}
    return types, [f"SELECT * FROM ({sql}) AS _rows ({', '.join(types)})" for sql in queries]
