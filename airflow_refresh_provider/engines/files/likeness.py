"""Finding new files that have an ingested file's name and look like it, as they do after a move or a copy."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from airflow_refresh_provider.engines.files.ledger import Intake
from airflow_refresh_provider.engines.files.listing import FileSet
from airflow_refresh_provider.engines.folders import FileInfo, is_remote

Evidence = Literal["link", "equal", "size"]
"""link: it is that very file. equal: it has that content, or that size and modification time. size: it has that size."""


class Likeness(NamedTuple):
    entry: FileInfo
    intake: Intake
    path: str
    evidence: Evidence


def find_likenesses(
    files: FileSet, new: Sequence[FileInfo], here: Intake, around: Sequence[Intake], apart: Sequence[Intake]
) -> list[Likeness]:
    """Return at most one likeness for each new file.

    ``around`` are the intakes of the folders that hold ``here``, and ``apart`` are all other intakes.
    """
    if not new:
        return []
    apart = [intake for intake in apart if not intake.is_unrelated]
    # An object's ETag is a hash of its content, and a feed may well send the same again under another date.
    nearby = [] if is_remote(here.real) else [here, *around]
    found = [it for intake in (*nearby, *apart) for it in _unaltered(files, new, here, intake)]
    by_path = [it for intake in apart for it in _at_the_same_path(files, new, intake)]
    found += [it for it in by_path if it.evidence == "equal"]
    # Sizes alone are weak evidence: only for a source's first files in a folder, and from the folder most like it.
    by_size = [it for it in by_path if it.evidence == "size" and not it.intake.is_another_s]
    if by_size and not found and not here.files:
        closest = max(_shared_ending(files, it) for it in by_size)
        found = [it for it in by_size if _shared_ending(files, it) == closest]
    return list({it.entry.path: it for it in sorted(found, key=lambda it: it.evidence == "link")}.values())


def _name(path: str) -> str:
    return path.rpartition("/")[2]


def _unaltered(files: FileSet, new: Sequence[FileInfo], here: Intake, intake: Intake) -> Iterator[Likeness]:
    """Files in any subfolder that have an ingested file's modification time or, in a checkout, its hash."""
    names = {_name(entry.path) for entry in new}
    marks = {
        (_name(path), mark): path
        for path, stamp in intake.files.items()
        if _name(path) in names
        for mark in stamp.split("#")
    }
    if not marks:
        return
    for entry in new:
        path = marks.get((_name(entry.path), entry.identity))
        if path is None and here.checkout:
            path = marks.get((_name(entry.path), files.folder.content_hash(entry.path)))
            if path and intake is here and files.folder.entry(path):  # Both are in this commit, so it hasn't moved.
                path = None
        if path is None:
            continue
        if not is_remote(here.real) and os.path.realpath(files.url(entry)) == os.path.realpath(f"{intake.real}/{path}"):
            yield Likeness(entry, intake, path, "link")
        elif intake.holds(path, files, entry):
            yield Likeness(entry, intake, path, "equal")


def _at_the_same_path(files: FileSet, new: Sequence[FileInfo], intake: Intake) -> Iterator[Likeness]:
    """Files that have an ingested file's path, but for leading folders on one side, and aren't known to differ."""
    names, by_ending = {_name(entry.path) for entry in new}, defaultdict(list)
    for path in intake.files:
        if _name(path) in names:
            for ending in _endings(path):
                by_ending[ending].append(path)
    for entry in new:
        shorter = [ending for ending in _endings(entry.path)[1:] if ending in intake.files]
        for path in [*by_ending.get(entry.path, ()), *shorter]:
            if (is_equal := intake.holds(path, files, entry)) is not False:
                yield Likeness(entry, intake, path, "equal" if is_equal else "size")


def _endings(path: str) -> list[str]:
    parts = path.split("/")
    return ["/".join(parts[start:]) for start in range(len(parts))]


def _shared_ending(files: FileSet, likeness: Likeness) -> int:
    """How many of the folders above the two files have the same names, beyond those in the ingested file's path."""
    old, new = _endings(f"{likeness.intake.real}/{likeness.path}"), _endings(files.url(likeness.entry))
    return len(set(old) & set(new)) - min(likeness.path.count("/"), likeness.entry.path.count("/"))
