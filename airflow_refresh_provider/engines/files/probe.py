"""Watching files by name, so that one with an old timestamp is seen like any other.

Where overwrites don't count, a local file's size is still part of the version, since lines may be appended to it. For as
long as the probe lives, it tells an append from an overwrite by the bytes at the file's old end.
"""

from __future__ import annotations

import heapq
import time
from collections.abc import Sequence
from contextlib import suppress

from msgspec.structs import replace

from airflow_refresh_provider.engines.environment import Environment, HasFileEvents
from airflow_refresh_provider.engines.files.events import FileEvents
from airflow_refresh_provider.engines.files.listing import FileSet, Listing, fingerprint
from airflow_refresh_provider.engines.folders import FileInfo, is_remote
from airflow_refresh_provider.errors import RefreshError
from airflow_refresh_provider.model.source import Source
from airflow_refresh_provider.model.urls import path_in_store
from airflow_refresh_provider.stored import digest
from airflow_refresh_provider.watching.readings import MEMBERS, MOST_ARRIVALS, SIZED, Arrival, Fault, Reading, Version

_REMOTE_INTERVAL = 30
_LISTING_SHARE = 0.1
_MOST_ALIASES = 100
_LONGEST_UNREST = 60
"""After so many seconds, a log that never rests counts as changed. A refresh reads its whole lines."""
_END_BYTES = 256


class _Arrivals:
    def __init__(self, files: FileSet, events: FileEvents | None) -> None:
        self._files, self._events = files, events
        self._known: dict[str, FileInfo] = {}
        self._arrived: dict[str, float] = {}
        self._restless_since: dict[str, float] = {}
        self._ends: dict[FileInfo, bytes] = {}
        """The last bytes of the newest files, where overwrites don't count."""
        self._minds_sizes = not files.options.overwrites and not is_remote(files.root)
        self._version: Version | None = None

    def read(self, *, exact: bool) -> Version:
        if self._events and not self._events.is_worth_listing() and self._version and not exact:
            return self._version
        version = self._listed()
        if self._events:
            self._events.note_listing()
        return version

    def _listed(self) -> Version:
        options, known, now = self._files.options, self._known, time.time()
        current = self._current(listing := self._files.list(), now)
        if self._version and current == known:
            if self._version.waiting != listing.waiting:
                self._version = replace(self._version, waiting=listing.waiting)
            return self._version
        new = [entry for path, entry in current.items() if path not in known or self._has_news(known[path], entry)]
        self._arrived = {path: at for path, at in self._arrived.items() if path in current}
        self._arrived |= {entry.path: now if self._version else self._counts_since(entry, listing) for entry in new}
        newest = heapq.nlargest(MOST_ARRIVALS + 1, ((at, path) for path, at in self._arrived.items()))
        arrivals = tuple(self._arrival(at, current[path]) for at, path in newest)
        marks = sorted(arrival.mark for arrival in arrivals)
        token = _token(fingerprint(current.values(), (lambda it: it.version) if options.overwrites else None), marks)
        same_as: tuple[str, ...] = ()
        if self._minds_sizes:
            by_names = _token(token.partition(MEMBERS)[0], [mark.partition(SIZED)[0] for mark in marks])
            token = _token(fingerprint(current.values(), lambda it: it.size), marks)
            same_as = () if self._version else (by_names,)
            entries = (current[path] for _, path in newest)
            self._ends = {it: self._ends.get(it) or self._bytes_before(it.size, it.path) for it in entries}
        if self._version and not new and not options.removals:
            same_as = tuple(dict.fromkeys((*self._version.same_as, self._version.token)))[-_MOST_ALIASES:]
        self._known = current
        self._version = Version(
            token, same_as, arrivals, ignores_removals=not options.removals, waiting=listing.waiting
        )
        return self._version

    def _counts_since(self, entry: FileInfo, listing: Listing) -> float:
        marked_at = listing.deliveries.marked_at(entry.path) if listing.deliveries else 0
        return max(entry.changed, marked_at) + self._files.settle_time

    def _current(self, listing: Listing, now: float) -> dict[str, FileInfo]:
        """A known file that is being written or delivered again hasn't gone, and so doesn't arrive again."""
        known = self._known
        restless = {entry.path: entry for entry in listing.unsettled if entry.path in known}
        self._restless_since = {path: self._restless_since.get(path, now) for path in restless}
        current = listing.settled | {path: known[path] for path in (*restless, *listing.coming_again(known))}
        for path, entry in restless.items() if self._files.options.format in ("csv", "json") else ():
            if entry.size > known[path].size and now - self._restless_since[path] > _LONGEST_UNREST:
                current[path], self._restless_since[path] = entry, now
        return current

    def _has_news(self, before: FileInfo, entry: FileInfo) -> bool:
        if self._files.options.overwrites:
            return entry.version != before.version
        if not self._minds_sizes or entry.size <= before.size:
            return False
        return self._ends.get(before, b"") in (b"", self._bytes_before(before.size, entry.path))

    def _bytes_before(self, end: int, path: str) -> bytes:
        with suppress(OSError), self._files.folder.open(path) as file:
            return file.read(end - file.seek(max(end - _END_BYTES, 0)))
        return b""

    def _arrival(self, at: float, entry: FileInfo) -> Arrival:
        mark = digest(entry.path, bool(self._files.options.overwrites) and entry.version, length=12)
        return Arrival(at, self._files.url(entry), f"{mark}{SIZED}{entry.size:x}" if self._minds_sizes else mark)


def _token(of_all: str, marks: list[str]) -> str:
    return of_all + MEMBERS + ",".join(marks) if len(marks) <= MOST_ARRIVALS else of_all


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
                    self._followed[source.key] = self._follow(source)
                readings[source.key] = self._followed[source.key].read(exact=exact)
            except RefreshError as error:
                readings[source.key] = Fault(str(error))
        usual = _REMOTE_INTERVAL if any(is_remote(source.location) for source in sources) else 1
        self.interval = max(usual, min((time.monotonic() - started) / _LISTING_SHARE, 300))
        return readings

    def _follow(self, source: Source) -> _Arrivals:
        files, stores = FileSet(source, self._environment), self._environment.stores
        queue = stores.event_queue(files.root) if isinstance(stores, HasFileEvents) and is_remote(files.root) else None
        return _Arrivals(files, queue and FileEvents(queue, path_in_store(files.root).rstrip("/")))

    def close(self) -> None:
        self._followed.clear()
