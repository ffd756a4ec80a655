"""Which periods of one source changed, from each period's count of rows and checksum.

A checksum is a sum of rows' hashes. So a system with a log can report only the difference that its changed rows make,
and when that log has a gap, a scan still tells exactly which periods differ from what is remembered.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import NamedTuple

from msgspec import Struct

from airflow_refresh_provider.model.dating import Dating
from airflow_refresh_provider.timing.periods import Calendar, Period

UNREADABLE = "?"
"""Stands in place of a period for the rows whose date can't be read."""
_CHECKSUMS = 2**48


class Tally(NamedTuple):
    rows: int = 0
    checksum: int = 0

    def plus(self, other: Tally) -> Tally:
        return Tally(self.rows + other.rows, (self.checksum + other.checksum) % _CHECKSUMS)


def summed(tallies: Iterable[tuple[Period, Tally]]) -> dict[Period, Tally]:
    found: dict[Period, Tally] = {}
    for period, tally in tallies:
        found[period] = found.get(period, Tally()).plus(tally)
    return {period: tally for period, tally in found.items() if tally != Tally()}


class Question(NamedTuple):
    """What a system is asked about one source."""

    dating: Dating
    calendar: Calendar
    since: Period
    """The first period that a scan must cover."""
    position: str | None = None
    """That of the last answer. With one, the answer may be a difference."""
    reader: str = ""
    """The name under which a system may keep changed rows for whoever asks."""


class Count(NamedTuple):
    """A system's answer."""

    tallies: Mapping[Period, Tally]
    position: str | None = None
    gaining: Collection[Period] | None = None
    """Set if the tallies are differences: the periods that have a row which they didn't have."""
    touched: Collection[Period] = ()
    """The periods that a commit changed, even if a later one undid that: a run may have read them in between."""
    has_all_periods: bool = False
    """Whether totals go further back than was asked, as a folder's listing does."""
    unready: Mapping[Period, str] = {}
    """The periods whose files are still arriving, each with what it waits for."""
    if_emptied: str | None = None
    """What a period waits for if it has lost all its files, as when a writer is about to deliver it again."""
    settles_in: float | None = None
    """The seconds after which one of those may be ready although the source's version stays the same."""
    is_paid: bool = False


class Memory(Struct):
    """One source as it was last counted."""

    dating: Dating
    at: float
    since: Period
    position: str | None
    tallies: dict[Period, Tally]
    older: dict[str, Tally] = {}
    """By date, what lies before ``since``, if the system gives all periods."""
    unready: dict[Period, str] = {}

    @property
    def filled(self) -> set[Period]:
        return {period for period, tally in self.tallies.items() if tally.rows > 0 and period != UNREADABLE}


class Comparison(NamedTuple):
    memory: Memory
    changed: set[Period]
    too_old: set[str]
    """The dates beyond the look-back that did more than lose rows."""
    is_unsure: bool
    """Whether a row changed whose date can't be read."""
    is_first: bool
    answer: Count


def compare(
    memory: Memory | None,
    dating: Dating,
    calendar: Calendar,
    count_by: Callable[[Question], Count],
    *,
    now: float,
    quiet_at: float | None = None,
    first_from: float | None = None,
) -> Comparison:
    """Count a source, and compare it with its memory.

    The look-back counts from ``quiet_at``, when the source was last known to be unchanged, so that a long pause loses no
    period. A first count goes back to ``first_from``, if that is further.
    """
    if memory is None or (memory.dating.column, memory.dating.pattern) != (dating.column, dating.pattern):
        since = calendar.containing(min(now - dating.look_back, now if first_from is None else first_from))
        count = count_by(Question(dating, calendar, since))
        first = _remembered(Memory(dating, now, since, None, {}), count, dating, calendar, since, now)
        return Comparison(first, first.filled, set(), False, True, count)
    since = calendar.containing(max(memory.at, quiet_at or 0) - dating.look_back)
    reaches_further = dating.look_back > memory.dating.look_back
    since = since if reaches_further else max(since, memory.since)
    count = count_by(Question(dating, calendar, since, None if reaches_further else memory.position))
    after = _remembered(memory, count, dating, calendar, since, now)

    def gained(period: Period, then: Mapping[Period, Tally], found: Mapping[Period, Tally]) -> bool:
        """A total can't show an update beside a loss of rows, so fewer rows count as a loss alone."""
        if count.gaining is not None:
            return period in count.gaining
        before, tally = then.get(period, Tally()), found.get(period, Tally())
        return tally != before and tally.rows >= before.rows

    changed = {
        period
        for period in (memory.tallies.keys() | after.tallies.keys() | {*count.touched}) - {UNREADABLE}
        if period >= max(since, memory.since)
        and (period in count.touched or memory.tallies.get(period) != after.tallies.get(period))
        and (calendar.start(period) >= now - dating.look_back or gained(period, memory.tallies, after.tallies))
    }
    too_old = {calendar.date_of(period) for period in count.gaining or () if _is_before(period, since)}
    if not reaches_further:
        older_then = _older(memory.tallies, calendar, since, memory.older)
        too_old |= {day for day in after.older if gained(day, older_then, after.older)}
    return Comparison(after, changed, too_old, gained(UNREADABLE, memory.tallies, after.tallies), False, count)


def _remembered(memory: Memory, count: Count, dating: Dating, calendar: Calendar, since: Period, now: float) -> Memory:
    tallies = (
        dict(count.tallies) if count.gaining is None else summed([*memory.tallies.items(), *count.tallies.items()])
    )
    emptied = {period: count.if_emptied for period in memory.tallies.keys() - tallies.keys() if count.if_emptied}
    unready = {period: why for period, why in emptied.items() if calendar.start(period) >= now - dating.look_back}
    unready |= count.unready
    for period in unready:  # Half a delivery is no change yet.
        tallies.pop(period, None)
        if period in memory.tallies:
            tallies[period] = memory.tallies[period]
    older = _older(tallies, calendar, since, {}) if count.has_all_periods else {}
    days = {calendar.date_of(period) for period in unready if period < memory.since}
    older |= {day: memory.older[day] for day in days & memory.older.keys()}
    recent = {period: tally for period, tally in tallies.items() if not _is_before(period, since)}
    unready = {period: why for period, why in unready.items() if period >= since}
    return Memory(dating, now, since, count.position, recent, older, unready)


def _older(
    tallies: Mapping[Period, Tally], calendar: Calendar, since: Period, known: Mapping[str, Tally]
) -> dict[str, Tally]:
    """Sum the periods before ``since`` by date, since years of hours would be too many to keep."""
    old = [(calendar.date_of(period), tally) for period, tally in tallies.items() if _is_before(period, since)]
    return summed([*known.items(), *old])


def _is_before(period: Period, since: Period) -> bool:
    return period != UNREADABLE and period < since
