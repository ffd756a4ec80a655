"""The kept values of columns that a definition has come to leave out.

They may not stay among the events, which any reader of the target's folder can see, and no source could give them back.
So each such column becomes a state of its own elsewhere, and joins the events again if the definition takes it back.
"""

from __future__ import annotations

from collections.abc import Callable

from airflow_refresh_provider.engines.abilities import SET_ASIDE
from airflow_refresh_provider.errors import LossNotAllowed, StateLost, how_to_allow_loss
from airflow_refresh_provider.incremental.events import Events
from airflow_refresh_provider.incremental.workbench import no_rows, typed
from airflow_refresh_provider.model.cdc import Action
from airflow_refresh_provider.refresh.attempt import Attempt
from airflow_refresh_provider.refresh.flows.kept_columns import KeptColumns, by_places
from airflow_refresh_provider.sql.fields import Field
from airflow_refresh_provider.stored import digest


class SetAside:
    def __init__(self, attempt: Attempt, columns: KeptColumns, events: Events) -> None:
        self._attempt, self._columns, self._events = attempt, columns, events
        self._states, cdc = attempt.patcher.durable(SET_ASIDE), attempt.pipeline.flows[0].changes
        identifying = [*map(str.lower, cdc.keys), *cdc.sequence_columns]
        self._identity = [field for field in columns.stored if field.name.lower() in identifying]
        """The columns that tell one event from another."""
        self._were_put_back: list[str] = []
        staying = {name: fields for name, fields in columns.set_aside.items() if fields[-1] not in columns.returning}
        self.layout = staying | {field.name.lower(): [*self._identity, field] for field in columns.leaving}

    def put_back(self, kept: str) -> str:
        """Return the kept events with the values of the columns that return."""
        events = self._events
        for field in self._columns.returning:
            types = by_places(self._columns.set_aside[name := field.name.lower()])
            try:
                state = self._states.read(_state_of(name), types)
            except StateLost:
                if not self._attempt.situation.may_lose:
                    table = self._attempt.pipeline.name
                    raise LossNotAllowed(
                        f"The earlier values of the column '{field.name}' were set aside outside {table}, and are gone "
                        "or damaged. Nothing was changed. Restore them from a backup, or leave the column out again. To "
                        f"take it back with NULL in the older rows, {how_to_allow_loss(table)}."
                    ) from None
                continue
            self._were_put_back.append(name)
            *identity, column = ours = events.columns(it.name for it in (*self._identity, field))
            theirs = {it: typed(f"_aside.{its}", events.types[it]) for it, its in zip(ours, types, strict=True)}
            outputs = (f"{theirs[it]} AS {it}" if it == column else f"_kept.{it}" for it in events.types)
            same = [*(f"_kept.{it} = {theirs[it]}" for it in identity), f"_kept.{events.does(Action.UPSERT)}"]
            kept = f"SELECT {', '.join(outputs)} FROM ({kept}) AS _kept LEFT JOIN {state} AS _aside ON {' AND '.join(same)}"
        return kept

    def update(self, stored_events: Callable[[], str]) -> None:
        """Call this before the events are replaced, and once what ``put_back`` gave has been read."""
        for field in self._columns.leaving:
            places = [f"c{self._columns.stored.index(it)}" for it in (*self._identity, field)]
            outputs = ", ".join(f"_state.{column} AS c{place}" for place, column in enumerate(places))
            values = f"SELECT {outputs} FROM {stored_events()} AS _state WHERE _state.{places[-1]} IS NOT NULL"
            self._states.create(_state_of(field.name.lower()), values, [])
        for name in self._were_put_back:
            self._states.create(_state_of(name), no_rows([Field("c0", "INT")], self._attempt.compute.dialect), [])

    def forget(self, keys: str) -> None:
        """Remove the values of a table's keys, which has the events' names for their columns."""
        events, bench = self._events, self._attempt.bench
        identity = events.columns(it.name for it in self._identity)
        same = " AND ".join(
            f"_keys.{it} = {typed(f'_aside.c{identity.index(it)}', events.types[it])}" for it in events.keys
        )
        for name, fields in self._columns.set_aside.items():
            try:
                state = self._states.read(_state_of(name), by_places(fields))
            except StateLost as error:
                self._attempt.transaction.warnings.append(f"The column '{name}' that was set aside is unread. {error}")
                continue
            others = f"SELECT * FROM {state} AS _aside WHERE NOT EXISTS (SELECT 1 FROM {keys} AS _keys WHERE {same})"
            self._states.create(_state_of(name), f"SELECT * FROM {bench.keep(others)}", [])


def _state_of(column: str) -> str:
    return digest(column, length=12)
