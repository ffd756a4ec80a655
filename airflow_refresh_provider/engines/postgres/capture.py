"""Reading a tracked table's new rows exactly once.

A position is a snapshot, and the new rows are those whose transaction that snapshot couldn't see. Unlike a cursor
on a column, that doesn't care in which order transactions commit.
"""

from __future__ import annotations

import time

from airflow_refresh_provider.engines.cancellation import Cancellation
from airflow_refresh_provider.engines.postgres.database import Database, literal, name
from airflow_refresh_provider.engines.postgres.relations import SCHEMA, Resolved
from airflow_refresh_provider.engines.postgres.tracking import LogTotals
from airflow_refresh_provider.engines.protocols import ChangeKind
from airflow_refresh_provider.errors import Conflict, HistoryLost
from airflow_refresh_provider.stored import Stored, digest

_WRITERS = """
    SELECT DISTINCT virtualtransaction FROM pg_locks
    WHERE relation = ANY(%s::oid[]) AND mode = 'RowExclusiveLock' AND granted
        AND database = (SELECT oid FROM pg_database WHERE datname = current_database())"""


class LogPosition(Stored):
    members: list[int]
    layout: str
    inserts: int
    rewrites: int
    gaps: int
    snapshot: str | None
    columns: dict[str, int]

    @classmethod
    def of(cls, source: Resolved, logs: list[LogTotals], snapshot: str | None, columns: dict[str, int]) -> LogPosition:
        layout = digest(source.shape, [relation.file for relation in source.relations])
        inserts, rewrites, gaps = (sum(log[field] for log in logs) for field in range(3))
        return cls([relation.oid for relation in source.relations], layout, inserts, rewrites, gaps, snapshot, columns)

    @classmethod
    def parse(cls, version: str | None) -> LogPosition | None:
        return cls.from_json(version) if version and version.startswith("{") else None

    def change_since(self, before: LogPosition | None, read_up_to: str | None) -> tuple[ChangeKind, str]:
        """The kind of change and its reason. ``read_up_to`` is the snapshot from which the log has kept our rows."""
        if before is None:
            return "lost", "wasn't tracked before"
        if before.members[0] != self.members[0]:
            return "lost", "was created again"
        has_inserts, rows_were_kept = before.inserts != self.inserts, before.snapshot and before.snapshot == read_up_to
        if before.gaps != self.gaps or (has_inserts and not rows_were_kept):
            return "lost", "changed while its rows weren't captured" if self.snapshot else "changed"
        # Captured rows are read by their columns' names.
        if has_inserts and any(self.columns.get(name, n) != n for name, n in before.columns.items()):
            return "lost", "gave a column's name to another while rows were unread"
        if before.rewrites != self.rewrites or set(before.members) - set(self.members):
            return "rewritten", "had updates or deletes"
        if before.layout != self.layout:
            return "altered", "changed its columns or its storage"
        return "appended" if has_inserts else "none", "has new rows"


class Consumer:
    """One target's claim on the new rows of tracked tables."""

    def __init__(self, database: Database, target: str) -> None:
        self._database, self._target = database, target

    def register(self, source: Resolved, cancellation: Cancellation, *, wait: bool) -> None:
        """Before the refresh's transaction. From here on, writers capture their rows."""
        insert = f"INSERT INTO {SCHEMA}.consumers (relid, target) VALUES (%s::oid, %s) ON CONFLICT DO NOTHING"
        self._database.fetch(insert, [source.head.oid, self._target])
        if wait and self.positions().get(source.head.oid) is None:
            # Those who began before may not have. Once they are done, the first load's snapshot has their rows.
            members = [[relation.oid for relation in source.relations]]
            writers = set(self._database.fetch(_WRITERS, members))
            while writers:
                cancellation.check()
                time.sleep(0.05)
                writers &= set(self._database.fetch(_WRITERS, members))

    def positions(self) -> dict[int, str | None]:
        return dict(
            self._database.fetch(
                f"SELECT relid, snapshot::text FROM {SCHEMA}.consumers WHERE target = %s", [self._target]
            )
        )

    def advance(self, tables: list[int], snapshot: str) -> None:
        """In the refresh's transaction. Claims on other tables end."""
        moved = self._database.fetch(
            f"UPDATE {SCHEMA}.consumers SET snapshot = %s::pg_snapshot, target_oid = target::regclass "
            "WHERE target = %s AND relid = ANY(%s::oid[]) RETURNING relid",
            [snapshot, self._target, tables],
        )
        if len(moved) != len(tables):
            raise Conflict("A source's tracking changed during the refresh.")
        self._database.fetch(
            f"DELETE FROM {SCHEMA}.consumers WHERE target = %s AND relid <> ALL(%s::oid[])", [self._target, tables]
        )


def load_new_rows(database: Database, source: Resolved, since: LogPosition, table: str) -> None:
    """Into a temporary table with the source's columns."""
    head = source.head
    database.fetch(f"CREATE TEMPORARY TABLE {table} ON COMMIT DROP AS SELECT * FROM {head.sql} WITH NO DATA")
    if since.snapshot is None:
        return
    snapshot = f"{literal(since.snapshot)}::pg_snapshot"
    unread = (
        f"relid = {head.oid} AND xid >= pg_snapshot_xmin({snapshot}) AND NOT pg_visible_in_snapshot(xid, {snapshot})"
    )
    attributes = database.fetch(
        "SELECT attname, format_type(atttypid, atttypmod), atthasdef OR attidentity <> '' FROM pg_attribute "
        "WHERE attrelid = %s::oid AND attnum > 0 AND NOT attisdropped",
        [head.oid],
    )
    types = {column: type_ for column, type_, _ in attributes}
    # Rows keep the columns that their table, or partition, had when they were written.
    for number, (columns,) in enumerate(
        database.fetch(f"SELECT DISTINCT columns FROM {SCHEMA}.captured WHERE {unread}")
    ):
        for column, _, has_default in attributes:
            if column not in columns and (has_default or set(columns) - types.keys()):
                raise HistoryLost(f"{head.sql} got the column '{column}' after rows that aren't read yet were written")
        layout, kept = f"{table}_{number}", [name(column) for column in columns if column in types]
        fields = ", ".join(f"{name(column)} {types.get(column, 'text')}" for column in columns)
        database.fetch(f"CREATE TEMPORARY TABLE {layout} ({fields}) ON COMMIT DROP")
        database.fetch(f"""
            INSERT INTO {table} ({", ".join(kept)}) SELECT {", ".join(f"(decoded).{column}" for column in kept)} FROM (
                SELECT unnest(rows)::pg_temp.{layout} AS decoded FROM {SCHEMA}.captured
                WHERE {unread} AND columns = ARRAY[{", ".join(map(literal, columns))}]::name[] OFFSET 0
            ) AS _captured""")
