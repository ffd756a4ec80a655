"""What a warehouse's target held when we left it. No trigger or id there says who has touched a table."""

from __future__ import annotations

from airflow_refresh_provider.engines.generic.client import Client, digest_of_rows
from airflow_refresh_provider.engines.protocols import Target
from airflow_refresh_provider.engines.seals import seal_in
from airflow_refresh_provider.stored import digest

MOST_COMPARED = 10_000
CLAIMED = "claimed"
"""Stands in for a checkpoint while a table is made, which commits at once on most systems."""


def seal_of(client: Client, table: str) -> list[str]:
    """A hash of all of a small table, or of the size of a large one, and then one of each column's name."""
    [(count,)] = client.fetch(f"SELECT count(*) FROM {table}")
    columns, rows, _ = client.run(f"SELECT * FROM {table}{'' if count <= MOST_COMPARED else ' WHERE 1 = 0'}")
    return [digest(int(count), digest_of_rows(rows)), *(digest(column, length=6) for column in columns)]


def existing_target(client: Client, table: str, stored: str | None) -> Target:
    """``stored`` is the state in its row of the table of checkpoints."""
    if stored is None or stored == CLAIMED:
        return Target(True, ours=stored is not None)
    if (sealed := seal_in(stored)) is None:
        return Target(True, True, stored)
    now = seal_of(client, table)
    if set(sealed[1:]).isdisjoint(now[1:]):  # Ours was dropped, and someone has used its name.
        return Target(True)
    return Target(True, True, stored, edited=sealed != now)
