"""Taking erased rows out of a target in PostgreSQL."""

from __future__ import annotations

from collections.abc import Callable

from airflow_refresh_provider.engines.postgres.attachments import Attachments
from airflow_refresh_provider.engines.postgres.database import name
from airflow_refresh_provider.engines.postgres.erasure_marks import start_erasure
from airflow_refresh_provider.engines.postgres.exchange import Exchange
from airflow_refresh_provider.engines.postgres.patching import replace_rows
from airflow_refresh_provider.engines.postgres.state_privacy import hide_states
from airflow_refresh_provider.engines.postgres.writer import PostgresWriter
from airflow_refresh_provider.engines.protocols import Counts, MakeCheckpoint, Patch, Write


class ErasingWriter(PostgresWriter):
    """A ``PostgresWriter`` that also ``Erases``."""

    _mark: Callable[[], None] | None = None

    def follow_erasure(self) -> None:
        self._mark = start_erasure(self.compute.database, self.target.sql)

    def commit(self, write: Write | None, checkpoint: MakeCheckpoint) -> None:
        def once_written(counts: Counts | None) -> str:
            if self._mark and counts and not counts.inserted:
                self._mark()
            return checkpoint(counts)

        super().commit(write, once_written)

    def commit_erasure(self, write: Patch | None, checkpoint: str) -> None:
        """The rows have the columns that users added too. ``PostgresTarget.patch`` would take those for the query's."""
        database, table = self.compute.database, self.target.sql
        if write:
            exchange = Exchange(database, table, [name(field.name) for field in database.fields(write.deleted_sql)])
            mark = start_erasure(database, table)
            with Attachments.of(database, table).expecting(gain=write.rows - write.deleted_rows):
                replace_rows(exchange, write.deleted_sql, write.sql if write.rows else None, [])
            mark()
        self.cache.sweep_cache()
        if self.cache.created:
            hide_states(self.sources, self.target)
        self.target.store(checkpoint)
        self.compute.fetch("COMMIT")
