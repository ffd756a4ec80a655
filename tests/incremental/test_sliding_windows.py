"""A view that compares columns with the clock is maintained, and equals its query at the same instant.

``SEEDS="0 100"`` draws more histories.
"""

import os
import random
import re
from collections import Counter
from datetime import timedelta

import pyarrow as pa
import pytest

from airflow_refresh_provider.engines.cancellation import Cancellation
from airflow_refresh_provider.engines.registry import open_engine
from airflow_refresh_provider.errors import InvalidValue
from airflow_refresh_provider.preview.explanation import explain
from airflow_refresh_provider.preview.forecast import forecast
from airflow_refresh_provider.refresh import costs
from airflow_refresh_provider.refresh.reading import select
from airflow_refresh_provider.refresh.run import refresh
from tests.support.change_feeds import Home
from tests.support.clock import FakeClock
from tests.support.definitions import pipeline_of, project_of

SEEDS = range(*map(int, os.environ.get("SEEDS", "0 1").split()))
START = "2027-03-14 06:30:00+00:00"  # Half an hour before New York's clocks go forward.
EVENTS = {
    "k": (pa.int32(), "int"),
    "v": (pa.int32(), "int"),
    "ts": (pa.timestamp("us", "UTC"), "timestamptz"),
    "wall": (pa.timestamp("us"), "timestamp"),
    "day": (pa.date32(), "date"),
}
HOUR = "now() - INTERVAL '1' HOUR"
LAST_HOUR = f"SELECT k, count(*) AS n, sum(v) AS total FROM a WHERE ts > {HOUR} GROUP BY k"
CONDITIONS = [
    f"a.ts > {HOUR}",
    f"{HOUR} <= a.ts",
    f"a.ts < {HOUR}",
    f"a.ts BETWEEN {HOUR} AND now()",
    f"a.ts NOT BETWEEN {HOUR} AND current_timestamp",
    "now() BETWEEN a.ts AND a.ts + INTERVAL '1' HOUR",
    "a.ts >= date_trunc('hour', now())",
    "date_trunc('hour', a.ts) = date_trunc('hour', now())",
    "now() - a.ts < INTERVAL '1' HOUR",
    f"a.wall > {HOUR}",
    f"a.day < {HOUR}",
    "a.day >= current_date - 1",
    "a.day <> current_date",
    "a.day IN (current_date, current_date - 1)",
    "a.ts >= current_date",
    "a.day > nullif(current_date, DATE '2027-03-14') - 1",
    f"(a.ts > {HOUR} OR a.v = 1)",
    f"coalesce(a.ts, now()) > {HOUR}",
]
SHAPES = [
    "SELECT k, v, ts FROM a WHERE {}",
    "SELECT k, count(*) AS n, sum(v) AS total FROM a WHERE {} GROUP BY k",
    "SELECT min(v) AS low, max(ts) AS latest, count(DISTINCT k) AS keys FROM a WHERE {}",
    "SELECT k, count(*) FILTER (WHERE {0}) AS n, sum(CASE WHEN NOT ({0}) THEN v END) AS others FROM a GROUP BY k",
    "SELECT k, sum(CASE WHEN v > 0 AND {0} THEN 1 WHEN k = 1 THEN CAST({0} AS INT) END) AS n FROM a WHERE v <> 2 GROUP BY k",
    "SELECT {0} AS is_in, count(*) AS n FROM a GROUP BY {0}",
    "SELECT a.k, sum(b.v) AS total FROM a JOIN b ON a.k = b.k WHERE {} AND b.ts <= now() GROUP BY a.k",
    "SELECT b.k, b.v, a.v AS found FROM b LEFT JOIN a ON a.k = b.k AND {}",
    "SELECT b.k, a.v FROM a FULL JOIN b ON a.k = b.k AND {}",
    "SELECT k, v FROM b WHERE NOT EXISTS (SELECT 1 FROM a WHERE a.k = b.k AND {})",
    "SELECT k, v FROM b WHERE k IN (SELECT k FROM a WHERE {})",
    "SELECT k, v, rank() OVER (PARTITION BY k ORDER BY v) AS place FROM a WHERE {}",
    "WITH recent AS (SELECT * FROM a WHERE {}) SELECT k FROM recent UNION ALL SELECT v FROM recent WHERE ts < now()",
    "SELECT v FROM a WHERE {} ORDER BY v NULLS LAST LIMIT 3",
]
OTHER_QUERIES = [
    f"SELECT k, count(*) AS n FROM a GROUP BY k HAVING max(ts) > {HOUR}",
    "SELECT day, count(*) AS n FROM a GROUP BY ROLLUP (day) HAVING day >= current_date - 1",
    f"SELECT b.k, a.ts > {HOUR} AS is_recent, a.ts + INTERVAL '1' HOUR < now() AS is_old FROM b LEFT JOIN a USING (k)",
]
RECOMPUTED = [
    (f"SELECT now() - ts AS age FROM a WHERE ts > {HOUR}", "other than to compare it"),
    ("SELECT b.k FROM b LEFT JOIN a USING (k) WHERE coalesce(a.day, DATE '2000-01-01') < now()", "outer join"),
    ("SELECT b.k FROM b LEFT JOIN a USING (k) WHERE coalesce(a.ts, now()) >= now()", "outer join"),
    (f"SELECT k, now() AS loaded_at FROM a WHERE ts > {HOUR}", "the clock as a column"),
    (f"SELECT k FROM a WHERE ts > (SELECT {HOUR})", "other than to compare it"),
    ("SELECT a.k FROM a JOIN b ON a.k = b.k AND now() > greatest(a.ts, b.ts)", "other than to compare it"),
    (f"SELECT k, unnest(ARRAY[ts, ts]) > {HOUR} AS is_in FROM a", "other than to compare it"),
    (f"SELECT k, rank() OVER (ORDER BY v) AS place FROM a WHERE ts > {HOUR}", "over all rows"),
    (f"SELECT k FROM a WHERE ts > {HOUR} AND day >= CAST('today' AS DATE)", "'today'"),
    (f"SELECT k FROM a WHERE ts > {HOUR} AND ts < clock_timestamp()", "clock_timestamp()"),
    (f"SELECT k FROM recent WHERE ts > {HOUR}", "the query uses"),
]
MOVES = [0, 1, 10, 10, 30, 30, 60, 1440, -10, -60, -1440]


