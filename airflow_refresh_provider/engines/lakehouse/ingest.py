"""Files as a source of one refresh. The list of those ingested is committed with their rows."""

from __future__ import annotations

import time
import zlib
from collections.abc import Callable

import msgspec

from airflow_refresh_provider.engines.base import Change, Environment
from airflow_refresh_provider.engines.files.listing import FileSet, fingerprint
from airflow_refresh_provider.engines.folders import FileInfo
from airflow_refresh_provider.engines.lakehouse.duck import Duck
from airflow_refresh_provider.engines.lakehouse.file_rows import FileRows, Types
from airflow_refresh_provider.errors import Conflict, NoFilesYet
from airflow_refresh_provider.model.source import Source
from airflow_refresh_provider.stored import digest


class Ledger(msgspec.Struct):
    files: dict[str, str] = {}
    """The identity of each ingested file. One that is removed stays listed, so that it isn't read twice."""
    types: Types = {}


class Ingest:
    def __init__(
        self, source: Source, environment: Environment, stored: Callable[[str], bytes | None], warnings: list[str]
    ) -> None:
        self._files = FileSet(source, environment)
        self._read_stored = stored
        self.ledger_name = f"files-{digest(source.key, length=8)}.json.z"
        self._ledger, self._warnings = Ledger(), warnings
        self._relation: str | None = None
        listing = self._files.list()
        if any(entry.size for entry in listing.unsettled):  # Likely whole already, and a moment's wait shows it.
            time.sleep(self._files.settle_time)
            listing = self._files.list()
        self._entries = sorted(listing.settled.values())

    def change(self, since: str | None, *, stream: bool) -> Change:
        if stream and since is not None:  # A stream keeps its list when its pattern or options are edited.
            self.ledger_name = since.partition(":")[0]
        data = self._read_stored(self.ledger_name)
        stored = msgspec.json.decode(zlib.decompress(data), type=Ledger) if data else None
        if not stream:
            version = fingerprint(self._entries, contents=True)
            if stored and not self._entries:
                self._ledger.types = stored.types
            return Change("none" if version == since else "rewritten", version, "has other files", "is a set of files")
        if since is not None and stored is None:
            return Change("lost", since, "lost its list of ingested files")
        if since is not None and stored:
            self._ledger = stored
        self._entries = [entry for entry in self._entries if self._is_new(entry)]
        self._ledger.files |= {entry.path: entry.identity for entry in self._entries}
        if since is not None and not self._entries:
            return Change("none", since)
        count = len(self._entries)
        return Change(
            "appended",
            f"{self.ledger_name}:{digest(since, fingerprint(self._entries, contents=True))}",
            f"has {count} new file{'s' * (count != 1)}",
        )

    def _is_new(self, entry: FileInfo) -> bool:
        known = self._ledger.files.get(entry.path)
        if known is None or (known != entry.identity and self._files.options.overwrites):
            return True
        if known.partition(":")[0] != str(entry.size) and len(self._warnings) < 10:
            url = self._files.url(entry)
            self._warnings.append(
                f"{url} changed size after it was ingested, which is ignored without allowOverwrites."
            )
        return False

    def relation(self, duck: Duck) -> str:
        if self._relation is None:
            rows = FileRows(duck, self._files, self._entries, self._ledger.types, self._warnings)
            self._relation = rows.load()
            if not rows.types:
                raise NoFilesYet(
                    f"{self._files.name} has no files with columns yet. Add one, or give read_files a schema."
                )
            self._ledger.types = rows.types
        return self._relation

    def ledger(self) -> bytes | None:
        """What to commit, if the files were read."""
        if self._relation is None:
            return None
        for entry in self._entries if self._files.folder.filesystem is None else ():
            if (now := self._files.folder.entry(entry.path)) and now.identity != entry.identity:
                raise Conflict(f"{self._files.url(entry)} changed while it was read.")
        return zlib.compress(msgspec.json.encode(self._ledger), 1)
