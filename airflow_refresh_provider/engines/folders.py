"""The few file operations that we need, on a local folder or an object store alike."""

from __future__ import annotations

import hashlib
import inspect
import os
import re
import shutil
import stat
import uuid
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import IO, Any, NamedTuple, cast

from airflow_refresh_provider.engines.environment import Stores
from airflow_refresh_provider.errors import SourceError
from airflow_refresh_provider.model.urls import without_connection

# The bytes of a name that aren't UTF-8 are listed as characters of private use, which JSON and Arrow can hold.
_AS_BYTES = {0xF700 + byte: 0xDC00 + byte for byte in range(128, 256)}
_AS_TEXT = {byte: character for character, byte in _AS_BYTES.items()}


class FileInfo(NamedTuple):
    path: str
    """The file's path, relative to the folder."""
    size: int
    changed: float
    identity: str
    """Its size, with its modification time or its ETag. A rename or a careful copy keeps this."""
    is_growing: bool = False
    """Whether the file is being appended to, so that only its whole lines are read."""
    start: int = 0
    """How many of its bytes, after decompression, a stream has read before."""
    lines: int = 0
    """The number of line ends in those bytes."""
    copy: str = ""
    """A local file to read in its place."""
    inode: int | None = None
    """None for an object."""

    @property
    def version(self) -> str:
        """A text that changes whenever the file is written again or replaced, even with its size and its time kept."""
        return self.identity if self.inode is None else f"{self.identity}:{self.changed}:{self.inode}"


def is_remote(location: str) -> bool:
    return "://" in location


def on_disk(name: str) -> str:
    """Return a listed name as the file system has it."""
    return name if name.isascii() else name.translate(_AS_BYTES)


