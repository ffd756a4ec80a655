"""The change events that a target is made from, which are kept beside it so that a late one finds its place."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress

from airflow_refresh_provider.engines.protocols import Compute, Target
from airflow_refresh_provider.errors import FULL_REFRESH, OutOfStep, SourceError
from airflow_refresh_provider.incremental.changes import difference
from airflow_refresh_provider.incremental.keys import with_keys_of
from airflow_refresh_provider.incremental.workbench import typed
from airflow_refresh_provider.model.cdc import Cdc
from airflow_refresh_provider.refresh.checkpoint import EventLayout
from airflow_refresh_provider.refresh.event_shaping import as_declared, check_same_order, events_of, family_of
from airflow_refresh_provider.refresh.flow_shaping import common_fields, quoted
from airflow_refresh_provider.refresh.plan import EDITED, Refresh, Work
from airflow_refresh_provider.refresh.shaping import Shaped, fit_to_target, misfit_of
from airflow_refresh_provider.refresh.strategies.maintain import cancelled, write_of
from airflow_refresh_provider.sql.converting import converted
from airflow_refresh_provider.sql.fields import Field
from airflow_refresh_provider.sql.spark.types import type_in

OTHER_SEQUENCE = f"Cast the new sequence to the type of the earlier ones. Or: {FULL_REFRESH.lower()}."
_EVENTS = "cdc000000000"
_HORIZON = "cdc000000001"
"""Has the sequence of the last TRUNCATE or snapshot. A state's name is twelve hexadecimal digits."""


def _in_its_types(compute: Compute, layout: EventLayout) -> list[Field]:
    """A pipeline may have moved between the worker and Spark."""
    if layout.dialect == compute.dialect:
        return layout.fields
    nulls = (
        f"CAST(NULL AS {type_in(compute.dialect, it.type, layout.dialect)}) AS {quoted(compute, [it.name])}"
        for it in layout.fields
    )
    return compute.describe(f"SELECT {', '.join(nulls)}")


