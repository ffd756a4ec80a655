"""What is new in a flow's streams, or why that can't be told."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from airflow_refresh_provider.engines.protocols import Change, Obstacle, Since
from airflow_refresh_provider.errors import FULL_REFRESH, SourceError, skip_remedy
from airflow_refresh_provider.model.source import Source
from airflow_refresh_provider.refresh.plan import (
    Plan,
    Refresh,
    SourceChanges,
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


def with_skipped(refresh: Refresh, changes: Iterable[tuple[Source, Change]], plan: Plan) -> Plan:
    known = refresh.previous.skipped if refresh.previous else ()
    entries = (_entry(source, mark) for source, change in changes for mark in change.skipped)
    if not (skipped := tuple(entry for entry in dict.fromkeys(entries) if entry not in known)):
        return plan
    refresh.transaction.warnings.append(f"Passed over {', '.join(skipped)}, as 'refresh.skip' says.")
    return plan._replace(reason=f"{plan.reason}; passed over {', '.join(skipped)}", skipped=skipped)


def _way_past(source: Source, change: Change, what: str) -> str:
    entries = ", ".join(_entry(source, mark) for mark in change.blocking)
    return f" {skip_remedy(entries, what)}" if entries else ""


def compare_streams(refresh: Refresh, since: Mapping[Source, Since], flow: str) -> SourceChanges:
    changes = {
        source: reader.compare(since[source]._replace(skip=_to_skip(refresh, source), flow=flow))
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