class Folder:
    """A local folder. It uses ``os`` and not fsspec, since a probe makes thousands of calls a second."""

    filesystem: Any = None

    def __init__(self, location: str) -> None:
        self.location = location.rstrip("/")

    def identity(self, name: str) -> object:
        """Return a value that changes when a file is written again, or None if there is no such file."""
        try:
            status = os.stat(f"{self.location}/{name}")
        except (FileNotFoundError, NotADirectoryError):
            return None
        return status.st_ino, status.st_mtime_ns, status.st_size

    def entry(self, name: str) -> FileInfo | None:
        """Describe a file. Returns None for a folder, or a name that doesn't exist."""
        try:
            status = os.stat(f"{self.location}/{on_disk(name)}")
        except (FileNotFoundError, NotADirectoryError):
            return None
        # A copy may keep an old mtime, but nobody can set ctime.
        listed = name if name.isascii() else name.translate(_AS_TEXT)
        identity = f"{status.st_size}:{status.st_mtime_ns}"
        found = FileInfo(listed, status.st_size, status.st_ctime, identity, inode=status.st_ino)
        return found if stat.S_ISREG(status.st_mode) else None

    def names(self, subfolder: str = "") -> list[str]:
        try:
            return os.listdir(f"{self.location}/{subfolder}")
        except (FileNotFoundError, NotADirectoryError):
            return []

    def open(self, name: str) -> IO[bytes]:
        return open(f"{self.location}/{on_disk(name)}", "rb")

    def read(self, name: str) -> bytes:
        with self.open(name) as stream:
            return stream.read()

    def read_anywhere(self, path: str) -> bytes:
        """Read a file of this folder, or by its whole path or URL another one in the same store."""
        whole = re.sub(r"^file:(//)?", "", path)
        return Folder("").read(whole.lstrip("/")) if whole.startswith("/") else self.read(path)

    def content_hash(self, name: str) -> str:
        checksum = hashlib.sha256()
        try:
            with self.open(name) as file:
                while block := file.read(2**20):
                    checksum.update(block)
        except OSError as error:
            raise SourceError(f"Can't read {self.location}/{name}: {error}. Mend or remove the file.") from None
        return checksum.hexdigest()[:16]

    def write(self, name: str, data: bytes) -> None:
        path = f"{self.location}/{name}"
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(path, "wb") as stream:
            stream.write(data)
            stream.flush()
            os.fsync(stream.fileno())

    def create(self, name: str, data: bytes) -> None:
        """Write a file that appears whole, or raise ``FileExistsError``."""
        folder, slash, _ = name.rpartition("/")
        self.write(draft := f"{folder}{slash}.{uuid.uuid4()}.tmp", data)
        try:
            os.link(f"{self.location}/{draft}", f"{self.location}/{name}")
        finally:
            self.remove(draft)

    def copy(self, name: str, to: str) -> None:
        with self.open(name) as original, open(f"{self.location}/{to}", "wb") as duplicate:
            shutil.copyfileobj(original, duplicate)
            duplicate.flush()
            os.fsync(duplicate.fileno())

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError):
            os.remove(f"{self.location}/{name}")

    def remove_all(self, subfolder: str = "") -> None:
        with suppress(FileNotFoundError):
            path = f"{self.location}/{subfolder}".rstrip("/")
            if os.path.islink(path):
                os.remove(path)
            else:
                shutil.rmtree(path)

    def move(self, name: str, to: str) -> None:
        os.makedirs(os.path.dirname(path := f"{self.location}/{to}"), exist_ok=True)
        os.rename(f"{self.location}/{name}", path)

    def move_to(self, other: Folder) -> None:
        """Move this folder to one in the same store that doesn't exist yet."""
        os.makedirs(os.path.dirname(other.location), exist_ok=True)
        os.rename(self.location, other.location)

    def walk(self, skip: re.Pattern[str], prefixes: Sequence[str] = ("",)) -> Iterator[FileInfo]:
        """Yield the files whose paths start with one of some prefixes, such as ``a/b/`` or ``a/2027``, but for names that match ``skip``.

        Raises ``FileNotFoundError`` if there is no folder. A prefix that doesn't exist only has no files.
        """
        os.stat(self.location or "/")
        starts, visited = [_cut_at_last_folder(prefix) for prefix in prefixes], set()
        for folder, start_of_name in starts:
            try:
                status = os.stat(f"{self.location}/{folder}")
                if (status.st_dev, status.st_ino) in visited:
                    continue
                entries = list(os.scandir(f"{self.location}/{folder}"))
            except (FileNotFoundError, NotADirectoryError):
                if folder:
                    continue
                raise
            visited.add((status.st_dev, status.st_ino))
            for entry in entries:
                if skip.search(entry.name) or not entry.name.startswith(on_disk(start_of_name)):
                    continue
                if entry.is_dir():
                    starts.append((f"{folder}{entry.name}/", ""))
                elif file := self.entry(folder + entry.name):
                    yield file


def _cut_at_last_folder(prefix: str) -> tuple[str, str]:
    folder, slash, start_of_name = prefix.rpartition("/")
    return folder + slash, start_of_name


