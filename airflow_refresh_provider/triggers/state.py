"""What a watcher is told, and what it and the tasks leave for each other in Airflow's state store."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Sequence
from typing import TypeVar

from msgspec import Struct, ValidationError

from airflow_refresh_provider import compat
from airflow_refresh_provider.definitions.model import Source
from airflow_refresh_provider.definitions.triggers import DataTrigger
from airflow_refresh_provider.stored import NewerFormat, Stored
from airflow_refresh_provider.timing.watch import Rule, Watch

log = logging.getLogger(__name__)
S = TypeVar("S", bound=Stored)

WATCHER_KEY = "watcher"
HALT_KEY = "halt"


class Watched(Struct, frozen=True, omit_defaults=True):
    source: Source
    conn_id: str | None = None


class Upstream(Struct, frozen=True):
    dag_id: str
    has_watcher: bool


class WatchSpec(Stored):
    dag_id: str
    rules: list[Rule]
    sources: dict[str, Watched]
    fingerprint: str | None = None
    """Of a SQL pipeline, whose own task also reports lasting faults."""
    upstream: list[Upstream] = []


class WatcherState(Stored):
    spec: WatchSpec
    watch: Watch
    saved_at: float = 0
    held: str | None = None
    """Why a run that is due waits for upstream."""


class Halt(Stored):
    """A run timed out or was stopped, so the watcher shouldn't try it again."""

    failed_before: int
    """The DAG's count of failed runs until then. It tells which failure is meant, without comparing clocks."""


def watch_spec(dag_id: str, triggers: Sequence[DataTrigger]) -> WatchSpec:
    spec, counts = WatchSpec(dag_id, [], {}), Counter[str]()
    for trigger in triggers:
        groups = {}
        for source in trigger.sources:
            watched, key = Watched(source, trigger.conn_id), source.key
            if spec.sources.get(key, watched) != watched:  # One name on two connections.
                key = f"{trigger.conn_id}:{key}"
            spec.sources[key], groups[source.name] = watched, [key]
        counts[trigger.kind] += 1
        name = trigger.kind if counts[trigger.kind] == 1 else f"{trigger.kind}_{counts[trigger.kind]}"
        spec.rules.append(Rule(name, groups, trigger.pacing, trigger.at, trigger.retry))
    return spec


def load(shape: type[S], asset: str | None, key: str) -> S | None:
    """State is only a cache, so what can't be read counts as missing. That costs a run, never a change."""
    data = compat.read_state(asset, key)
    try:
        return None if data is None else shape.from_data(data)
    except (ValidationError, NewerFormat) as error:
        log.warning("Starting afresh, since the state '%s' of %s can't be read: %s", key, asset, error)
        return None


def save(value: Stored, asset: str | None, key: str) -> None:
    compat.write_state(asset, key, value.to_data())
