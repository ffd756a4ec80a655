"""Planning a streaming table's refresh: append what is new, or stop and say why that can't be told."""

from __future__ import annotations

from collections.abc import Mapping

from airflow_refresh_provider.engines.protocols import Obstacle, Since
from airflow_refresh_provider.errors import FULL_REFRESH, RefreshError, SourceError
from airflow_refresh_provider.model.pipeline import RESET_ALLOWED
from airflow_refresh_provider.model.source import Source
from airflow_refresh_provider.refresh.checkpoint import Result
from airflow_refresh_provider.refresh.plan import (
    NOTHING_NEW,
    Plan,
    Refresh,
    SourceChanges,
    describe_changes,
    positions_of,
)
from airflow_refresh_provider.refresh.positions import match_positions
from airflow_refresh_provider.refresh.strategies.append import append_batch, checked_batch
from airflow_refresh_provider.refresh.strategies.recompute import recompute


def plan_stream(refresh: Refresh) -> Plan:
    try:
        return _plan(refresh)
    except RefreshError as error:
        # The readers and strategies that name this remedy don't know what it costs.
        if refresh.previous and not refresh.full and "full refresh" in str(error):
            forbidden = "" if refresh.pipeline.allows_reset else f", and '{RESET_ALLOWED}' forbids it"
            error.args = (
                f"{error} A full refresh drops the {refresh.previous.rows:,} rows that it has streamed{forbidden}.",
            )
        raise


def _plan(refresh: Refresh) -> Plan:
    pipeline, previous = refresh.pipeline, refresh.previous
    if not refresh.capabilities.appends:
        raise SourceError(
            f"{pipeline.streams[0].name} can't be streamed: its system can't tell new rows apart safely. "
            "Use a materialized view."
        )
    if refresh.target.ours and refresh.target.edited and not refresh.full:
        raise SourceError(
            f"Someone else changed {pipeline.name}, as by a restore or an overwrite, so its "
            f"checkpoint no longer holds. {FULL_REFRESH}."
        )

    if (reason := refresh.reason_to_rebuild()) or previous is None:
        changes = _compare(refresh, dict.fromkeys(refresh.readers, Since()))
        checked_batch(refresh, changes)  # Refuses a query that later batches couldn't add to.
        result: Result = "appended" if previous is None else "recomputed"
        return Plan(result, reason or "first load", positions_of(changes), recompute(refresh, {}))

    since, unclaimed = match_positions(refresh, previous)
    changes = _compare(refresh, since)
    # A source that leaves the query keeps its position, or its rows would come twice when it returns.
    positions = unclaimed | positions_of(changes)
    if all(change.kind == "none" for change in changes.values()):
        return Plan("no_change", NOTHING_NEW, positions)
    return Plan("appended", describe_changes(changes), positions, append_batch(refresh, changes))


def _compare(refresh: Refresh, since: Mapping[Source, Since]) -> SourceChanges:
    changes = {source: reader.compare(since[source]) for source, reader in refresh.readers.items()}
    refresh.journal.compared(changes)
    for source, change in changes.items():
        if isinstance(change.new_rows, Obstacle):
            raise SourceError(f"{source.name} can't be streamed: it {change.new_rows.why}.")
    strict = {it.source for it in refresh.pipeline.query.references if it.stream and not it.skip_change_commits}
    for source, change in changes.items():
        if change.kind == "rewritten" and source in strict:
            raise SourceError(
                f"{source.name} {change.reason}, and a streaming table only takes appended rows. {FULL_REFRESH}, "
                "or pass over such changes with STREAM(...) WITH (SKIPCHANGECOMMITS)."
            )
        if change.kind == "lost" and since[source].shared and not since[source].own and not source.files:
            raise SourceError(
                f"{source.name} began as a copy of another source of this query, and the two have parted. To read it "
                "from its start, with any rows that they share, set the property 'refresh.moved_source' = 'new'."
            )
        if change.kind in ("lost", "unknown") and since[source].first is not None:
            raise SourceError(f"{source.name} {change.reason}, so its new rows can't be told apart. {FULL_REFRESH}.")
    return changes
