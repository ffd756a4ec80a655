"""The reader that gives each row of some files once. Its position is the name of its ledger."""

from __future__ import annotations

import copy
import shutil
from collections.abc import Sequence
from contextlib import suppress
from itertools import accumulate
from typing import TYPE_CHECKING

from airflow_refresh_provider.engines.duckdb.duck import Duck
from airflow_refresh_provider.engines.files.contents import Content, scan, whole_lines_of, without_compression
from airflow_refresh_provider.engines.files.deliveries import delivery_marks
from airflow_refresh_provider.engines.files.ledger import LEDGER_ENDING, Intake, Ledger, ledger_name
from airflow_refresh_provider.engines.files.listing import names_file
from airflow_refresh_provider.engines.files.parsers.batches import BadFile
from airflow_refresh_provider.engines.files.parsers.opening import open_bytes
from airflow_refresh_provider.engines.files.recognition import Recognizer
from airflow_refresh_provider.engines.files.unread import UnreadFiles
from airflow_refresh_provider.engines.folders import FileInfo, is_remote
from airflow_refresh_provider.engines.protocols import Change, Name, Since
from airflow_refresh_provider.errors import (
    Conflict,
    HistoryLost,
    NoFilesYet,
    RefreshError,
    SourceError,
    moved_source_line,
    skip_remedy,
)
from airflow_refresh_provider.model.pipeline import Pipeline

if TYPE_CHECKING:
    from airflow_refresh_provider.engines.files.readers import ListedFiles

_LATEST_FILES, _LATEST_BYTES = 100, 2**30
_LONGEST_WITHOUT_ROWS = 2**16


