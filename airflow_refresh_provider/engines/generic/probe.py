"""Watching a warehouse by the user's version query."""

from __future__ import annotations

from collections.abc import Sequence

from airflow_refresh_provider.engines.environment import Environment
from airflow_refresh_provider.engines.generic.client import Client
from airflow_refresh_provider.errors import RefreshError
from airflow_refresh_provider.model.source import Source
from airflow_refresh_provider.watching.readings import Fault, Reading, Version

_INTERVALS = {"sqlite": 1, "duckdb": 1, "mysql": 5}
_PAID_INTERVAL = 300
"""A poll may wake a warehouse that bills by the minute."""


class QueryProbe:
    def __init__(self, environment: Environment) -> None:
        self._environment = environment
        self._client: Client | None = Client(environment)
        self.interval: float = _INTERVALS.get(self._client.dialect, _PAID_INTERVAL)

    def read(self, sources: Sequence[Source], *, exact: bool = False) -> dict[str, Reading]:
        client = self._client = self._client or Client(self._environment)
        readings: dict[str, Reading] = {}
        failed = False
        for source in sources:
            try:
                token = client.version(source)
                remedy = f"Set refresh_version_query for '{client.conn_id}' in [refresh] connections."
                readings[source.key] = Version(token) if token else Fault(f"{source.name} can't be probed. {remedy}")
            except RefreshError as error:
                readings[source.key], failed = Fault(str(error)), True
            # An open transaction would show the same snapshot for ever.
            client.rollback()
        if failed:  # The connection itself may be what broke.
            self.close()
        return readings

    def close(self) -> None:
        if self._client:
            self._client.close()
        self._client = None
