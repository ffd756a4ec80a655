"""Files as a source: as they stand for a view or a lookup, and each row once for a stream."""

from __future__ import annotations

import time
from collections import Counter
from dataclasses import dataclass
from functools import cached_property, partial

from airflow_refresh_provider.definitions.file_sources import compression_of
from airflow_refresh_provider.engines.abilities import lost_by
from airflow_refresh_provider.engines.duckdb.duck import Duck
from airflow_refresh_provider.engines.environment import Environment
from airflow_refresh_provider.engines.files.ledger import LEDGER_ENDING, Intake, Ledger, Types, ledger_name
from airflow_refresh_provider.engines.files.listing import FileSet, fingerprint
from airflow_refresh_provider.engines.files.losses import lost_files
from airflow_refresh_provider.engines.files.parsers.table_folders import refuse_table_folders
from airflow_refresh_provider.engines.files.stream import FileStream
from airflow_refresh_provider.engines.folders import FileInfo
from airflow_refresh_provider.engines.protocols import Change, ChangeKind, Name, Obstacle, Since
from airflow_refresh_provider.engines.sources import SourceKind, SourceNotes
from airflow_refresh_provider.errors import Conflict, NoFilesYet, NotReady
from airflow_refresh_provider.model.checkouts import is_checked_out
from airflow_refresh_provider.model.pipeline import Pipeline
from airflow_refresh_provider.model.source import Source

_FROM_FOLDERS = "TEXT"
"""A spelling of VARCHAR that marks, in the ledger of a ``REPLACE WHERE``, a column that only folders have given."""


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
        # A lookup has no position to name its list of files, and the list must outlast a refresh that doesn't read it.
        looked_up = self.pipeline.query.read_whole if self.pipeline and not self.pipeline.follows_all_changes else ()
        names = [ledger_name("files", it.portable_key) for it in looked_up if it.files and it.files.marker]
        self._carried = {name: data for name in names if self.notes and (data := self.notes.ledger(name))}

    def takes(self, source: Source) -> bool:
        return source.files is not None

    def _list(self, source: Source) -> ListedFiles:
        if source not in self._listed:
            self._listed[source] = ListedFiles(source, self)
        return self._listed[source]

    def rows(self, source: Source) -> Name:
        listed = self._list(source)
        if (
            listed.files.options.marker and listed not in self._readers
        ):  # Its list tells a re-delivery from a first one.
            self._readers.append(listed)
        return listed.all_rows()

    def reader(self, source: Source) -> FileStream | ListedFiles:
        listed, pipeline = self._list(source), self.pipeline
        if pipeline and source in pipeline.streams:
            self._readers.append(FileStream(listed, pipeline, self.duck))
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
        for name, data in (self._carried | ledgers).items():
            notes.keep_ledger(name, data)


