"""Planning a streaming table's refresh: append what is new, or stop and say why that can't be told."""

from __future__ import annotations

from collections.abc import Mapping

from airflow_refresh_provider.engines.protocols import Change, Obstacle, Since
from airflow_refresh_provider.errors import FULL_REFRESH, RefreshError, SourceError, skip_remedy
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
from airflow_refresh_provider.refresh.strategies.recompute import run_whole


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
        return _with_skipped(
            refresh, changes, Plan(result, reason or "first load", positions_of(changes), run_whole(refresh))
        )

    since, unclaimed = match_positions(refresh, previous)
    changes = _compare(refresh, since)
    # A source that leaves the query keeps its position, or its rows would come twice when it returns.
    positions = unclaimed | positions_of(changes)
    if all(change.kind == "none" for change in changes.values()):
        return _with_skipped(refresh, changes, Plan("no_change", NOTHING_NEW, positions))
    return _with_skipped(
        refresh, changes, Plan("appended", describe_changes(changes), positions, append_batch(refresh, changes))
    )


def _entry(source: Source, mark: str) -> str:
    """As ``refresh.skip`` has it."""
    return mark if source.files else f"{source.name}@{mark}"


def _to_skip(refresh: Refresh, source: Source) -> list[str]:
    """A table's mark counts once, since a table that is created again would use it for other commits."""
    entries, used = refresh.pipeline.options.skip, refresh.previous.skipped if refresh.previous else ()
    if source.files:
        return list(entries)
    named = (entry.rpartition("@") for entry in entries)
    marks = [mark for name, _, mark in named if f".{source.name}".lower().endswith(f".{name}".lower())]
    return [mark for mark in marks if _entry(source, mark) not in used]


def _with_skipped(refresh: Refresh, changes: SourceChanges, plan: Plan) -> Plan:
    known = refresh.previous.skipped if refresh.previous else ()
    entries = (_entry(source, mark) for source, change in changes.items() for mark in change.skipped)
    if not (skipped := tuple(entry for entry in entries if entry not in known)):
        return plan
    refresh.transaction.warnings.append(f"Passed over {', '.join(skipped)}, as 'refresh.skip' says.")
    return plan._replace(reason=f"{plan.reason}; passed over {', '.join(skipped)}", skipped=skipped)


def _way_past(source: Source, change: Change, what: str) -> str:
    entries = ", ".join(_entry(source, mark) for mark in change.blocking)
    return f" {skip_remedy(entries, what)}" if entries else ""


def _compare(refresh: Refresh, since: Mapping[Source, Since]) -> SourceChanges:
    changes = {
        source: reader.compare(since[source]._replace(skip=_to_skip(refresh, source)))
        for source, reader in refresh.readers.items()
    }
    refresh.journal.compared(changes)
    for source, change in changes.items():
        if isinstance(change.new_rows, Obstacle):
            raise SourceError(f"{source.name} can't be streamed: it {change.new_rows.why}.")
    strict = {it.source for it in refresh.pipeline.query.references if it.stream and not it.skip_change_commits}
    for source, change in changes.items():
        if change.kind == "rewritten" and source in strict:
            raise SourceError(
                f"{source.name} {change.reason}, and a streaming table only takes appended rows. {FULL_REFRESH}, "
                "or pass over all such changes with STREAM(...) WITH (SKIPCHANGECOMMITS)."
                f"{_way_past(source, change, 'just these')}"
            )
        if change.kind == "lost" and since[source].shared and not since[source].own and not source.files:
            raise SourceError(
                f"{source.name} began as a copy of another source of this query, and the two have parted. To read it "
                "from its start, with any rows that they share, set the property 'refresh.moved_source' = 'new'."
            )
        if change.kind in ("lost", "unknown") and since[source].first is not None:
            way_past = _way_past(source, change, "all that it holds so far")
            raise SourceError(
                f"{source.name} {change.reason}, so its new rows can't be told apart. {FULL_REFRESH}.{way_past}"
            )
    return changes