class Windows:
    """The tables a and b, and views of them under a fake clock."""

    def __init__(self, home, monkeypatch, dialect):
        self.home, self.system, self.dialect, self.clock = home, home.system, dialect, FakeClock(monkeypatch, START)
        for table in "ab":
            if home.is_lake:
                self.insert(table)
            else:
                home.system.sql(f"CREATE TABLE {table} ({', '.join(f'{it} {EVENTS[it][1]}' for it in EVENTS)})")
                home.track(table)

    def insert(self, table, *events):
        """Each event has a key, a value, and its minutes from now."""
        times = [None if minutes is None else self.clock.now + timedelta(minutes=minutes) for *_, minutes in events]
        rows = [
            (k, v, ts, ts and ts.replace(tzinfo=None), ts and ts.date())
            for (k, v, _), ts in zip(events, times, strict=True)
        ]
        if self.home.is_lake:
            self.system.write(
                table, **{it: pa.array([row[n] for row in rows], EVENTS[it][0]) for n, it in enumerate(EVENTS)}
            )
        else:
            with self.system.connect() as writer:
                writer.cursor().executemany(f"INSERT INTO {table} VALUES (%s, %s, %s, %s, %s)", rows)

    def wait(self, minutes):
        self.clock.now += timedelta(minutes=minutes)

    def options(self):
        return {
            "dialect": self.dialect,
            "lakehouse": self.home.is_lake,
            "compute": getattr(self.system, "compute", None),
        }

    def pipeline(self, query, name="v", policy="AUTO"):
        return pipeline_of(f"CREATE MATERIALIZED VIEW {name} REFRESH POLICY {policy} AS {query}", **self.options())

    def refresh(self, *arguments, **options):
        return refresh(self.pipeline(*arguments, **options), open_engine(self.system.environment))

    def explain(self, query):
        return explain(self.pipeline(query), open_engine(self.system.environment), Cancellation())

    def check(self, query, name="v", policy="INCREMENTAL"):
        """Refresh a view, which must then have what the engine gives for the query with the time written out."""
        outcome = self.refresh(query, name, policy)
        now = f"CAST('{self.clock.now}' AS {'TIMESTAMP' if self.home.is_lake else 'timestamptz'})"
        plain = re.sub(r"now\(\)|current_timestamp(\(\))?", now, query)
        plain = re.sub(r"current_date(\(\))?", f"CAST({now} AS DATE)", plain).replace(
            "localtimestamp", f"{now}::timestamp"
        )
        expected = select(self.system.environment, plain, limit=10**6, cancellation=Cancellation()).rows
        assert Counter(self.home.rows(name)) == Counter(map(tuple, expected)), (query, self.clock.now, outcome.reason)
        return outcome


