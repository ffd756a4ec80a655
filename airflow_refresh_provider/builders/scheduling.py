"""A pipeline's schedule as a DAG's ``schedule=``."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import closing, suppress
from datetime import timedelta
from typing import Any

from airflow.timetables.base import Timetable
from msgspec.structs import replace

from airflow_refresh_provider import settings
from airflow_refresh_provider.assets import dag_id_for, source_uri
from airflow_refresh_provider.definitions.checks import is_watched
from airflow_refresh_provider.definitions.clauses import read_schedule, read_time_schedule
from airflow_refresh_provider.engines.environment import Environment
from airflow_refresh_provider.engines.files.listing import FileSet
from airflow_refresh_provider.engines.registry import open_probe
from airflow_refresh_provider.errors import InvalidValue, SourceError
from airflow_refresh_provider.model.checkouts import TRACKING, is_checked_out
from airflow_refresh_provider.model.pipeline import Pipeline
from airflow_refresh_provider.model.source import Source
from airflow_refresh_provider.runtime.definition_folder import Blueprint
from airflow_refresh_provider.sql.cursor import Cursor
from airflow_refresh_provider.timetables.ticks import (
    EveryTimetable,
    QuartzTimetable,
    TicksTimetable,
    summarize,
)
from airflow_refresh_provider.timetables.triggered import TriggeredTimetable
from airflow_refresh_provider.timing.durations import describe_duration
from airflow_refresh_provider.timing.grains import CLOCK_PACE
from airflow_refresh_provider.timing.pacing import Pacing
from airflow_refresh_provider.timing.schedules import (
    CronSchedule,
    EverySchedule,
    OnUpdate,
    Schedule,
    TimeSchedule,
    cron_schedule,
    every_schedule,
)
from airflow_refresh_provider.timing.target_lag import LagPlan
from airflow_refresh_provider.triggers.watcher import watched_asset
from airflow_refresh_provider.watching.readings import Version, Watched
from airflow_refresh_provider.watching.spec import Upstream, WatchSpec
from airflow_refresh_provider.watching.watch import Rule


def read_default_schedule(given: Any) -> Schedule | None:
    try:
        if given is None:
            return None
        if isinstance(given, timedelta):
            return every_schedule(given)
        if not isinstance(given, str):
            raise InvalidValue(
                "Give a clause such as 'TRIGGER ON UPDATE' or 'EVERY 1 HOUR', a cron expression or a timedelta."
            )
        cursor = Cursor(given, "databricks")
        if cursor.peek().kind != "word":
            return cron_schedule(given, "UTC")
        schedule = read_time_schedule(cursor) if cursor.peek().keyword in ("EVERY", "CRON") else read_schedule(cursor)
        cursor.expect_end()
    except InvalidValue as error:
        raise InvalidValue(f"Bad default_schedule {given!r}. {error}") from None
    return schedule


def pipeline_schedule(blueprint: Blueprint, conn_id: str | None, prefix: str) -> Timetable | None:
    pipeline, schedule = blueprint.pipeline, blueprint.pipeline.schedule
    if not is_watched(pipeline):
        if isinstance(schedule, CronSchedule):
            return QuartzTimetable(schedule.expression, schedule.timezone, run_immediately=True)
        return EveryTimetable(schedule.seconds) if isinstance(schedule, EverySchedule) else None
    spec = pipeline_watch_spec(blueprint, conn_id, prefix)
    backups = _backups(pipeline)
    summary = " or ".join([_summary(spec), *map(summarize, backups)])
    return TriggeredTimetable(timetable=TicksTimetable(backups), assets=[watched_asset(spec)], summary=summary)


def _backups(pipeline: Pipeline) -> list[TimeSchedule]:
    if pipeline.options.backup_schedule:
        return [pipeline.options.backup_schedule]
    # Under ALL_UPDATED its watcher keeps that pace, since a scheduled run would use up one source's change alone.
    needs_one = (
        pipeline.drift.is_constant and pipeline.waits_for_sources_alone and pipeline.options.condition == "ANY_UPDATED"
    )
    return [EverySchedule(CLOCK_PACE)] if needs_one else []


def _summary(spec: WatchSpec) -> str:
    [rule] = spec.rules
    if rule.at:
        return f"{summarize(rule.at)}, if changed"
    parts = ["On update"]
    if rule.pacing.cooldown:
        parts.append(f"at most every {describe_duration(rule.pacing.cooldown)}")
    if rule.lag:
        parts.append(f"target lag {describe_duration(spec.target_lag) if spec.target_lag else 'from downstream'}")
    return ", ".join(parts)


def pipeline_watch_spec(blueprint: Blueprint, conn_id: str | None, prefix: str) -> WatchSpec:
    pipeline, plan = blueprint.pipeline, blueprint.lag_plan
    schedule, options = pipeline.schedule, pipeline.options
    if isinstance(schedule, OnUpdate):
        by_default = 0 if plan and not plan.is_prompt else settings.seconds("default_cooldown")
        cooldown, at = by_default if schedule.at_most_every_seconds is None else schedule.at_most_every_seconds, None
    else:
        cooldown, at = 0, schedule
    groups = {
        name: keys
        for name, group in pipeline.trigger_groups.items()
        if (keys := list(dict.fromkeys(source.key for source in group if source.kind != "unknown")))
    }
    pacing = Pacing(cooldown, "start", options.wait_after_last_change, options.max_wait, options.condition)
    rule = Rule(
        "table_update",
        groups,
        pacing,
        at,
        lag=plan and _by_dag_id(plan, prefix),
        expect_change_within=options.expect_change_within or 0,
        has_backup=bool(_backups(pipeline)),
    )
    return WatchSpec(
        dag_id_for(pipeline.name, prefix),
        [rule],
        _watched(pipeline.watched_sources, conn_id),
        pipeline.fingerprint,
        [Upstream(dag_id_for(it.name, prefix), it.has_watcher, it.key, bool(it.overseen)) for it in blueprint.upstream],
        overseen=_watched((source for it in blueprint.upstream for source in it.overseen), conn_id),
        target=pipeline.name,
        published_as=source_uri(pipeline.target, conn_id) if pipeline.target.catalog else None,
        reads_clock=bool(pipeline.drift.grains),
        ready_when=options.ready_when.fingerprint if options.ready_when else None,
        awaited={f"ready_when:{key}": it for key, it in _watched(pipeline.awaited_sources, conn_id).items()},
    )


def _by_dag_id(plan: LagPlan, prefix: str) -> LagPlan:
    hops = (
        replace(hop, name=dag_id_for(hop.name, prefix), readers=tuple(dag_id_for(it, prefix) for it in hop.readers))
        for hop in plan.hops
    )
    return replace(plan, hops=tuple(hops))


def _watched(sources: Iterable[Source], conn_id: str | None) -> dict[str, Watched]:
    return {source.key: Watched(source, conn_id, _deployed_version(source)) for source in sources}


def _deployed_version(source: Source) -> str | None:
    """The version of a source that is committed to a git bundle, and None for any other.

    A run reads the commit that Airflow last parsed. A watcher that polled the checkout could see a later one first,
    and take a run of the old commit for having dealt with it. So these changes reach it through the parse itself.
    """
    if not source.base.endswith(f"/{TRACKING}") or not is_checked_out(source.location, source.base):
        return None
    environment = Environment(file_settle_time=0)
    with suppress(SourceError):
        if source.files:
            files = FileSet(source, environment)
            return files.content_version(files.list().settled.values())
        with closing(open_probe(environment, source)) as probe:
            if isinstance(reading := probe.read([source])[source.key], Version):
                return reading.token
    return "unreadable"  # The run will say why.
