"""Watching files by name, so that one with an old timestamp is seen like any other."""

from __future__ import annotations

import heapq
import time
from collections.abc import Sequence

from airflow_refresh_provider.engines.environment import Environment
from airflow_refresh_provider.engines.files.listing import FileSet, fingerprint
from airflow_refresh_provider.engines.folders import FileInfo, is_remote
from airflow_refresh_provider.errors import RefreshError
from airflow_refresh_provider.model.source import Source
from airflow_refresh_provider.stored import digest
from airflow_refresh_provider.watching.readings import MEMBERS, MOST_ARRIVALS, Arrival, Fault, Reading, Version

_REMOTE_INTERVAL = 30
_LISTING_SHARE = 0.1
_MOST_ALIASES = 100


class _Arrivals:
    def __init__(self, files: FileSet) -> None:
        self._files = files
        self._known: dict[str, FileInfo] = {}
        self._arrived: dict[str, float] = {}
        self._version: Version | None = None

    def read(self) -> Version:
        listing, options, known = self._files.list(), self._files.options, self._known
        # A known file that is being written again hasn't gone, and so doesn't arrive again.
        current = listing.settled | {
            entry.path: known[entry.path] for entry in listing.unsettled if entry.path in known
        }
        if self._version and current == known:
            return self._version
        new = [
            entry
            for path, entry in current.items()
            if path not in known or (options.overwrites and entry.identity != known[path].identity)
        ]
        now = time.time()
        self._arrived = {path: at for path, at in self._arrived.items() if path in current}
        self._arrived |= {
            entry.path: now if self._version else entry.changed + self._files.settle_time for entry in new
        }
        newest = heapq.nlargest(MOST_ARRIVALS + 1, ((at, path) for path, at in self._arrived.items()))
        arrivals = tuple(self._arrival(at, current[path]) for at, path in newest)
        token = fingerprint(current.values(), contents=options.overwrites)
        if len(current) <= MOST_ARRIVALS:
            token += MEMBERS + ",".join(sorted(arrival.mark for arrival in arrivals))
        same_as: tuple[str, ...] = ()
        if self._version and not new and not options.removals:
            same_as = tuple(dict.fromkeys((*self._version.same_as, self._version.token)))[-_MOST_ALIASES:]
        self._known = current
        self._version = Version(token, same_as, arrivals, ignores_removals=not options.removals)
        return self._version

    def _arrival(self, at: float, entry: FileInfo) -> Arrival:
        mark = digest(entry.path, self._files.options.overwrites and entry.identity, length=12)
        return Arrival(at, self._files.url(entry), mark)


class FileProbe:
    def __init__(self, environment: Environment) -> None:
        self._environment = environment
        self._followed: dict[str, _Arrivals] = {}
        self.interval: float = 1

    def read(self, sources: Sequence[Source], *, exact: bool = False) -> dict[str, Reading]:
        readings: dict[str, Reading] = {}
        started = time.monotonic()
        for source in sources:
            try:
                if source.key not in self._followed:
                    self._followed[source.key] = _Arrivals(FileSet(source, self._environment))
                readings[source.key] = self._followed[source.key].read()
            except RefreshError as error:
                readings[source.key] = Fault(str(error))
        usual = _REMOTE_INTERVAL if any(is_remote(source.location) for source in sources) else 1
        self.interval = max(usual, min((time.monotonic() - started) / _LISTING_SHARE, 300))
        return readings

    def close(self) -> None:
        self._followed.clear()