@pytest.fixture
def windows(home, monkeypatch):
    return Windows(home, monkeypatch, "databricks" if home.is_lake else "postgres")


def in_zone(windows, zone):
    windows.system.sql(f"ALTER DATABASE {windows.system.name} SET TimeZone = '{zone}'")


def some_events(chance, count):
    """Many lie just on an edge, now or after a move."""
    minutes = [None, 0, 10, 30, -10, -30, -50, -59, -60, -61, -90, -1440, -2880]
    return [
        (chance.choice([None, 1, 2, 3]), chance.choice([None, 1, 2, 3]), chance.choice(minutes)) for _ in range(count)
    ]


def change(windows, chance):
    table, condition = chance.choice("aab"), f"{chance.choice('kv')} = {chance.randint(1, 3)}"
    match chance.choice(["insert", "insert", "delete", "move", "move", "update"]):
        case "insert":
            windows.insert(table, *some_events(chance, 3))
        case "delete":
            windows.home.delete(table, condition)
        case "move":
            windows.home.update(table, "ts", f"ts {chance.choice('+-')} INTERVAL '40 minutes'", condition)
        case "update":
            windows.home.update(table, *chance.choice([("v", "4 - v"), ("ts", "NULL"), ("day", "NULL")]), condition)


def live_through(windows, chance, queries, steps):
    if not windows.home.is_lake:
        in_zone(windows, chance.choice(["America/New_York", "Asia/Kathmandu", "Pacific/Marquesas"]))
    for table in "ab":
        windows.insert(table, *some_events(chance, 12))
    for place, query in enumerate(queries):
        windows.check(query, f"v{place}")
    for _ in range(steps):
        for _ in range(chance.choice([0, 1, 3])):
            change(windows, chance)
        windows.wait(chance.choice(MOVES))
        for place, query in enumerate(queries):
            outcome = windows.check(query, f"v{place}")
            # Spark's and Sail's optimizers fail on some subqueries over changes, and the view is then recomputed.
            gave_up = windows.options()["compute"] and "computing its changes failed" in outcome.reason
            assert outcome.method != "recompute" or gave_up, (query, outcome.reason)


@pytest.mark.parametrize("seed", SEEDS)
def test_random_windows_are_maintained_as_time_and_rows_change(windows, seed):
    chance = random.Random(f"{windows.dialect} {seed}")
    queries = [shape.format(chance.choice(CONDITIONS)) for shape in chance.sample(SHAPES, 2)]
    live_through(windows, chance, queries, steps=4)


@pytest.mark.slow
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("system", ["lake", "pg"])
def test_each_condition_and_each_shape_is_maintained(request, monkeypatch, system, seed):
    home, chance = Home(request.getfixturevalue(system)), random.Random(f"{system} {seed}")
    shapes = chance.sample(SHAPES, len(SHAPES)) * 2
    queries = [*(shape.format(it) for shape, it in zip(shapes, CONDITIONS, strict=False)), *OTHER_QUERIES]
    if not home.is_lake:
        queries.append(
            "SELECT k FROM a WHERE wall BETWEEN SYMMETRIC localtimestamp AND localtimestamp - INTERVAL '5 hours'"
        )
    live_through(Windows(home, monkeypatch, "databricks" if home.is_lake else "postgres"), chance, queries, steps=6)


