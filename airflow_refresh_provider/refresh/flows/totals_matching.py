"""Holding the condition of ``erase`` against the totals of one aggregate over a stream.

    SELECT day, sum(total) AS revenue, count(DISTINCT customer_id) AS customers FROM STREAM orders GROUP BY day

The totals have a row for each day and customer, so ``customer_id = 42`` judges them, although the table has no such
column. A key goes by its name in the table and by the source's column that it copies. Any key also goes by its place,
such as ``totals0_c1``, which the report gives for one that has no other name.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

from airflow_refresh_provider.incremental.copies import copied_from
from airflow_refresh_provider.incremental.rules.partials import Partials
from airflow_refresh_provider.incremental.rules.table import Table
from airflow_refresh_provider.model.source import Source
from airflow_refresh_provider.refresh.attempt import Attempt
from airflow_refresh_provider.refresh.checkpoint import KeptColumn
from airflow_refresh_provider.refresh.erasure.condition import Condition
from airflow_refresh_provider.refresh.flows.kept_totals import TotalsStore
from airflow_refresh_provider.refresh.flows.totals_layout import PlannedFlow
from airflow_refresh_provider.refresh.flows.uniting import quoted
from airflow_refresh_provider.refresh.shaping import RowRules
from airflow_refresh_provider.sql.converting import family_of

_IDENTIFIER_TYPES = ("uuid", "inet", "citext", "bytea", "blob", "binary")


class KeptValue(NamedTuple):
    """A column of the totals that holds values of single rows: a key, a minimum or a maximum."""

    kept: KeptColumn
    place: str
    shown_as: tuple[str, ...]
    copies: str
    """The name of the sources' column whose values it has. Empty if it is computed."""
    sources: frozenset[Source]

    @property
    def is_key(self) -> bool:
        return self.kept.function == "key"

    @property
    def in_words(self) -> str:
        origin = f"of {self.copies}" if self.copies else f"computed from {', '.join(self.kept.reads)}"
        return f"{'values' if self.is_key else f'a {self.kept.function}'} {origin}"


class TotalsMatcher:
    def __init__(
        self, attempt: Attempt, condition: Condition, flow: PlannedFlow, stage: Partials, store: TotalsStore
    ) -> None:
        self._attempt, self._condition, self.stage, self.store = attempt, condition, stage, store
        dialect, view = attempt.compute.dialect, flow.view
        shown = {
            name: copied_from(view.result, column, dialect, view.totals)
            for name, column in zip(_names_in_target(attempt, flow), view.columns, strict=True)
        }
        self._only_has_keys = all(part.is_flag for part in stage.parts.values())
        self.values = []
        for kept in store.layout.wanted.columns:
            if kept.function in ("key", "min", "max") and kept.reads:
                shown_as = tuple(name for name, ends in shown.items() if (stage, kept.name) in ends)
                place = f"{store.layout.wanted.state}_{kept.name}"
                self.values.append(KeptValue(kept, place, shown_as, *_origin(stage, kept.name, dialect)))
        self._keys = [self._keys_named(column) for column in condition.columns]

    def _keys_named(self, column: str) -> dict[KeptValue, str]:
        """Return the keys that a column of the condition means, each with that name as it is spelt there.

        Where two sources have a column of that name, as ``id``, only the table's own name tells which is meant.
        """
        keys = [it for it in self.values if it.is_key]
        own = {it: name for it in keys for name in (*it.shown_as, it.place) if name.lower() == column}
        copies = {it: it.copies for it in keys if it.copies.lower() == column}
        return copies | own if len({it.sources for it in (*own, *copies)}) == 1 else own

    def matches(self) -> Iterator[str]:
        """Yield queries for the rows of the totals that match. Each reads them as they are by then."""
        for keys in product(*(it.items() for it in self._keys)):
            yield self._matching({name: key.kept.name for key, name in keys})

    def _matching(self, columns: dict[str, str]) -> str:
        """``columns`` has the column of the totals for each of the condition's."""
        types, compute = self.stage.types, self._attempt.compute
        outputs = [f"{it} AS _{it}" for it in types] + [
            f"{it} AS {quoted(compute, [name])}" for name, it in columns.items()
        ]
        staged = self._condition.staged_matches(
            self._attempt, f"SELECT {', '.join(outputs)} FROM {self.store.rows()} AS _totals"
        )
        return f"SELECT {', '.join(f'_{it} AS {it}' for it in types)} FROM {staged} AS _matches"

    def doubts(self) -> Iterator[str]:
        """Yield a sentence for each column that may have values of the rows to erase, once those that match are gone."""
        judged = {key for keys in self._keys for key in keys} if all(self._keys) else set()
        # A key under a CASE is NULL for some of a person's rows, which therefore stay.
        takes_all_rows = all(any(it.kept.is_copy or it.shown_as for it in keys) for keys in self._keys)
        for value in self.values:
            is_a_namesake = value.is_key and value.copies.lower() in self._condition.columns
            if value in judged or (takes_all_rows and not is_a_namesake):
                continue
            if value.is_key and self._may_tell_of_a_person(value):
                name = (*value.shown_as, value.place)[0]
                yield (
                    f"Its totals have {value.in_words}, which the condition can't judge. If the person has one, erase "
                    f"it by the column {name}, with --select. If not, leave this table out with --select."
                )
            elif not value.is_key and self._may_be_the_person_s(value):
                yield (
                    f"Its totals have {value.in_words}, which may be the person's and can't be taken back. Erase those "
                    "groups by their keys, or remove that aggregate and apply with --allow-loss."
                )

    def _may_tell_of_a_person(self, key: KeptValue) -> bool:
        """Groups such as days or shops are taken for anonymous, but not distinct values, which are kept one by one."""
        is_distinct_value = self._only_has_keys or not key.shown_as
        return self._is_in_condition(key) or (is_distinct_value and self._family(key) in ("text", "a number"))

    def _may_be_the_person_s(self, extreme: KeptValue) -> bool:
        if [extreme.copies.lower()] == self._condition.columns:
            return bool(self._attempt.bench.fetch(f"{self._matching({extreme.copies: extreme.kept.name})} LIMIT 1"))
        return self._is_in_condition(extreme) or self._family(extreme) not in ("a number", "a time")

    def _is_in_condition(self, value: KeptValue) -> bool:
        return any(name.lower() in self._condition.columns for name in (*value.kept.reads, *value.shown_as))

    def _family(self, value: KeptValue) -> str:
        is_an_identifier = value.kept.type.lower() in _IDENTIFIER_TYPES
        return "text" if is_an_identifier else family_of(value.kept.type, self._attempt.compute.dialect)


def _origin(stage: Partials, column: str, dialect: str) -> tuple[str, frozenset[Source]]:
    """Return the name of the column that a key or an extreme copies, if all branches of a union agree, and its sources."""
    ends = copied_from(stage, column, dialect)
    tables = {(it.source, it.column_names[name]) for it, name in ends if isinstance(it, Table)}
    if not all(isinstance(it, Table) for it, _ in ends) or len({name.lower() for _, name in tables}) > 1:
        return "", frozenset()
    return min(name for _, name in tables), frozenset(source for source, _ in tables)


def _names_in_target(attempt: Attempt, planned: PlannedFlow) -> list[str]:
    """A table's own query fills the declared columns by place."""
    rules, names = RowRules.of(attempt.pipeline), [field.name for field in planned.view.fields]
    declared = [column.name for column in rules.columns if not column.generated]
    goes_by_name = rules.matches_names and {it.lower() for it in declared} == {it.lower() for it in names}
    return declared if declared and planned.flow.is_own and not goes_by_name else names
