"""A flow's query over the new rows of its sources alone."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from airflow_refresh_provider.engines.protocols import Name, Obstacle
from airflow_refresh_provider.errors import FULL_REFRESH, HistoryLost, InvalidValue, StreamBroken
from airflow_refresh_provider.incremental.appends.analysis import NotBatchable, refuse_stream
from airflow_refresh_provider.incremental.appends.batch import Batch
from airflow_refresh_provider.model.pipeline import Reference
from airflow_refresh_provider.model.source import Source
from airflow_refresh_provider.refresh.attempt import Attempt
from airflow_refresh_provider.refresh.decision import Step
from airflow_refresh_provider.refresh.flows.uniting import judged_columns, with_nulls_for
from airflow_refresh_provider.sql.fields import Field


def batch_of(attempt: Attempt, step: Step, grows: Callable[[Reference], bool]) -> Batch:
    """Return the query with new rows in place of the references that grow, and all rows in place of the others."""
    sources = attempt.sources_of(step.flow)
    new_rows: dict[Source, Name] = {}

    def rows(reference: Reference) -> Name:
        if not grows(reference):
            return sources.all_rows(reference)
        if (source := reference.source) not in new_rows:
            if isinstance(read := step.changes[source].new_rows, Obstacle):
                raise NotBatchable(f"{source.name} {read.why}")
            new_rows[source] = attempt.journal.reads(source, read(), are_new=True)
        return new_rows[source]

    sql = sources.query(rows)
    return Batch(sql, attempt.compute.dialect, {name[-1] for name in new_rows.values()})


def streamed_rows(attempt: Attempt, steps: Sequence[Step]) -> list[str]:
    """Return a query for the rows that each step brings, with all columns that the table's expectations read."""
    situation, compute = attempt.situation, attempt.compute
    queries = [_rows_of(attempt, step) for step in steps]

    def known() -> Iterator[Field]:
        yield from () if situation.starts_over else situation.target.fields()
        yield from (field for sql in queries for field in compute.describe(sql))

    judged = judged_columns(attempt.pipeline, known())
    return [with_nulls_for(compute, sql, judged) for sql in queries]


def _rows_of(attempt: Attempt, step: Step) -> str:
    if step.reads == "new rows":
        return _added_rows(attempt, step)
    if step.flow.query.streams:
        _added_rows(attempt, step)  # Refuses a query that later batches couldn't add to.
    return attempt.sources_of(step.flow).query()


def _added_rows(attempt: Attempt, step: Step) -> str:
    try:
        batch = batch_of(attempt, step, lambda reference: reference.stream)
        # Only the engine knows whether a function that sqlglot doesn't know is an aggregate, which gives a row for none.
        if batch.calls_unknown_function() and attempt.compute.fetch(batch.over_no_rows()):
            raise NotBatchable("an aggregate")
        return batch.added_rows()
    except NotBatchable as obstacle:
        raise InvalidValue(refuse_stream(str(obstacle))) from None
    except HistoryLost as error:
        raise StreamBroken(f"{error}. {FULL_REFRESH}.") from None