class EventStore:
    """``batch`` has the new events, with their columns by name."""

    def __init__(self, refresh: Refresh, cdc: Cdc, batch: str | None) -> None:
        maintenance, previous = refresh.maintenance(), None if refresh.starts_over else refresh.previous
        self._refresh, self._bench, self._states = refresh, maintenance.bench, maintenance.states
        self._cdc = cdc
        self._stored = fields = _in_its_types(refresh.compute, previous.events) if previous and previous.events else []
        if batch:
            batch = refresh.target.as_stored(batch)
            given = {field.name.lower(): field for field in self._bench.describe(batch)}
            wider = [self._holding(it, given.get(it.name.lower(), it), batch) for it in self._stored]
            batch, _ = fit_to_target(refresh.compute, refresh.pipeline, batch, Target(fields=lambda: wider))
            fields = self._bench.describe(batch)
        self.layout = EventLayout(cdc.shape, fields, refresh.compute.dialect)
        self.events = events_of(refresh.pipeline, cdc, self._bench, fields)
        self.arriving = self.events.arriving(batch) if batch else self._nothing(self.events.types)
        self.events.check_complete(self.arriving)

    def reason_to_rewrite(self) -> str | None:
        """Why all rows must be made again from the events, and not only those of the keys that have new ones."""
        refresh = self._refresh
        if refresh.starts_over or refresh.previous is None:
            return refresh.reason_to_rebuild()
        if refresh.target.edited:
            return "someone else changed the target, so it is made again from its events"
        if not refresh.previous.is_of(refresh.pipeline):
            return EDITED
        if self.layout.fields != self._stored:
            return "its events have other columns"
        return str(refresh.setback) if refresh.setback else None

    def kept(self) -> str:
        """A query for the events of earlier refreshes."""
        return self._read(_EVENTS, self.events.types)

    def horizon(self) -> str:
        """A query for at most one sequence."""
        return self._read(_HORIZON, self.events.sequence)

    def move_horizon(self, sql: str) -> str:
        """To the latest of a query's sequences, unless it is later already. Returns a query for where it is then."""
        sequence = self.events.sequence
        both = f"SELECT {', '.join(sequence)} FROM ({sql}) AS _new UNION ALL {self.horizon()}"
        order = ", ".join(f"{it} DESC" for it in sequence)
        latest = f"SELECT * FROM {self._bench.keep(f'SELECT * FROM ({both}) AS _both ORDER BY {order} LIMIT 1')}"
        self._states.create(_HORIZON, latest, [])
        return latest

    def of_the_keys_in(self, sql: str) -> str:
        """A query for the kept events of these keys, and perhaps of more."""
        condition = with_keys_of(self._bench, {key: self.events.types[key] for key in self.events.keys}, sql)
        return self._staged(f"SELECT * FROM ({self.kept()}) AS _kept WHERE {condition}")

    def rewrite(self, all_events: str, violations: dict[str, int]) -> Work:
        """The horizon must have been moved, since a ``Replace`` removes any state that isn't made anew."""
        events, refresh = self.events, self._refresh
        self._states.create(_EVENTS, events.worth_keeping(events.distinct(all_events)), events.keys)
        rows = self._staged(self._rows(f"SELECT * FROM {self._states.read(_EVENTS, events.types)}"))
        [(total,)] = self._bench.fetch(f"SELECT count(*) FROM ({rows}) AS _rows")
        return Work("recompute", refresh.replace_with(Shaped(rows, total, violations)), violations)

    def patch(self, old: str, new: str, violations: dict[str, int]) -> Work:
        """``old`` has the kept events of the keys that have ``new`` ones."""
        events = self.events
        now = self._staged(events.worth_keeping(events.distinct(f"{old} UNION ALL {new}")))
        if (changes := difference(self._bench, events.types, now, old)) is None:
            return Work("incremental", None, violations)
        self._states.patch(_EVENTS, events.types, events.keys, *changes.inserts_and_deletes(events.types))
        (added, rows), (gone, deleted) = cancelled(self._refresh, self._rows(now), self._rows(old))
        return Work("incremental", write_of(added, rows, gone, deleted), violations)

    def _staged(self, sql: str) -> str:
        return f"SELECT * FROM {self._bench.keep(sql)}"

    def _nothing(self, columns: Iterable[str]) -> str:
        outputs = (f"{typed('NULL', self.events.types[it])} AS {it}" for it in columns)
        return f"SELECT {', '.join(outputs)} WHERE 1 = 0"

    def _read(self, state: str, columns: Iterable[str]) -> str:
        """In today's types, and with NULL in the columns that are new."""
        if not self._stored:
            return self._nothing(columns)
        stored = {f"c{place}": field.type for place, field in enumerate(self._stored) if f"c{place}" in columns}
        types, dialect = self.events.types, self._refresh.compute.dialect

        def value(column: str) -> str:
            if column in stored and stored[column] != types[column]:
                return converted(column, stored[column], types[column], dialect)
            return typed(column if column in stored else "NULL", types[column])

        outputs = (f"{value(it)} AS {it}" for it in columns)
        return f"SELECT {', '.join(outputs)} FROM {self._table(state, stored)} AS _state"

    def _table(self, state: str, types: dict[str, str]) -> str:
        with suppress(OutOfStep):
            if state in self._states.names():
                return self._states.read(state, types)
        raise SourceError(
            f"The change events that {self._refresh.pipeline.name} keeps beside it are gone. {FULL_REFRESH}."
        )

    def _holding(self, stored: Field, given: Field, batch: str) -> Field:
        """A kept column in a type for its new values too, if there is one in which the kept ones stay the same."""
        if stored.type == given.type:
            return stored
        compute, place = self._refresh.compute, self._stored.index(stored)
        types = {f"c{index}": field.type for index, field in enumerate(self._stored)}
        kept = f"SELECT c{place} FROM {self._table(_EVENTS, types)} AS _state WHERE c{place} IS NOT NULL"
        if not compute.fetch(
            f"SELECT 1 FROM ({batch}) AS _new WHERE {quoted(compute, [given.name])} IS NOT NULL LIMIT 1"
        ):
            return stored
        if not compute.fetch(f"{kept} LIMIT 1"):
            return stored._replace(type=given.type)
        if stored.name in self._cdc.sequence_columns:
            check_same_order(stored.type, given.type, compute.dialect, OTHER_SEQUENCE)
        old, new = (family_of(it.type, compute.dialect) for it in (stored, given))
        [wider] = common_fields(compute, [[stored], [given]]) if old == new else [given if new == "text" else stored]
        wider = stored._replace(type=wider.type)
        return (
            stored
            if wider == stored or misfit_of(compute, kept, stored._replace(name=f"c{place}"), wider) is not None
            else wider
        )

    def _rows(self, events: str) -> str:
        return as_declared(self._refresh.compute, self._refresh.pipeline, self._cdc, self.events.rows(events))
