"""Bring a view up to date through its stages, from the rows that its sources gained and lost."""

from __future__ import annotations

from collections.abc import Mapping

from airflow_refresh_provider.engines.protocols import Append, Change, Obstacle, Patch, SignedRows, Write
from airflow_refresh_provider.errors import BrokenExpectation, HistoryLost, OutOfStep, QueryError
from airflow_refresh_provider.incremental.changes import Changes, difference
from airflow_refresh_provider.incremental.maintenance import RowsBySign
from airflow_refresh_provider.incremental.view import View
from airflow_refresh_provider.model.source import Source
from airflow_refresh_provider.refresh.plan import (
    NO_STATE,
    Refresh,
    SourceChanges,
    Work,
    source_obstacle,
)
from airflow_refresh_provider.refresh.shaping import shape
from airflow_refresh_provider.refresh.stages import stages_obstacle
from airflow_refresh_provider.sql.quoting import quote_name


def maintain(refresh: Refresh, changed: SourceChanges) -> Work | Obstacle:
    if isinstance(view := refresh.view, Obstacle):
        return view
    if why := stages_obstacle(refresh.pipeline, view, changed):
        return Obstacle(why)
    readable = {}
    for source, change in changed.items():
        if not isinstance(change.signed_rows, SignedRows):
            return Obstacle(_why_unreadable(source, change))
        readable[source] = change.signed_rows
    try:
        return _through_stages(refresh, view, readable)
    except BrokenExpectation:
        raise
    except HistoryLost as error:
        raise OutOfStep(str(error)) from None
    except QueryError as error:  # The whole query will fail too, unless only a slice's own plan meets the bad value.
        raise OutOfStep(f"computing its changes failed ({str(error).rstrip('.')})") from None


def _why_unreadable(source: Source, change: Change) -> str:
    if isinstance(change.signed_rows, Obstacle):
        return f"{source.name} {change.signed_rows.why}"
    if change.kind in ("appended", "rewritten") and (why := source_obstacle(source, change)):
        return why
    return f"{source.name} {change.reason}"


def _through_stages(refresh: Refresh, view: View, sources: Mapping[Source, SignedRows]) -> Work | Obstacle:
    if why := refresh.choice.recomputes(view, {source: rows.estimate() for source, rows in sources.items()}):
        return Obstacle(why)
    run = refresh.maintenance()
    if not view.states <= run.states.names():
        return Obstacle(NO_STATE)

    def read(source: Source) -> RowsBySign:
        names = refresh.journal.reads_changes(source, sources[source].read())
        return [(sign, quote_name(*name, dialect=run.bench.dialect)) for sign, name in names.items()]

    if changes := run.advance(view.result, sources, read):
        return _written(refresh, view, changes)
    return Work("incremental", None, {rule.name: 0 for rule in refresh.pipeline.expectations})


def _written(refresh: Refresh, view: View, changes: Changes) -> Work:
    pipeline, compute = refresh.pipeline, refresh.compute
    new, gone = (view.as_written(f"({changes.rows(view.columns, sign)})") for sign in (1, -1))
    rows, deleted_rows, violations = changes.inserted, changes.deleted, dict[str, int]()
    if pipeline.columns or pipeline.expectations or len(view.result.types) > len(view.columns):
        (new, rows, violations), (gone, deleted_rows, _) = shape(compute, pipeline, new), shape(compute, pipeline, gone)
        if rows and deleted_rows:  # Rows that differed may no longer, once they are cast or have lost a column.
            (new, rows), (gone, deleted_rows) = cancelled(refresh, new, gone)
    return Work("incremental", write_of(new, rows, gone, deleted_rows), violations)


def write_of(new: str, rows: int, gone: str, deleted_rows: int) -> Write | None:
    return Patch(new, rows, gone, deleted_rows) if deleted_rows else Append(new, rows) if rows else None


def cancelled(refresh: Refresh, new: str, gone: str) -> tuple[tuple[str, int], tuple[str, int]]:
    """Each query without the rows that the other has too, and its number of rows."""
    bench = refresh.maintenance().bench
    fields = bench.describe(new)
    types = {f"c{place}": field.type for place, field in enumerate(fields)}
    sides = (f"SELECT * FROM ({sql}) AS _shaped ({', '.join(types)})" for sql in (new, gone))
    if (left := difference(bench, types, *sides)) is None:
        return (new, 0), (gone, 0)
    named = [
        f"{column} AS {quote_name(it.name, dialect=bench.dialect)}" for column, it in zip(types, fields, strict=True)
    ]
    return (left.rows(named, 1), left.inserted), (left.rows(named, -1), left.deleted)
