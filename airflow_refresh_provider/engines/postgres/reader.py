"""A PostgreSQL table or view as a source. A tracked table is known by its OID, which outlasts any rename."""

from __future__ import annotations

from functools import partial

from airflow_refresh_provider.engines.postgres.capture import LogPosition, load_new_rows
from airflow_refresh_provider.engines.postgres.relations import (
    changes_by_itself,
    column_numbers,
    has_row_security,
    scan,
)
from airflow_refresh_provider.engines.postgres.snapshot import SourcesInSnapshot
from airflow_refresh_provider.engines.protocols import Change, Name, Obstacle, Since
from airflow_refresh_provider.model.source import Source


class PostgresReader:
    def __init__(self, sources: SourcesInSnapshot, source: Source) -> None:
        self._sources, self._source, self._resolved = sources, source, sources.resolved[source.key]
        self._database = sources.compute.database

    def recognizes(self, position: str) -> bool:
        parsed = LogPosition.parse(position)
        return parsed is not None and parsed.members[0] == self._resolved.head.oid

    def rows(self) -> Name:
        return self._resolved.head.parts

    def compare(self, since: Since) -> Change:
        sources, resolved, before = self._sources, self._resolved, LogPosition.parse(since.first)
        new_rows = self._obstacle() or (partial(self._rows_after, before) if before else self.rows)
        if sources.unsteady_function:
            return Change(
                "unknown", None, f"is read with {sources.unsteady_function}(), which isn't IMMUTABLE", new_rows
            )
        if resolved.has_foreign_data or changes_by_itself(self._database, resolved):
            return Change("unknown", None, "can change without a commit here", new_rows)
        if resolved.tables and all(table.oid in sources.logs for table in resolved.tables):
            snapshot = sources.snapshot if resolved.head.oid in sources.followed else None
            logs = [sources.logs[table.oid] for table in resolved.tables]
            position = LogPosition.of(resolved, logs, snapshot, column_numbers(self._database, resolved.head.oid))
            kind, reason = position.change_since(before, sources.read_up_to.get(resolved.head.oid))
            return Change(kind, position.to_json(), reason, new_rows)
        if self._source in sources.streams:
            return Change("unknown", None, "is not tracked", new_rows)
        version = scan(self._database, resolved)
        return Change("none" if version == since.first else "lost", version, "changed, and is not tracked", new_rows)

    def _obstacle(self) -> Obstacle | None:
        head, logs = self._resolved.head, self._sources.logs
        if head.oid in self._sources.followed and head.oid in logs:
            return None
        if head.kind not in ("r", "p") or head.is_partition:
            return Obstacle("is a view or a partition, whose new rows aren't captured. Read the table behind it")
        if head.oid not in logs:
            state = "lost its tracking, perhaps to a new partition" if head.seal else "is not tracked"
            return Obstacle(
                f"{state}. Run `airflow refresh track {head.sql} --conn-id {self._database.conn_id}`, which takes "
                "ownership of the table and CREATE on the database"
            )
        if has_row_security(self._database, self._resolved):
            return Obstacle("has row security, which captured rows would bypass. Grant BYPASSRLS to this role")
        return Obstacle("has new rows in a place where the query can't take them on their own")

    def _rows_after(self, position: LogPosition) -> Name:
        compute = self._sources.compute
        compute.make_room_for_hashing()
        load_new_rows(self._database, self._resolved, position, table := compute.new_name())
        return "pg_temp", table
