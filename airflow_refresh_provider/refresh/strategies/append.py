"""Run the query over the new rows alone, and add its result to the target."""

from __future__ import annotations

from collections.abc import Callable

from msgspec.structs import replace

from airflow_refresh_provider.engines.protocols import Append, Name, Obstacle
from airflow_refresh_provider.errors import FULL_REFRESH, HistoryLost, InvalidValue, SourceError
from airflow_refresh_provider.incremental.appends.analysis import NotBatchable, refuse_stream
from airflow_refresh_provider.incremental.appends.batch import Batch
from airflow_refresh_provider.model.pipeline import Reference
from airflow_refresh_provider.model.source import Source
from airflow_refresh_provider.refresh.plan import Refresh, SourceChanges, Work
from airflow_refresh_provider.refresh.shaping import Shaped, fit_to_target, over_rows, shape
from airflow_refresh_provider.refresh.upgrading import as_the_stream_began


def append_rows(refresh: Refresh, batch: Batch) -> Work:
    rows = shape(refresh.compute, refresh.pipeline, batch.added_rows())
    return append_shaped(refresh, rows._replace(sql=as_the_stream_began(refresh, rows.sql, batch.written)))


def append_shaped(refresh: Refresh, rows: Shaped) -> Work:
    if rows.total == 0:
        return Work("incremental", None, rows.violations)
    target = refresh.target
    if target.can_widen and not _may_widen(refresh):
        target = target._replace(can_widen=lambda stored, wider: False)
    fitted, widened = fit_to_target(refresh.compute, refresh.pipeline, rows.sql, target)
    return Work("incremental", Append(fitted, rows.total, widened), rows.violations)


def _may_widen(refresh: Refresh) -> bool:
    """A type that comes with the data may, and one that is declared. One that an edit of the query brings may be a slip."""
    pipeline, previous = refresh.pipeline, refresh.previous
    on_either = (replace(pipeline, options=replace(pipeline.options, compute=it)) for it in (None, "spark"))
    is_unedited = previous is not None and any(map(previous.is_of, on_either))
    return is_unedited or any(column.type for column in pipeline.columns) or any(it.files for it in pipeline.streams)


def checked_batch(refresh: Refresh, changes: SourceChanges) -> Batch:
    """A streaming table's query over the new rows of its streams."""
    try:
        batch = batch_of(refresh, changes, lambda reference: reference.stream)
        # Only the engine knows whether a function that sqlglot doesn't know is an aggregate, which gives a row for none.
        if batch.calls_unknown_function() and refresh.compute.fetch(batch.over_no_rows()):
            raise NotBatchable("an aggregate")
        batch.added_rows()  # Raises if the query can't be computed batch by batch.
        return batch
    except NotBatchable as obstacle:
        raise InvalidValue(refuse_stream(str(obstacle))) from None
    except HistoryLost as error:
        raise SourceError(f"{error}. {FULL_REFRESH}.") from None


def batch_of(refresh: Refresh, changes: SourceChanges, grows: Callable[[Reference], bool]) -> Batch:
    """The query with new rows in place of the references that grow, and all rows in place of the others."""
    new_rows: dict[Source, Name] = {}

    def rows(reference: Reference) -> Name:
        if not grows(reference):
            return refresh.all_rows(reference)
        if (source := reference.source) not in new_rows:
            if isinstance(read := changes[source].new_rows, Obstacle):
                raise NotBatchable(f"{source.name} {read.why}")
            new_rows[source] = refresh.journal.reads(source, read(), are_new=True)
        return new_rows[source]

    written = over_rows(refresh.pipeline.query, refresh.pipeline.dialect, rows)
    return Batch(
        written,
        refresh.compute.translate(written, refresh.pipeline.dialect),
        refresh.compute.dialect,
        {name[-1] for name in new_rows.values()},
    )
