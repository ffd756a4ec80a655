"""Work that wasn't done: some measured, and some estimated."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Sequence
from datetime import datetime, timedelta, timezone
from typing import Any

from airflow_refresh_provider.compat import usage
from airflow_refresh_provider.errors import InvalidValue
from airflow_refresh_provider.status.overview import Status
from airflow_refresh_provider.timing.schedules import cron_schedule

DEFAULT_CRON = "0 */5 * * * ?"
_MOST_TICKS = 200_000


def days_ago(days: float) -> datetime:
    if not 0 < days <= 3650:
        raise InvalidValue(f"--days must be above 0 and at most 3650, not {days:g}.")
    return datetime.now(timezone.utc) - timedelta(days=days)


def _ticks(cron: str, since: datetime) -> list[float]:
    schedule, now = cron_schedule(cron, "UTC"), datetime.now(timezone.utc).timestamp()
    ticks = [since.timestamp()]
    while (tick := schedule.tick_after(ticks[-1])) is not None and tick <= now:
        ticks.append(tick)
        if len(ticks) > _MOST_TICKS:
            raise InvalidValue(f"'{cron}' fires more than {_MOST_TICKS:,} times in that period. Use fewer --days.")
    return ticks[1:]


def savings(statuses: Sequence[Status], days: float, cron: str) -> dict[str, Any]:
    """The estimate is the ticks that ``cron`` had since a triggered DAG's first run, less the runs that it did have."""
    since = days_ago(days)
    ticks, counts, totals = _ticks(cron, since), usage.run_counts(since), usage.refresh_totals(since)
    rows: list[dict[str, Any]] = []
    for status in statuses:
        if status.name in counts and status.kind != "error":
            (runs, first), (unchanged, spared) = counts[status.name], totals.get(status.name, (0, 0))
            avoided = len(ticks) - bisect_left(ticks, first.timestamp()) - runs if status.dag.is_watched else 0
            rows.append(
                {
                    "name": status.name,
                    "runs": runs,
                    "no_change_runs": unchanged,
                    "rows_spared": spared,
                    "estimated_runs_avoided": avoided,
                }
            )
    summed = {
        key: sum(row[key] for row in rows)
        for key in ("runs", "no_change_runs", "rows_spared", "estimated_runs_avoided")
    }
    return {"days": days, "estimated_against": cron, **summed, "pipelines": rows}
