"""Values that outlive the process. Each kind has a format number of its own, and is migrated as it is read."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from functools import cache
from typing import Any, ClassVar, TypeVar

import msgspec

from airflow_refresh_provider.errors import RefreshError

S = TypeVar("S", bound="Stored")
Data = dict[str, Any]
Migration = Callable[[Data], Data]


class NewerFormat(RefreshError):
    """Something was stored by a later release."""

    def __init__(self, what: str, found: int, known: int) -> None:
        super().__init__(
            f"{what} has format {found}, and this release reads up to {known}. Upgrade airflow-refresh-provider."
        )


class Stored(msgspec.Struct, kw_only=True):
    MIGRATIONS: ClassVar[tuple[Migration, ...]] = ()
    """The first turns format 1 into format 2, and so on. Adding one raises the format."""

    format: int = 0

    def __post_init__(self) -> None:
        self.format = len(self.MIGRATIONS) + 1

    def to_data(self) -> Data:
        """JSON's types only: Airflow takes a tuple in a trigger's arguments for a change at each parse."""
        data: Data = msgspec.json.decode(self.to_json())
        return data

    def to_json(self) -> str:
        return msgspec.json.encode(self).decode()

    @classmethod
    def from_data(cls: type[S], data: Any) -> S:
        return msgspec.convert(_migrated(cls, data), cls, str_keys=True)

    @classmethod
    def from_json(cls: type[S], text: str | bytes) -> S:
        return cls.from_data(msgspec.json.decode(text))


def _migrated(kind: type[Stored], data: Any) -> Any:
    """The data in today's format, with the stored values inside it. What is malformed is left for msgspec to refuse."""
    if not isinstance(data, dict) or not isinstance(found := data.get("format", 1), int):
        return data
    if found > len(kind.MIGRATIONS) + 1:
        raise NewerFormat(f"This {kind.__name__}", found, len(kind.MIGRATIONS) + 1)
    for migration in kind.MIGRATIONS[found - 1 :]:
        data = migration(data)
    return data | {name: _migrated(inner, data[name]) for name, inner in _stored_fields(kind).items() if name in data}


@cache
def _stored_fields(kind: type[Stored]) -> dict[str, type[Stored]]:
    fields = msgspec.structs.fields(kind)
    return {field.name: field.type for field in fields if Stored in getattr(field.type, "__mro__", ())}


def digest(*values: object, length: int = 16) -> str:
    """A hash of plain values. Checkpoints and asset names hold these, so the formula can never change."""
    return hashlib.sha256(repr(values).encode()).hexdigest()[:length]
