"""Committing a result, its checkpoint and the pipeline's place in the trigger log, in the refresh's transaction."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from airflow_refresh_provider.engines.postgres.compute import PostgresCompute
from airflow_refresh_provider.engines.postgres.snapshot import SourcesInSnapshot
from airflow_refresh_provider.engines.postgres.state_privacy import hide_states
from airflow_refresh_provider.engines.postgres.states import GuardedStates, PostgresStates
from airflow_refresh_provider.engines.postgres.target import PostgresTarget
from airflow_refresh_provider.engines.protocols import Append, Counts, MakeCheckpoint, Patch, Replace, Target, Write
from airflow_refresh_provider.incremental.workbench import States, Workbench
from airflow_refresh_provider.model.source import Source


def write_rows(compute: PostgresCompute, target: PostgresTarget, write: Write, warnings: list[str]) -> Counts | None:
    """Carry out a write in the open transaction, and return how it changed the target. None if not at all."""
    if isinstance(write, Append):
        target.append(write)
        return Counts(write.rows, 0)
    if isinstance(write, Patch):
        target.patch(write)
        return Counts(write.rows, write.deleted_rows)
    # These statements join results that have no statistics, where a nested loop could take for ever.
    compute.fetch("SET LOCAL enable_nestloop = off; SET LOCAL jit = off")
    compute.make_room_for_hashing()
    counts = target.replace(write)
    if counts and target.misplaces_columns(write.sql):
        warnings.append(
            f"The columns of {target.sql} keep their earlier order, which isn't the query's. "
            "To put them in order, remove it with `airflow refresh drop`, and refresh."
        )
    return counts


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
        if isinstance(write, Replace):
            self.cache.sweep_cache()
        counts = write_rows(self.compute, self.target, write, self.warnings) if write else None
        self.target.note_sources(source.head.parts for source in self.sources.resolved.values())
        if self.cache.created:
            self.warnings += hide_states(self.sources, self.target).warnings
        target_oid = self.target.record(checkpoint(counts))
        self.sources.move_claims(self._wanted)
        self.compute.fetch("COMMIT")
        self.warnings += self.sources.trim_log(target_oid)
