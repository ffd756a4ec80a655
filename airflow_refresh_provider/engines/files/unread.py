"""Finding the rows of a stream's files that it has not read: those of new files, and lines that were appended to known ones.

A name doesn't tell what was read, since files grow, and are renamed, rotated and copied. So the ledger has the length and
the hash of what was read at each path, and a file that is new or was touched is searched for those bytes at its start.
Say that the stream has read 900 bytes of ``a.csv``, and the folder now has this:

    a.1.csv   1,000 bytes that start with those 900   The rotated ``a.csv``. Its last 100 bytes are read.
    a.csv     40 other bytes                          New, since the old file has moved. It is read whole.

Without ``a.1.csv``, those 40 bytes would be an overwrite, and ``allowOverwrites`` would decide.

Equal bytes alone don't prove one file, since a feed may deliver the same rows twice. So they are passed over only where
the path, a link, the modification time or a rotated name shows the same file. A short file beside its equal is a second
delivery. Any other match may be a copy, and the refresh asks the user.
"""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import NamedTuple

from airflow_refresh_provider.engines.files.contents import Content, Prefix, Scan, scan, without_compression
from airflow_refresh_provider.engines.files.deliveries import DeliveryMarks
from airflow_refresh_provider.engines.files.ledger import Intake, Stamp
from airflow_refresh_provider.engines.files.listing import FileSet
from airflow_refresh_provider.engines.folders import FileInfo, is_remote, on_disk
from airflow_refresh_provider.errors import SourceError, moved_source_line, skip_remedy
from airflow_refresh_provider.model.pipeline import MovedSource, Options

_MOST_KIN = 8
"""Of the files that arrive together and look alike, each is compared with this many before it."""
_EQUAL_BY_CHANCE = 4096
"""Up to this many bytes, two deliveries may well have the same rows."""
_NO_RECORDS = "[]\r\n"
"""No JSON file of this length has a value, so none is lost or doubled when it is written again."""


class _Read(NamedTuple):
    """Bytes that were read at a path. Where only the file's size was recorded, the content has no digest."""

    intake: Intake
    path: str
    content: Content
    identity: str
    is_latest: bool = True
    """Whether the path had these bytes when it was last read."""


_ReadsByKey = dict[tuple[int, str], list[_Read]]


class _Match(NamedTuple):
    """A listed file whose ``prefix`` equals an earlier read. Unless ``is_proven``, only sizes or part of the bytes agree."""

    read: _Read
    prefix: Prefix

    @property
    def is_proven(self) -> bool:
        return bool(self.read.content.head and self.prefix.content.head and not self.prefix.is_cut)


def _length(match: _Match | None) -> int:
    return match.prefix.content.length if match else 0


