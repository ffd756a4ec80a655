"""Files as a source: as they stand for a view or a lookup, and each one once for a stream."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial

from airflow_refresh_provider.engines.duckdb.duck import Duck
from airflow_refresh_provider.engines.environment import Environment
from airflow_refresh_provider.engines.files.ledger import LEDGER_ENDING, Intake, Ledger, Types, ledger_name
from airflow_refresh_provider.engines.files.listing import FileSet, fingerprint, names_file
from airflow_refresh_provider.engines.files.parsers.batches import BadFile
from airflow_refresh_provider.engines.files.recognition import Recognizer
from airflow_refresh_provider.engines.folders import FileInfo
from airflow_refresh_provider.engines.protocols import Change, ChangeKind, Name, Obstacle, Since
from airflow_refresh_provider.engines.sources import SourceKind, SourceNotes
from airflow_refresh_provider.errors import Conflict, HistoryLost, NoFilesYet, SourceError, skip_remedy
from airflow_refresh_provider.model.checkouts import is_checked_out
from airflow_refresh_provider.model.pipeline import MovedSource, Pipeline
from airflow_refresh_provider.model.source import Source

_MOST_WARNINGS = 10
_SAMPLED_FILES = 100


@dataclass
class FileSources(SourceKind):
    """The file sources of one refresh. An ad hoc query has no pipeline and no notes."""

    duck: Duck
    environment: Environment
    warnings: list[str]
    pipeline: Pipeline | None = None
    notes: SourceNotes | None = None
    leaves_parquet_in_place: bool = False
    """Whether the compute isn't on the worker, and had better read Parquet files by itself."""

    def __post_init__(self) -> None:
        self._listed: dict[Source, ListedFiles] = {}
        self._readers: list[FileStream | ListedFiles] = []

    def takes(self, source: Source) -> bool:
        return source.files is not None

    def _list(self, source: Source) -> ListedFiles:
        if source not in self._listed:
            self._listed[source] = ListedFiles(source, self)
        return self._listed[source]

    def rows(self, source: Source) -> Name:
        return self._list(source).rows()

    def reader(self, source: Source) -> FileStream | ListedFiles:
        listed, pipeline = self._list(source), self.pipeline
        if pipeline and source in pipeline.streams:
            self._readers.append(FileStream(listed, pipeline.options.moved_source))
        else:
            listed.keeps_types = bool(pipeline and pipeline.cdc)
            self._readers.append(listed)
        return self._readers[-1]

    def rescued(self) -> dict[str, int]:
        counts = Counter[str]()
        for source, listed in self._listed.items():
            if source.files and source.files.rescued_column:
                counts[source.files.rescued_column] += listed.rescued
        return dict(counts)

    def before_commit(self, notes: SourceNotes) -> None:
        ledgers = {name: data for reader in self._readers for name, data in reader.ledgers_to_store().items()}
        for name, data in ledgers.items():
            notes.keep_ledger(name, data)


class ListedFiles:
    """A source's files as one refresh has listed them, and their reader for a view or a lookup."""

    def __init__(self, source: Source, sources: FileSources) -> None:
        self.source, self.warnings, self.files = source, sources.warnings, FileSet(source, sources.environment)
        self._duck, self._notes, self._may_stay_in_place = sources.duck, sources.notes, sources.leaves_parquet_in_place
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
        """The files to read. A new one waits until it is whole, but one whose rows are in the result must not drop out meanwhile."""
        horizon = time.time() - self.files.settle_time
        written = [entry for entry in self._unsettled if entry.size or entry.changed > horizon]
        known = self._stored().files if written else {}
        growing = []
        for entry in written:
            # With no list of earlier files, as for a lookup, any file may be in the result already.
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
            ledger_name("files", self.source.portable_key): Ledger([Intake("", "", files=files, types=types)]).pack()
        }

    def load(self, entries: list[FileInfo], known_types: Types) -> tuple[Name, Types]:
        # Slow to import, and most refreshes read no files.
        from airflow_refresh_provider.engines.files.parsers.rows import Loader

        loader = partial(Loader, self._duck, self.files, entries, known_types)
        may_stay = self._may_stay_in_place and self.files.options.format == "parquet"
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

    def stored_ledger(self, position: str) -> Ledger | None:
        return Ledger.open(self._notes, position, self.source) if self._notes else None

    def _stored(self) -> Intake:
        ledger = self.stored_ledger(ledger_name("files", self.source.portable_key))
        return ledger.intakes[0] if ledger else Intake("", "")


