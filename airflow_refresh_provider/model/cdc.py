"""How a flow's change events become the rows of its target."""

from __future__ import annotations

from enum import IntEnum

from msgspec import Struct

START_AT, END_AT = "__START_AT", "__END_AT"
LAST_VERSION, CURRENT_VERSION = "last_snapshot_version", "current_snapshot_version"
ACTION = "_refresh_action"
"""The column that a flow's query gains for each event's ``Action``."""


class Action(IntEnum):
    UPSERT = 0
    DELETE = 1
    TRUNCATE = 2
    ERASED = 3
    """What is left of an upsert whose row someone has deleted from the target. It acts as a delete, and outranks a repeat."""


class Selection(Struct, frozen=True, omit_defaults=True):
    """``(a, b)`` or ``* EXCEPT (a, b)``. By default, all columns."""

    names: tuple[str, ...] = ()
    is_except: bool = True

    def __contains__(self, column: str) -> bool:
        return (column.lower() in map(str.lower, self.names)) != self.is_except


class Cdc(Struct, frozen=True, omit_defaults=True):
    keys: tuple[str, ...]
    from_snapshot: bool = False
    sequence_fields: tuple[str, ...] = ()
    """The names of the sequence's parts, if it is a struct."""
    sequence_sources: tuple[str, ...] = ()
    """For each part of the sequence, the column that it is, or nothing if it is another expression."""
    columns: Selection = Selection()
    keeps_history: bool = False
    """SCD type 2."""
    tracked: Selection = Selection()
    ignores_nulls: Selection = Selection(is_except=False)

    @property
    def sequence_columns(self) -> list[str]:
        """The columns that a flow's query gains for the sequence."""
        return [f"_refresh_sequence_{place}" for place in range(len(self.sequence_fields) or 1)]

    @property
    def own_columns(self) -> list[str]:
        """The columns that an event has beside its values."""
        return [*self.sequence_columns, ACTION]

    @property
    def shape(self) -> str:
        """What stored events can't change, in the definition's words."""
        origin = "FROM SNAPSHOT " * self.from_snapshot
        parts = f" SEQUENCE BY {len(self.sequence_fields)} parts" if self.sequence_fields else ""
        return f"{origin}KEYS ({', '.join(sorted(self.keys)).lower()}){parts} SCD TYPE {1 + self.keeps_history}"
