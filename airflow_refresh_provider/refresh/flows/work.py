"""What carrying out a decision gives: a write of staged rows, and what was learnt on the way."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from airflow_refresh_provider.engines.protocols import Append, Patch, Replace, Write
from airflow_refresh_provider.incremental.changes import Changes, by_place, difference
from airflow_refresh_provider.incremental.workbench import Workbench
from airflow_refresh_provider.refresh.checkpoint import EventLayout, KeptTotals
from airflow_refresh_provider.refresh.situation import Situation
from airflow_refresh_provider.sql.fields import Field
from airflow_refresh_provider.sql.quoting import quote_name


class Work(NamedTuple):
    write: Write | None = None
    """None if no row is to change."""
    violations: dict[str, int] = {}
    events: EventLayout | None = None
    cached_rows: dict[str, int] | None = None
    """The size of each state in a cache that was just built."""
    why_rewritten: str | None = None
    """What only the new rows showed, and made a recompute of an incremental refresh."""
    adds_events: bool = False
    """Whether a snapshot differs from the last one."""
    totals: tuple[KeptTotals, ...] = ()


def replacing(situation: Situation, sql: str, rows: int) -> Replace:
    """The target's rows are worth comparing with only if they are those of our own last refresh."""
    is_intact = situation.checkpoint is not None and not situation.full and not situation.is_edited
    return Replace(sql, rows, compare=is_intact and rows <= situation.capabilities.compares_up_to)


def patching(new: str, rows: int, gone: str, deleted_rows: int) -> Write | None:
    return Patch(new, rows, gone, deleted_rows) if deleted_rows else Append(new, rows) if rows else None


def patching_the_difference(bench: Workbench, new: str, gone: str) -> Write | None:
    """Return the write that leaves out the rows that both queries give."""
    fields = bench.describe(new)
    types, sides = by_place(fields, new, gone)
    return patching_by(bench, difference(bench, types, *sides), fields)


def patching_by(
    bench: Workbench, changes: Changes | None, fields: list[Field], widened: Sequence[Field] = ()
) -> Write | None:
    """Return the write for signed rows that have these columns ``by_place``."""
    if changes is None:
        return None
    new, gone = (changes.rows(under_names(bench, fields), sign) for sign in (1, -1))
    if changes.deleted:
        return Patch(new, changes.inserted, gone, changes.deleted, widened)
    return Append(new, changes.inserted, widened)


def under_names(bench: Workbench, fields: list[Field]) -> list[str]:
    """Return the outputs that undo ``by_place``."""
    places, _ = by_place(fields)
    return [
        f"{place} AS {quote_name(it.name, dialect=bench.dialect)}" for place, it in zip(places, fields, strict=True)
    ]
