"""Cron expressions in a time zone: from matching wall-clock times to instants."""

from __future__ import annotations

import re
from collections.abc import Iterator
from datetime import datetime, timedelta, timezone
from functools import lru_cache

from airflow_refresh_provider.errors import InvalidValue
from airflow_refresh_provider.timing.quartz import QuartzFields
from airflow_refresh_provider.timing.zones import parse_zone

_DAY = timedelta(days=1)
_UTC = timezone.utc


class _UnixFields:
    def __init__(self, expression: str) -> None:
        from croniter import croniter

        try:
            hours = croniter(expression).expanded[1]
        except (ValueError, KeyError) as error:
            raise InvalidValue(f"as five-field Unix cron, {error}") from None
        self._expression = expression
        self.every_hour = hours == ["*"] or len(hours) == 24

    def times_after(self, start: datetime) -> Iterator[datetime]:
        from croniter import CroniterBadDateError, croniter

        times = croniter(self._expression, start)
        try:
            while True:
                yield times.get_next(datetime)
        except CroniterBadDateError:
            return


class ZonedCron:
    """Fire times in a zone.

    At clock changes it follows Airflow: a time in the gap runs once, shifted forward by the gap; in the
    repeated hour a fixed hour runs in the second pass, and an every-hour expression runs in both.
    """

    def __init__(self, expression: str, timezone: str, parse: type[QuartzFields | _UnixFields]) -> None:
        self.expression = " ".join(expression.split())
        self.timezone = timezone
        self._zone = parse_zone(timezone)
        try:
            self._fields = parse(self.expression)
        except InvalidValue as error:
            raise InvalidValue(f"Bad cron expression '{self.expression}': {str(error).rstrip('.')}.") from None

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.expression!r}, {self.timezone!r})"

    def next_after(self, moment: datetime) -> datetime | None:
        """The first fire time after ``moment``, in UTC. A naive ``moment`` is read in the cron's zone."""
        aware = moment if moment.tzinfo else moment.replace(tzinfo=self._zone)
        after = datetime.fromtimestamp(aware.timestamp(), _UTC)
        best: datetime | None = None
        # Near a clock change wall times and instants are in different orders, so look a little to either side.
        for wall in self._fields.times_after(min(self._wall_times(after))):
            if best and wall > max(self._wall_times(best)):
                break
            for instant in self._instants(wall):
                if instant > after and (best is None or instant < best):
                    best = instant
        return best

    def _wall_times(self, instant: datetime) -> list[datetime]:
        """What clocks show at ``instant``, under each offset in force within a day of it."""
        offsets = ((instant + shift).astimezone(self._zone).utcoffset() for shift in (-_DAY, _DAY))
        return [instant.replace(tzinfo=None) + (offset or timedelta()) for offset in offsets]

    def _instants(self, wall: datetime) -> list[datetime]:
        first, second = (wall.replace(tzinfo=self._zone, fold=fold).astimezone(_UTC) for fold in (0, 1))
        if first >= second:  # An ordinary time, or one in the gap.
            return [first]
        return [first, second] if self._fields.every_hour else [second]


class QuartzCron(ZonedCron):
    """A Quartz expression: six or seven fields, seconds first, with 1 as Sunday."""

    def __init__(self, expression: str, timezone: str = "UTC") -> None:
        super().__init__(expression, timezone, QuartzFields)
        check_ranges(self.expression)


def check_ranges(expression: str) -> None:
    """Refuse a range such as ``2-FRI``. Parsing doesn't, so that a stored schedule with one still opens."""
    if mixed := re.search(r"\d+-[A-Z]{3}|[A-Z]{3}-\d+", expression.upper()):
        raise InvalidValue(
            f"Bad cron expression '{expression}': the range '{mixed[0]}' must be two names or two numbers."
        )


def is_unix_cron(expression: str) -> bool:
    return len(expression.split()) == 5 and "?" not in expression


@lru_cache(maxsize=1024)
def parse_cron(expression: str, timezone: str = "UTC") -> ZonedCron:
    """Five fields as Unix cron, anything else as Quartz."""
    return ZonedCron(expression, timezone, _UnixFields if is_unix_cron(expression) else QuartzFields)
