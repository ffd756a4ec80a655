"""How a target is known for ours, and for untouched, in systems where no trigger says who has written to a table."""

from __future__ import annotations

import json
import re
from collections.abc import Collection

import msgspec

from airflow_refresh_provider.engines.protocols import Name, Target
from airflow_refresh_provider.engines.warehouses.adapters.base import Adapter, Contents
from airflow_refresh_provider.engines.warehouses.signing import UNSIGNED, Signer
from airflow_refresh_provider.engines.warehouses.versions import digest_of_rows
from airflow_refresh_provider.stored import digest

# Hexadecimal, since Spark hides a property in which it finds a word such as "url".
_MARK = re.compile(r" ?\[airflow-refresh ([\da-f]+)\]")
_OTHER_KEY = "its checkpoint was signed with another key, so give all processes the same [refresh] secret_key"


def mark_in(note: str) -> str | None:
    found = _MARK.search(note)
    return found[1] if found else None


def with_mark(note: str, mark: str) -> str:
    """Return the note with this mark in it. What others have written there stays."""
    return f"{_MARK.sub('', note)} [airflow-refresh {mark}]".strip()


class Seal(msgspec.Struct, frozen=True):
    """What a target held when we left it."""

    rows: str
    """A signed hash of all of a small table, or of the size of a large one."""
    columns: list[str]
    mark: str | None = None
    hides_rows: bool = False
    """Whether it showed other than all the rows that we wrote, so that what it shows can't be compared with a result."""
    key_id: str = ""
    """The id of the key that signed ``rows``. Empty if none did."""
    types: list[str] | None = None
    """Hashes of each column with the type that a refresh gave it. None if those aren't known."""

    @classmethod
    def of(cls, contents: Contents, signer: Signer, types: list[str] | None, mark: str | None = None) -> Seal:
        columns = [digest(column, length=6) for column in contents.columns]
        rows = signer.sign(digest(contents.total, digest_of_rows(contents.rows)))
        return cls(rows, columns, mark, key_id=signer.key_id, types=types)

    @staticmethod
    def stored_in(checkpoint: str) -> Seal | None:
        seal = json.loads(checkpoint).get("seal")
        return msgspec.convert(seal, Seal) if seal else None

    def added_to(self, checkpoint: str) -> str:
        return json.dumps({**json.loads(checkpoint), "seal": msgspec.to_builtins(self)})

    def has_column(self, column: str) -> bool:
        return digest(column, length=6) in self.columns

    def retyped_columns(self, adapter: Adapter, table: Name) -> set[str]:
        """Return the columns that a refresh wrote, and that have another type by now."""
        found = _hashes_by_column(adapter, table)
        return {
            it for it, hashes in found.items() if self.types and self.has_column(it) and hashes.isdisjoint(self.types)
        }

    def judge(self, checkpoint: str, contents: Contents, signer: Signer) -> Target:
        """Return the target as this seal shows it, taking it for ours."""
        if self.key_id not in ("", signer.key_id):
            return Target(True, True, checkpoint, doubt=_OTHER_KEY)
        found = Seal.of(contents, signer if self.key_id else UNSIGNED, None)
        is_edited = (self.rows, self.columns) != (found.rows, found.columns)
        return Target(True, True, checkpoint, edited=is_edited, is_outdated=self.key_id != signer.key_id)


def type_hashes(adapter: Adapter, table: Name, without: Collection[str] = ()) -> list[str]:
    """Return ``Seal.types`` for a table as it is."""
    found = _hashes_by_column(adapter, table)
    return sorted(it for column, hashes in found.items() if column not in without for it in hashes)


def _hashes_by_column(adapter: Adapter, table: Name) -> dict[str, set[str]]:
    ids = adapter.type_ids(table)
    return {
        column: {digest(column, it, length=8) for it in (type_, ids.get(column, type_))}
        for column, type_ in adapter.columns(table).items()
    }
