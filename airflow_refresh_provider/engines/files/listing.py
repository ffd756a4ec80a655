"""Which files a source stands for right now."""

from __future__ import annotations

import fnmatch
import hashlib
import os
import re
import time
from collections.abc import Callable, Iterable, Sequence
from math import inf
from typing import NamedTuple

from airflow_refresh_provider.engines.environment import Environment
from airflow_refresh_provider.engines.files.markers import Deliveries
from airflow_refresh_provider.engines.folders import FileInfo, is_remote, open_folder
from airflow_refresh_provider.errors import InvalidValue, SourceError, SourceMissing
from airflow_refresh_provider.model.checkouts import is_checked_out
from airflow_refresh_provider.model.source import FileOptions, Source

_IGNORED = re.compile(
    r"^(\.|~\$|_[^=]*$)|(~|\.(tmp|temp|part|partial|filepart|crdownload|inprogress|swp|_copying_))$", re.IGNORECASE
)
_MOST_LOOSE_STARS = 6
_LOOSE_STAR = re.compile(r"\*\*+|\*(?=(?:[^/*,{]|\{[^{}*]*\})+\*)")
"""A star that may end in many places. Each one multiplies the ways that matching has to try."""
_WILDCARD = re.compile(r"[*?]|\[[^\]/]+\]|\{[^}]*,[^}]*\}")
_ANY_DEPTH = re.compile(r"\*\*|\{[^}]*[/{]|/\.{0,2}/")
"""From here on, a pattern's slashes don't tell how deep a path lies."""
_MOST_FOLDERS_APART = 20
"""On an object store each folder costs a request, and one request lists a thousand objects."""
_UNLIKE_BASH = re.compile(
    r"(?P<any_folders>\*\*/)|(?P<any_path>\*\*)|(?P<set>\[[^\]/]+\])|\{(?P<choices>[^{}/*?\[]*,[^{}/*?\[]*)\}|[\\()|$.]"
)


class Listing(NamedTuple):
    settled: dict[str, FileInfo]
    unsettled: list[FileInfo]
    """The files that were written to so lately that more may be coming."""
    unready: dict[str, list[FileInfo]] = {}
    """The files that wait for a ready marker, by their folder below the root, which is itself ``""``."""
    deliveries: Deliveries | None = None
    """What else the markers tell, for a source that has them."""

    @property
    def waiting(self) -> str:
        return self.deliveries.waiting if self.deliveries else ""

    def coming_again(self, known: Iterable[str]) -> list[str]:
        return self.deliveries.coming_again(known) if self.deliveries else []


def _matcher(pattern: str, *, before: str = "", after: str = "") -> Callable[[str], bool]:
    """Return a test of whether a path matches a user's pattern, alone or with a glob of ours before or after it."""
    from wcmatch import glob  # DAG files import this module, and seldom match a pattern.

    if len(_LOOSE_STAR.findall(pattern)) > _MOST_LOOSE_STARS:
        raise InvalidValue(
            f"The pattern '{pattern}' would take too long to match. Beside one * for each name in it, it may have "
            f"{_MOST_LOOSE_STARS} more, and ** counts as one of those."
        )
    own = _UNLIKE_BASH.sub(_respell, pattern)
    flags = glob.GLOBSTAR | glob.DOTGLOB | glob.BRACE | glob.EXTGLOB
    return glob.compile([own, f"{before}{own}{after}"], flags=flags, limit=0).match


def _ignored(*patterns: str) -> re.Pattern[str]:
    """Return a test for the names that don't count. One that a pattern asks for, as ``_SUCCESS`` or ``*.tmp`` does, counts."""
    asked = [fnmatch.translate(part) for it in patterns for part in re.split("[/{,}]", it) if _IGNORED.search(part)]
    return re.compile(f"^(?!{'|'.join(asked)})(?s:.*?)(?i:{_IGNORED.pattern})") if asked else _IGNORED


def _is_draft(name: str) -> bool:
    """Whether a name shows a writer at work, as ``_temporary`` does. Hidden files, such as checksums, may be leftovers."""
    return not name.startswith(".") and _IGNORED.search(name) is not None


def _respell(found: re.Match[str]) -> str:
    """Return, in wcmatch's syntax, a part of a pattern that means something else in Bash, which wcmatch follows.

    Here ``**`` crosses folders wherever it stands, as in ``**.csv``. ``[EU]`` and ``{a,b}`` also match their own text,
    as in the folder ``Exports [EU]``. Backslashes, parentheses, ``|``, ``$`` and the dots of ``{1..3}`` are only text.
    """
    match found.lastgroup:
        case "any_folders":
            return "{,*/**/}"
        case "any_path":
            return "{*,*/**/*}"
        case "set":
            return f"@({found[0]}|{_escaped(found[0])})"
        case "choices":
            choices = "|".join(map(_escaped, found["choices"].split(",")))
            return f"@({choices}|{_escaped(found[0])})"
    return _escaped(found[0])


def _plain_start(pattern: str) -> str:
    return re.split(r"[*?\[{]", pattern)[0]


def _escaped(text: str) -> str:
    return re.sub(r"\W", r"\\\g<0>", text)


