"""A stream's record of the files that it has ingested. It is stored with the rows of those files."""

from __future__ import annotations

import os
import re
import zlib

import msgspec
from msgspec import Struct

from airflow_refresh_provider.engines.files.listing import FileSet, split_pattern
from airflow_refresh_provider.engines.folders import FileInfo, Folder, is_remote
from airflow_refresh_provider.engines.sources import SourceNotes
from airflow_refresh_provider.model.checkouts import checkout_of, is_within
from airflow_refresh_provider.model.source import Source
from airflow_refresh_provider.stored import Data, Stored, digest
from airflow_refresh_provider.upgrade import ledgers as upgrade

Types = dict[str, str]
LEDGER_ENDING = ".json.z"


class Intake(Struct, omit_defaults=True):
    """The files that were ingested from below one folder."""

    location: str
    """The folder as the definition gave it."""
    real: str
    """That folder, with links resolved."""
    base: str = ""
    """The source's ``Source.base``."""
    files: dict[str, str] = {}
    """Each file's stamp by its path: ``FileInfo.identity`` and, with a ``base``, its hashes, all joined by ``#``.

    One that is removed stays listed, so that it isn't read twice.
    """
    types: Types = {}
    """The columns so far, so that a stream's types don't vary with its values."""
    is_unrelated: bool = False
    """Whether the user said that later files which look like these are new."""
    is_another_s: bool = False
    """Whether another source of the same query ingested these."""

    @property
    def checkout(self) -> str | None:
        """The checkout of a repository that holds both the definition and this folder."""
        checkout = checkout_of(os.path.realpath(self.base)) if self.base else None
        return checkout if checkout and is_within(self.real, checkout) else None

    def stamp(self, files: FileSet, entry: FileInfo) -> None:
        """Record a file as ingested. Deploying gives new modification times, so with a ``base`` it is hashed too."""
        hashes = [files.folder.content_hash(entry.path)] if self.base else []
        if hashes and self.checkout:  # A cleared run goes back to its own commit, whose files aren't new again.
            hashes += self.files.get(entry.path, "").split("#")[1:]
        self.files[entry.path] = "#".join([entry.identity, *dict.fromkeys(hashes)])

    def holds(self, path: str, files: FileSet, entry: FileInfo) -> bool | None:
        """Whether a listed file has content that was ingested at ``path``. None if there is no way to tell."""
        identity, *hashes = self.files[path].split("#")
        if hashes:
            return files.folder.content_hash(entry.path) in hashes
        if identity.partition(":")[0] != str(entry.size):
            return False
        if not is_remote(self.real) and (old := Folder(self.real).entry(path)) and old.identity == identity:
            return Folder(self.real).content_hash(path) == files.folder.content_hash(entry.path)
        return True if identity == entry.identity else None

    @classmethod
    def at(cls, location: str, base: str) -> Intake:
        real = re.sub(r"^s3[an]:", "s3:", location) if is_remote(location) else os.path.realpath(location)
        return cls(location, real, base)


def ledger_name(prefix: str, key: str) -> str:
    return f"{prefix}-{digest(key, length=8)}{LEDGER_ENDING}"


class Ledger(Stored):
    MIGRATIONS = upgrade.MIGRATIONS

    intakes: list[Intake]
    """One for each folder that was read. The source's present folder comes first."""

    def pack(self) -> bytes:
        return zlib.compress(msgspec.json.encode(self), 1)

    @classmethod
    def open(cls, notes: SourceNotes, position: str, source: Source) -> Ledger | None:
        """Read the ledger that a position names. None if it is gone or damaged."""

        def read(name: str) -> Data | None:
            try:
                return msgspec.json.decode(zlib.decompress(notes.ledger(name) or b""), type=Data)
            except zlib.error:
                return None

        data = upgrade.todays_ledger(position, source, read, split_pattern)
        return cls.from_data(data) if data else None
