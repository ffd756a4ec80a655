"""How a definition reads the clock, and when that makes its result expire."""

from datetime import datetime

import pytest

from airflow_refresh_provider.sql.repairs.refusals import misreads
from airflow_refresh_provider.timing.grains import INSTANT, Expiry, Grain, expiry_of
from tests.support.definitions import pipeline_of, project_of

DAY, PARIS = Grain("day"), "Europe/Paris"


def if_understood(grain):
    """An older sqlglot leaves these calls unread, which costs runs but misses no change."""
    return INSTANT if misreads("DATE_TRUNC('DAY', a, 'UTC')", "postgres") else grain


def grains_of(query, dialect="databricks", columns="", before=""):
    return set(pipeline_of(f"{before}CREATE MATERIALIZED VIEW v {columns} AS {query}", dialect=dialect).drift.grains)


@pytest.mark.parametrize(
    "query",
    [
        "SELECT *, current_timestamp() AS loaded_at FROM t",
        "SELECT id, count(*) AS n, current_date() AS loaded_on FROM t GROUP BY ALL",
        "SELECT id, CAST(now() AS STRING) AS a, date_format(now(), 'yyyy') AS b FROM t",
        "WITH final AS (SELECT id, now() AS loaded_at FROM t) SELECT * FROM final",
        "SELECT id, loaded_at FROM (SELECT id, now() AS loaded_at FROM t) AS x",
        "SELECT id, now() AS loaded_at FROM t UNION ALL SELECT id, now() FROM u",
        "SELECT * EXCEPT (loaded_at), now() AS loaded_at FROM t",
        "SELECT id, now() AS loaded_at FROM t WHERE id IN (SELECT * FROM u)",
    ],
)
def test_a_column_that_only_says_when_the_query_ran_is_no_change(query):
    assert grains_of(query) == set()


@pytest.mark.parametrize(
    "query",
    [
        "SELECT * FROM t WHERE at > current_timestamp() - INTERVAL 2 MINUTES",
        "SELECT now() AS n, at > n AS is_ahead FROM t",
        "SELECT now() - at AS age FROM t",
        "SELECT * FROM t WHERE at > (SELECT now() AS n)",
        "WITH p AS (SELECT now() AS n) SELECT t.* FROM t, p WHERE at > n",
        "WITH p AS (SELECT now() AS n) SELECT t.* FROM t WHERE at > (SELECT * FROM p)",
        "WITH p AS (SELECT now() AS n) SELECT t.* FROM t WHERE at > (SELECT n FROM p)",
        "WITH p AS (SELECT now() AS n), q AS (SELECT n AS m FROM p) SELECT t.* FROM t, q WHERE at > m",
        "WITH p (m) AS (SELECT now() AS n) SELECT t.* FROM t, p WHERE at > m",
        "WITH p AS (SELECT at FROM t UNION ALL SELECT now() AS n) SELECT max(at) AS last FROM p",
        "SELECT at FROM t JOIN (SELECT now() AS at) AS p USING (at)",
        "SELECT id FROM t NATURAL JOIN (SELECT now() AS at) AS p",
        "SELECT id FROM t, (SELECT now()) AS p WHERE at > `now()`",
        "SELECT now() AS at EXCEPT SELECT at FROM t",
        "SELECT * FROM t WHERE datediff(HOUR, at, now()) < 3",
        "SELECT * FROM t WHERE d = date(now() - INTERVAL '1.5' SECONDS)",
        "SELECT * FROM t WHERE d = date(from_utc_timestamp(now(), zone))",
        "SELECT * FROM t WHERE d = current_date() AND at < now()",
    ],
)
def test_any_other_use_of_the_instant_changes_all_the_time(query):
    assert INSTANT in grains_of(query)


