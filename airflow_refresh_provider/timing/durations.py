"""Lengths of time, from and to the words that people write."""

from __future__ import annotations

import math
import re
from datetime import timedelta

from airflow_refresh_provider.errors import InvalidValue

Seconds = int | float
"""Named as a union so that 5 comes back from JSON as 5, and a cached definition serializes as a fresh one does."""

UNITS = {"week": 604_800, "day": 86_400, "hour": 3_600, "minute": 60, "second": 1}
LONGEST = 5_200 * UNITS["week"]

_SPELLINGS: dict[str, float] = {
    **{spelling: seconds for unit, seconds in UNITS.items() for spelling in (unit, f"{unit}s", unit[0])},
    "min": 60,
    "mins": 60,
    "sec": 1,
    "secs": 1,
    "ms": 0.001,
}
_NUMBER = r"\d+(?:\.\d+)?"
_TERM = re.compile(rf"({_NUMBER})\s*([a-z]+)\s*")


def parse_duration(text: str) -> float:
    """Seconds in ``'90'``, ``'6h'``, ``'2 minutes'`` or ``'1h 30m'``."""
    spelled = text.strip().lower()
    if re.fullmatch(_NUMBER, spelled):
        spelled += "s"
    terms = _TERM.findall(spelled)
    if not terms or _TERM.sub("", spelled) or any(unit not in _SPELLINGS for _, unit in terms):
        raise InvalidValue(
            f"'{text}' is not a length of time. Write seconds to weeks, such as '90', '2 minutes' or '6h'."
        )
    return to_seconds(sum(float(amount) * _SPELLINGS[unit] for amount, unit in terms), f"'{text}'")


def to_seconds(value: timedelta | float, argument: str) -> float:
    """A user's timedelta or number as seconds; whole where it can be, so that it prints plainly."""
    seconds = value.total_seconds() if isinstance(value, timedelta) else value
    if isinstance(seconds, bool) or not isinstance(seconds, int | float) or math.isnan(seconds):
        raise InvalidValue(f"{argument} must be a timedelta or a number of seconds, not {value!r}.")
    if not 0 <= seconds <= LONGEST:
        raise InvalidValue(f"{argument} must be between 0 and 100 years, not {seconds:g} seconds.")
    return int(seconds) if seconds == int(seconds) else seconds


def describe_age(seconds: float) -> str:
    """``'3 hours'``: in whole units, of which there are at least two."""
    size = next((size for size in UNITS.values() if seconds >= 2 * size and size < UNITS["week"]), 1)
    return describe_duration(seconds // size * size)


def describe_duration(seconds: float) -> str:
    """``'5 minutes'``: the largest unit that divides it."""
    unit, size = next(((u, s) for u, s in UNITS.items() if seconds >= s and seconds % s == 0), ("second", 1))
    return f"{seconds / size:.12g} {unit}{'' if seconds == size else 's'}"
