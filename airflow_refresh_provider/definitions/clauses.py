"""The parts that have a grammar of their own: schedules, column lists and ``REFRESH``."""

from __future__ import annotations

from typing import Literal, NamedTuple

from airflow_refresh_provider.model.pipeline import Column, Expectation
from airflow_refresh_provider.sql.cursor import Cursor
from airflow_refresh_provider.sql.lexicon import SPARK_DIALECTS
from airflow_refresh_provider.sql.names import fold, read_name
from airflow_refresh_provider.sql.quoting import quote_name
from airflow_refresh_provider.sql.tokens import SyntaxProblem
from airflow_refresh_provider.timing.cron import is_unix_cron
from airflow_refresh_provider.timing.durations import parse_duration
from airflow_refresh_provider.timing.schedules import (
    MIN_SPACING,
    CronSchedule,
    EverySchedule,
    OnUpdate,
    Schedule,
    TimeSchedule,
    cron_schedule,
)
from airflow_refresh_provider.timing.zones import parse_zone

_REFUSED = {
    "ROW FILTER": "Filter in the query, or restrict access in the database",
    "MASK": "Mask the column in the query",
    "SYSTEM SEQUENCE BY": "Keep the system time as a column, with SCD TYPE 2",
    "BITEMPORAL": "Keep the system time as a column, with SCD TYPE 2",
    "COLUMNS TO UPDATE": "Use IGNORE NULL UPDATES",
    "WATERMARK": "Aggregate in a materialized view",
    "DEFAULT COLLATION": "Apply COLLATE in the query",
    "COLLATE": "Apply COLLATE in the query",
    "IDENTITY": "Compute the key in the query",
    "DEFAULT": "Use coalesce() in the query",
    "LOCATION": "Remove it: the target's name decides where it is stored",
    "CHECK": "Write CONSTRAINT name EXPECT (...) ON VIOLATION FAIL UPDATE",
}
_AFTER_TYPE = {"", ",", "NOT", "NULL", "COMMENT", "GENERATED", "CONSTRAINT", "PRIMARY", "REFERENCES", "UNIQUE"}
_AFTER_TYPE |= {"MASK", "DEFAULT", "COLLATE", "CHECK"}
_MOST_COLUMNS = 5_000
_NOT_COLUMNS = ("CONSTRAINT", "EXPECT (", "PRIMARY KEY", "FOREIGN KEY", "UNIQUE (", "CHECK (")


def refusal(feature: str, offset: int) -> SyntaxProblem:
    message = f"{feature} is not supported, and ignoring it would change results or access. {_REFUSED[feature]}."
    return SyntaxProblem(message, offset)


def refuse_if_at(cursor: Cursor, *features: str) -> None:
    for feature in features:
        if cursor.at(feature):
            raise refusal(feature, cursor.peek().start)


def read_schedule(cursor: Cursor) -> Schedule:
    """``SCHEDULE [REFRESH] ...`` or ``TRIGGER ON UPDATE ...``."""
    if cursor.expect("SCHEDULE", "TRIGGER") == "SCHEDULE":
        cursor.accept("REFRESH")
        if not cursor.accept("TRIGGER"):
            return read_time_schedule(cursor)
    cursor.expect("ON UPDATE")
    if not cursor.at("AT"):
        return OnUpdate()
    cursor.expect("AT MOST EVERY")
    if not cursor.accept("INTERVAL"):
        raise cursor.expected("INTERVAL", " Write, for example, AT MOST EVERY INTERVAL 5 MINUTES.")
    return OnUpdate(_read_interval(cursor))


def read_schedule_change(cursor: Cursor) -> tuple[str, Schedule | None]:
    """Read the rest of an ``ALTER``, and return its verb and the schedule that it leaves."""
    verb, schedule = cursor.accept("ADD", "ALTER", "DROP"), None
    if verb is None:
        raise cursor.expected("ADD, ALTER or DROP of a schedule", " Make other changes in the CREATE statement.")
    if verb == "DROP":
        cursor.expect("SCHEDULE", "TRIGGER ON UPDATE", "TRIGGER")
    else:
        schedule = read_schedule(cursor)
    cursor.expect_end()
    return verb, schedule


def read_time_schedule(cursor: Cursor) -> TimeSchedule:
    if cursor.expect("EVERY", "CRON") == "EVERY":
        start = cursor.peek().start
        if (seconds := _read_interval(cursor)) == 0:
            raise SyntaxProblem("EVERY needs an interval above 0. Write, for example, EVERY 1 HOUR.", start)
        return EverySchedule(seconds)
    with cursor.blaming_next():
        expression = cron_schedule(cursor.string("a cron expression"), "UTC").expression
    if not cursor.at("AT"):
        return CronSchedule(expression)
    cursor.expect("AT TIME ZONE")
    with cursor.blaming_next():
        parse_zone(zone := cursor.string("a time zone"))
    return CronSchedule(expression, zone)


def schedule_warnings(schedule: Schedule) -> list[str]:
    spaced = f"Scheduled runs are at least {MIN_SPACING} seconds apart, so some ticks are passed over."
    if isinstance(schedule, EverySchedule):
        return [spaced] if schedule.seconds < MIN_SPACING else []
    if isinstance(schedule, OnUpdate):
        return []
    if (first := schedule.tick_after(0)) is None:
        return ["This cron expression matches no date, so it never fires. Check the day and the month."]
    if is_unix_cron(schedule.expression):
        return ["Five fields are read as Unix cron. Databricks would refuse them: it takes Quartz, with seconds first."]
    second = schedule.tick_after(first)
    return [spaced] if second is not None and second - first < MIN_SPACING else []


