"""Keeping out the events that ``erase`` has removed, should a feed deliver them again.

An event with an erased key is passed over unless its sequence is later than that key's last, which makes it news.

A key may itself be personal, as an email address is, so only a salted hash is kept. Whoever has that can still try likely
keys, so the hashes are set aside from the target's readers. The target itself keeps only the latest of their sequences.
A copy of it that lacks the hashes can therefore go on, for as long as all events are later than that.
"""

from __future__ import annotations

from airflow_refresh_provider.engines.abilities import SET_ASIDE
from airflow_refresh_provider.errors import LossNotAllowed, StateLost, how_to_allow_loss
from airflow_refresh_provider.incremental.events import Events
from airflow_refresh_provider.incremental.ordering import sort_keys
from airflow_refresh_provider.incremental.workbench import no_rows, typed
from airflow_refresh_provider.model.cdc import Action
from airflow_refresh_provider.refresh.attempt import Attempt
from airflow_refresh_provider.sql.fields import Field
from airflow_refresh_provider.sql.lexicon import SPARK_DIALECTS
from airflow_refresh_provider.sql.quoting import quote_string

_STATE = "erased"
"""Names two states. One has each key's hash and its last sequence as text, and the other the latest of those sequences."""


class ErasedKeys:
    def __init__(self, attempt: Attempt, events: Events) -> None:
        self._attempt, self._events, self._dialect = attempt, events, attempt.compute.dialect
        self._hashes, self._latest = attempt.patcher.durable(SET_ASIDE), attempt.patcher.durable("")
        self._is_needed = not attempt.pipeline.flows[0].changes.from_snapshot  # Each snapshot has a later version.
        self._text = "STRING" if self._dialect in SPARK_DIALECTS else "TEXT"
        self._sequence = {f"c{place}": self._text for place in range(1, 1 + len(events.sequence))}
        self._types = {"c0": self._text} | self._sequence

    def add(self, erased_events: str) -> None:
        if not self._is_needed:
            return
        bench = self._attempt.bench
        values = [self._hash_of_key(), *(f"CAST(_events.{it} AS {self._text})" for it in self._events.sequence)]
        outputs = ", ".join(f"{value} AS {column}" for value, column in zip(values, self._types, strict=True))
        rows = f"SELECT {outputs} FROM ({self._events.latest(erased_events)}) AS _events"
        if _STATE in self._latest.names():
            try:
                rows += f" UNION ALL SELECT * FROM {self._hashes.read(_STATE, self._types)} AS _erased"
            except StateLost:
                self._attempt.transaction.warnings.append(
                    "The keys that were erased from it earlier are no longer known, since their state is gone or damaged. "
                    "If its feed delivers their events again, erase those again."
                )
        staged, order = bench.keep(rows), ", ".join(f"{it} DESC" for it in self._order())
        latest = f"SELECT {', '.join(self._sequence)} FROM {staged} AS _erased ORDER BY {order} LIMIT 1"
        self._hashes.create(_STATE, f"SELECT * FROM {staged}", [])
        self._latest.create(_STATE, f"SELECT * FROM {bench.keep(latest)}", [])

    def filter(self, arriving: str) -> str:
        """Return a query's events without those that were erased."""
        if _STATE not in self._latest.names():
            return arriving
        is_no_later = (
            f"({', '.join(self._events.order('_events.'))}) <= ({', '.join(self._order())}) "
            f"AND NOT _events.{self._events.does(Action.TRUNCATE)}"
        )
        try:
            hashes = self._hashes.read(_STATE, self._types)
        except StateLost:
            latest = self._latest.read(_STATE, self._sequence)
            doubtful = f"SELECT 1 FROM ({arriving}) AS _events JOIN {latest} AS _erased ON {is_no_later} LIMIT 1"
            if self._attempt.bench.fetch(doubtful):
                self._give_up_hashes()
            return arriving
        was_erased = f"_erased.c0 = {self._hash_of_key()} AND {is_no_later}"
        joined = f"({arriving}) AS _events LEFT JOIN {hashes} AS _erased ON {was_erased}"
        return f"SELECT _events.* FROM {joined} WHERE _erased.c0 IS NULL"

    def _give_up_hashes(self) -> None:
        if not self._attempt.situation.may_lose:
            table = self._attempt.pipeline.name
            raise LossNotAllowed(
                f"{table} has got events that may have been erased from it, and the state that knows the erased keys is "
                f"gone or damaged. Nothing was changed. Restore its private folder or its states from a backup. To take "
                f"the events in, and then erase again, {how_to_allow_loss(table)}."
            ) from None
        self._hashes.create(_STATE, no_rows((Field(*it) for it in self._types.items()), self._dialect), [])

    def _order(self) -> list[str]:
        """Return what the sequences of ``_erased`` sort by."""
        types = (self._events.types[column] for column in self._events.sequence)
        parts = zip(self._sequence, types, strict=True)
        return [key for it, type_ in parts for key in sort_keys(typed(f"_erased.{it}", type_), type_, self._dialect)]

    def _hash_of_key(self) -> str:
        checkpoint = self._attempt.situation.checkpoint
        salt = quote_string(checkpoint.life_id if checkpoint else "", self._dialect)
        return (
            f"md5(concat({salt}, {', '.join(f'md5(CAST(_events.{it} AS {self._text}))' for it in self._events.keys)}))"
        )