def test_the_example_of_databricks_is_maintained_as_it_is_written(lake, monkeypatch):
    clock, example = (
        FakeClock(monkeypatch, START),
        """
        CREATE OR REPLACE MATERIALIZED VIEW catalog.schema.regular_metrics
          SCHEDULE CRON '0 */15 * * * ?' AT TIME ZONE 'UTC'
        AS SELECT date_trunc('minute', event_time) AS minute, count(*) AS events
        FROM catalog.schema.raw_events WHERE event_time > current_timestamp() - INTERVAL 1 HOUR GROUP BY 1""",
    )
    leaving, staying, arriving = (clock.now + timedelta(minutes=it) for it in (-45, -44, 10))
    lake.write("catalog.schema.raw_events", event_time=[leaving, staying, staying])
    assert lake.refresh(example).rows_inserted == 2
    clock.now += timedelta(minutes=15)
    lake.write("catalog.schema.raw_events", event_time=[arriving])
    assert (outcome := lake.refresh(example)).result == "incremental"
    assert (outcome.rows_inserted, outcome.rows_deleted) == (1, 1)
    assert lake.bag("catalog.schema.regular_metrics") == Counter([(staying, 2), (arriving, 1)])


def test_time_alone_moves_the_window_either_way_and_explain_foretells_it(windows, monkeypatch):
    monkeypatch.setattr(costs, "_QUICK_SECONDS", float("inf"))  # On real Spark, a recompute would prove quicker.
    windows.insert("a", (1, 5, -50), (1, 7, -10), (2, 1, None))
    windows.check(LAST_HOUR, policy="AUTO")
    for minutes, result, reason in [
        (5, "no_change", "time has passed"),
        (5, "incremental", "time has passed"),
        (-1, "incremental", "the clock has gone back"),
    ]:
        windows.wait(minutes)
        told, outcome = windows.explain(LAST_HOUR), windows.check(LAST_HOUR, policy="AUTO")
        assert (told["next_refresh"]["method"], outcome.method, outcome.result) == (
            "incremental",
            "incremental",
            result,
        )
        assert told["next_refresh"]["reason"].startswith(reason)
        assert told["next_refresh"]["reason"] in outcome.reason
    assert [it["incremental_for"] for it in told["sources"]] == ["all changes", "all changes"]
    assert any("time has moved" in line for line in told["stages"])
    project = project_of(f"CREATE MATERIALIZED VIEW v REFRESH POLICY AUTO AS {LAST_HOUR}", **windows.options())
    [planned] = forecast(project, open_engine(windows.system.environment), 60).values()
    assert (planned.action, planned.method) == ("keep", "incremental")


def test_a_window_of_days_rests_until_midnight_in_the_session_s_zone(pg, monkeypatch):
    windows, query = Windows(Home(pg), monkeypatch, "postgres"), "SELECT k FROM a WHERE day >= current_date"
    in_zone(windows, "America/Los_Angeles")  # There it is 22:30 of the day before.
    windows.insert("a", (1, 1, -1440), (2, 1, 0))
    windows.check(query)
    for minutes, method, keys in [(89, "none", [1, 2]), (1, "incremental", [2]), (-1, "incremental", [1, 2])]:
        windows.wait(minutes)
        assert (windows.check(query).method, pg.column("v", "k")) == (method, keys)
    in_zone(windows, "UTC")
    assert (windows.check(query).method, pg.column("v", "k")) == ("recompute", [2])


@pytest.mark.parametrize("queries", [RECOMPUTED[:2], pytest.param(RECOMPUTED[2:], marks=pytest.mark.slow)])
def test_what_no_window_can_follow_is_recomputed_with_the_reason(pg, monkeypatch, queries):
    windows = Windows(Home(pg), monkeypatch, "postgres")
    pg.sql("CREATE VIEW recent AS SELECT * FROM a WHERE ts < now()")
    for query, obstacle in queries:
        with pytest.raises(InvalidValue, match="can't be refreshed incrementally"):
            windows.refresh(query, policy="INCREMENTAL")
        windows.refresh(query)
        told, outcome = windows.explain(query), windows.refresh(query)
        assert (told["next_refresh"]["method"], outcome.method) == ("recompute", "recompute"), query
        assert obstacle in outcome.reason, query
        assert {it["incremental_for"] for it in told["sources"]} == {"nothing"}, query


