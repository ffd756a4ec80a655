"""Removing what PostgreSQL keeps for us of the rows that a table no longer has: the log's copies, and samples of values.

The log drops a copy once every claim has passed it. A view or a dated trigger that is behind can do without its copies,
since it notices that they are gone and reads the table itself. So its claim is moved on. A stream can't, and is named.
"""

from __future__ import annotations

from airflow_refresh_provider.engines.postgres import tracking
from airflow_refresh_provider.engines.postgres.attachments import Attachments
from airflow_refresh_provider.engines.postgres.database import Database
from airflow_refresh_provider.engines.postgres.log import HOW_TO_UPGRADE, find_log
from airflow_refresh_provider.engines.postgres.relations import SCHEMA, CatalogRelation, ResolvedSource
from airflow_refresh_provider.engines.postgres.samples import sample_again
from airflow_refresh_provider.engines.postgres.target_table import TargetTable, is_ours
from airflow_refresh_provider.model import naming

_OLD_COPIES = f"""
    SELECT true FROM {SCHEMA}.changed_rows AS copy
    WHERE copy.relid = %(table)s::oid AND pg_visible_in_snapshot(xid, %(snapshot)s::pg_snapshot)"""
_HOLDS_OLD_COPIES = f"""
    claim.relid = %(table)s::oid AND holds AND EXISTS (
        {_OLD_COPIES} AND (signed OR sign IS NULL) AND pg_visible_in_snapshot(xid, claim.snapshot) IS NOT TRUE)"""
_MOVE_CLAIMS = f"""
    UPDATE {SCHEMA}.consumers AS claim SET snapshot = %(snapshot)s::pg_snapshot WHERE signed AND {_HOLDS_OLD_COPIES}"""
_HOLDERS = f"SELECT target FROM {SCHEMA}.consumers AS claim WHERE {_HOLDS_OLD_COPIES} ORDER BY 1"
_WAIT_FOR_TIDYING = "SELECT pg_advisory_xact_lock(hashtext('airflow_refresh.tidy'), %s::oid::int)"


class PostgresPurge:
    def __init__(self, database: Database, source: ResolvedSource) -> None:
        self._database, self._source = database, source
        self._snapshot = database.value("SELECT pg_current_snapshot()::text")

    def is_awaited_at(self, position: str) -> bool:
        """A stream's claim already keeps what it has yet to read."""
        return False

    def run(self) -> list[str]:
        database, head = self._database, self._source.head
        attachments = Attachments.of(database, head.sql)
        if attachments.has_row_security and not attachments.lets_all_rows_through():
            return [f"Its row security may hide rows from {database.user}. Erase as a role that sees them all."]
        return [*(self._sample_again() if is_ours(database, head.oid) else ()), *self._purge_log()]

    def _purge_log(self) -> list[str]:
        if not (log := find_log(self._database)):
            return []
        if not log.is_usable:
            return [f"The trigger log may hold copies of its rows. {HOW_TO_UPGRADE}, and erase again."]
        return [left for table in self._source.tables if (left := self._drop_copies(table))]

    def _sample_again(self) -> list[str]:
        target = TargetTable(self._database, naming.table(self._source.head.parts))
        with self._database.transaction():
            self._database.wait_for_lock(target.sql)
            tables = [target.sql, *map(target.states.sql, target.states.names())]
            return [left for table in tables if (left := sample_again(self._database, table))]

    def _drop_copies(self, table: CatalogRelation) -> str | None:
        database, arguments = self._database, {"table": table.oid, "snapshot": self._snapshot}
        if not database.fetch(f"{_OLD_COPIES} LIMIT 1", arguments):
            return None
        with database.transaction():
            database.fetch(_MOVE_CLAIMS, arguments)
            database.fetch(_WAIT_FOR_TIDYING, [table.oid])
            tracking.tidy(database, [table.oid])
        if not database.fetch(f"{_OLD_COPIES} LIMIT 1", arguments):
            return None
        holders = ", ".join(holder for (holder,) in database.fetch(_HOLDERS, arguments)) or "another role's reader"
        return (
            f"The trigger log keeps copies of rows of {table.sql} that {holders} has yet to read. Refresh that, or end "
            "its claim with `airflow refresh track --forget`, and erase again."
        )
