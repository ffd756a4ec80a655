"""How a table that aggregates a stream forgets the rows that ``erase`` names.

The rows of its totals that match are deleted, and the table's rows are made from the rest. So it equals its query over
all rows that ever arrived but those. Totals whose keys can't tell those rows apart stay as they are.
"""

from __future__ import annotations

from typing import NamedTuple

from airflow_refresh_provider.engines.protocols import Patch
from airflow_refresh_provider.errors import InvalidValue, NeedsOldRows
from airflow_refresh_provider.incremental.changes import by_place, counted, difference, signed
from airflow_refresh_provider.refresh.attempt import Attempt
from airflow_refresh_provider.refresh.erasure.condition import Condition
from airflow_refresh_provider.refresh.flows.kept_totals import TotalsStore
from airflow_refresh_provider.refresh.flows.totals import rows_from_totals
from airflow_refresh_provider.refresh.flows.totals_layout import lay_out, planned_totals
from airflow_refresh_provider.refresh.flows.totals_matching import TotalsMatcher
from airflow_refresh_provider.refresh.flows.uniting import quoted
from airflow_refresh_provider.refresh.flows.work import under_names
from airflow_refresh_provider.refresh.survey import survey

_REFRESH_FIRST = "Its definition has other totals than it keeps. Refresh it first."


class Found(NamedTuple):
    matching: int | None
    """The rows of the totals that match. None if the condition judges none of them."""
    note: str
    doubts: list[str]


class ErasableTotals:
    """All totals of a table. Its sources are opened only for their columns."""

    def __init__(self, attempt: Attempt, condition: Condition) -> None:
        self._attempt, self._condition = attempt, condition
        if not attempt.situation.is_same_definition:
            raise InvalidValue(_REFRESH_FIRST)
        self._flows = planned_totals(attempt, survey(attempt))
        try:
            layouts = lay_out(attempt, self._flows)
        except NeedsOldRows:
            raise InvalidValue(_REFRESH_FIRST) from None
        self._matchers = [
            TotalsMatcher(attempt, condition, flow, stage, TotalsStore(attempt, stage, layouts[stage]))
            for flow in self._flows
            for stage in flow.view.totals
        ]
        if not all(it.store.is_as_kept for it in self._matchers):
            raise InvalidValue(_REFRESH_FIRST)

    def delete_matches(self) -> int:
        """Return the number of rows that the totals lose."""
        bench, deleted = self._attempt.bench, 0
        for matcher in self._matchers:
            for rows in matcher.matches():
                if changes := counted(bench, bench.keep(signed(matcher.stage.types, rows, -1))):
                    matcher.store.patch(changes)
                    deleted += changes.deleted
        return deleted

    def patch_of(self, stored_rows: str) -> Patch | None:
        """Return what turns the target's rows into those that the totals give now."""
        attempt, bench = self._attempt, self._attempt.bench
        rows = rows_from_totals(attempt, self._flows, {it.stage: it.store for it in self._matchers})
        fields = bench.describe(new := attempt.situation.target.as_stored(rows.sql))
        old = f"SELECT {quoted(attempt.compute, (it.name for it in fields))} FROM ({stored_rows}) AS _stored"
        types, sides = by_place(fields, new, old)
        if (changes := difference(bench, types, *sides)) is None:
            return None
        inserted, deleted = (changes.rows(under_names(bench, fields), sign) for sign in (1, -1))
        return Patch(inserted, changes.inserted, deleted, changes.deleted)

    def search(self, stored_rows: str) -> Found:
        attempt, condition = self._attempt, self._condition
        counts = [self._count(rows) for matcher in self._matchers for rows in matcher.matches()]
        doubts = list(dict.fromkeys(doubt for matcher in self._matchers for doubt in matcher.doubts()))
        if not any(counts) and condition.can_judge(attempt.bench.describe(stored_rows)):
            counts.append(self._count(f"SELECT * FROM {condition.staged_matches(attempt, stored_rows)} AS _matches"))
            if counts[-1]:
                doubts.append("Its rows match by a column that is computed from its totals. Erase them by its keys.")
        return Found(sum(counts), "", doubts) if counts else Found(None, self._what_stays(), doubts)

    def _what_stays(self) -> str:
        values = [value for matcher in self._matchers for value in matcher.values]
        keys, extremes = (
            ", ".join(dict.fromkeys(it.in_words for it in values if it.is_key == is_key)) for is_key in (True, False)
        )
        note = "Its totals aren't kept by the condition's columns, so they stay."
        note += f" They are kept by {keys}." * bool(keys)
        return note + f" They have {extremes}, which may come from one of the rows." * bool(extremes)

    def _count(self, sql: str) -> int:
        return int(self._attempt.bench.fetch(f"SELECT count(*) FROM ({sql}) AS _rows")[0][0])
