"""Values that outlive the process. Each carries a format version, so that a later release can tell what it reads."""

from __future__ import annotations

import hashlib
from typing import Any, TypeVar

import msgspec

from airflow_refresh_provider.errors import RefreshError

FORMAT = 1
S = TypeVar("S", bound="Stored")


class NewerFormat(RefreshError):
    """Written by a later release."""


class Stored(msgspec.Struct, kw_only=True):
    format: int = FORMAT

    def to_data(self) -> dict[str, Any]:
        """JSON's types only: Airflow takes a tuple in a trigger's arguments for a change at each parse."""
        data: dict[str, Any] = msgspec.json.decode(self.to_json())
        return data

    def to_json(self) -> str:
        return msgspec.json.encode(self).decode()

    @classmethod
    def from_data(cls: type[S], data: Any) -> S:
        if isinstance(data, dict) and isinstance(found := data.get("format"), int) and found > FORMAT:
            raise NewerFormat(
                f"This {cls.__name__} has format {found}, and this release reads up to {FORMAT}. "
                "Upgrade airflow-refresh-provider."
            )
        return msgspec.convert(data, cls)

    @classmethod
    def from_json(cls: type[S], text: str) -> S:
        return cls.from_data(msgspec.json.decode(text))


def digest(*values: object, length: int = 16) -> str:
    """A hash of plain values. Checkpoints and asset names hold these, so the formula can never change."""
    return hashlib.sha256(repr(values).encode()).hexdigest()[:length]
