"""The two kinds of state in one store."""

from __future__ import annotations

from collections.abc import Sequence

from airflow_refresh_provider.incremental.workbench import States, Types

DURABLE = {"events": "cdc000000000", "horizon": "cdc000000001"}


class KindOfStates:
    def __init__(self, states: States, *, are_durable: bool) -> None:
        self._states, self._are_durable = states, are_durable

    def names(self) -> set[str]:
        stored = self._states.names()
        return (
            {it for it, name in DURABLE.items() if name in stored}
            if self._are_durable
            else stored - {*DURABLE.values()}
        )

    def read(self, name: str, types: Types) -> str:
        return self._states.read(DURABLE.get(name, name), types)

    def create(self, name: str, sql: str, keys: Sequence[str]) -> int:
        return self._states.create(DURABLE.get(name, name), sql, keys)

    def patch(self, name: str, types: Types, keys: Sequence[str], inserted: str | None, deleted: str | None) -> None:
        self._states.patch(DURABLE.get(name, name), types, keys, inserted, deleted)
