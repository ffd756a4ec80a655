"""``AUTO CDC ... FROM SNAPSHOT``. The query is maintained like a view, and the view's changes become events."""

from __future__ import annotations

import dataclasses
import time
from datetime import datetime, timezone

from msgspec.structs import replace

from airflow_refresh_provider.engines.protocols import Patch, Replace, Write
from airflow_refresh_provider.errors import FULL_REFRESH, OutOfStep, SourceError
from airflow_refresh_provider.model.cdc import Action, Cdc
from airflow_refresh_provider.model.pipeline import Flow, Query
from airflow_refresh_provider.refresh.event_shaping import EventColumns, as_events, check_same_order
from airflow_refresh_provider.refresh.event_store import OTHER_SEQUENCE, EventStore
from airflow_refresh_provider.refresh.plan import Plan, Refresh, Work
from airflow_refresh_provider.refresh.shaping import bind
from airflow_refresh_provider.refresh.views import plan_view


def plan_snapshot(refresh: Refresh, cdc: Cdc) -> Plan:
    [flow], previous = refresh.pipeline.flows, None if refresh.starts_over else refresh.previous
    version = _version(refresh, cdc, flow) if flow.version else None
    if flow.version and version is None and previous:
        unchanged = Plan("no_change", "its version is the one that was read last", previous.positions)
        return unchanged._replace(dependencies=previous.dependencies, events=previous.events, server=previous.server)
    plan = plan_view(_as_a_view(refresh, flow))._replace(events=previous.events if previous else None)
    if write := plan.work.write:
        version = version or _version(refresh, cdc, flow)
    if version is None:
        return plan
    store = EventStore(refresh, cdc, write and _as_events(refresh, cdc, flow, write, version))
    if (reason := store.reason_to_rewrite()) and not isinstance(write, Replace):
        raise OutOfStep(reason)
    store.move_horizon(f"SELECT {version} AS {store.events.sequence[0]}")
    if write is None:  # The version is used up all the same.
        return plan._replace(work=plan.work._replace(method="incremental"))
    return plan._replace(work=_work(store, write, version, plan.work.violations), events=store.layout)


def _as_a_view(refresh: Refresh, flow: Flow) -> Refresh:
    """It is recomputed whenever the target has to be written whole."""
    view = replace(refresh.pipeline.of_flow(flow), kind="materialized_view", columns=())
    previous = refresh.previous
    if previous and not refresh.starts_over:
        fingerprint = view.fingerprint if previous.is_of(refresh.pipeline) else ""
        previous = replace(previous, kind=view.kind, fingerprint=fingerprint)
    elif previous:
        previous = replace(previous, fingerprint="")
    return dataclasses.replace(refresh, pipeline=view, previous=previous)


def _version(refresh: Refresh, cdc: Cdc, flow: Flow) -> str | None:
    """An expression for the snapshot's version. None if it is the one that was read last."""
    compute, previous = refresh.compute, None if refresh.starts_over else refresh.previous
    last = f"({EventStore(refresh, cdc, None).horizon()})" if previous else None
    now = compute.translate(
        f"CAST('{datetime.fromtimestamp(time.time(), timezone.utc)}' AS TIMESTAMP)", "databricks", {"": []}
    )
    version = _given_version(refresh, flow.version) if flow.version else now
    if last is None:
        return version
    types = (field.type for field in compute.describe(f"SELECT {last} AS _last, {version} AS _next"))
    check_same_order(next(types), next(types), compute.dialect, f"Without WITH VERSION it is a time. {OTHER_SEQUENCE}")
    if flow.version is None:  # Another worker's clock may be ahead of this one's.
        later = f"SELECT greatest({now}, {last} + INTERVAL '1 millisecond') AS _version"
        return f"(SELECT * FROM {compute.stage(later)})"
    texts = f"CAST({version} AS VARCHAR(200)) AS _given, CAST({last} AS VARCHAR(200)) AS _read"
    [(is_later, is_same, given, read)] = compute.fetch(f"SELECT {version} > {last}, {version} = {last}, {texts}")
    if not is_later and not is_same:
        raise SourceError(
            f"WITH VERSION gives {given}, and a snapshot of the later version {read} has been read. "
            f"Versions must rise. Mend that. Or: {FULL_REFRESH.lower()}."
        )
    return version if is_later else None


def _given_version(refresh: Refresh, query: Query) -> str:
    compute, rows = refresh.compute, refresh.transaction.workspace.rows
    staged = compute.stage(bind(compute, query, refresh.pipeline.dialect, lambda it: rows(it.source)))
    found = compute.fetch(f"SELECT * FROM {staged} LIMIT 2")
    if len(found) != 1 or len(found[0]) != 1 or found[0][0] is None:
        raise SourceError("WITH VERSION must give one row with one value, which isn't NULL. Nothing was written.")
    return f"(SELECT * FROM {staged})"


def _as_events(refresh: Refresh, cdc: Cdc, flow: Flow, write: Write, version: str) -> str:
    """An upsert for each row that the view gains, and a delete for each that it loses."""
    sides = {Action.UPSERT: write.sql} | ({Action.DELETE: write.deleted_sql} if isinstance(write, Patch) else {})
    events = " UNION ALL ".join(as_events(cdc, sql, version, action) for action, sql in sides.items())
    pipeline = replace(refresh.pipeline, expectations=())  # The view has seen to them.
    return EventColumns(refresh.compute, pipeline, flow, cdc, events).shaped().sql


def _work(store: EventStore, write: Write, version: str, violations: dict[str, int]) -> Work:
    events, is_whole = store.events, isinstance(write, Replace)
    old = store.kept() if is_whole else store.of_the_keys_in(store.arriving)
    new = events.of_a_snapshot(old, store.arriving, version, is_whole=is_whole)
    return store.rewrite(f"{old} UNION ALL {new}", violations) if is_whole else store.patch(old, new, violations)
