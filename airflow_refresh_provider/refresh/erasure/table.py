"""Erasing rows from one streaming table, in a commit that reads no source and moves no position."""

from __future__ import annotations

import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from msgspec.structs import replace

from airflow_refresh_provider.engines.abilities import Erases
from airflow_refresh_provider.engines.cancellation import Cancellation
from airflow_refresh_provider.engines.protocols import Engine
from airflow_refresh_provider.errors import InvalidValue
from airflow_refresh_provider.model.pipeline import Pipeline
from airflow_refresh_provider.refresh.attempt import Attempt, situation_in
from airflow_refresh_provider.refresh.checkpoint import Checkpoint
from airflow_refresh_provider.refresh.decide.refusals import check_target
from airflow_refresh_provider.refresh.erasure.condition import Condition
from airflow_refresh_provider.refresh.flows.forgetting import forget
from airflow_refresh_provider.refresh.flows.totals_forgetting import ErasableTotals, Found

_LOSS = {"(erased)": "rows were erased from it, which would come back from any source that still has them"}


class Erased(NamedTuple):
    rows: int
    doubts: list[str]
    """What the table keeps and couldn't be read."""


def erase_from(pipeline: Pipeline, engine: Engine, condition: Condition, cancellation: Cancellation) -> Erased:
    """Raises ``Conflict`` if a refresh commits first."""
    with _opened(pipeline, engine, cancellation) as (attempt, writer, checkpoint):
        earlier_warnings = len(warnings := attempt.transaction.warnings)
        write, changes_state, rows_of_totals = forget(attempt, condition, writer.stored_rows())
        doubts = [] if pipeline.flow_kind == "totals" else warnings[earlier_warnings:]  # Those are of its sources.
        if erased := rows_of_totals or (write.deleted_rows if write else 0):
            provenance = replace(checkpoint.provenance, losses=checkpoint.provenance.losses | _LOSS)
            checkpoint = replace(checkpoint, provenance=provenance)
        if write:
            rows = checkpoint.rows + write.rows - write.deleted_rows
            checkpoint = replace(checkpoint, rows=rows, data_id=uuid.uuid4().hex)
        if write or changes_state:
            writer.commit_erasure(write, checkpoint.to_json())
        return Erased(erased, doubts)


def search_totals(pipeline: Pipeline, engine: Engine, condition: Condition, cancellation: Cancellation) -> Found:
    """Search a table that aggregates a stream, whose totals may have values that its rows don't show. Nothing is written."""
    with _opened(pipeline, engine, cancellation) as (attempt, writer, _):
        return ErasableTotals(attempt, condition).search(writer.stored_rows())


@contextmanager
def _opened(
    pipeline: Pipeline, engine: Engine, cancellation: Cancellation
) -> Iterator[tuple[Attempt, Erases, Checkpoint]]:
    with cancellation.timing(), engine.transaction(pipeline, cancellation) as transaction:
        situation, writer = situation_in(transaction, pipeline, engine.capabilities), transaction.writer
        check_target(situation)
        if not isinstance(writer, Erases):
            raise InvalidValue("Its system can't erase rows from a streaming table.")
        if (checkpoint := situation.continued) is None or situation.target.edited:
            raise InvalidValue("It isn't as a refresh of this definition left it. Refresh it first.")
        yield Attempt(situation, transaction), writer, checkpoint
