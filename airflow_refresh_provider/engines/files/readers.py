"""Files as a source: as they stand for a view or a lookup, and each one once for a stream."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

from airflow_refresh_provider.engines.duckdb.duck import Duck
from airflow_refresh_provider.engines.environment import Environment
from airflow_refresh_provider.engines.files.ledger import Intake, Ledger, Types
from airflow_refresh_provider.engines.files.listing import FileSet, fingerprint, names_file
from airflow_refresh_provider.engines.files.parsers.batches import BadFile
from airflow_refresh_provider.engines.files.recognition import Recognizer
from airflow_refresh_provider.engines.folders import FileInfo
from airflow_refresh_provider.engines.protocols import Change, ChangeKind, Name, Obstacle, Since
from airflow_refresh_provider.errors import Conflict, HistoryLost, NoFilesYet, SourceError, skip_remedy
from airflow_refresh_provider.model.checkouts import is_checked_out
from airflow_refresh_provider.model.pipeline import MovedSource
from airflow_refresh_provider.model.source import Source
from airflow_refresh_provider.stored import digest

_MOST_WARNINGS = 10
_SAMPLED_FILES = 100


class FileSnapshot:
    """``stored`` reads what was kept beside the target's checkpoint."""

    def __init__(
        self,
        duck: Duck,
        source: Source,
        environment: Environment,
        stored: Callable[[str], bytes | None],
        warnings: list[str],
        is_for_spark: bool,
    ) -> None:
        self.source, self.stored, self.warnings, self.files = source, stored, warnings, FileSet(source, environment)
        self._duck, self._is_for_spark = duck, is_for_spark
        listing = self.files.list()
        if any(entry.size for entry in listing.unsettled):  # Likely whole already, and a moment's wait shows it.
            time.sleep(self.files.settle_time)
            listing = self.files.list()
        self.entries, self._unsettled = sorted(listing.settled.values()), listing.unsettled
        self.rescued = 0
        self.keeps_types = False
        """Whether a type that was inferred before still holds, so that a value that stays the same is read the same."""
        self._is_first_load = False
        self._loaded: tuple[Name, Types] | None = None

    def recognizes(self, position: str) -> bool:
        return False

    @cached_property
    def _standing(self) -> list[FileInfo]:
        """A new file waits until it is whole. One whose rows are in the result already must not drop out meanwhile."""
        horizon = time.time() - self.files.settle_time
        written = [entry for entry in self._unsettled if entry.size or entry.changed > horizon]
        known = self._stored().files if written else {}
        growing = []
        for entry in written:
            # A lookup keeps no list of its files, and nor did format 1.
            if entry.path not in known and (known or self._is_first_load):
                continue
            is_lines = self.files.options.format != "parquet" and not entry.path.lower().endswith(".gz")
            if is_lines and entry.size >= int(known.get(entry.path, "0").partition(":")[0]):
                growing.append(entry._replace(identity=f"{entry.identity}+", is_growing=True))
            elif entry.path in known:
                raise Conflict(f"{self.files.url(entry)} is being written again.")
        return sorted([*self.entries, *growing])

    def compare(self, since: Since) -> Change:
        self._is_first_load = since.first is None
        if is_checked_out(self.files.root, self.source.base):
            version = self.files.content_version(self._standing)
        else:
            version = fingerprint(self._standing, contents=True)
        kind: ChangeKind = "none" if version == since.first else "rewritten"
        return Change(kind, version, "has other files", Obstacle("is a set of files"))

    def rows(self) -> Name:
        # Once the last file has gone, only the columns that it had make an empty result possible.
        self._loaded = self._loaded or self.load(
            self._standing, {} if self._standing and not self.keeps_types else self._stored().types
        )
        return self._loaded[0]

    def ledgers_to_store(self) -> dict[str, bytes]:
        types = self._loaded[1] if self._loaded else self._stored().types
        if self._loaded:
            self.check_unchanged(self.entries)
        files = {entry.path: entry.identity for entry in self._standing}
        return {
            _ledger_name("files", self.source.portable_key): Ledger([Intake("", "", files=files, types=types)]).pack()
        }

    def load(self, entries: list[FileInfo], known_types: Types) -> tuple[Name, Types]:
        # Slow to import, and most refreshes read no files.
        from airflow_refresh_provider.engines.files.parsers.rows import Loader

        loader = partial(Loader, self._duck, self.files, entries, known_types)
        may_stay = self._is_for_spark and self.files.options.format == "parquet"
        # A loader that gives up has learnt types from the footers, so the rows are loaded by a new one.
        rows = (loader().leave_in_place() if may_stay else None) or loader().load()
        if not rows.types:
            raise NoFilesYet(f"{self.files.name} has no files with columns yet. Add one, or give read_files a schema.")
        self.warnings += rows.warnings
        self.rescued += rows.rescued
        return (rows.view,), rows.types

    def no_rows_like(self, view: Name) -> Name:
        self.rescued, empty = 0, self._duck.view(f"FROM {view[0]} LIMIT 0")
        self._duck.hidden_columns[empty] = self._duck.hidden_columns[view[0]]
        return (empty,)

    def check_unchanged(self, entries: list[FileInfo]) -> None:
        if self.files.folder.filesystem is not None:  # An object is read whole or not at all.
            return
        for entry in entries:
            if (now := self.files.folder.entry(entry.path)) and now.identity != entry.identity:
                raise Conflict(f"{self.files.url(entry)} changed while it was read.")

    def _stored(self) -> Intake:
        for key in (self.source.portable_key, self.source.key):
            if packed := self.stored(_ledger_name("files", key)):
                return Ledger.unpack(packed).intakes[0]
        return Intake("", "")