class ListedFiles:
    """A source's files as one refresh has listed them, and their reader for a view or a lookup."""

    def __init__(self, source: Source, sources: FileSources) -> None:
        self.source, self.warnings, self.files = source, sources.warnings, FileSet(source, sources.environment)
        self._duck, self._notes, self._may_stay_in_place = sources.duck, sources.notes, sources.leaves_parquet_in_place
        self._pipeline, self._stores = sources.pipeline, sources.environment.stores
        listing = self.files.list()
        is_settling = any(it.size for it in listing.unsettled) or (
            listing.deliveries and listing.deliveries.is_settling
        )
        if is_settling:  # Likely whole already, and a moment's wait shows it.
            time.sleep(self.files.settle_time)
            listing = self.files.list()
        self.entries, self.unsettled = sorted(listing.settled.values()), listing.unsettled
        self.listing, self.rescued = listing, 0
        self.keeps_types = bool(self._pipeline and self._pipeline.flow_kind == "snapshot")
        """Whether a type that was inferred before still holds, so that a value that stays the same is read the same."""
        self._is_first_load = False
        self._loaded: tuple[Name, Types] | None = None
        self._is_pruned, self._from_folders = False, frozenset[str]()

    def recognizes(self, position: str) -> bool:
        return False

    def lost_since(self, position: str) -> str | None:
        if LEDGER_ENDING not in position:
            return lost_by(self.compare(Since((position,))))
        ledger = self.stored_ledger(position)
        if ledger and self.listing.coming_again(ledger.intakes[0].files):
            return f"has files that were read and don't count now, since {self.listing.waiting}"
        return lost_files(ledger, self.files, self.source.base, self.entries)

    @cached_property
    def _standing(self) -> list[FileInfo]:
        """The files to read. A new one waits until it is whole, but one whose rows are in the result must not drop out meanwhile."""
        if self.listing.deliveries and self.listing.coming_again(self._stored().files):
            raise NotReady(f"{self.files.name} is being delivered again: {self.listing.waiting}")
        horizon = time.time() - self.files.settle_time
        written = [entry for entry in self.unsettled if entry.size or entry.changed > horizon]
        known = self._stored().files if written else {}
        growing = []
        for entry in written:
            # With no list of earlier files, as for a lookup, any file may be in the result already.
            if entry.path not in known and (known or self._is_first_load):
                continue
            is_lines = self.files.options.format != "parquet" and not compression_of(entry.path)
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
            version = fingerprint(self._standing, lambda entry: entry.version)
        kind: ChangeKind = "none" if version == since.first else "rewritten"
        return Change(kind, version, "has other files", Obstacle("is a set of files"), waiting=self.listing.waiting)

    def rows(self) -> Name:
        """Name the rows that the pipeline's flow needs, which under ``REPLACE WHERE`` may be those of some files."""
        if not self._loaded and self._pipeline and self._pipeline.main_flow.where:
            self._load_matching(self._pipeline)
        return self._loaded[0] if self._loaded else self.all_rows()

    def all_rows(self) -> Name:
        if self._is_pruned or not self._loaded:
            # Once the last file has gone, only the columns that it had make an empty result possible.
            keeps_types = self.keeps_types or (self._is_replacing and not self._is_first_load)
            known = {} if self._standing and not keeps_types else self._known_types()
            self._loaded, self._is_pruned = self.load(self._standing, known), False
        return self._loaded[0]

    @property
    def _is_replacing(self) -> bool:
        return bool(self._pipeline and self._pipeline.main_flow.where)

    def _known_types(self) -> Types:
        """Return the types that an earlier refresh found. A column of folders is known only while no folder gives it."""
        types = self._stored().types
        return {name: type_ for name, type_ in types.items() if type_ != _FROM_FOLDERS or not self._standing}

    def _load_matching(self, pipeline: Pipeline) -> None:
        """Load only the files that may have matching rows, once an earlier refresh has learnt the columns of all."""
        from airflow_refresh_provider.engines.files.parsers.rows import Loader
        from airflow_refresh_provider.engines.files.pruning import urls_that_may_match

        if not (self._standing and (known := self._known_types())):
            return
        unread = Loader(self._duck, self.files, self._standing, known)
        by_file, from_folders = self._duck.view(unread.by_file()), unread.folder_columns
        if (urls := urls_that_may_match(pipeline, self.source, self._duck, by_file, from_folders)) is not None:
            # With no file at all, the folders' columns would be missing.
            loaded = self.load(
                [it for it in self._standing if self.files.url(it) in urls] or self._standing[-1:], known
            )
            if self._from_folders == from_folders:  # Else a file has such a column itself, and that value counts.
                self._loaded, self._is_pruned = loaded, True

    def ledgers_to_store(self) -> dict[str, bytes]:
        types = self._loaded[1] if self._loaded else self._stored().types
        if self._is_replacing:
            types = {name: _FROM_FOLDERS if name in self._from_folders else type_ for name, type_ in types.items()}
        if self._loaded:
            self.check_unchanged(self.entries)
        files = {entry.path: entry.identity for entry in self._standing}
        return {
            ledger_name("files", self.source.portable_key): Ledger([Intake("", "", files=files, types=types)]).pack()
        }

    def load(self, entries: list[FileInfo], known_types: Types) -> tuple[Name, Types]:
        # Slow to import, and most refreshes read no files.
        from airflow_refresh_provider.engines.files.parsers.declared import declared_types
        from airflow_refresh_provider.engines.files.parsers.rows import Loader

        refuse_table_folders(self.source, self.files, entries, self._stores)
        declared = declared_types(self._pipeline, self.source)
        loader = partial(Loader, self._duck, self.files, entries, known_types, declared)
        may_stay = self._may_stay_in_place and self.files.options.format == "parquet"
        # A loader that gives up has learnt types from the footers, so the rows are loaded by a new one.
        rows = (loader().leave_in_place() if may_stay else None) or loader().load()
        if not rows.types and self.listing.waiting:
            raise NoFilesYet(f"{self.files.name} has no files that are ready: {self.listing.waiting}.")
        if not rows.types:
            raise NoFilesYet(f"{self.files.name} has no files with columns yet. Add one, or give read_files a schema.")
        self.warnings += rows.warnings
        self.rescued, self._from_folders = self.rescued + rows.rescued, rows.from_folders
        return (rows.view,), rows.types

    def no_rows_like(self, view: Name) -> Name:
        self.rescued, empty = 0, self._duck.view(f"FROM {view[0]} LIMIT 0")
        self._duck.hidden_columns[empty] = self._duck.hidden_columns[view[0]]
        return (empty,)

    def check_unchanged(self, entries: list[FileInfo]) -> None:
        if self.files.folder.filesystem is not None:  # An object is read whole or not at all.
            return
        for entry in entries:
            if (now := self.files.folder.entry(entry.path)) and now.version != entry.version:
                raise Conflict(f"{self.files.url(entry)} changed while it was read.")

    def stored_ledger(self, position: str) -> Ledger | None:
        return Ledger.open(self._notes, position, self.source) if self._notes else None

    def _stored(self) -> Intake:
        ledger = self.stored_ledger(ledger_name("files", self.source.portable_key))
        return ledger.intakes[0] if ledger else Intake("", "")