@pytest.mark.parametrize(
    ("dialect", "value", "grain"),
    [
        ("databricks", "current_date()", DAY),
        ("databricks", "date_sub(current_date, 7)", DAY),
        ("databricks", "CAST(now() - INTERVAL 7 DAYS AS DATE)", DAY),
        ("databricks", "date_trunc('hour', now())", Grain("hour")),
        ("databricks", "date_trunc('day', now() - INTERVAL 3 HOURS)", Grain("hour")),
        ("databricks", "date_trunc('week', now())", DAY),
        ("databricks", "date_trunc('month', now() - INTERVAL 3 DAYS)", DAY),
        ("databricks", "trunc(current_date(), 'MM')", Grain("month")),
        ("databricks", "year(now())", Grain("year")),
        ("databricks", "year(current_date() + 1)", DAY),
        ("databricks", "to_date(from_utc_timestamp(now(), 'Europe/Paris'))", Grain("day", PARIS)),
        ("postgres", "(now() AT TIME ZONE 'Europe/Paris')::date", Grain("day", PARIS)),
        ("postgres", "date_trunc('day', now(), 'Europe/Paris')", if_understood(Grain("day", PARIS))),
        ("postgres", "date_trunc('day', now(), 'Europe/Paris')::date", if_understood(Grain("day", PARIS))),
        ("postgres", "extract(year FROM date_trunc('day', now(), 'Europe/Paris'))", if_understood(Grain("day", PARIS))),
        ("postgres", "extract(year FROM date_trunc('month', now()) AT TIME ZONE 'Asia/Tokyo')", Grain("month")),
        ("postgres", "(now() AT TIME ZONE '+02')::date", INSTANT),
        ("postgres", "(localtimestamp AT TIME ZONE 'Europe/Paris')::date", INSTANT),
        ("postgres", "(now()::timestamp AT TIME ZONE 'Europe/Paris')::date", INSTANT),
        ("postgres", "'today'::date", INSTANT),
        ("postgres", "extract(year FROM age(born))", DAY),
        ("postgres", "date_trunc('day', now() AT TIME ZONE 'utc')", Grain("day", "utc")),
        ("databricks", "year(date_trunc('week', current_date()))", DAY),
        ("databricks", "date_sub(now(), 7)", DAY),
        ("databricks", "datediff(now(), d)", DAY),
        ("databricks", "datediff('2027-01-01', current_timestamp() - INTERVAL 1 DAY)", DAY),
        ("databricks", "datediff(from_utc_timestamp(now(), 'Europe/Paris'), d)", Grain("day", PARIS)),
        ("databricks", "datediff(DAY, d, now())", INSTANT),
        ("databricks", "datediff(DAY, d, current_date())", DAY),
        ("spark", "datediff(now(), d)", DAY),
        ("spark", "datediff(DAY, d, now())", INSTANT),
        ("databricks", "date_format(now(), 'yyyy-MM-dd')", DAY),
        ("databricks", "date_format(now(), 'yyyy-MM-dd HH')", INSTANT),
        ("snowflake", "sysdate()::date", Grain("day", "UTC")),
        ("snowflake", "dateadd(day, -7, current_timestamp())::date", DAY),
        ("bigquery", "date(timestamp_sub(current_timestamp(), INTERVAL 7 HOUR))", Grain("hour")),
        ("sqlite", "date('now', '-7 days', 'start of month')", if_understood(DAY)),
        ("bigquery", "current_date('Europe/Paris')", Grain("day", PARIS)),
        ("sqlite", "date('now')", if_understood(Grain("day", "UTC"))),
        ("sqlite", "date('now', 'localtime')", INSTANT),
        ("mysql", "date(now())", DAY),
        ("mysql", "utc_timestamp", INSTANT),
    ],
)
def test_grains(dialect, value, grain):
    assert grains_of(f"SELECT id FROM t WHERE d = {value}", dialect) == {grain}


def test_a_stamp_counts_once_a_rule_or_an_outer_query_uses_it():
    stamped, view = "SELECT at, now() AS n FROM t", "CREATE VIEW w AS SELECT at, now() AS n FROM t;"
    assert grains_of(stamped, columns="(CONSTRAINT c EXPECT (at < n))") == set()
    assert grains_of(stamped, columns="(CONSTRAINT c EXPECT (at > 0) ON VIOLATION DROP ROW)") == set()
    assert grains_of(stamped, columns="(CONSTRAINT c EXPECT (at < n) ON VIOLATION DROP ROW)") == {INSTANT}
    assert grains_of(stamped, columns="(a, b, CONSTRAINT c EXPECT (a < b) ON VIOLATION DROP ROW)") == {INSTANT}
    assert grains_of("SELECT d FROM t", columns="(CONSTRAINT c EXPECT (d < current_date()) ON VIOLATION DROP ROW)") == {
        DAY
    }
    assert grains_of("SELECT * FROM w", before=view) == set()
    assert grains_of("SELECT at, n FROM w", before=view) == set()
    assert grains_of("SELECT id FROM t NATURAL JOIN w", before=view) == {INSTANT}
    assert grains_of(
        "SELECT id FROM t WHERE d > (SELECT * FROM w)", before="CREATE VIEW w AS SELECT current_date() AS d;"
    ) == {DAY}
    assert grains_of("SELECT current_date() AS today") == {DAY}
    assert grains_of("SELECT age(born) AS age FROM t", "postgres") == {DAY}
    assert grains_of("SELECT at FROM w WHERE at < n", before=view) == {INSTANT}


