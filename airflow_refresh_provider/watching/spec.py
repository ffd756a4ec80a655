"""What a watcher is told to watch, and the state that it keeps between restarts."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from airflow_refresh_provider.model.dating import Dating
from airflow_refresh_provider.model.dbt import DbtSelection
from airflow_refresh_provider.model.triggers import DataTrigger, TableUpdate
from airflow_refresh_provider.stored import Stored, digest
from airflow_refresh_provider.timing.grains import Expiry
from airflow_refresh_provider.timing.pacing import Pacing
from airflow_refresh_provider.timing.periods import Calendar, PeriodUnit
from airflow_refresh_provider.watching.dispatch.spec import DispatchSpec, ReadyWhen
from airflow_refresh_provider.watching.dispatch.state import Dispatch
from airflow_refresh_provider.watching.readings import Watched
from airflow_refresh_provider.watching.watch import Rule, Watch


class Upstream(Struct, frozen=True, omit_defaults=True):
    dag_id: str
    has_watcher: bool
    key: str = ""
    """If its target is one of the sources, its key."""
    is_overseen: bool = False
    """Whether its own sources are among ``WatchSpec.overseen``."""


class WatchSpec(Stored):
    dag_id: str
    rules: list[Rule]
    sources: dict[str, Watched]
    fingerprint: str | None = None
    """The definition's fingerprint. Only a SQL pipeline has one, and its own task reports lasting faults."""
    upstream: list[Upstream] = []
    listed_task: str | None = None
    """Any one task of a hand-written DAG that can be backfilled. The task's instances list the DAG's runs."""
    overseen: dict[str, Watched] = {}
    """Sources of pipelines upstream. They start no run, but show the changes that a paused one is missing."""
    target: str | None = None
    """A SQL pipeline's table."""
    published_as: str | None = None
    """The asset of a published view's table, which pipelines on its connection know by another name."""
    dbt_project: str | None = None
    """The fingerprint of the dbt models that a hand-written DAG builds, which is watched as a pipeline's is."""
    reads_clock: bool = False
    """Whether its own text, or that of its dbt models, shows that time can change its result."""
    has_idle_ticks: bool = False
    """Whether a scheduled run may succeed with no work done, so that only the watcher's own runs use changes up."""
    ready_when: str | None = None
    """The fingerprint of a pipeline's condition."""
    awaited: dict[str, Watched] = {}
    """The tables that it reads."""
    dispatch: DispatchSpec | None = None
    """Set if a trigger has dates or a condition. ``rules`` then see only what it releases."""

    @property
    def source_rules(self) -> list[Rule]:
        """The rules that see the sources themselves."""
        return self.dispatch.rules if self.dispatch else self.rules

    @property
    def runs_periods(self) -> bool:
        return self.dispatch is not None and self.dispatch.runs_periods

    @property
    def may_read_clock(self) -> bool:
        """A database's views and functions can read the clock for a pipeline."""
        is_in_a_database = any(it.conn_id or it.source.catalog for it in self.sources.values())
        return self.reads_clock or (self.fingerprint is not None and is_in_a_database)

    @property
    def parents(self) -> dict[str, str]:
        """By source key, the pipelines whose targets it reads."""
        return {it.key: it.dag_id for it in self.upstream if it.key}

    @property
    def target_lag(self) -> float | None:
        return next((rule.lag.hops[0].target_lag for rule in self.rules if rule.lag and rule.lag.hops), None)


AlarmKind = Literal["target_lag", "expect_change_within", "expect_date_within", "old_change"]


class Alarm(Struct):
    since: float
    message: str
    ended: float | None = None


class WatcherState(Stored):
    spec: WatchSpec
    watch: Watch
    saved_at: float = 0
    held: str | None = None
    """Why a run that is due waits for upstream."""
    unseen: dict[str, float | None] = {}
    """For each overseen pipeline whose sources can be read: the first change that its own watcher missed, if any."""
    alarms: dict[AlarmKind, Alarm] = {}
    """The latest alarm of each kind, which stays once it has ended so that its end can be told."""
    dispatch: Dispatch | None = None

    @property
    def source_watch(self) -> Watch:
        """The watch over the sources themselves."""
        return self.dispatch.watch if self.dispatch else self.watch

    @property
    def sounding(self) -> dict[AlarmKind, Alarm]:
        return {kind: alarm for kind, alarm in self.alarms.items() if alarm.ended is None}


