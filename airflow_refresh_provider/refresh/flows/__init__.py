"""Carrying out a decision, with one module for each kind of flow. Each stages rows, and returns the write for them."""

from __future__ import annotations

from collections.abc import Callable

from airflow_refresh_provider.model.pipeline import FlowKind
from airflow_refresh_provider.refresh.attempt import Attempt
from airflow_refresh_provider.refresh.decision import Decision
from airflow_refresh_provider.refresh.flows import append, changes, replace_using, replace_where, snapshot, totals, view
from airflow_refresh_provider.refresh.flows.work import Work

_BY_KIND: dict[FlowKind, Callable[[Attempt, Decision], Work]] = {
    "view": view.carry_out,
    "append": append.carry_out,
    "changes": changes.carry_out,
    "snapshot": snapshot.carry_out,
    "replace_using": replace_using.carry_out,
    "replace_where": replace_where.carry_out,
    "totals": totals.carry_out,
}


def carry_out(attempt: Attempt, decision: Decision) -> Work:
    return _BY_KIND[attempt.pipeline.flow_kind](attempt, decision)
