"""Quartz expressions, and the wall-clock times that they match. Quartz 2.3.2 is the oracle."""

from __future__ import annotations

import calendar
import re
from collections.abc import Callable, Iterator
from datetime import date, datetime, time
from itertools import product
from typing import NamedTuple

from airflow_refresh_provider.errors import InvalidValue

DayRule = Callable[[date], bool]


class _Field(NamedTuple):
    label: str
    low: int
    high: int
    names: str = ""

    def value(self, text: str) -> int:
        if text in (names := self.names.split()):
            return names.index(text) + 1
        if not re.fullmatch(r"[0-9]{1,4}", text) or not self.low <= int(text) <= self.high:
            or_names = f" or {names[0]} to {names[-1]}" if names else ""
            raise InvalidValue(f"the {self.label} field takes {self.low} to {self.high}{or_names}, not '{text}'")
        return int(text)

    def values(self, text: str) -> list[int]:
        return sorted({value for term in text.split(",") for value in self._term(term)})

    def _term(self, term: str) -> list[int]:
        span, slash, step = term.partition("/")
        if slash and not (re.fullmatch(r"[0-9]{1,4}", step) and 1 <= int(step) <= self.high):
            raise InvalidValue(f"a step in the {self.label} field is 1 to {self.high}, not '{step}'")
        if span == "*" or (slash and not span):
            first, last = self.low, self.high
        elif "-" in span:
            first, last = map(self.value, span.split("-", 1))
        else:
            first = self.value(span)
            last = self.high if slash else first
        if last < first and self is _YEAR:
            raise InvalidValue(f"the years '{span}' run backwards")
        size = self.high - self.low + 1
        # A range such as FRI-MON wraps around.
        return [self.low + (first - self.low + n) % size for n in range(0, (last - first) % size + 1, int(step or 1))]


_SECOND = _Field("seconds", 0, 59)
_MINUTE = _Field("minutes", 0, 59)
_HOUR = _Field("hours", 0, 23)
_DAY = _Field("day-of-month", 1, 31)
_MONTH = _Field("month", 1, 12, "JAN FEB MAR APR MAY JUN JUL AUG SEP OCT NOV DEC")
_WEEKDAY = _Field("day-of-week", 1, 7, "SUN MON TUE WED THU FRI SAT")
_YEAR = _Field("year", 1970, 2199)


class QuartzFields:
    """A parsed expression of six or seven fields."""

    def __init__(self, expression: str) -> None:
        fields = expression.upper().split()
        if len(fields) not in (6, 7):
            raise InvalidValue(f"Quartz has 6 or 7 fields, seconds first, and this has {len(fields)}")
        second, minute, hour, day, month, weekday, year = [*fields, "*"][:7]
        if "?" not in (day, weekday):
            raise InvalidValue(_two_readings(fields))
        if day == weekday:
            raise InvalidValue("only one of day-of-month and day-of-week may be '?'")
        self._seconds, self._minutes, self._hours = _SECOND.values(second), _MINUTE.values(minute), _HOUR.values(hour)
        self._months, self._years = _MONTH.values(month), _YEAR.values(year)
        self._day_matches = _weekday_rule(weekday) if day == "?" else _day_rule(day)
        self.every_hour = len(self._hours) == 24

    def times_after(self, start: datetime) -> Iterator[datetime]:
        for day in self._days_from(start.date()):
            for hour, minute in product(self._hours, self._minutes):
                if day > start.date() or (hour, minute) >= (start.hour, start.minute):
                    moments = (datetime.combine(day, time(hour, minute, second)) for second in self._seconds)
                    yield from (moment for moment in moments if moment > start)

    def _days_from(self, start: date) -> Iterator[date]:
        for year, month in product(self._years, self._months):
            if (year, month) >= (start.year, start.month):
                days = (date(year, month, day) for day in range(1, calendar.monthrange(year, month)[1] + 1))
                yield from (day for day in days if day >= start and self._day_matches(day))


def _two_readings(fields: list[str]) -> str:
    quartz = list(fields)
    quartz[3 if fields[3] == "*" and fields[5] != "*" else 5] = "?"
    return (
        "one of day-of-month and day-of-week must be '?'. If the seconds come first, as in Quartz, write "
        f"'{' '.join(quartz)}'; if they come last, as Airflow reads six fields, write the Unix cron "
        f"'{' '.join(fields[:5])}'"
    )


def _last_day(day: date) -> int:
    return calendar.monthrange(day.year, day.month)[1]


def _nearest_weekday(day: date, wanted: int) -> int | None:
    """The Monday to Friday nearest to day ``wanted`` of this month, never in another month."""
    last = _last_day(day)
    if not 1 <= wanted <= last:
        return None
    weekday = day.replace(day=wanted).weekday()
    if weekday == calendar.SATURDAY:
        return wanted - 1 if wanted > 1 else wanted + 2
    if weekday == calendar.SUNDAY:
        return wanted + 1 if wanted < last else wanted - 2
    return wanted


def _day_rule(text: str) -> DayRule:
    if from_end := re.fullmatch(r"L(?:-([0-9]{1,4}))?(W?)", text):
        back = int(from_end[1] or 0)
        if back > 30:
            raise InvalidValue(f"'{text}' counts back more than 30 days")
        if from_end[2]:
            return lambda day: day.day == _nearest_weekday(day, _last_day(day) - back)
        return lambda day: day.day == _last_day(day) - back
    if text.endswith("W"):
        wanted = _DAY.value(text[:-1])
        return lambda day: day.day == _nearest_weekday(day, wanted)
    days = _DAY.values(text)
    return lambda day: day.day in days


def _weekday_rule(text: str) -> DayRule:
    def weekday(day: date) -> int:
        return day.isoweekday() % 7 + 1

    if "#" in text:
        name, nth = text.split("#", 1)
        wanted, week = _WEEKDAY.value(name), _Field("week after '#' in the day-of-week", 1, 5).value(nth)
        return lambda day: weekday(day) == wanted and (day.day + 6) // 7 == week
    if text.endswith("L") and text != "L":
        wanted = _WEEKDAY.value(text[:-1])
        return lambda day: weekday(day) == wanted and day.day + 7 > _last_day(day)
    weekdays = _WEEKDAY.values("SAT" if text == "L" else text)
    return lambda day: weekday(day) in weekdays
