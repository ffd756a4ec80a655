"""Committing a result, its checkpoint and the pipeline's place in the trigger log, in the refresh's transaction."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from airflow_refresh_provider.engines.postgres.compute import PostgresCompute
from airflow_refresh_provider.engines.postgres.snapshot import SourcesInSnapshot
from airflow_refresh_provider.engines.postgres.state_privacy import hide_states
from airflow_refresh_provider.engines.postgres.states import GuardedStates, PostgresStates
from airflow_refresh_provider.engines.postgres.target import PostgresTarget
from airflow_refresh_provider.engines.protocols import Append, Counts, MakeCheckpoint, Patch, Target, Write
from airflow_refresh_provider.incremental.workbench import States, Workbench
from airflow_refresh_provider.model.source import Source


@dataclass
class PostgresWriter:
    compute: PostgresCompute
    target: PostgresTarget
    found: Target
    sources: SourcesInSnapshot
    cache: PostgresStates
    warnings: list[str]
    bench: Workbench
    _wanted: Collection[Source] | None = None

    def durable(self, flow: str) -> States:
        return GuardedStates(self.cache, flow, self.sources.pipeline.name)

    def discard_durable(self) -> None:
        self.cache.discard_durable()

    def follow_only(self, sources: Collection[Source]) -> None:
        self._wanted = sources

    def stored_rows(self, looked_up_by: Sequence[str] | None = None) -> str:
        if looked_up_by is not None:
            self.target.prepare_to_replace_by(looked_up_by)
        return f"SELECT * FROM {self.target.sql}"

    def inspect(self) -> Target:
        return self.found

    def commit(self, write: Write | None, checkpoint: MakeCheckpoint) -> None:
        counts = None
        if isinstance(write, Append):
            self.target.append(write)
            counts = Counts(write.rows, 0)
        elif isinstance(write, Patch):
            self.target.patch(write)
            counts = Counts(write.rows, write.deleted_rows)
        elif write:
            self.cache.sweep_cache()
            # These statements join results that have no statistics, where a nested loop could take for ever.
            self.compute.fetch("SET LOCAL enable_nestloop = off; SET LOCAL jit = off")
            self.compute.make_room_for_hashing()
            counts = self.target.replace(write)
            if counts and self.target.misplaces_columns(write.sql):
                self.warnings.append(
                    f"The columns of {self.target.sql} keep their earlier order, which isn't the query's. "
                    "To put them in order, remove it with `airflow refresh drop`, and refresh."
                )
        self.target.note_sources(source.head.parts for source in self.sources.resolved.values())
        if self.cache.created:
            self.warnings += hide_states(self.sources, self.target).warnings
        target_oid = self.target.record(checkpoint(counts))
        self.sources.move_claims(self._wanted)
        self.compute.fetch("COMMIT")
        self.warnings += self.sources.trim_log(target_oid)