class UnreadFiles:
    """Compares one listing with a stream's ledger.

    ``here`` is the ledger's part for the source's present folder, and ``elsewhere`` has the parts for earlier ones.
    ``has_rows`` tells whether so many bytes at the start of a file hold a record, and not only a header or ``[]``.
    ``marks`` show where bytes that were read come as part of a later delivery, and so must be read again.
    """

    def __init__(
        self,
        files: FileSet,
        here: Intake,
        elsewhere: Sequence[Intake],
        options: Options,
        has_rows: Callable[[FileInfo, Content], bool],
        marks: DeliveryMarks,
    ) -> None:
        self._marks = marks
        self._files, self._here, self._options, self._has_rows = files, here, options, has_rows
        self._answer: MovedSource | None = options.moved_source or options.repeated_files
        self._entry, self._inode = cache(files.folder.entry), cache(_inode)
        self._scans: dict[str, Scan] = {}
        self.passed_over: list[str] = []
        """The overwritten files, under ``allowOverwrites => false``."""
        self._by_key: _ReadsByKey = defaultdict(list)
        """The earlier reads, by their length and hash."""
        self._by_head: dict[str, set[int]] = defaultdict(set)
        """The lengths of the earlier reads, by the hash of their first bytes. A scan takes its prefixes at these."""
        self._by_name: dict[str, list[_Read]] = defaultdict(list)
        """The files that were recorded with no hash, by their identity and by their name's stem."""
        for intake in (here, *elsewhere):
            for path in intake.files:
                self._index(intake, path, intake.stamp(path))

    def _index(self, intake: Intake, path: str, stamp: Stamp) -> None:
        for place, content in enumerate(stamp.contents):
            self._by_key[content.key].append(_Read(intake, path, content, stamp.identity, place == 0))
            self._by_head[content.head].add(content.length)
        if not stamp.contents and not intake.is_unrelated:
            for name in (stamp.identity, _stem(path)):
                self._by_name[name].append(_Read(intake, path, Content(stamp.size), stamp.identity))

    def find(self, changed: Sequence[FileInfo], unsettled: Sequence[FileInfo]) -> list[FileInfo]:
        """Return what to read of these files, and record them in the intake. Raises where the user must choose."""
        here, scans = self._here, self._scans
        for entry in changed:
            lengths = [read.content.length for read in self._alike_by_name(entry)]
            scans[entry.path] = scan(self._files, entry, lengths, self._by_head)
        chosen = self._match_all(changed)
        # A file has moved if its bytes are now at another path, and no longer at their own.
        others = {
            path: it.read for path, it in chosen.items() if it and it.read.intake is here and it.read.path != path
        }
        moved = {read.path: path for path, read in others.items() if read.is_latest and self._is_gone(read)}
        earlier = {entry.path: [] if entry.path in moved else here.stamp(entry.path).contents for entry in changed}
        unread = {entry.path: entry for entry in changed}
        # Other bytes at a known path are an overwrite, unless the old file has moved and made room.
        for entry in changed:
            if entry.path in here.files and entry.path not in moved and self._is_overwritten(entry, chosen[entry.path]):
                if self._must_wait(entry, unsettled):
                    del unread[entry.path]
                elif not self._files.options.overwrites:
                    self._pass_over(entry)
        # What was read of a file follows it to its new path.
        for old_path, path in moved.items():
            earlier[path] = [*earlier[path], *here.vacate(old_path)]
        for entry in unread.values():
            here.record(entry, scans[entry.path], earlier[entry.path])
        wanted = sorted(unread.keys() - {*self.passed_over})
        return [rest for path in wanted if (rest := self._rest_of(unread[path], chosen[path]))]

    def _rest_of(self, entry: FileInfo, match: _Match | None) -> FileInfo | None:
        """Return the part of a file that comes after its match, or None if all of it was read."""
        if match is None:
            return entry
        self._here.types = self._here.types or match.read.intake.types
        prefix, length = match.prefix, self._scans[entry.path].whole.length
        if length == prefix.content.length:
            return None
        if self._marks.has_time and (self._marks.replaces or self._is_own(entry, match.read)):
            return entry
        return entry._replace(start=prefix.last_line if prefix.is_cut else prefix.content.length, lines=prefix.lines)

    def _match_all(self, changed: Sequence[FileInfo]) -> dict[str, _Match | None]:
        """Return by path the earlier read that each file goes on from, if any.

        Files that arrive together are also compared with each other, the shorter first, but only if they are one file
        under two names, or go on from the same earlier read. Otherwise equal ones are all new.
        """
        chosen: dict[str, _Match | None] = {}
        equal: _ReadsByKey = defaultdict(list)
        kin: _ReadsByKey = defaultdict(list)

        def shorter_first(entry: FileInfo) -> tuple[object, ...]:
            return self._scans[entry.path].whole.length, os.path.islink(self._files.url(entry)), entry.path

        for entry in sorted(changed, key=shorter_first):
            whole = (found := self._scans[entry.path]).whole
            match = self._choose(entry, list(self._matches(entry, found)))
            related = kin[match.read.content.key] if match else []
            twins = [it for it in equal[whole.key][-_MOST_KIN:] if self._answer == "same" or self._is_twin(entry, it)]
            if reads := [*related[-_MOST_KIN:], *twins]:
                if any(it.content.length < whole.length for it in reads):
                    found = scan(self._files, entry, [it.content.length for it in reads])
                more = (_Match(it, found.prefixes[it.content.length]) for it in reads if found.starts_with(it.content))
                match = self._choose(entry, list(more), match)
            chosen[entry.path], read = match, _Read(self._here, entry.path, whole, entry.identity, is_latest=False)
            equal[whole.key].append(read)
            related.append(read)
        return chosen

    def _matches(self, entry: FileInfo, found: Scan) -> Iterator[_Match]:
        """Yield each earlier read that a scanned file may start with: by its hash, or by its size if it has none."""
        for prefix in found.prefixes.values():
            for read in self._by_key.get(prefix.content.key, ()):
                if found.starts_with(read.content):
                    yield _Match(read, prefix)
                    if self._is_older_copy(entry, found.whole, read):
                        yield _Match(read, found.prefixes[found.whole.length])
        for read in self._alike_by_name(entry):
            if read.content.length in (entry.size, found.whole.length):
                yield _Match(read, found.prefixes[found.whole.length])
            elif (start := found.prefixes.get(read.content.length)) and self._may_have_grown(entry, read):
                yield _Match(read, start)

    def _is_older_copy(self, entry: FileInfo, whole: Content, read: _Read) -> bool:
        """Whether a file is the start of another that has grown, cut at a length at which that was never read."""
        is_between = read.content.length < whole.length < read.content.grew_to
        grown = self._entry(read.path) if is_between and read.intake is self._here and read.path != entry.path else None
        return grown is not None and scan(self._files, grown, [whole.length]).starts_with(whole)

    def _may_have_grown(self, entry: FileInfo, read: _Read) -> bool:
        """Whether a longer file may be an unhashed one with lines appended. A compressed file's size tells nothing of that."""
        is_plain = without_compression(read.path) == read.path
        return is_plain and (self._is_own(entry, read) or self._is_rotated(entry, read))

    def _alike_by_name(self, entry: FileInfo) -> Iterator[_Read]:
        """Yield the files that were recorded with no hash, and have this one's identity or a name that it may stem from."""
        yield from self._by_name.get(entry.identity, ())
        for stem in _stems_in(entry.path) if self._by_name else ():
            for read in self._by_name.get(stem, ()):
                is_from_afar = read.intake is not self._here and not read.intake.is_another_s
                if self._is_beside(entry, read) or (is_from_afar and _name(read.path) == _name(entry.path)):
                    yield read

    def _choose(self, entry: FileInfo, matches: list[_Match], sure: _Match | None = None) -> _Match | None:
        """Return the longest match that is an earlier read of this very file, and not of an equal one.

        ``sure`` is the best so far. A longer match that may be either needs the user's answer, and raises without one.
        """
        doubtful = []
        for match in matches:
            if self._is_another_delivery(entry, match.read):
                continue
            if self._is_own(entry, match.read):
                if self._goes_on(entry, match) and _length(match) >= _length(sure):
                    sure = match
            elif self._is_twin(entry, match.read) or self._is_renamed(entry, match.read):
                is_whole = _length(match) == self._scans[entry.path].whole.length
                if not is_whole and (not match.is_proven or match.read.content.grew_to):  # Its rest may have been read.
                    doubtful.append(match)
                elif _length(match) > _length(sure):
                    sure = match
            elif not match.prefix.is_cut and (self._answer == "same" or self._may_be_a_copy(entry, match.read)):
                doubtful.append(match)
        doubtful = [match for match in doubtful if _length(match) > _length(sure)]
        if not doubtful or self._answer == "new" or self._is_another_partition(entry, doubtful):
            return sure
        match = max(doubtful, key=lambda it: (_length(it), it.read.is_latest))
        if self._answer == "same":
            return match
        if not self._has_rows(entry, match.prefix.content):
            return sure
        raise SourceError(
            f"{self._files.url(entry)} looks like {match.read.intake.real}/{match.read.path}, which was ingested. If it "
            f"was moved or copied, add the table property {moved_source_line('same')} to pass over the rows that were "
            f"read. If they are other rows, add {moved_source_line('new')} to ingest them all. For a feed that does this "
            "often, give the answer in 'refresh.repeated_files', which can stay."
        )

    def _is_another_delivery(self, entry: FileInfo, read: _Read) -> bool:
        """Whether a file's path gives its rows another sequence than those of a read, as ``sent=2`` or ``v2.csv`` does."""
        if self._marks.tell_apart(_partition(entry.path), _partition(read.path)):
            return True
        has_another_name = self._marks.has_path and _name(entry.path) != _name(read.path)
        return has_another_name and not (self._is_twin(entry, read) or self._is_renamed(entry, read))

    def _may_be_a_copy(self, entry: FileInfo, read: _Read) -> bool:
        """Whether equal bytes are worth a question.

        They aren't if the file is short, has an unrelated name, and the other is still there. Any reader of the folder
        would take that for a second delivery.
        """
        is_named_alike = _stem(read.path) in _stems_in(entry.path)
        is_long = read.content.length > _EQUAL_BY_CHANCE
        return is_long or is_named_alike or read.intake is not self._here or self._is_gone(read)

    def _is_own(self, entry: FileInfo, read: _Read) -> bool:
        """Whether a read was made at this file's own path."""
        return read.intake is self._here and read.path == entry.path

    def _is_beside(self, entry: FileInfo, read: _Read) -> bool:
        """Whether a read was made in this file's folder."""
        return read.intake is self._here and os.path.dirname(read.path) == os.path.dirname(entry.path)

    def _goes_on(self, entry: FileInfo, match: _Match) -> bool:
        """Whether a file still starts with what was read at its own path."""
        read, is_whole = match.read, _length(match) == self._scans[entry.path].whole.length
        if not match.is_proven:
            return read.is_latest and not is_whole and self._options.moved_source == "same"
        if read.is_latest or (is_whole and self._here.checkout):  # A cleared run goes back to its own commit.
            return True
        return not read.content.grew_to and not self._files.options.overwrites

    def _is_twin(self, entry: FileInfo, read: _Read) -> bool:
        """Whether two paths are one file: by a link, or as ``a.csv`` and ``a.csv.gz``."""
        if read.intake is self._here and without_compression(read.path) == without_compression(entry.path):
            return True
        inode = self._inode(self._files.url(entry))
        return inode is not None and inode == self._inode(f"{read.intake.real}/{read.path}")

    def _is_renamed(self, entry: FileInfo, read: _Read) -> bool:
        """Whether a file that was read has gone, and this one has its modification time or a name made from its name.

        On an object store only the name tells, since a rename there keeps no time.
        """
        is_as_old = not is_remote(self._here.real) and _time(entry.identity) == _time(read.identity)
        return (is_as_old and self._is_beside(entry, read) and self._is_gone(read)) or self._is_rotated(entry, read)

    def _is_rotated(self, entry: FileInfo, read: _Read) -> bool:
        """Whether ``a.csv`` has become something like ``a.1.csv`` or ``a-20270105.csv.gz``."""
        return self._is_beside(entry, read) and _stem(read.path) in _stems_in(entry.path) and self._is_gone(read)

    def _is_gone(self, read: _Read) -> bool:
        """Whether a path in the present folder no longer has what was read there."""
        if found := self._scans.get(read.path):
            return not found.starts_with(read.content)
        was_overwritten = not read.is_latest and not read.content.grew_to
        now = self._entry(read.path)
        return was_overwritten or now is None or now.size < Stamp(read.identity).size

    def _is_another_partition(self, entry: FileInfo, matches: list[_Match]) -> bool:
        """Whether all matches lie in other partitions, which makes the same bytes other rows.

        That is so for ``day=5`` and ``day=6``, unless the file has moved from one to the other.
        """
        own, reads = _partition(entry.path), [match.read for match in matches]
        others = (_partition(read.path) if read.intake is self._here else {} for read in reads)
        if not all(other.keys() == own.keys() and other != own for other in others):
            return False
        as_old = [it for it in reads if not is_remote(self._here.real) and it.identity == entry.identity]
        return not any(map(self._is_gone, as_old)) and not all(map(self._is_gone, reversed(reads)))

    def _is_overwritten(self, entry: FileInfo, match: _Match | None) -> bool:
        """Whether a known path has rows in place of those that were read there.

        Moving another ingested file onto the path is no overwrite, and only that file's new lines are read.
        """
        earlier = self._here.stamp(entry.path).contents
        if self._files.options.format == "json" and earlier and earlier[0].length <= len(_NO_RECORDS):
            return False
        return match is None or not (self._is_own(entry, match.read) or self._has_rows(entry, match.prefix.content))

    def _must_wait(self, entry: FileInfo, unsettled: Sequence[FileInfo]) -> bool:
        """Whether a file's old bytes may yet turn up: in itself as it is written again, or in a rotated file."""
        if entry.is_growing and entry.size < self._here.stamp(entry.path).size:
            return True
        writing = (it.path for it in unsettled if it.size and it.path not in self._scans)
        return any(_stem(entry.path) in _stems_in(path) for path in writing)

    def _pass_over(self, entry: FileInfo) -> None:
        """Leave an overwritten file unread under ``allowOverwrites => false``. Raises if that option isn't set."""
        if self._files.options.overwrites is False:
            self.passed_over.append(entry.path)
            return
        own = (it for it in self._matches(entry, self._scans[entry.path]) if self._is_own(entry, it.read))
        start = next((it.prefix for it in own if it.read.is_latest and _length(it) < entry.size), None)
        raise SourceError(
            f"{self._files.url(entry)} was overwritten after it was ingested. To ingest each new version of a file, with "
            "any rows that the old one had too, add the option allowOverwrites => true. To pass over them, add "
            f"allowOverwrites => false.{_if_appended(start) if start else ''} "
            f"{skip_remedy(entry.path.replace(',', '?'), 'this file alone')}"
        )


def _if_appended(start: Prefix) -> str:
    remedy = f" If it was only appended to, add the table property {moved_source_line('same')} to read on."
    if start.is_cut:
        return (
            f"{remedy} Line {start.lines + 1} was then read before it was whole, and comes again: delete its first row."
        )
    return remedy


def _inode(url: str) -> tuple[int, int] | None:
    try:
        status = os.stat(on_disk(url))
    except OSError:
        return None
    return status.st_dev, status.st_ino


def _time(identity: str) -> str:
    return identity.partition(":")[2]


def _name(path: str) -> str:
    return path.rpartition("/")[2]


def _stem(path: str) -> str:
    return os.path.splitext(without_compression(_name(path)))[0]


def _stems_in(path: str) -> set[str]:
    """Return the stems that a name may have been made from: ``a``, ``a.1`` and ``a.1.csv`` for ``a.1.csv``."""
    name = _name(path)
    return {name[: end.start()] for end in re.finditer(r"[\W_]|$", name)}


def _partition(path: str) -> dict[str, str]:
    return dict(re.findall(r"(?:^|/)([^/=]+)=([^/]*)(?=/)", path))
