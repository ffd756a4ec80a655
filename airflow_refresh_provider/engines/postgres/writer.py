"""Committing a result, its checkpoint and the pipeline's place in the trigger log, in the refresh's transaction."""

from __future__ import annotations

from dataclasses import dataclass

from airflow_refresh_provider.engines.postgres import tracking
from airflow_refresh_provider.engines.postgres.compute import PostgresCompute
from airflow_refresh_provider.engines.postgres.log import log_format
from airflow_refresh_provider.engines.postgres.snapshot import SourcesInSnapshot
from airflow_refresh_provider.engines.postgres.target import PostgresTarget
from airflow_refresh_provider.engines.protocols import Append, Counts, MakeCheckpoint, Target, Write
from airflow_refresh_provider.errors import RefreshError


@dataclass
class PostgresWriter:
    compute: PostgresCompute
    target: PostgresTarget
    sources: SourcesInSnapshot
    warnings: list[str]

    def inspect(self) -> Target:
        return self.target.describe()

    def commit(self, write: Write | None, checkpoint: MakeCheckpoint) -> None:
        sources, counts = self.sources, None
        if isinstance(write, Append):
            self.target.append(write.sql)
            counts = Counts(write.rows, 0)
        elif write:
            # These statements join results that have no statistics, where a nested loop could take for ever.
            self.compute.fetch("SET LOCAL enable_nestloop = off; SET LOCAL jit = off")
            self.compute.make_room_for_hashing()
            self.target.keep_state(write.state)
            counts = self.target.replace(write)
        self.target.record(checkpoint(counts))
        if sources.followed or sources.read_up_to:
            sources.consumer.advance(sorted(sources.followed), sources.snapshot)
        self.compute.fetch("COMMIT")
        self._trim_log()

    def _trim_log(self) -> None:
        database = self.compute.database
        try:
            if log_format(database):
                target = database.value("SELECT %s::regclass::oid", [self.target.sql])
                for table in {target, *self.sources.logs, *self.sources.read_up_to}:
                    tracking.tidy(database, table)
        except RefreshError as error:  # The refresh is committed, and the next one tidies again.
            self.warnings.append(f"Couldn't trim the trigger log: {error}")
