"""Checkpoints that lie in a table, in a warehouse that now keeps them in each target's note.

0.1.0 kept all of them in that table, and 0.2.0 those on Spark. Each moves to its note with the next commit.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from airflow_refresh_provider.stored import digest

if TYPE_CHECKING:
    from airflow_refresh_provider.engines.protocols import Name
    from airflow_refresh_provider.engines.warehouses.adapters.base import Adapter

_TABLE = "_airflow_refresh"


class OldRow(NamedTuple):
    checkpoint: str
    removal: str
    """The statement that deletes the row."""


def old_row_of(adapter: Adapter, target: Name) -> OldRow | None:
    if adapter.note(table := (*target[:-1], _TABLE)) is None:
        return None
    its_rows = f"FROM {adapter.name(*table)} WHERE target_key = '{digest(target[-1])}'"
    states = {state for (state,) in adapter.fetch(f"SELECT state {its_rows}")}
    # Racing first loads left several rows, and none of those is believed.
    return OldRow(states.pop() if len(states) == 1 else "claimed", f"DELETE {its_rows}") if states else None


def targets_with_old_rows(adapter: Adapter, schema: Name, tables: list[str]) -> list[str]:
    query = f"SELECT target_name FROM {adapter.name(*schema, _TABLE)}"
    return [name for (name,) in adapter.try_fetch(query) or ()] if _TABLE in tables else []