class FileStream:
    def __init__(self, listed: ListedFiles, pipeline: Pipeline, duck: Duck) -> None:
        self._pipeline, self._flow = pipeline, ""
        self._listed, self._files, self._options, self._duck = listed, listed.files, pipeline.options, duck
        self._ledger_name, self._ledger = "", Ledger([])
        """The ledger as it will be once the unread rows are ingested."""
        self._unread: list[FileInfo] = []
        self._left_out: list[FileInfo] = []
        self._is_first_load = self._leaves_out_all = False
        self._loaded: Name | None = None
        self._with_rows: dict[Content, bool] = {}

    def recognizes(self, position: str) -> bool:
        """Whether a ledger has a file at a path that this source stands for."""
        ledger = self._listed.stored_ledger(position) if LEDGER_ENDING in position else None
        recognizer = Recognizer(self._files, self._listed.source.base, [], None)
        recognizer.recall(ledger.intakes if ledger else [], ())
        return any(map(self._files.picks, recognizer.here.files))

    def lost_since(self, position: str) -> str | None:
        return self._listed.lost_since(position)

    def compare(self, since: Since) -> Change:
        listed, files, self._flow = self._listed, self._files, since.flow
        since = self._after_whole_reads(since)
        self._ledger_name = ledger_name("ledger", since.flow + listed.source.portable_key)
        self._is_first_load = since.is_copy or not since.own
        self._leaves_out_all = since.is_copy or (self._is_first_load and not files.options.includes_existing)
        recognizer = Recognizer(files, listed.source.base, listed.entries, self._options.moved_source)
        try:
            recognizer.recall(self._intakes(() if since.is_copy else since.own), self._intakes(since.shared))
            here, self._ledger = recognizer.here, Ledger([recognizer.here, *recognizer.elsewhere])
            changed = self._changed(here)
            # They stay out of the ledger, so they are read once the property no longer names them.
            skipped = {it.path: it for it in changed if any(names_file(mark, files.url(it)) for mark in since.skip)}
            has_noted, passed_over = self._find_unread([it for it in changed if it.path not in skipped])
        except HistoryLost as error:
            return Change("lost", None, str(error), listed.rows)
        except BadFile as error:
            raise _with_remedy(error) from None
        # What was learnt is stored at once, so that no file is scanned twice, and the user can take an answer away again.
        is_quiet = not (self._is_first_load or self._unread or has_noted or recognizer.used_the_choice)
        change = Change("none" if is_quiet else "appended", self._ledger_name, self._reason(), self._new_rows)
        if passed_over:
            more = f" and {len(passed_over) - 1:,} more" * (len(passed_over) > 1)
            change = change._replace(passed_over=f"the new version of {passed_over[0]}{more}, as allowOverwrites says")
        return change._replace(skipped=tuple(skipped), waiting=listed.listing.waiting)

    def _after_whole_reads(self, since: Since) -> Since:
        """Take the user's word on files that a table has read whole, which leaves no list of what was ingested."""
        own, shared = (tuple(it for it in positions if LEDGER_ENDING in it) for positions in (since.own, since.shared))
        if own or (own, shared) == (since.own, since.shared):
            return since._replace(own=own, shared=shared)
        if self._options.moved_source is None:
            raise SourceError(
                f"{self._pipeline.name} has read files whole, as under REPLACE WHERE, and now streams "
                f"{self._files.name}, which may bring the same rows again. To pass over all files that are there at the "
                f"next refresh, add the table property {moved_source_line('same')}. To read them all, add "
                f"{moved_source_line('new')}."
            )
        return since._replace(own=own, shared=shared, is_copy=self._options.moved_source == "same")

    def _intakes(self, positions: Sequence[str]) -> list[Intake]:
        intakes = []
        for position in positions:
            if (ledger := self._listed.stored_ledger(position)) is None:
                raise HistoryLost("lost its list of ingested files")
            intakes += ledger.intakes
        return intakes

    def _changed(self, here: Intake) -> list[FileInfo]:
        """A new file waits until it rests. A known one may be a log that never does, so its whole lines are read."""
        known = (it for it in self._listed.unsettled if it.path in here.files or it.path in here.vacated)
        growing = filter(None, (whole_lines_of(self._files, it) for it in known if not here.is_current(it)))
        return [*(entry for entry in self._listed.entries if not here.is_current(entry)), *growing]

    def _find_unread(self, changed: list[FileInfo]) -> tuple[bool, list[str]]:
        """Return whether the ledger has gained anything worth a commit, and the overwritten files that are passed over."""
        files, (here, *elsewhere) = self._files, self._ledger.intakes
        if self._leaves_out_all:
            here.files |= {entry.path: entry.identity for entry in changed}
            self._left_out, changed = changed, []
        marked = {it for it in changed if it.path in here.files and here.is_as_marked(it.path, files, it)}
        changed = [self._downloaded(entry) for entry in changed if entry not in marked]
        has_hashed = False
        for entry in [*marked, *self._worth_hashing(here, changed)]:
            with suppress(BadFile):
                here.record(entry, scan(files, entry))
                has_hashed = True
        if not changed:
            return has_hashed and not here.checkout, []
        marks = delivery_marks(self._pipeline, self._listed.source, self._flow)
        finder = UnreadFiles(files, here, elsewhere, self._options, self._has_rows, marks)
        paths_before = len(here.files), len(here.vacated)
        self._unread = finder.find(changed, self._listed.unsettled)
        # Each commit of a repository gives all of its files new times, which are no news.
        has_noted = not here.checkout or paths_before != (len(here.files), len(here.vacated))
        return has_noted or bool(finder.passed_over), finder.passed_over

    def _worth_hashing(self, here: Intake, changed: list[FileInfo]) -> set[FileInfo]:
        """Of the files that were recorded with no hash, return those that may yet grow, or have just been copied."""
        entries, sizes = self._listed.entries, {entry.size for entry in changed}
        bare = {it for it in entries if it.path in here.files and not here.has_hashed(it.path) and here.is_current(it)}
        latest = _latest(entries) if bare else []
        totals = zip(latest, accumulate(it.size for it in latest), strict=True)
        recent = {entry for entry, total in totals if total <= _LATEST_BYTES}
        return {entry for entry in bare if entry in recent or entry.size in sizes}

    def _downloaded(self, entry: FileInfo) -> FileInfo:
        """Fetch a text object once, so that the bytes that are hashed are those that are parsed."""
        if not is_remote(self._files.root) or self._files.options.format == "parquet":
            return entry
        path = self._duck.scratch / self._duck.new_name()
        self._duck.cancellation.check()
        try:
            with self._files.folder.open(entry.path) as source, path.open("wb") as sink:
                shutil.copyfileobj(source, sink, 2**23)
        except OSError as error:
            raise SourceError(f"Can't copy {self._files.url(entry)} to {path.parent}: {error}.") from None
        return entry._replace(copy=str(path))

    def _has_rows(self, entry: FileInfo, start: Content) -> bool:
        if start not in self._with_rows:
            self._with_rows[start] = start.length > _LONGEST_WITHOUT_ROWS or self._parses_to_rows(entry, start.length)
        return self._with_rows[start]

    def _parses_to_rows(self, entry: FileInfo, length: int) -> bool:
        if self._files.options.format != "parquet":
            with open_bytes(self._files, entry) as stream:
                (start := self._duck.scratch / self._duck.new_name()).write_bytes(stream.read(length))
            entry = entry._replace(path=without_compression(entry.path), copy=str(start))
        trial = copy.copy(self._listed)
        trial.warnings = []  # These rows aren't ingested, so nothing about them is told or counted.
        try:
            (view,), _ = trial.load([entry], {})
        except RefreshError as error:
            return not isinstance(error, NoFilesYet)
        return bool(self._duck.fetch(f"SELECT 1 FROM {view} LIMIT 1"))

    def _reason(self) -> str:
        grown = sum(1 for entry in self._unread if entry.start)
        new, lines = len(self._unread) - grown, f"new lines in {grown} file{'s' * (grown != 1)}"
        return (
            f"has {lines}"
            if grown and not new
            else f"has {new} new file{'s' * (new != 1)}{f' and {lines}' * (grown > 0)}"
        )

    def rows(self) -> Name:
        is_all = self._ledger.intakes and (self._is_first_load or self._unread == self._listed.entries)
        return self._new_rows() if is_all else self._listed.rows()

    def _new_rows(self) -> Name:
        self._loaded = self._loaded or self._load()
        return self._loaded

    def _load(self) -> Name:
        listed, here = self._listed, self._ledger.intakes[0]
        # Where their rows aren't wanted, the latest files still show the columns.
        entries = _latest(self._left_out)[::-1] if self._leaves_out_all else self._unread
        try:
            name, here.types = listed.load(entries, here.types)
        except BadFile as error:
            raise _with_remedy(error) from None
        except NoFilesYet as error:
            if self._leaves_out_all:  # The first file to come would be taken for one that was there before.
                raise SourceError(f"{error} includeExistingFiles => false needs one or the other.") from None
            raise
        if not self._leaves_out_all:
            return name
        why = (
            "'refresh.moved_source' is 'same'"
            if self._files.options.includes_existing
            else "includeExistingFiles is false"
        )
        listed.warnings.append(f"{why}, so {len(self._left_out):,} files are passed over.")
        return listed.no_rows_like(name)

    def ledgers_to_store(self) -> dict[str, bytes]:
        if not self._ledger.intakes:
            return {}
        files, here = self._files, self._ledger.intakes[0]
        self._listed.check_unchanged([entry for entry in self._unread if not entry.is_growing])
        for entry in (entry for entry in self._unread if entry.is_growing):
            if not here.holds(entry.path, files, entry._replace(identity="")):
                raise Conflict(f"{files.url(entry)} changed while it was read.")
        return {self._ledger_name: self._ledger.pack()}


def _latest(entries: Sequence[FileInfo]) -> list[FileInfo]:
    return sorted(entries, key=lambda entry: entry.changed)[: -_LATEST_FILES - 1 : -1]


def _with_remedy(error: BadFile) -> SourceError:
    return SourceError(f"{error} {skip_remedy(error.entry.path.replace(',', '?'), 'the file')}")
