"""Keeping out the events that ``erase`` has removed, should a feed deliver them again.

A key may itself be personal, as an email address is. So only its hash is kept, with its last sequence as text. An event
with that hash is passed over unless its sequence is later, which makes it news.
"""

from __future__ import annotations

from airflow_refresh_provider.incremental.events import Events
from airflow_refresh_provider.incremental.ordering import sort_keys
from airflow_refresh_provider.incremental.workbench import typed
from airflow_refresh_provider.model.cdc import Action
from airflow_refresh_provider.refresh.attempt import Attempt
from airflow_refresh_provider.sql.lexicon import SPARK_DIALECTS

_STATE = "erased"


class ErasedKeys:
    def __init__(self, attempt: Attempt, events: Events) -> None:
        self._states, self._events, self._dialect = attempt.patcher.durable(""), events, attempt.compute.dialect
        self._is_needed = not attempt.pipeline.flows[0].changes.from_snapshot  # Each snapshot has a later version.
        self._text = "STRING" if self._dialect in SPARK_DIALECTS else "TEXT"
        self._types = {f"c{place}": self._text for place in range(1 + len(events.sequence))}

    def add(self, erased_events: str) -> None:
        if not self._is_needed:
            return
        values = [self._hash_of_key(), *(f"CAST(_events.{it} AS {self._text})" for it in self._events.sequence)]
        outputs = ", ".join(f"{value} AS {column}" for value, column in zip(values, self._types, strict=True))
        rows = f"SELECT {outputs} FROM ({self._events.latest(erased_events)}) AS _events"
        if _STATE in self._states.names():
            self._states.patch(_STATE, self._types, [], rows, None)
        else:
            self._states.create(_STATE, rows, [])

    def filter(self, arriving: str) -> str:
        """Return a query's events without those that were erased."""
        if _STATE not in self._states.names():
            return arriving
        events, last = self._events, []
        for place, column in enumerate(events.sequence, 1):
            last += sort_keys(typed(f"_erased.c{place}", events.types[column]), events.types[column], self._dialect)
        was_erased = (
            f"_erased.c0 = {self._hash_of_key()} AND ({', '.join(events.order('_events.'))}) <= ({', '.join(last)}) "
            f"AND NOT _events.{events.does(Action.TRUNCATE)}"
        )
        joined = (
            f"({arriving}) AS _events LEFT JOIN {self._states.read(_STATE, self._types)} AS _erased ON {was_erased}"
        )
        return f"SELECT _events.* FROM {joined} WHERE _erased.c0 IS NULL"

    def _hash_of_key(self) -> str:
        return f"md5(concat({', '.join(f'md5(CAST(_events.{it} AS {self._text}))' for it in self._events.keys)}))"