def test_a_snapshot_follows_the_clock_of_its_version_and_a_stream_none():
    flow = "AUTO CDC FROM SNAPSHOT (SELECT id FROM t) WITH VERSION (SELECT current_date()) KEYS (id)"
    assert pipeline_of(f"CREATE STREAMING TABLE s FLOW {flow}").drift.grains == (DAY,)
    assert pipeline_of("CREATE STREAMING TABLE s AS SELECT * FROM STREAM t WHERE at < now()").drift.grains == ()


@pytest.mark.parametrize(
    ("grain", "now", "end"),
    [
        (Grain("minute"), "2027-01-05T10:00:00Z", "2027-01-05T10:01:00Z"),
        (Grain("hour", "Asia/Kolkata"), "2027-01-05T10:00:00Z", "2027-01-05T10:30:00Z"),
        (Grain("hour", PARIS), "2027-10-31T02:30:00+02:00", "2027-10-31T02:00:00+01:00"),
        (Grain("day", PARIS), "2027-03-28T00:30:00+01:00", "2027-03-29T00:00:00+02:00"),
        (Grain("day", "America/Santiago"), "2027-09-04T12:00:00-04:00", "2027-09-05T01:00:00-03:00"),
        (DAY, "2027-01-05T20:00:00Z", "2027-01-07T00:00:00+09:00"),
        (Grain("month", "UTC"), "2028-02-29T23:59:59Z", "2028-03-01T00:00:00Z"),
        (Grain("year", "UTC"), "2028-02-29T23:59:59Z", "2029-01-01T00:00:00Z"),
    ],
)
def test_a_result_expires_at_the_next_boundary_in_its_zone(grain, now, end):
    now, end = (datetime.fromisoformat(it.replace("Z", "+00:00")).timestamp() for it in (now, end))
    assert expiry_of([grain], now, "Asia/Tokyo").at == end


def test_in_a_zone_that_is_not_known_any_moment_may_be_a_boundary():
    assert expiry_of([DAY], 5.0, "SYSTEM") == Expiry(5.0)


def test_a_target_lag_downstream_paces_a_view_in_a_paid_warehouse():
    tip = "CREATE MATERIALIZED VIEW tip TBLPROPERTIES ('refresh.target_lag' = '1 hour') AS SELECT * FROM v"
    project = project_of(
        "CREATE MATERIALIZED VIEW v AS SELECT id FROM t WHERE d < current_timestamp()", tip, dialect="snowflake"
    )
    assert [it.waits_for_sources_alone for it in project.pipelines.values()] == [False, False]


@pytest.mark.parametrize(
    ("clauses", "value", "is_refused"),
    [
        ("TRIGGER ON UPDATE", "current_timestamp()", True),
        ("TRIGGER ON UPDATE", "current_date()", False),
        ("SCHEDULE EVERY 1 HOUR TBLPROPERTIES ('refresh.only_if_changed' = 'true')", "current_timestamp()", False),
        ("TBLPROPERTIES ('refresh.target_lag' = '1 hour')", "current_timestamp()", False),
        ("TRIGGER ON UPDATE TBLPROPERTIES ('refresh.backup_schedule' = 'EVERY 1 DAY')", "current_timestamp()", False),
    ],
)
def test_a_view_in_a_paid_warehouse_must_say_how_often_the_clock_may_run_it(clauses, value, is_refused):
    sql = f"CREATE MATERIALIZED VIEW v {clauses} AS SELECT id FROM t WHERE d < {value}"
    errors = project_of(sql, dialect="snowflake").errors
    assert ["'refresh.target_lag' or 'refresh.backup_schedule'" in str(it) for it in errors] == [True] * is_refused
    assert project_of(sql, dialect="postgres").errors == []
