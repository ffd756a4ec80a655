"""A pipeline's schedule as a DAG's ``schedule=``."""

from __future__ import annotations

from contextlib import closing, suppress
from datetime import timedelta
from typing import Any

from airflow.timetables.base import Timetable

from airflow_refresh_provider import settings
from airflow_refresh_provider.definitions.clauses import read_schedule, read_time_schedule
from airflow_refresh_provider.definitions.project import is_watched
from airflow_refresh_provider.engines.environment import Environment
from airflow_refresh_provider.engines.files.listing import FileSet
from airflow_refresh_provider.engines.registry import open_probe
from airflow_refresh_provider.errors import InvalidValue, SourceError
from airflow_refresh_provider.model.checkouts import TRACKING, is_checked_out
from airflow_refresh_provider.model.pipeline import Pipeline
from airflow_refresh_provider.model.source import Source
from airflow_refresh_provider.sql.cursor import Cursor
from airflow_refresh_provider.timetables.ticks import (
    EveryTimetable,
    QuartzTimetable,
    TicksTimetable,
    summarize,
)
from airflow_refresh_provider.timetables.triggered import TriggeredTimetable
from airflow_refresh_provider.timing.durations import describe_duration
from airflow_refresh_provider.timing.pacing import Pacing
from airflow_refresh_provider.timing.schedules import (
    CronSchedule,
    EverySchedule,
    OnUpdate,
    Schedule,
    cron_schedule,
    every_schedule,
)
from airflow_refresh_provider.triggers.watcher import watched_asset
from airflow_refresh_provider.watching.readings import Version
from airflow_refresh_provider.watching.spec import Upstream, Watched, WatchSpec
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


def pipeline_schedule(
    dag_id: str, pipeline: Pipeline, conn_id: str | None, upstream: list[Upstream]
) -> Timetable | None:
    schedule, options = pipeline.schedule, pipeline.options
    if schedule is None:
        return None
    if not is_watched(pipeline):
        if isinstance(schedule, CronSchedule):
            return QuartzTimetable(schedule.expression, schedule.timezone, run_immediately=True)
        if isinstance(schedule, EverySchedule):
            return EveryTimetable(schedule.seconds)
    if isinstance(schedule, OnUpdate):
        given = schedule.at_most_every_seconds
        cooldown, at = settings.seconds("default_cooldown") if given is None else given, None
        summary = f"On update, at most every {describe_duration(cooldown)}" if cooldown else "On update"
    else:
        cooldown, at, summary = 0, schedule, f"{summarize(schedule)}, if changed"
    watched = {
        name: [source for source in group if source.kind != "unknown"]
        for name, group in pipeline.trigger_groups.items()
    }
    groups = {name: list(dict.fromkeys(source.key for source in group)) for name, group in watched.items() if group}
    pacing = Pacing(cooldown, "start", options.wait_after_last_change, options.max_wait, options.condition)
    sources = {
        source.key: Watched(source, conn_id, _deployed_version(source))
        for group in watched.values()
        for source in group
    }
    spec = WatchSpec(dag_id, [Rule("table_update", groups, pacing, at)], sources, pipeline.fingerprint, upstream)
    backups = [options.backup_schedule] if options.backup_schedule else []
    summary = " or ".join([summary, *map(summarize, backups)])
    return TriggeredTimetable(timetable=TicksTimetable(backups), assets=[watched_asset(spec)], summary=summary)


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
