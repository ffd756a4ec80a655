import json
from datetime import datetime, timedelta, timezone

import pendulum
import pytest

from airflow_refresh_provider import QuartzCron
from airflow_refresh_provider.timing.cron import parse_cron
from airflow_refresh_provider.timing.durations import describe_duration, parse_duration
from tests.support.definitions import shared_file


def at(text):
    return datetime.fromisoformat(text.replace("Z", "+00:00"))


def fires(cron, after, count):
    found = []
    while len(found) < count and (after := cron.next_after(after)):
        found.append(after)
    return found


def test_agrees_with_quartz():
    cases = [json.loads(line) for line in shared_file("vectors/quartz.jsonl").read_text().splitlines()]
    assert len(cases) > 400
    for case in cases:
        if case.get("invalid"):
            with pytest.raises(ValueError, match="Bad cron"):
                QuartzCron(case["expression"])
        else:
            cron = QuartzCron(case["expression"], case["timezone"])
            assert fires(cron, at(case["after"]), 5) == [at(moment) for moment in case["next"]], case


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("0 0 6 ? * 1", ["01-03T06:00:00", "01-10T06:00:00"]),
        ("0 0 0 L * ?", ["01-31T00:00:00", "02-28T00:00:00"]),
        ("0 0 0 L-2 * ?", ["01-29T00:00:00", "02-26T00:00:00"]),
        ("0 0 0 LW * ?", ["01-29T00:00:00", "02-26T00:00:00"]),
        ("0 0 0 1W 5,8 ?", ["05-03T00:00:00", "08-02T00:00:00"]),
        ("0 0 0 31W * ?", ["01-29T00:00:00", "03-31T00:00:00"]),
        ("0 0 0 ? * tue#2", ["01-12T00:00:00", "02-09T00:00:00"]),
        ("0 0 0 ? * 5L", ["01-28T00:00:00", "02-25T00:00:00"]),
        ("0 0 23-1 * * ?", ["01-01T01:00:00", "01-01T23:00:00"]),
        ("20-20 7/30 * * * ?", ["01-01T00:07:20", "01-01T00:37:20"]),
        ("0 0 0 4 7 ? 2027", ["07-04T00:00:00"]),
        ("0 0 0 30 2 ?", []),
        ("30 6 * * 1", ["01-04T06:30:00", "01-11T06:30:00"]),
    ],
)
def test_fire_times(expression, expected):
    assert fires(parse_cron(expression), at("2027-01-01T00:00:00Z"), 2) == [at(f"2027-{day}Z") for day in expected]


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("0 5 * * * *", r"'0 5 \* \* \* \?'.*Unix cron '0 5 \* \* \*'"),
        ("0 61 * * * ?", "minutes field takes 0 to 59, not '61'"),
        ("0 0 0 ? * FUN", "SUN to SAT, not 'FUN'"),
        ("0 0/0 * * * ?", "step in the minutes"),
        ("* * * * *", "6 or 7 fields"),
    ],
)
def test_errors_name_the_field_and_the_value(expression, message):
    with pytest.raises(ValueError, match=message):
        QuartzCron(expression)


@pytest.mark.parametrize(
    ("expression", "after", "expected"),
    [
        ("0 30 2 * * ?", "03-14T00:00-05:00", ["03-14T03:30-04:00", "03-15T02:30-04:00"]),
        ("0 30 2 * * ?", "03-14T03:10-04:00", ["03-14T03:30-04:00", "03-15T02:30-04:00"]),
        ("0 30 1 * * ?", "11-07T00:00-04:00", ["11-07T01:30-05:00", "11-08T01:30-05:00"]),
        ("0 30 * * * ?", "03-14T01:00-05:00", ["03-14T01:30-05:00", "03-14T03:30-04:00", "03-14T04:30-04:00"]),
        ("0 30 * * * ?", "11-07T01:00-04:00", ["11-07T01:30-04:00", "11-07T01:30-05:00", "11-07T02:30-05:00"]),
    ],
)
def test_clock_changes(expression, after, expected):
    cron = QuartzCron(expression, "America/New_York")
    assert fires(cron, at(f"2027-{after}"), len(expected)) == [at(f"2027-{moment}") for moment in expected]


@pytest.mark.parametrize("fields", ["30 2", "30 1", "0 2", "0 *", "*/20 *", "15 1,4", "0 0", "45 23"])
@pytest.mark.parametrize(
    ("zone", "day"),
    [
        ("America/New_York", "2027-03-13"),
        ("America/New_York", "2027-11-06"),
        ("Europe/London", "2027-03-27"),
        ("Europe/Berlin", "2027-10-30"),
        ("America/Santiago", "2027-09-04"),
    ],
)
def test_agrees_with_airflow_at_clock_changes(fields, zone, day):
    from airflow.timetables.base import DataInterval, TimeRestriction
    from airflow.timetables.trigger import CronTriggerTimetable

    oracle, last, expected = CronTriggerTimetable(f"{fields} * * *", timezone=zone), pendulum.parse(day), []
    while last < pendulum.parse(day) + timedelta(days=3):
        interval, restriction = DataInterval.exact(last), TimeRestriction(None, None, catchup=True)
        last = oracle.next_dagrun_info(last_automated_data_interval=interval, restriction=restriction).run_after
        expected.append(last.timestamp())
    for expression in (f"0 {fields} * * ?", f"{fields} * * *"):
        ours = fires(parse_cron(expression, zone), pendulum.parse(day), len(expected))
        assert [moment.timestamp() for moment in ours] == expected


@pytest.mark.parametrize(
    ("zone", "hour"), [("PST", 20), ("GMT+2", 10), ("Etc/GMT+2", 14), ("-05:00", 17), ("asia/tokyo", 3)]
)
def test_zones_as_java_reads_them(zone, hour):
    start = datetime(2027, 1, 1, tzinfo=timezone.utc)
    assert QuartzCron("0 0 12 * * ?", zone).next_after(start) == start.replace(hour=hour)


def test_unknown_zone_suggests_one():
    with pytest.raises(ValueError, match="Did you mean 'Europe/Paris'"):
        QuartzCron("0 0 12 * * ?", "Europe/Pariss")


@pytest.mark.parametrize(
    ("text", "words"), [("90", "90 seconds"), ("6h", "6 hours"), ("1h 30m", "90 minutes"), ("7 DAYS", "1 week")]
)
def test_durations(text, words):
    assert describe_duration(parse_duration(text)) == words


@pytest.mark.parametrize("text", ["", "-5", "1 month", "soon", "5 minutes ago"])
def test_bad_durations(text):
    with pytest.raises(ValueError, match="not a length of time"):
        parse_duration(text)