def split_pattern(location: str) -> tuple[str, str]:
    """Return the folder that comes before any wildcard, and the rest. A local path that exists is no wildcard."""
    for wildcard in _WILDCARD.finditer(location):
        end = f"{location}/".index("/", wildcard.end())
        if is_remote(location) or not os.path.exists(location[:end]):
            cut = location.rindex("/", 0, wildcard.start())
            return location[:cut], location[cut + 1 :]
    return location, ""


def names_file(pattern: str, url: str) -> bool:
    """Whether a path or a pattern matches the end of a file's URL."""
    return _matcher(pattern, before="**/")(url)


def fingerprint(entries: Iterable[FileInfo], contents: Callable[[FileInfo], object] | None = None) -> str:
    """Return a hash of the files' paths, and of what ``contents`` gives for each."""
    lines = sorted(f"{entry.path}\0{contents(entry)}" if contents else entry.path for entry in entries)
    return f"{len(lines)}:{hashlib.sha256(chr(0).join(lines).encode(errors='surrogateescape')).hexdigest()[:16]}"


class FileSet:
    """A folder, a single file, or a path with wildcards. A folder that matches counts with all that is below it."""

    def __init__(self, source: Source, environment: Environment) -> None:
        self.name, self.options = source.name, source.files or FileOptions()
        self._stores = environment.stores
        # An object appears whole, so there is nothing to wait for.
        self.settle_time = 0 if is_remote(source.location) else environment.file_settle_time
        self._location, pattern = split_pattern(source.location)
        self._levels = _ANY_DEPTH.split(pattern)[0].split("/")
        self._pattern = _matcher(pattern, after="/**") if pattern else None
        self._glob = _matcher(self.options.glob, before="**/") if self.options.glob else None
        self._ignored, self._single = _ignored(pattern, self.options.glob or "", self.options.marker or ""), ""
        self._base = source.base
        # Where the paths of the listed files start. For a single file, listing moves both to its parent.
        self.root, self.folder = self._location, open_folder(self._location, self._stores)

    def list(self) -> Listing:
        horizon, listing = time.time() - self.settle_time, Listing({}, [])
        try:
            if self.options.marker:
                return self._list_deliveries(self.options.marker, horizon)
            for entry in self._entries():
                if not self.picks(entry.path):
                    continue
                # An empty data file has only just been created. With no format, it may be a marker.
                if (self.settle_time and entry.changed > horizon) or (entry.size == 0 and self.options.format):
                    listing.unsettled.append(entry)
                else:
                    listing.settled[entry.path] = entry
        except FileNotFoundError:
            raise SourceMissing(f"{self._location} doesn't exist. Create it, or fix the path.") from None
        except OSError as error:
            raise SourceError(f"Can't list {self._location}: {error}. Check the access to it.") from None
        return listing

    def _list_deliveries(self, marker: str, horizon: float) -> Listing:
        listed = [it for it in self._entries() if self.picks(it.path) or it.path.rpartition("/")[2] == marker]
        if self._single and (beside := self.folder.entry(marker)):
            listed.append(beside)
        found = Deliveries(
            marker,
            self.folder,
            listed,
            horizon=horizon if self.settle_time else inf,
            has_times=not is_checked_out(self.root, self._base),
            is_draft=_is_draft,
        )
        settled = {entry.path: entry for entry in found.ready if entry.size or not self.options.format}
        return Listing(settled, [], found.unready, found)

    def picks(self, path: str) -> bool:
        """Whether the source stands for a file at this path below ``root``, as the last listing found that."""
        is_left_out = any(wanted and not wanted(path) for wanted in (self._pattern, self._glob))
        return not is_left_out and self._single in ("", path)

    def _entries(self) -> Iterable[FileInfo]:
        self._single = ""
        self.root, self.folder = self._location, open_folder(self._location, self._stores)
        parent, _, name = self._location.rpartition("/")
        if self._pattern is None and not parent.endswith(":/"):
            above = open_folder(parent, self._stores)
            if single := above.entry(name):
                self.root, self.folder, self._single = parent, above, single.path
                return [single]
        # A marker in any folder above a file vouches for it.
        return self.folder.walk(self._ignored, [""] if self.options.marker else self._prefixes("", self._levels))

    def _prefixes(self, folder: str, levels: Sequence[str]) -> Sequence[str]:
        """Return texts with one of which each matching path starts. ``levels`` are the pattern's parts below ``folder``.

        For ``d1*/*.csv`` that is ``d1``. For ``*/orders/*.csv`` it is ``eu/orders/`` and ``us/orders/``, if those are the folders.
        """
        first, *below = levels
        if below and first == _plain_start(first):
            return self._prefixes(f"{folder}{first}/", below)
        if any(map(_plain_start, below)):
            matches = _matcher(first)
            names = [name for name in self.folder.names(folder) if matches(name) and not self._ignored.search(name)]
            if not is_remote(self._location) or 0 < len(names) <= _MOST_FOLDERS_APART:
                return [prefix for name in names for prefix in self._prefixes(f"{folder}{name}/", below)]
        return [folder + _plain_start(first)]

    def content_version(self, entries: Iterable[FileInfo]) -> str:
        """Return a version made of the files' contents, which unlike their times are the same in each checkout."""
        return fingerprint(entries, lambda entry: self.folder.content_hash(entry.path))

    def url(self, entry: FileInfo) -> str:
        return f"{self.folder.location}/{entry.path}"
