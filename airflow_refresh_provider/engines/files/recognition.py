"""Telling which listed files a stream has ingested before, perhaps under another pattern or in another place.

An intake is carried over to the source's present folder in one of three cases:

- It is certain: one folder holds the other, or both are the same place in two checkouts of a repository.
- It is likely: the path is written the same, but its definition, a link or a connection has moved. Then the files that
  both have must be equal.
- It is unrelated, but new files look like its own, as after a move or a copy. Then the user must choose.
"""

from __future__ import annotations

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import msgspec

from airflow_refresh_provider.engines.files.ledger import Intake
from airflow_refresh_provider.engines.files.listing import FileSet
from airflow_refresh_provider.engines.folders import FileInfo, Folder, is_remote, without_connection
from airflow_refresh_provider.errors import SourceError
from airflow_refresh_provider.model.checkouts import checkout_of, is_within
from airflow_refresh_provider.model.pipeline import MovedSource


class _Offset(NamedTuple):
    """An earlier folder's ``old`` part is the present folder's ``new`` part. One of the two is empty."""

    old: str
    new: str


class Recognizer:
    def __init__(self, files: FileSet, base: str, listed: Sequence[FileInfo], choice: MovedSource | None) -> None:
        self._files, self._choice = files, choice
        self._listed = {entry.path: entry for entry in listed}
        self.here = Intake.at(files.root, base)
        """All that was ingested from the present folder."""
        self.elsewhere: list[Intake] = []
        self.used_the_choice = False

    def recall(self, own: Sequence[Intake], shared: Sequence[Intake]) -> None:
        """Take in a source's own intakes, and those of the other sources in its query."""
        unplaced = []
        for intake, is_own in [*((it, True) for it in own), *((it, False) for it in shared)]:
            if offset := self._offset_by_path(intake):
                self._carry_over(intake, offset, is_own)
            else:
                unplaced.append(intake)
        for intake in unplaced:
            if offset := self._offset_by_likeness(intake):
                self._carry_over(intake, offset, is_own=True)
            elif intake.files:
                self.elsewhere.append(intake)

    def stamp(self, entry: FileInfo) -> str:
        """Deploying gives files new modification times, so those that come with the definition are also hashed."""
        return f"{entry.identity}#{self._files.folder.content_hash(entry.path)}" if self.here.base else entry.identity

    def is_equal(self, intake: Intake, path: str, entry: FileInfo) -> bool | None:
        """Whether a listed file has the content that was ingested at ``path``. None if there is no way to tell."""
        identity, _, content_hash = intake.files[path].partition("#")
        if identity.partition(":")[0] != str(entry.size):
            return False
        if content_hash:
            return identity == entry.identity or content_hash == self._files.folder.content_hash(entry.path)
        if not is_remote(intake.real) and (old := Folder(intake.real).entry(path)) and old.identity == identity:
            return Folder(intake.real).content_hash(path) == self._files.folder.content_hash(entry.path)
        return True if identity == entry.identity else None

    def _offset_by_path(self, intake: Intake) -> _Offset | None:
        here, pairs = self.here, [(intake.real, self.here.real)]
        if not intake.is_unrelated:
            pairs.append((without_connection(intake.location), without_connection(here.location)))
            if intake.base and here.base:
                deployed = os.path.normpath(os.path.join(here.base, os.path.relpath(intake.location, intake.base)))
                pairs.append((deployed, here.location))
        nested = [(old, new) for old, new in pairs if is_within(old, new) or is_within(new, old)]
        if not nested:
            return None
        old, new = next((pair for pair in nested if pair[0] == pair[1]), nested[0])
        offset = _Offset(f"{new}/"[len(old) + 1 :], f"{old}/"[len(new) + 1 :])
        if (old, new) == pairs[0] or (here.base and checkout_of(intake.real) and checkout_of(here.real)):
            return offset
        for path, entry in self._overlap(intake, offset):
            is_equal = self.is_equal(intake, path, entry)
            # With allowOverwrites, a file that differs is read again either way.
            if is_equal is None or not (is_equal or self._files.options.overwrites):
                doubt = f"{self._files.url(entry)} has the place of {intake.real}/{path}, which was ingested, but may differ from it"
                return offset if self._user_says_same(intake, doubt) else None
        return offset

    def _offset_by_likeness(self, intake: Intake) -> _Offset | None:
        """Where the most new files have an ingested file's path, but for leading folders, and may have its content."""
        new = [entry for path, entry in self._listed.items() if path not in self.here.files]
        if intake.is_unrelated or not new:
            return None
        names = {entry.path.rpartition("/")[2] for entry in new}
        by_ending = defaultdict(list)
        for path in intake.files:
            if path.rpartition("/")[2] in names:
                for start, ending in _cuts(path):
                    by_ending[ending].append(start)
        votes, examples = Counter[_Offset](), {}
        for entry in new:
            offsets = [_Offset("", start) for start, ending in _cuts(entry.path) if start and ending in intake.files]
            for offset in [*(_Offset(start, "") for start in by_ending.get(entry.path, ())), *offsets]:
                path = offset.old + entry.path.removeprefix(offset.new)
                if (is_equal := self.is_equal(intake, path, entry)) is not False:
                    votes[offset] += 2 if is_equal else 1
                    examples[offset] = f"{self._files.url(entry)} looks like {intake.real}/{path}, which was ingested"
        if not votes:
            return None
        [(offset, _)] = votes.most_common(1)
        return offset if self._user_says_same(intake, examples[offset]) else None

    def _user_says_same(self, intake: Intake, doubt: str) -> bool:
        if self._choice is None:
            raise SourceError(
                f"{doubt}. If the files were moved or copied, set the property 'refresh.moved_source' = 'same' to pass "
                "over those that were ingested. If they hold other rows, set it to 'new' to ingest them all."
            )
        self.used_the_choice, intake.is_unrelated = True, self._choice == "new"
        return self._choice == "same"

    def _overlap(self, intake: Intake, offset: _Offset) -> Iterator[tuple[str, FileInfo]]:
        """The listed files that the intake has and ``here`` hasn't yet, each with its path in the intake."""
        for entry in self._listed.values():
            path = offset.old + entry.path.removeprefix(offset.new)
            if entry.path.startswith(offset.new) and path in intake.files and entry.path not in self.here.files:
                yield path, entry

    def _carry_over(self, intake: Intake, offset: _Offset, is_own: bool) -> None:
        here = self.here
        if is_own or next(self._overlap(intake, offset), None):
            here.types = here.types or intake.types
        if not here.files and intake.real == here.real:  # The usual case, in which there may be very many files.
            here.files = intake.files
            return
        restamped = {}
        if os.path.normpath(f"{intake.real}/{offset.old}") != os.path.normpath(f"{here.real}/{offset.new}"):
            moved = self._overlap(intake, offset)
            restamped = {it.path: self.stamp(it) for path, it in moved if self.is_equal(intake, path, it) is not False}
        inside = {path: stamp for path, stamp in intake.files.items() if path.startswith(offset.old)}
        carried = {offset.new + path.removeprefix(offset.old): stamp for path, stamp in inside.items()}
        here.files = carried | restamped | here.files
        if outside := {path: stamp for path, stamp in intake.files.items() if path not in inside}:
            self.elsewhere.append(msgspec.structs.replace(intake, files=outside))


def _cuts(path: str) -> Iterator[tuple[str, str]]:
    """Each way to cut a path into leading folders and the rest."""
    for cut in (0, *(found.end() for found in re.finditer("/", path))):
        yield path[:cut], path[cut:]
