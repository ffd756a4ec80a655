"""Watching Delta tables: two ``stat`` calls for a quiet one, and no data is ever read."""

from __future__ import annotations

import time
from collections.abc import Sequence

from airflow_refresh_provider.engines.delta.log import DeltaLog, LogCommit
from airflow_refresh_provider.engines.environment import Environment
from airflow_refresh_provider.engines.folders import is_remote
from airflow_refresh_provider.errors import RefreshError
from airflow_refresh_provider.model.source import Source
from airflow_refresh_provider.watching.readings import Fault, Reading, Version

REMOTE_INTERVAL = 10
_SHORTEST_INTERVAL = 0.2
_EAGER_INTERVAL, _EAGER_FOR = 0.05, 5
"""Polls are quicker for some seconds after a change, since the pipeline that reads it is likely to commit too."""
_TABLES_A_SECOND = 2000
"""Polling this many tables a second takes about 3% of a core. Fewer tables are polled more often."""


class _Tail:
    """Follows one log. The version names the last commit that changed data, so every process computes the same."""

    def __init__(self, log: DeltaLog) -> None:
        self._log = log
        self._position, self._may_be_staged = 0, False
        self._identity: object = None
        self._version = Version("")

    def read(self) -> Version:
        # The next file alone would miss a table that was made again, and a log that was cleaned past us.
        if self._identity is None or self._log.identity(self._position) != self._identity:
            self._start_over()
        while (identity := self._log.identity(self._position + 1)) is not None:
            if (commit := self._log.commit(self._position + 1)) is None:
                break
            self._position, self._identity, self._may_be_staged = commit.version, identity, commit.may_be_staged
            if commit.changes_data:
                self._version = _version_of(commit)
        if self._may_be_staged:
            self._log.check_published(self._position)
        return self._version

    def _start_over(self) -> None:
        self._identity = None
        latest = self._log.latest()
        identity = None if latest is None else self._log.identity(latest)
        if latest is None or (commit := self._log.commit(latest)) is None:
            raise self._log.missing()
        self._may_be_staged = commit.may_be_staged
        while not commit.changes_data and (earlier := self._log.commit(commit.version - 1)):
            commit = earlier
        self._position, self._identity, self._version = latest, identity, _version_of(commit)


def _version_of(commit: LogCommit) -> Version:
    return Version(f"{commit.version}:{commit.digest}")


class DeltaProbe:
    def __init__(self, environment: Environment) -> None:
        self._environment = environment
        self._tails: dict[str, _Tail] = {}
        self._is_remote = False
        self._readings: dict[str, Reading] = {}
        self._eager_until = 0.0
        self.interval: float = 1

    def read(self, sources: Sequence[Source], *, exact: bool = False) -> dict[str, Reading]:
        readings: dict[str, Reading] = {}
        for source in sources:
            try:
                readings[source.name] = (self._tails.get(source.name) or self._follow(source)).read()
            except RefreshError as error:
                readings[source.name] = Fault(str(error))
            except OSError as error:
                readings[source.name] = Fault(f"Can't read the log of {source.name}: {error}. Check the access to it.")
        if not readings.items() <= self._readings.items():
            self._readings |= readings
            self._eager_until = time.monotonic() + _EAGER_FOR
        shortest = _EAGER_INTERVAL if time.monotonic() < self._eager_until else _SHORTEST_INTERVAL
        local_interval = min(max(len(self._tails) / _TABLES_A_SECOND, shortest), 1)
        self.interval = REMOTE_INTERVAL if self._is_remote else local_interval
        return readings

    def _follow(self, source: Source) -> _Tail:
        log = DeltaLog(source, self._environment)
        self._is_remote |= is_remote(log.location)
        return self._tails.setdefault(source.name, _Tail(log))

    def close(self) -> None:
        self._tails.clear()
