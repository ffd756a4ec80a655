"""The three kinds of schedule, as plain values."""

from __future__ import annotations

from datetime import datetime, timedelta, timezone

from msgspec import Struct

from airflow_refresh_provider.errors import InvalidValue
from airflow_refresh_provider.timing.cron import check_ranges, is_unix_cron, parse_cron
from airflow_refresh_provider.timing.durations import Seconds, describe_duration, to_seconds

MIN_SPACING = 10
"""Seconds between two scheduled runs, at the least."""


class EverySchedule(Struct, frozen=True, tag="every"):
    seconds: Seconds

    def __str__(self) -> str:
        return f"EVERY {describe_duration(self.seconds).upper()}"

    def tick_after(self, moment: float, anchor: float = 0) -> float | None:
        step = max(self.seconds, MIN_SPACING)
        return anchor + ((moment - anchor) // step + 1) * step


class CronSchedule(Struct, frozen=True, tag="cron"):
    expression: str
    timezone: str = "UTC"

    def __str__(self) -> str:
        return f"CRON '{self.expression}' AT TIME ZONE '{self.timezone}'"

    def tick_after(self, moment: float, anchor: float = 0) -> float | None:
        tick = parse_cron(self.expression, self.timezone).next_after(datetime.fromtimestamp(moment, timezone.utc))
        return tick.timestamp() if tick else None


class OnUpdate(Struct, frozen=True, tag="on_update"):
    at_most_every_seconds: Seconds | None = None

    def __str__(self) -> str:
        if self.at_most_every_seconds is None:
            return "TRIGGER ON UPDATE"
        return f"TRIGGER ON UPDATE AT MOST EVERY INTERVAL {describe_duration(self.at_most_every_seconds).upper()}"


TimeSchedule = EverySchedule | CronSchedule
Schedule = EverySchedule | CronSchedule | OnUpdate


def cron_schedule(expression: str, timezone: str) -> CronSchedule:
    if not is_unix_cron(expression):
        check_ranges(expression)
    return CronSchedule(parse_cron(expression, str(timezone)).expression, str(timezone))


def every_schedule(interval: timedelta | float) -> EverySchedule:
    if (seconds := to_seconds(interval, "interval")) == 0:
        raise InvalidValue("interval must be above 0.")
    return EverySchedule(seconds)


def describe_schedule(schedule: Schedule | None) -> str:
    """The clause that gives this schedule."""
    if schedule is None:
        return "MANUAL"
    return str(schedule) if isinstance(schedule, OnUpdate) else f"SCHEDULE {schedule}"


def latest_tick(schedule: TimeSchedule, after: float, now: float, anchor: float) -> float | None:
    """The last tick in ``(after, now]``, or else the first one to come."""
    tick = schedule.tick_after(after, anchor)
    if tick is None or tick > now:
        return tick
    # Bisect, since a DAG may have been paused for a million ticks.
    horizon = now
    while horizon - tick >= 1:
        middle = (tick + horizon) / 2
        later = schedule.tick_after(middle, anchor)
        if later is not None and later <= now:
            tick = later
        else:
            horizon = middle
    return tick