@pytest.mark.parametrize(
    ("query", "method"),
    [
        ("SELECT count(*) AS n FROM t WHERE CASE WHEN day <> 'n/a' THEN {} END", "incremental"),
        ("SELECT count(*) FILTER (WHERE {}) AS n FROM t WHERE day <> 'n/a'", "incremental"),
        ("SELECT count(*) AS n FROM t WHERE CASE day WHEN 'n/a' THEN FALSE ELSE {} END", "recompute"),
    ],
)
def test_a_comparison_that_would_fail_for_a_row_which_the_query_spares_it(lake, query, method):
    sql = f"CREATE MATERIALIZED VIEW v REFRESH POLICY INCREMENTAL AS {query.format('CAST(day AS TIMESTAMP) < now()')}"
    for _ in range(2):
        lake.write("t", day=["2020-01-01", "2999-01-01", "n/a"])
        outcome = lake.refresh(sql)
    assert (outcome.method, lake.rows("v")) == (method, [(2,)])


def test_an_untracked_table_is_named_as_the_obstacle_and_a_missing_index_as_the_remedy(pg, monkeypatch):
    windows = Windows(Home(pg), monkeypatch, "postgres")
    pg.sql("INSERT INTO a (k, ts) SELECT 1, now() FROM generate_series(1, 30000)")
    pg.track("a", remove=True)
    windows.refresh(LAST_HOUR)
    told = windows.explain(LAST_HOUR)
    assert "is not tracked" in windows.refresh(LAST_HOUR).reason
    assert all("is not tracked" in it["obstacle"] for it in told["sources"])
    assert told["missing_indexes"] == ['CREATE INDEX ON "public"."a" ("ts")']


@pytest.mark.slow
@pytest.mark.parametrize("system", ["lake", "pg"])
def test_a_snapshot_loses_the_keys_that_leave_its_window(request, monkeypatch, system):
    home = Home(request.getfixturevalue(system))
    windows = Windows(home, monkeypatch, "databricks" if home.is_lake else "postgres")
    sql = f"CREATE STREAMING TABLE s FLOW AUTO CDC FROM SNAPSHOT (SELECT k, v FROM a WHERE ts > {HOUR}) KEYS (k)"
    windows.insert("a", (1, 5, -50), (2, 7, -10))
    home.refresh(sql)
    windows.wait(10)
    assert (home.refresh(sql).method, home.rows("s")) == ("incremental", [(2, 7)])


@pytest.mark.slow
def test_a_window_slides_over_a_foreign_table_in_the_lakehouse(lake, pg, monkeypatch):
    source, catalog = Windows(Home(pg), monkeypatch, "postgres"), "CREATE FOREIGN CATALOG far USING CONNECTION pg"
    sql = f"{catalog}; CREATE MATERIALIZED VIEW v AS {LAST_HOUR.replace('FROM a', 'FROM far.public.a')}"
    source.insert("a", (1, 5, -50), (1, 7, -10), (2, 1, -70))
    lake.connect(pg=pg.environment.connection).refresh(sql)
    source.wait(10)
    assert (lake.refresh(sql).method, lake.rows("v")) == ("incremental", [(1, 1, 7)])
    source.wait(10)
    pg.sql("UPDATE a SET ts = ts + INTERVAL '35 minutes'")
    assert (lake.refresh(sql).method, lake.rows("v")) == ("incremental", [(1, 2, 12), (2, 1, 1)])


@pytest.mark.slow
def test_databricks_sql_slides_in_utc_on_postgres_whatever_the_session_s_zone(pg, monkeypatch):
    windows = Windows(Home(pg), monkeypatch, "databricks")
    query = "SELECT k FROM a WHERE day >= current_date() AND wall > current_timestamp() - INTERVAL 20 HOURS"
    in_zone(windows, "America/Los_Angeles")
    windows.insert("a", (1, 1, -300), (2, 1, 0), (3, 1, 1440))
    windows.refresh(query)
    for minutes, keys in [(899, [1, 2, 3]), (1, [2, 3]), (149, [2, 3]), (1, [3])]:
        windows.wait(minutes)
        assert (windows.refresh(query).method, pg.column("v", "k")) == ("incremental", keys)