def _ledger_name(prefix: str, key: str) -> str:
    return f"{prefix}-{digest(key, length=8)}.json.z"


@dataclass
class _NewFiles:
    """The files that one refresh ingests, and the ledger as it will be once they are."""

    snapshot: FileSnapshot
    entries: list[FileInfo]
    ledger: Ledger
    is_first_load: bool
    name: Name | None = None

    def rows(self) -> Name:
        self.name = self.name or self._load()
        return self.name

    def _load(self) -> Name:
        snapshot, here = self.snapshot, self.ledger.intakes[0]
        is_left_out = self.is_first_load and not snapshot.files.options.includes_existing
        # Where their rows aren't wanted, the latest files still show the columns.
        entries = sorted(self.entries, key=lambda it: it.changed)[-_SAMPLED_FILES:] if is_left_out else self.entries
        try:
            name, here.types = snapshot.load(entries, here.types)
        except BadFile as error:
            raise SourceError(f"{error} {skip_remedy(error.entry.path.replace(',', '?'), 'the file')}") from None
        except NoFilesYet as error:
            if is_left_out:  # The first file to come would be taken for one that was there before.
                raise SourceError(f"{error} includeExistingFiles => false needs one or the other.") from None
            raise
        if not is_left_out:
            return name
        snapshot.warnings.append(f"includeExistingFiles is false, so {len(self.entries):,} files are passed over.")
        return snapshot.no_rows_like(name)


class FileStream:
    """Its position is the name of its ledger. In format 1 the source's path follows, after a colon."""

    def __init__(self, snapshot: FileSnapshot, choice: MovedSource | None) -> None:
        self._snapshot, self._choice = snapshot, choice
        self._ledger_name = ""
        self._new: _NewFiles | None = None

    def recognizes(self, position: str) -> bool:
        """Any ledger may list some of this source's files."""
        return position.startswith(("ledger-", "files-"))

    def compare(self, since: Since) -> Change:
        snapshot = self._snapshot
        self._ledger_name = _ledger_name("ledger", since.flow + snapshot.source.portable_key)
        recognizer = Recognizer(snapshot.files, snapshot.source.base, snapshot.entries, self._choice)
        try:
            recognizer.recall(self._intakes(since.own), self._intakes(since.shared))
        except HistoryLost as error:
            return Change("lost", None, str(error), self.rows)
        here = recognizer.here
        entries = [entry for entry in snapshot.entries if self._is_new(here, entry)]
        # They stay out of the ledger, so they are read once the property no longer names them.
        skipped = [entry for entry in entries if any(names_file(it, snapshot.files.url(entry)) for it in since.skip)]
        entries = [entry for entry in entries if entry not in skipped]
        # Files that were listed in format 1, or under an absolute path, get their hashes now.
        unhashed = [it for it in snapshot.entries if here.files.get(it.path) == it.identity] if here.base else []
        for entry in entries + unhashed:
            here.stamp(snapshot.files, entry)
        self._new = _NewFiles(snapshot, entries, Ledger([here, *recognizer.elsewhere]), since.first is None)
        # The user's choice is stored at once, so that they can take the property away again.
        is_quiet = since.first is not None and not entries and not recognizer.used_the_choice
        reason = f"has {len(entries)} new file{'s' * (len(entries) != 1)}"
        kind: ChangeKind = "none" if is_quiet else "appended"
        return Change(kind, self._ledger_name, reason, self._new.rows, tuple(entry.path for entry in skipped))

    def rows(self) -> Name:
        is_all = self._new and (self._new.is_first_load or len(self._new.entries) == len(self._snapshot.entries))
        return self._new.rows() if self._new and is_all else self._snapshot.rows()

    def ledgers_to_store(self) -> dict[str, bytes]:
        if self._new is None:
            return {}
        self._snapshot.check_unchanged(self._new.entries)
        return {self._ledger_name: self._new.ledger.pack()}

    def _intakes(self, positions: Sequence[str]) -> list[Intake]:
        intakes = []
        for position in positions:
            name, _, source = position.partition(":")
            if (packed := self._snapshot.stored(name)) is None:
                raise HistoryLost("lost its list of ingested files")
            intakes += Ledger.unpack(packed, source).intakes
        return intakes

    def _is_new(self, here: Intake, entry: FileInfo) -> bool:
        files, warnings, stamp = self._snapshot.files, self._snapshot.warnings, here.files.get(entry.path)
        if stamp is None:
            return True
        if stamp == entry.identity or stamp.partition("#")[0] == entry.identity:
            return False
        if files.options.overwrites:
            return not here.holds(entry.path, files, entry)
        if stamp.partition(":")[0] != str(entry.size) and len(warnings) < _MOST_WARNINGS:
            warnings.append(
                f"{files.url(entry)} changed size after it was ingested, which is ignored without allowOverwrites."
            )
        return False