class RemoteFolder(Folder):
    def __init__(self, location: str, stores: Stores) -> None:
        super().__init__(without_connection(location))
        self.filesystem, path = stores.filesystem(location)
        self._path = path.rstrip("/")

    def _fresh(self) -> Any:
        self.filesystem.invalidate_cache()
        return self.filesystem

    def identity(self, name: str) -> object:
        return self.entry(name)

    def entry(self, name: str) -> FileInfo | None:
        try:
            info = self._fresh().info(f"{self._path}/{name}")
        except FileNotFoundError:
            return None
        return self._entry(name, info) if info["type"] == "file" else None

    def names(self, subfolder: str = "") -> list[str]:
        try:
            return [path.rpartition("/")[2] for path in self._fresh().ls(f"{self._path}/{subfolder}", detail=False)]
        except FileNotFoundError:
            return []

    def open(self, name: str) -> IO[bytes]:
        return cast("IO[bytes]", self._fresh().open(f"{self._path}/{name}", "rb"))

    def read(self, name: str) -> bytes:
        return bytes(self._fresh().cat_file(f"{self._path}/{name}"))

    def read_anywhere(self, path: str) -> bytes:
        return bytes(self._fresh().cat_file(path)) if is_remote(path) else self.read(path)

    def read_range(self, name: str, start: int, end: int) -> bytes:
        return bytes(self.filesystem.cat_file(f"{self._path}/{name}", start=start, end=end))

    def write(self, name: str, data: bytes) -> None:
        self.filesystem.pipe_file(f"{self._path}/{name}", data)

    def create(self, name: str, data: bytes) -> None:
        # An s3fs without this mode would silently replace the object, and so would open(..., "xb") before 2025.7.
        if "s3" in self.filesystem.protocol and "mode" not in inspect.signature(self.filesystem.pipe_file).parameters:
            raise SourceError("This s3fs could overwrite another writer's commit. Install s3fs 2024.12 or later.")
        self.filesystem.pipe_file(f"{self._path}/{name}", data, mode="create")

    def copy(self, name: str, to: str) -> None:
        """Have the store copy a file, so that its bytes don't pass through here."""
        self._fresh().cp_file(f"{self._path}/{name}", f"{self._path}/{to}")

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self.filesystem.rm_file(f"{self._path}/{name}")

    def remove_all(self, subfolder: str = "") -> None:
        for path in self._fresh().find(f"{self._path}/{subfolder}".rstrip("/")):
            self.filesystem.rm_file(path)

    def move(self, name: str, to: str) -> None:
        self.copy(name, to)
        self.remove(name)

    def move_to(self, other: Folder) -> None:
        """Copy, then delete. The log arrives last and leaves first, so neither folder is a table that lacks files."""
        names = [path[len(self._path) + 1 :] for path in self._fresh().find(self._path)]
        for name in sorted(names, key=lambda name: (name.startswith("_delta_log/"), name)):
            self.filesystem.cp_file(f"{self._path}/{name}", f"{cast('RemoteFolder', other)._path}/{name}")
        self.remove_all("_delta_log")
        self.remove_all()

    def walk(self, skip: re.Pattern[str], prefixes: Sequence[str] = ("",)) -> Iterator[FileInfo]:
        for prefix in prefixes:
            yield from self._walk_below(skip, *_cut_at_last_folder(prefix))

    def _walk_below(self, skip: re.Pattern[str], folder: str, start_of_name: str) -> Iterator[FileInfo]:
        narrowing = {"prefix": start_of_name} if start_of_name else {}
        found = self._fresh().find(f"{self._path}/{folder}".rstrip("/"), detail=True, **narrowing)
        # An empty prefix is an empty folder, and a missing bucket an error. Only Azure's client lists both alike.
        if not found and "abfs" in self.filesystem.protocol:
            with suppress(PermissionError):
                self.filesystem.info(self._path.partition("/")[0])
        for path, info in found.items():
            name = path[len(self._path) + 1 :]
            parts = name.removeprefix(folder).split("/")
            if info["type"] == "file" and all(part and not skip.search(part) for part in parts):
                yield self._entry(name, info)

    @staticmethod
    def _entry(name: str, info: dict[str, Any]) -> FileInfo:
        written = next((info[key] for key in ("LastModified", "last_modified", "mtime", "created") if key in info), 0)
        changed = written.timestamp() if hasattr(written, "timestamp") else float(written)
        # An empty marker, such as _SUCCESS, has the same ETag each time that it is written.
        tag = info["size"] and (info.get("ETag") or info.get("etag"))
        return FileInfo(name, info["size"], changed, f"{info['size']}:{tag or changed}")


def open_folder(location: str, stores: Stores | None) -> Folder:
    if not is_remote(location):
        return Folder(location)
    if stores is None:
        raise SourceError(f"{location} is on an object store, and no credentials were given for one.")
    return RemoteFolder(location, stores)
