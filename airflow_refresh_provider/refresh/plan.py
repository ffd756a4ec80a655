"""What a planner is given and what it decides, and the checks that views and streaming tables share."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from airflow_refresh_provider.engines.protocols import (
    Capabilities,
    Change,
    Compute,
    Name,
    Obstacle,
    Reader,
    Replace,
    Target,
    Transaction,
    Write,
)
from airflow_refresh_provider.errors import OutOfStep
from airflow_refresh_provider.incremental.maintenance import Maintenance
from airflow_refresh_provider.incremental.view import View
from airflow_refresh_provider.model.pipeline import Pipeline, Reference
from airflow_refresh_provider.model.source import Source
from airflow_refresh_provider.refresh.checkpoint import Checkpoint, EventLayout, Result
from airflow_refresh_provider.refresh.costs import Choice
from airflow_refresh_provider.refresh.journal import Journal
from airflow_refresh_provider.refresh.outcome import Method
from airflow_refresh_provider.refresh.shaping import Shaped
from airflow_refresh_provider.refresh.stages import stages_of

NOTHING_NEW = "no source changed"
EDITED = "the definition changed"
NO_STATE = "its state wasn't kept"
SourceChanges = Mapping[Source, Change]


class Work(NamedTuple):
    """A staged result, which a strategy hands to the writer."""

    method: Method
    write: Write | None
    """None if the query gave no rows to append."""
    violations: dict[str, int]


class Plan(NamedTuple):
    result: Result
    """The outcome, unless the write turns out to change nothing."""
    reason: str
    positions: dict[str, str]
    work: Work = Work("none", None, {})
    dependencies: str = ""
    skipped: tuple[str, ...] = ()
    """What it passes over on the user's word, and no earlier refresh has."""
    flows: dict[str, dict[str, str]] = {}
    events: EventLayout | None = None
    server: str = ""


@dataclass
class Refresh:
    """One attempt to refresh a pipeline."""

    pipeline: Pipeline
    capabilities: Capabilities
    transaction: Transaction
    target: Target
    previous: Checkpoint | None
    full: bool
    journal: Journal
    choice: Choice
    setback: OutOfStep | None = None
    """What ended an earlier attempt."""
    is_corrected: bool = False
    """Whether someone has changed a streaming table's rows, which its checkpoint doesn't count yet."""

    @property
    def compute(self) -> Compute:
        return self.transaction.workspace.compute

    @cached_property
    def readers(self) -> dict[Source, Reader]:
        """For the sources whose positions are kept, which a streaming table's lookups aren't."""
        pipeline = self.pipeline
        sources = pipeline.streams if pipeline.kind == "streaming_table" else pipeline.sources
        readers = {source: self.transaction.reader(source) for source in sources if source.kind != "unknown"}
        self.journal.lap("opening")
        return readers

    @cached_property
    def view(self) -> View | Obstacle:
        if self.setback and self.setback.of_state:
            return Obstacle(str(self.setback))
        return stages_of(self.pipeline, self.transaction.workspace, self.capabilities, self.all_rows)

    def maintenance(self) -> Maintenance:
        bench, states = self.transaction.workspace.bench, self.transaction.states
        if bench is None or states is None:
            raise OutOfStep("its system keeps no states", of_state=True)
        return Maintenance(bench, states)

    def all_rows(self, reference: Reference) -> Name:
        source = reference.source
        rows = self.readers[source].rows() if source in self.readers else self.transaction.workspace.rows(source)
        return self.journal.reads(source, rows, are_new=False)

    @property
    def starts_over(self) -> bool:
        """Whether a streaming table has nothing to go on from."""
        return self.full or self.previous is None or self.previous.kind != self.pipeline.kind

    def reason_to_rebuild(self) -> str | None:
        if self.full:
            return "a full refresh was asked for"
        if self.target.ours and self.target.edited:
            return "someone else changed the target"
        if self.previous is None:
            return "first load"
        if self.target.doubt:
            return self.target.doubt
        return None if self.previous.kind == self.pipeline.kind else EDITED

    def replace_with(self, rows: Shaped, state: str | None = None) -> Replace:
        """The target's rows are worth comparing with only if they are those of our own last refresh."""
        is_intact = self.previous is not None and not self.full and not self.target.edited
        return Replace(rows.sql, rows.total, is_intact and rows.total <= self.capabilities.compares_up_to, state)


def positions_of(changes: SourceChanges) -> dict[str, str]:
    return {source.portable_key: change.position for source, change in changes.items() if change.position is not None}


def source_obstacle(source: Source, change: Change) -> str | None:
    return f"{source.name} {change.new_rows.why}" if isinstance(change.new_rows, Obstacle) else None


def describe_changes(changes: SourceChanges) -> str:
    return ", ".join(f"{source.name} {change.reason}" for source, change in changes.items() if change.kind != "none")
