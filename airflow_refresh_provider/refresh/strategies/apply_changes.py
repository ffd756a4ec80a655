"""``AUTO CDC`` and ``APPLY CHANGES`` over streams of events."""

from __future__ import annotations

import re

from airflow_refresh_provider.model.cdc import Action, Cdc
from airflow_refresh_provider.refresh.checkpoint import Result
from airflow_refresh_provider.refresh.event_shaping import EventColumns, check_same_order, family_of
from airflow_refresh_provider.refresh.event_store import EventStore
from airflow_refresh_provider.refresh.flow_shaping import united
from airflow_refresh_provider.refresh.flows import Intake
from airflow_refresh_provider.refresh.plan import Plan, Refresh, Work
from airflow_refresh_provider.refresh.shaping import Shaped

_NUMBER = re.compile(r"[1-9]\d*(\.\d+)?")


def plan_events(refresh: Refresh, cdc: Cdc) -> Plan:
    compute, pipeline, previous, intake = refresh.compute, refresh.pipeline, refresh.previous, Intake(refresh)
    if previous and not intake.feeds and previous.is_of(pipeline) and not refresh.target.edited:
        return intake.plan("no_change", None)._replace(events=previous.events)
    parts = [EventColumns(compute, pipeline, it.flow, it.flow.cdc or cdc, it.sql).shaped() for it in intake.feeds]
    _check_sequences(refresh, cdc, parts)
    batch = united(compute, pipeline, parts, refresh.target) if parts else None
    store = EventStore(refresh, cdc, batch.sql if batch else None)
    truncates = f"SELECT * FROM ({store.arriving}) AS _events WHERE {store.events.does(Action.TRUNCATE)}"
    reason = store.reason_to_rewrite() or ("an event truncates it" if compute.fetch(f"{truncates} LIMIT 1") else None)
    violations = batch.violations if batch else {}
    if reason:
        all_events = _after(store, f"{store.kept()} UNION ALL {store.arriving}", store.move_horizon(truncates))
        return _planned(intake, store, "recomputed", store.rewrite(all_events, violations), reason)
    new = _after(store, store.arriving, store.horizon())
    return _planned(intake, store, "incremental", store.patch(store.of_the_keys_in(new), new, violations))


def _check_sequences(refresh: Refresh, cdc: Cdc, parts: list[Shaped]) -> None:
    compute = refresh.compute
    for column in cdc.sequence_columns:
        values = [f"SELECT {column} FROM ({part.sql}) AS _events" for part in parts if part.total]
        types = [compute.describe(sql)[0].type for sql in values]
        for sql, type_ in zip(values, types, strict=True):
            check_same_order(types[0], type_, compute.dialect, "Cast it in one of the flows.")
            if family_of(type_, compute.dialect) == "text" and _NUMBER.fullmatch(
                compute.fetch(f"{sql} LIMIT 1")[0][0] or ""
            ):
                refresh.transaction.warnings.append(
                    "The sequence has numbers as text, where '10' comes before '9'. Unless all are of one length, "
                    "write SEQUENCE BY CAST(... AS BIGINT) and run a full refresh."
                )


def _planned(intake: Intake, store: EventStore, result: Result, work: Work, reason: str | None = None) -> Plan:
    return intake.plan(result, work, reason)._replace(events=store.layout)


def _after(store: EventStore, events: str, horizon: str) -> str:
    """Only later events survive a TRUNCATE, which leaves out the TRUNCATE too."""
    ours, its = (", ".join(f"{alias}.{it}" for it in store.events.sequence) for alias in ("_events", "_horizon"))
    is_cut_off = f"EXISTS (SELECT 1 FROM ({horizon}) AS _horizon WHERE ({ours}) <= ({its}))"
    return f"SELECT * FROM ({events}) AS _events WHERE NOT {is_cut_off}"
