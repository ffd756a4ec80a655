"""The present state of every pipeline and triggered DAG."""

from __future__ import annotations

import time
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timezone
from typing import Any

import msgspec

from airflow_refresh_provider.assets import HEALTH_PREFIX, STAND_IN_PREFIX, name_in, source_uri
from airflow_refresh_provider.compat import metadata
from airflow_refresh_provider.compat.metadata import Dag, Run
from airflow_refresh_provider.definitions.project import match_name
from airflow_refresh_provider.errors import InvalidValue
from airflow_refresh_provider.runtime.state import WATCHER_KEY
from airflow_refresh_provider.status.why import Answer, explain
from airflow_refresh_provider.stored import NewerFormat
from airflow_refresh_provider.watching.spec import WatcherState

PIPELINE_KINDS = ("materialized view", "streaming table")
_MOST_RUNS_SEARCHED = 100


def iso(moment: datetime | None) -> str | None:
    return moment.isoformat(timespec="seconds") if moment else None


def outcome_of(run: Run) -> str:
    """A later task can fail a run whose refresh went well."""
    return str(run.report.get("outcome", run.state)) if run.state == "success" or run.finished_first else run.state


@dataclass(frozen=True)
class Status:
    dag: Dag
    answer: Answer
    active: Run | None
    last: Run | None
    last_success: Run | None
    reads: list[str]
    """Asset URIs, as in ``dag.outlets``."""

    @property
    def name(self) -> str:
        return self.dag.dag_id

    @property
    def kind(self) -> str:
        if self.name.startswith(STAND_IN_PREFIX):
            return "error"
        return next((kind for kind in PIPELINE_KINDS if kind in self.dag.tags), "dag")

    @property
    def next_run(self) -> datetime | None:
        waits = self.answer.until and self.answer.state != "signalled"
        paced = datetime.fromtimestamp(self.answer.until or 0, timezone.utc) if waits else None
        return None if self.dag.is_paused else min(filter(None, (paced, self.dag.next_run)), default=None)

    def summary(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "kind": self.kind,
            "schedule": "Manual" if self.dag.summary in (None, "None") else self.dag.summary,
            "paused": self.dag.is_paused,
            "state": self.answer.state,
            "why": self.answer.why,
            "last_outcome": outcome_of(self.last) if self.last else None,
            "last_refreshed": iso(self.last_success.end) if self.last_success else None,
            "next_run": iso(self.next_run),
            "sources": [name_in(uri) for uri in self.reads],
        }


def _is_listed(dag: Dag) -> bool:
    """Not a health DAG, nor somebody's own DAG that happens to have our tag."""
    is_other = dag.tags and not dag.is_watched and not {*PIPELINE_KINDS, "error"} & set(dag.tags)
    return not dag.dag_id.startswith(HEALTH_PREFIX) and not is_other


def _last_refresh(dag_id: str, by_state: dict[str, Run]) -> Run | None:
    """A run can be green without its refresh, and red after it."""
    runs = [by_state[state] for state in ("success", "failed") if state in by_state]
    if "success" in by_state and not by_state["success"].refreshed:
        runs = metadata.history(dag_id, limit=_MOST_RUNS_SEARCHED)
    return max((run for run in runs if run.refreshed and run.end), key=lambda run: run.end or 0, default=None)


def statuses(only: str | None = None) -> list[Status]:
    dags = [dag for dag in metadata.managed_dags(only) if _is_listed(dag)]
    stored = metadata.states([dag.dag_id for dag in dags if dag.is_watched], WATCHER_KEY)
    services, now, found = metadata.services(), time.time(), []
    runs: dict[str, dict[str, Run]] = defaultdict(dict)
    backfills: dict[str, Run] = {}
    for run in metadata.notable_runs([dag.dag_id for dag in dags]):
        if run.kind != "backfill":
            runs[run.dag_id][run.state] = run
        elif run.state in metadata.ACTIVE:
            backfills[run.dag_id] = run
    for dag in dags:
        state, by_state = None, runs[dag.dag_id]
        with suppress(KeyError, msgspec.MsgspecError, NewerFormat):
            state = WatcherState.from_json(stored[dag.dag_id])
        active = by_state.get("running") or by_state.get("queued")
        is_pipeline = any(kind in dag.tags for kind in PIPELINE_KINDS)
        if is_pipeline:  # It has no health DAG to start runs beside a backfill.
            active = active or backfills.get(dag.dag_id)
        ended = [run for run in by_state.values() if run.state not in metadata.ACTIVE]
        last = max(ended, key=lambda run: run.end.timestamp() if run.end else 0, default=None)
        watched = [source_uri(it.source, it.conn_id) for it in state.spec.sources.values()] if state else []
        answer = explain(dag, active, last, state, services, now)
        success = _last_refresh(dag.dag_id, by_state) if is_pipeline else by_state.get("success")
        found.append(Status(dag, answer, active, last, success, sorted({*dag.inlets, *watched})))
    return found


def find(name: str) -> Status:
    """By DAG id, by its target's name, or by the end of either."""
    if exact := statuses(name):
        return exact[0]
    dags = [dag for dag in metadata.managed_dags() if _is_listed(dag)]
    if not dags:
        raise InvalidValue(
            f"No pipeline is named '{name}': Airflow has none yet. See `airflow dags list-import-errors`."
        )
    by_target = [dag.dag_id for dag in dags if dag.tags and name in map(name_in, dag.outlets)]
    return statuses(by_target[0] if len(by_target) == 1 else match_name(name, (dag.dag_id for dag in dags)))[0]