def _read_interval(cursor: Cursor) -> float:
    """``5 MINUTES``, ``'5' MINUTE``, ``'5 minutes'`` or ``1 HOUR 30 MINUTES``."""
    with cursor.blaming_next():
        if cursor.peek().kind not in ("number", "string"):
            raise cursor.expected("a number and a unit, such as 5 MINUTES")
        terms = []
        while cursor.peek().kind in ("number", "string"):
            terms.append(amount := cursor.value("a number"))
            if amount.strip().replace(".", "", 1).isdigit():
                if cursor.peek().kind != "word" or cursor.at("AS"):
                    raise cursor.expected("a unit: SECONDS, MINUTES, HOURS, DAYS or WEEKS")
                terms.append(cursor.take().text)
        return parse_duration(" ".join(terms))


def read_column_name(cursor: Cursor) -> str:
    name, quoted = cursor.identifier("a column's name")
    return name if cursor.dialect in SPARK_DIALECTS else fold(name, quoted, cursor.dialect)


class ColumnList(NamedTuple):
    columns: list[Column]
    expectations: list[Expectation]
    keys: list[int]
    """Offsets of primary and foreign keys, which only inform."""


def read_columns(cursor: Cursor) -> ColumnList:
    found, names = ColumnList([], [], []), set()
    for item in cursor.items():
        if not any(item.at(phrase) for phrase in _NOT_COLUMNS):
            start, column = item.peek().start, _read_column(item, found)
            if column.name.lower() in names:
                raise SyntaxProblem(f"The column '{column.name}' is declared twice. Rename or remove one.", start)
            found.columns.append(column)
            names.add(column.name.lower())
        while not item.done and not item.at(","):
            _read_constraint(item, found)
        if max(len(found.columns), len(found.expectations)) > _MOST_COLUMNS:
            raise item.problem(
                f"This list is past the limit of {_MOST_COLUMNS:,} columns or expectations. Split the table."
            )
    return found


def _read_column(cursor: Cursor, found: ColumnList) -> Column:
    name, type_, comment, generated = read_column_name(cursor), _read_type(cursor), None, None
    while not cursor.done and not cursor.at(","):
        refuse_if_at(cursor, "MASK", "DEFAULT", "COLLATE")
        if cursor.accept("NOT NULL"):
            condition = f"{quote_name(name, dialect=cursor.dialect)} IS NOT NULL"
            found.expectations.append(Expectation(f"{name} NOT NULL", condition, "fail"))
        elif cursor.accept("COMMENT"):
            comment = cursor.string("a comment")
        elif cursor.accept("GENERATED"):
            cursor.expect("ALWAYS AS", "BY DEFAULT AS")
            refuse_if_at(cursor, "IDENTITY")
            generated = cursor.group().rest()
        elif not cursor.accept("NULL"):
            _read_constraint(cursor, found)
    return Column(name, type_, comment, generated)


def _read_type(cursor: Cursor) -> str | None:
    start, first, depth = cursor.peek().start, cursor.index, 0
    while not cursor.done and (depth or cursor.peek().keyword not in _AFTER_TYPE):
        depth += {"(": 1, "<": 1, ")": -1, ">": -1}.get(cursor.take().keyword, 0)
    return cursor.text[start : cursor.previous.end] if cursor.index > first else None


def _read_constraint(cursor: Cursor, found: ColumnList) -> None:
    start = cursor.peek().start
    name = cursor.identifier("the constraint's name")[0] if cursor.accept("CONSTRAINT") else None
    refuse_if_at(cursor, "CHECK")
    if cursor.expect("EXPECT", "PRIMARY KEY", "FOREIGN KEY", "REFERENCES", "UNIQUE") != "EXPECT":
        found.keys.append(start)
        while not cursor.done and not any(
            cursor.at(word) for word in (",", "COMMENT", "MASK", "NOT NULL", "CONSTRAINT")
        ):
            cursor.skip()
        return
    condition = cursor.group().rest()
    action: Literal["warn", "drop", "fail"] = "warn"
    if cursor.accept("ON VIOLATION"):
        action = "drop" if cursor.expect("DROP ROW", "FAIL UPDATE") == "DROP ROW" else "fail"
    if any(other.name == name for other in found.expectations):
        raise SyntaxProblem(f"Two expectations are named '{name}'. Rename one.", start)
    found.expectations.append(Expectation(name or condition, condition, action))


class RefreshStatement(NamedTuple):
    name: list[tuple[str, bool]]
    full: bool
    wait: bool


def read_refresh(cursor: Cursor) -> RefreshStatement:
    """``REFRESH {MATERIALIZED VIEW | [STREAMING] TABLE} name [FULL] [SYNC | ASYNC]``."""
    cursor.expect("REFRESH")
    cursor.expect("MATERIALIZED VIEW", "STREAMING TABLE", "TABLE")
    statement = RefreshStatement(
        read_name(cursor), bool(cursor.accept("FULL")), cursor.accept("SYNC", "ASYNC") != "ASYNC"
    )
    cursor.accept(";")
    cursor.expect_end()
    return statement
