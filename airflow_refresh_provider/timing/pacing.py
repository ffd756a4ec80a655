"""When a pending change starts a run. Watchers and sensors, on tables and files, all ask here."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Literal, NamedTuple

from msgspec import Struct

from airflow_refresh_provider.errors import InvalidValue, did_you_mean
from airflow_refresh_provider.timing.durations import Seconds

Condition = Literal["ANY_UPDATED", "ALL_UPDATED"]
CONDITIONS: tuple[Condition, ...] = ("ANY_UPDATED", "ALL_UPDATED")


class Pacing(Struct, frozen=True, omit_defaults=True):
    cooldown: Seconds = 0
    cooldown_from: Literal["start", "end"] = "end"
    debounce: Seconds = 0
    max_wait: Seconds | None = None
    condition: Condition = "ANY_UPDATED"


class Due(NamedTuple):
    at: float
    held_by: Literal["cooldown", "debounce"]


def due_at(
    pacing: Pacing, first_change: float, last_change: float, last_start: float | None, last_end: float | None
) -> Due:
    """``max(cooldown end, min(last change + debounce, first change + max_wait))``."""
    settled = last_change + pacing.debounce
    if pacing.max_wait is not None:
        settled = min(settled, first_change + pacing.max_wait)
    previous = last_start if pacing.cooldown_from == "start" else last_end
    if previous is not None and previous + pacing.cooldown > settled:
        return Due(previous + pacing.cooldown, "cooldown")
    return Due(settled, "debounce")


def still_awaited(condition: Condition, groups: Mapping[str, Sequence[str]], changed: Collection[str]) -> list[str]:
    """The groups that the condition still waits for. A group, such as a view, changes with any of its sources."""
    unchanged = [name for name, sources in groups.items() if not any(source in changed for source in sources)]
    return unchanged if condition == "ALL_UPDATED" or len(unchanged) == len(groups) else []


def parse_condition(text: str) -> Condition:
    upper = str(text).upper()
    for condition in CONDITIONS:
        if condition == upper:
            return condition
    raise InvalidValue(f"condition must be ANY_UPDATED or ALL_UPDATED, not {text!r}.{did_you_mean(upper, CONDITIONS)}")


def retry_delay(failures: int) -> float:
    """Return the seconds to wait after this many failures: 1, 2, 4 ... up to 60 minutes."""
    return 60.0 * min(1 << min(failures - 1, 6), 60)