@dataclass
class _NewFiles:
    """The files that one refresh ingests, and the ledger as it will be once they are."""

    listed: ListedFiles
    entries: list[FileInfo]
    ledger: Ledger
    is_first_load: bool
    name: Name | None = None

    def rows(self) -> Name:
        self.name = self.name or self._load()
        return self.name

    def _load(self) -> Name:
        listed, here = self.listed, self.ledger.intakes[0]
        is_left_out = self.is_first_load and not listed.files.options.includes_existing
        # Where their rows aren't wanted, the latest files still show the columns.
        entries = sorted(self.entries, key=lambda it: it.changed)[-_SAMPLED_FILES:] if is_left_out else self.entries
        try:
            name, here.types = listed.load(entries, here.types)
        except BadFile as error:
            raise SourceError(f"{error} {skip_remedy(error.entry.path.replace(',', '?'), 'the file')}") from None
        except NoFilesYet as error:
            if is_left_out:  # The first file to come would be taken for one that was there before.
                raise SourceError(f"{error} includeExistingFiles => false needs one or the other.") from None
            raise
        if not is_left_out:
            return name
        listed.warnings.append(f"includeExistingFiles is false, so {len(self.entries):,} files are passed over.")
        return listed.no_rows_like(name)


class FileStream:
    """A reader that gives each file once. Its position is the name of its ledger."""

    def __init__(self, listed: ListedFiles, choice: MovedSource | None) -> None:
        self._listed, self._choice = listed, choice
        self._ledger_name = ""
        self._new: _NewFiles | None = None

    def recognizes(self, position: str) -> bool:
        """Any ledger may list some of this source's files."""
        return LEDGER_ENDING in position

    def compare(self, since: Since) -> Change:
        listed = self._listed
        self._ledger_name = ledger_name("ledger", since.flow + listed.source.portable_key)
        recognizer = Recognizer(listed.files, listed.source.base, listed.entries, self._choice)
        try:
            recognizer.recall(self._intakes(since.own), self._intakes(since.shared))
        except HistoryLost as error:
            return Change("lost", None, str(error), self.rows)
        here = recognizer.here
        entries = [entry for entry in listed.entries if self._is_new(here, entry)]
        # They stay out of the ledger, so they are read once the property no longer names them.
        skipped = [entry for entry in entries if any(names_file(it, listed.files.url(entry)) for it in since.skip)]
        entries = [entry for entry in entries if entry not in skipped]
        # Files that were listed without hashes, as under an absolute path, get them now.
        unhashed = [it for it in listed.entries if here.files.get(it.path) == it.identity] if here.base else []
        for entry in entries + unhashed:
            here.stamp(listed.files, entry)
        self._new = _NewFiles(listed, entries, Ledger([here, *recognizer.elsewhere]), since.first is None)
        # The user's choice is stored at once, so that they can take the property away again.
        is_quiet = since.first is not None and not entries and not recognizer.used_the_choice
        reason = f"has {len(entries)} new file{'s' * (len(entries) != 1)}"
        kind: ChangeKind = "none" if is_quiet else "appended"
        return Change(kind, self._ledger_name, reason, self._new.rows, tuple(entry.path for entry in skipped))

    def rows(self) -> Name:
        is_all = self._new and (self._new.is_first_load or len(self._new.entries) == len(self._listed.entries))
        return self._new.rows() if self._new and is_all else self._listed.rows()

    def ledgers_to_store(self) -> dict[str, bytes]:
        if self._new is None:
            return {}
        self._listed.check_unchanged(self._new.entries)
        return {self._ledger_name: self._new.ledger.pack()}

    def _intakes(self, positions: Sequence[str]) -> list[Intake]:
        intakes = []
        for position in positions:
            if (ledger := self._listed.stored_ledger(position)) is None:
                raise HistoryLost("lost its list of ingested files")
            intakes += ledger.intakes
        return intakes

    def _is_new(self, here: Intake, entry: FileInfo) -> bool:
        files, warnings, stamp = self._listed.files, self._listed.warnings, here.files.get(entry.path)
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