class Halt(Stored):
    """A run was stopped, so the watcher shouldn't try it again."""

    failed_before: int
    """The DAG's count of failed runs until then. It tells which failure is meant, without comparing clocks."""
    run_ids: list[str] = []
    at: float = 0


class TaskFailure(Stored):
    """The last triggered run of a hand-written DAG in which a task failed."""

    run_id: str
    at: float


class Receipt(Stored):
    """A pipeline's own word on its last refresh that succeeded or timed out."""

    baseline_at: float
    """The time of the watcher's baseline when the refresh began. The refresh has read that baseline's versions."""
    timed_out: bool = False
    run_id: str | None = None
    """Set if the DAG has other tasks, which can make the run's state differ from the refresh's."""
    changed: bool = True
    """Whether the refresh changed the target."""
    expiry: Expiry | None = None
    waits_for: str | None = None
    """Set if the refresh left the changes alone, since its ``ready_when`` gave no row."""


def watch_spec(dag_id: str, triggers: Sequence[DataTrigger], unit: PeriodUnit | None = None) -> WatchSpec:
    """With a ``unit``, each period gets a run of its own."""
    spec, counts = WatchSpec(dag_id, [], {}), Counter[str]()
    if dbt_sources := [it for trigger in triggers if isinstance(trigger, TableUpdate) for it in trigger.dbt_sources]:
        spec.dbt_project = DbtSelection(dbt_sources).fingerprint
        spec.reads_clock = any(source.models.reading_the_clock for _, source in dbt_sources)
    datings: dict[str, Dating] = {}
    for trigger in triggers:
        groups = {}
        for source in trigger.sources:
            watched, key = Watched(source, trigger.conn_id), source.key
            if spec.sources.get(key, watched) != watched:  # One name on two connections.
                key = f"{trigger.conn_id}:{key}"
            if (dating := trigger.datings.get(source)) and datings.setdefault(key, dating) != dating:
                key = f"{key}#{digest(dating.column, dating.pattern, dating.look_back, length=6)}"  # Dated in two ways.
            spec.sources[key], groups[source.name] = watched, [key]
        counts[trigger.kind] += 1
        name = trigger.kind if counts[trigger.kind] == 1 else f"{trigger.kind}_{counts[trigger.kind]}"
        spec.rules.append(
            Rule(
                name,
                groups,
                trigger.pacing,
                trigger.at,
                trigger.retry,
                expect_change_within=trigger.expect_change_within,
            )
        )
    if any(trigger.datings or trigger.ready_when for trigger in triggers):
        spec.dispatch = _dispatch_spec(spec.rules, triggers, unit)
        ordinary = [replace(rule, pacing=Pacing(rule.pacing.cooldown), at=None) for rule in spec.rules]
        spec.rules = [] if unit else ordinary
    return spec


def _dispatch_spec(rules: list[Rule], triggers: Sequence[DataTrigger], unit: PeriodUnit | None) -> DispatchSpec:
    spec = DispatchSpec([], calendar=Calendar(unit or "day"), runs_periods=unit is not None)
    spec.is_paced = all(trigger.is_paced for trigger in triggers)
    for rule, trigger in zip(rules, triggers, strict=True):
        keys = dict(zip(trigger.sources, rule.keys, strict=True))
        spec.datings |= {keys[source]: dating for source, dating in trigger.datings.items()}
        if trigger.ready_when:
            spec.conditions.append(ReadyWhen(trigger.ready_when, trigger.ready_conn_id, tuple(rule.keys)))
        if trigger.expect_date_within is not None:
            spec.expected_within[rule.name] = trigger.expect_date_within
        if unit and rule.pacing.condition == "ALL_UPDATED":
            spec.needs_all.append({key: source.name for source, key in keys.items()})
            spec.rules.append(replace(rule, pacing=replace(rule.pacing, condition="ANY_UPDATED")))
        else:
            spec.rules.append(rule)
    return spec
