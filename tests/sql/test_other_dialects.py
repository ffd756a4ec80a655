"""Pipelines that are written in another dialect than their engine's: they keep their meaning, or are refused."""

import os
import random
import re
from collections import Counter
from datetime import date, datetime, timezone
from decimal import Decimal

import pyarrow as pa
import pytest

from airflow_refresh_provider.engines.cancellation import Cancellation
from airflow_refresh_provider.engines.registry import open_engine
from airflow_refresh_provider.errors import QueryError
from airflow_refresh_provider.preview.forecast import forecast
from airflow_refresh_provider.refresh.reading import select
from airflow_refresh_provider.refresh.run import refresh
from airflow_refresh_provider.sql.fields import Field
from airflow_refresh_provider.sql.translation import Translator
from tests.support import tpch
from tests.support.cloud_systems import BigQuery, marked
from tests.support.definitions import pipeline_of, project_of, shared_file
from tests.support.grammar import Grammar
from tests.support.systems import SQLite
from tests.support.tables import FromPostgres, OnPostgres, comparable

VOUCHED = "TBLPROPERTIES ('refresh.unchecked_translation' = 'true')"
SAMPLED = "SELECT hour(from_utc_timestamp(at, 'Asia/Tokyo')) AS h FROM t TABLESAMPLE (100 PERCENT)"
NOON = datetime(2027, 1, 1, 12, tzinfo=timezone.utc)


def run(system, dialect, sql):
    environment = system.environment
    return refresh(pipeline_of(sql, dialect=dialect, lakehouse=not environment.connection), open_engine(environment))


def skip_without_icu(pg):
    if not pg.sql("SELECT 1 FROM pg_collation WHERE collname = 'und-x-icu'"):
        with pytest.raises(QueryError, match=r"upper\(\) on a server without ICU"):
            run(pg, "databricks", view("SELECT upper('a') AS a"))
        pytest.skip("This PostgreSQL has no ICU")


def view(query, header="", name="v"):
    return f"CREATE MATERIALIZED VIEW {name} {header} AS {query}"


@pytest.mark.parametrize(
    ("sql", "construct"),
    [
        (view(SAMPLED), "TABLESAMPLE"),
        (view("SELECT strftime(`at`, '%j') AS d FROM t"), "strftime()"),
        (view("SELECT date_format(at, 'YYYY') AS d FROM t"), "date_format() with YYYY"),
        (view("SELECT at FROM t", "(CONSTRAINT c EXPECT (epoch(at) > 0))"), "epoch()"),
        (view("SELECT at FROM t", "(at TIMESTAMP, e DOUBLE GENERATED ALWAYS AS (epoch(at)))"), "epoch()"),
        ("CREATE STREAMING TABLE v AS SELECT epoch(at) AS e FROM STREAM t", "epoch()"),
        ("CREATE STREAMING TABLE v; APPLY CHANGES INTO v FROM STREAM t KEYS (id) SEQUENCE BY epoch(at)", "epoch()"),
    ],
)
def test_what_is_not_checked_is_refused_by_name_in_the_plan_too(lake, sql, construct):
    lake.write("t", id=[1], at=[NOON])
    with pytest.raises(QueryError, match=f"uses {re.escape(construct)}.*'refresh.unchecked_translation' = 'true'"):
        lake.refresh(sql)
    [foreseen] = forecast(project_of(sql), open_engine(lake.environment), 60).values()
    assert construct in repr(foreseen)
    assert not lake.path("v").exists()


def test_the_sql_command_refuses_it_too(lake):
    lake.write("t", at=[NOON])
    with pytest.raises(QueryError, match=r"uses TABLESAMPLE.*duckdb\. Write it another way\.$"):
        select(lake.environment, SAMPLED, limit=1, cancellation=Cancellation(None))


def test_the_user_s_word_lets_it_run_and_leaves_checked_queries_alone(lake):
    lake.write("t", at=[NOON])
    lake.refresh(view("SELECT strftime(`at`, '%j') AS d FROM t", VOUCHED))
    lake.refresh(view(SAMPLED.partition(" TABLESAMPLE")[0], VOUCHED, "w"))
    assert (lake.rows("v"), lake.rows("w")) == ([("001",)], [(21,)])
    with pytest.raises(QueryError, match="uses strftime"):
        lake.refresh(view("SELECT strftime(`at`, '%j') AS d FROM t"))


def test_databricks_sql_on_postgres_has_spark_s_values_and_postgres_names(pg):
    skip_without_icu(pg)
    pg.sql("CREATE TYPE mood AS ENUM ('sad', 'glad'); CREATE TABLE t (id uuid, s varchar(20), m mood, doc jsonb)")
    pg.sql("INSERT INTO t VALUES (gen_random_uuid(), 'Spark SQL', 'sad', '{}'), (gen_random_uuid(), 'x', 'glad', '1')")
    header = "(CONSTRAINT c EXPECT (substr(Tail, -1) = 'L') ON VIOLATION DROP ROW)"
    query = "WITH t AS (SELECT * FROM public.t) SELECT substr(S, -3) AS Tail, 7 / 2 AS `Half`, upper(m) AS upper, id, doc FROM t"
    run(pg, "databricks", view(f"{query} WHERE m IN ('sad', 'glad') AND m > 'a' AND id <> 'none'", header))
    assert pg.sql('SELECT tail, "Half", upper, pg_typeof(id)::text, doc FROM v') == [("SQL", 3.5, "SAD", "uuid", {})]
    run(pg, "databricks", view("SELECT count(*), max(m) AS Last FROM t", name="w"))
    assert pg.sql("SELECT count, last FROM w") == [(2, "sad")]
    run(pg, "databricks", view("SELECT s FROM t WHERE s = 'x'", "(s STRING)", "declared"))
    assert pg.sql("SELECT pg_typeof(s)::text FROM declared") == [("text",)]
    with pytest.raises(QueryError, match=r"uses soundex\(\).*use the dialect postgres"):
        run(pg, "databricks", view("SELECT soundex(s) AS x FROM t", name="x"))


@pytest.mark.parametrize("type_", ["citext", "text COLLATE blind"])
def test_on_postgres_case_counts_whatever_the_column_says(pg, type_):
    skip_without_icu(pg)
    pg.sql("CREATE COLLATION blind (provider = icu, locale = 'und-u-ks-level2', deterministic = false)")
    pg.sql(f"CREATE EXTENSION citext; CREATE TABLE t (s {type_}); INSERT INTO t VALUES ('a'), ('A')")
    pg.track("t")
    query = "SELECT s, count(*) AS n, bool_or(s = 'a') AS is_a, bool_or(s LIKE 'A%') AS l FROM t GROUP BY s"
    for change, count in (("SELECT", 1), ("INSERT INTO t VALUES ('A')", 2)):
        pg.sql(change)
        run(pg, "databricks", view(query, "REFRESH POLICY INCREMENTAL STRICT"))
        assert set(pg.rows("v")) == {("a", 1, True, False), ("A", count, False, True)}


def test_on_postgres_a_char_has_its_blanks_but_equals_a_shorter_constant(pg):
    pg.sql("CREATE TABLE t (c char(4), d char(6), n char(3)); INSERT INTO t VALUES ('ab', 'ab', '7')")
    tests = (
        "c = 'ab' AND c IN ('x', 'ab') AND c = d AND c <= 'ab' AND n = 7 AND c NOT LIKE '%b' AND decode(c, 'ab', true)"
    )
    tests += " AND c = substr('abc', 1, 2) AND concat('a', 'b') >= c"
    query = f"SELECT c, length(c) AS l, c || '!' AS e, trim(d) AS d, n + 1 AS n FROM (SELECT * FROM t) WHERE {tests}"
    run(pg, "databricks", view(query))
    assert pg.rows("v") == [("ab  ", 4, "ab  !", "ab", 8)]
    run(pg, "databricks", view("SELECT c FROM t", "(c CHAR(4))", "declared"))
    assert pg.rows("declared") == [("ab  ",)]


def test_on_postgres_a_path_into_jsonb_gives_what_the_lakehouse_finds_in_its_text(lake, pg):
    documents = ['{"a": {"b c": [1.50, null]}, "n": 12345678901234567890}', '{"a": {"b c": [true, "é\\n"]}, "N": 1}']
    documents += ['{"a": {"b c": 7}, "n": null}', '{"a": [{"b c": [1]}], "n": 1e-7}', '{"a": {"b c": {"0": 1}}}', "3"]
    pg.sql(f"CREATE TABLE t (doc jsonb); INSERT INTO t VALUES (NULL), {', '.join(f'($${it}$$)' for it in documents)}")
    lake.write("t", doc=[text for (text,) in pg.sql("SELECT doc::text FROM t")])
    paths = ("$.a['b c'][0]", "$.a['b c'][1]", "$.n", "$[0]")
    listed = ", ".join(f'get_json_object(doc, "{path}") AS c{n}' for n, path in enumerate(paths))
    for system in (lake, pg):
        run(system, "databricks", view(f"SELECT {listed} FROM t"))
    assert Counter(pg.rows("v")) == Counter(lake.rows("v"))
    assert ("1.5", "null", "12345678901234567890", None) in pg.rows("v")
    with pytest.raises(QueryError, match="is an object or an array"):
        run(pg, "databricks", view("SELECT get_json_object(doc, '$.a') AS a FROM t"))
    with pytest.raises(QueryError, match="of anything but a jsonb"):
        run(pg, "databricks", view("SELECT get_json_object(string(doc), '$.n') AS a FROM t"))


def test_on_postgres_text_is_maintained_in_spark_s_order(pg):
    skip_without_icu(pg)
    pg.sql("""CREATE TABLE t (k int, s text COLLATE "en-x-icu"); INSERT INTO t VALUES (1, 'a'), (1, 'c')""")
    pg.track("t")
    queries = {
        "SELECT k, min(s) AS s FROM t GROUP BY k": ["a", "B", "a"],
        "SELECT s FROM t QUALIFY row_number() OVER (PARTITION BY k ORDER BY s) = 1": ["a", "B", "a"],
        "SELECT s FROM t ORDER BY s LIMIT 1": ["a", "B", "a"],
        "SELECT max(initcap(s) || s) AS s FROM t WHERE s < 'b' GROUP BY k": ["Aa", "BB", "Aa"],
    }
    for step, change in enumerate(["SELECT", "INSERT INTO t VALUES (1, 'B')", "DELETE FROM t WHERE s = 'B'"]):
        pg.sql(change)
        for number, (query, expected) in enumerate(queries.items()):
            run(pg, "databricks", view(query, "REFRESH POLICY INCREMENTAL STRICT", f"v{number}"))
            assert pg.column(f"v{number}", "s") == [expected[step]], query


@pytest.mark.parametrize("seed", range(*map(int, os.environ.get("SEEDS", "0 1").split())))
def test_random_views_on_postgres_are_incremental_and_equal_the_lakehouse_s(lake, pg, seed):
    skip_without_icu(pg)
    tables = FromPostgres(lake, pg, chance := random.Random(f"databricks {seed}"))
    views = {f"v{n}": Grammar(chance, "databricks").query() for n in range(3)}
    for step in range(3):
        for name, query in views.items():
            outcome = run(pg, "databricks", view(query, "REFRESH POLICY INCREMENTAL", name))
            assert comparable(pg.rows(name)) == comparable(tables.plain(query)), query
            assert outcome.method != "recompute" or not step, (query, outcome.reason)
        for _ in range(4):
            OnPostgres.change(tables, chance)


@pytest.mark.slow
@pytest.mark.skipif(not tpch.views(), reason="needs shared/vectors/tpch.sql")
def test_tpch_on_postgres_is_incremental_and_equals_the_lakehouse_s(lake, pg, tmp_path):
    copies = [tpch.OnLakehouse(lake, tmp_path / "lake", 0.01), tpch.OnPostgres(pg, tmp_path / "pg", 0.01)]
    for methods in (["recompute"], ["incremental", "none"]):
        for name, query in tpch.views().items():
            outcome = run(pg, "databricks", view(query, "REFRESH POLICY INCREMENTAL", name))
            expected = select(lake.environment, query, limit=10**6, cancellation=Cancellation(None)).rows
            assert (Counter(pg.rows(name)), outcome.method in methods) == (Counter(expected), True), outcome.reason
        for data in copies:
            data.churn(0.1, is_recent=False)


def test_the_reference_s_queries_run_on_both_engines(lake, pg):
    text = re.sub(r"catalog\.schema\.", "", shared_file("reference/sql-schedules.txt").read_text())
    queries = set(re.findall(r"^AS (SELECT.*?);", text, re.DOTALL | re.MULTILINE))
    now = datetime.now(timezone.utc)
    for table in ("orders", "raw_events", "large_source_table"):
        lake.write(table, customer_id=[1], name=["a"], order_id=[2], event_time=[now])
        pg.sql(
            f"CREATE TABLE {table} AS SELECT 1 customer_id, 'a' AS name, 2 order_id, '{now}'::timestamptz event_time"
        )
    assert len(queries) == 4
    for number, query in enumerate(queries):
        for system in (lake, pg):
            run(system, "databricks", view(query, name=f"v{number}"))
        assert pg.rows(f"v{number}") == lake.rows(f"v{number}") != []


ROWS = {
    "a": pa.array([7, -7, 0, None], pa.int32()),
    "b": pa.array([2, 2, 5, 1], pa.int32()),
    "p": pa.array([Decimal("2.50"), Decimal("-1.25"), None, Decimal("0.05")], pa.decimal128(10, 2)),
    "x": [1.5, None, -2.5, 0.0],
    "s": ["Spark SQL", "apple", "", None],
    "d": [date(2024, 2, 29), date(2023, 1, 1), None, date(2024, 12, 31)],
    "ts": [datetime(2024, 1, 31, 23, 59), None, datetime(2024, 3, 10, 2, 30), datetime(1999, 1, 1)],
    "r": [[7, None], [1, None], None, []],
}
PLAIN = [
    "SELECT 7 / 2 AS q, a / b AS w, a % b AS r, a * b - 1 AS m, x / b AS f, p * p + a AS e, round(p, 1) AS o FROM t",
    "SELECT s || '!' AS e, length(s) AS n, substring(s, 2, 3) AS m, s LIKE 'S%' AS l, coalesce(nullif(s, ''), '?') AS c FROM t",
    "SELECT b, count(*) AS n, count(DISTINCT s) AS u, sum(p) AS p, min(d) AS d, avg(x) AS x FROM t GROUP BY b HAVING sum(p) > 0",
    "SELECT a, row_number() OVER (ORDER BY a DESC) AS n, lag(a) OVER (PARTITION BY b ORDER BY d) AS l FROM t",
    "SELECT a FROM t ORDER BY a LIMIT 3",
    "SELECT CASE WHEN d >= '2024-01-01' THEN extract(year FROM d) END AS y FROM t",
    "SELECT date_trunc('month', ts) AS m, ts + INTERVAL '1 month' AS n, CAST(ts AS date) AS d, a::text AS a FROM t",
    "WITH c AS (SELECT a FROM t UNION SELECT b FROM t) SELECT c.a, t.s FROM c LEFT JOIN t ON t.b = c.a",
    "SELECT a FROM t WHERE a NOT IN (SELECT b FROM t) AND EXISTS (SELECT 1 FROM t AS u WHERE u.b BETWEEN t.a AND 9)",
    "SELECT DISTINCT ON (b) b, s, first_value(a) OVER (ORDER BY d) AS f, ntile(2) OVER (ORDER BY d) AS n FROM t ORDER BY b, d DESC",
    "SELECT * FROM (SELECT s, b FROM t) l FULL JOIN (SELECT d, a AS b FROM t) r USING (b) JOIN (SELECT x, d FROM t) o USING (d)",
    "SELECT * FROM (SELECT s, b FROM t) l FULL JOIN (SELECT d, a AS b FROM t) r USING (b) ORDER BY 1 LIMIT 5",
    "SELECT lower(s) AS s, abs(b - 3) AS b FROM t GROUP BY lower(s), b HAVING b > 1 ORDER BY -b, s LIMIT 2",
    "SELECT DISTINCT ON (a) abs(a) AS a, b FROM t ORDER BY a, d",
    "SELECT count(*), max(a), sum(p)::int, bool_and(a > 0), string_agg(s, '' ORDER BY d), round(avg(a), 1), 1 + min(a) FROM t",
    "SELECT ts::date, trim(s), substr(s, 1, 2), CASE WHEN a > 0 THEN 1 END, (a + 1)::bigint, (SELECT min(b) FROM t), "
    "extract(year FROM d), rank() OVER (ORDER BY d), coalesce(a, 0), d + 1, CASE WHEN a > 0 THEN 0 ELSE b END FROM t",
    "SELECT sum(a) OVER w AS s, percent_rank() OVER w AS r, cume_dist() OVER (v ORDER BY d) AS c, "
    "round(avg(p) OVER w, 1) AS m FROM t WINDOW v AS (PARTITION BY b), w AS (v ORDER BY a DESC)",
    "SELECT k, l.s FROM (VALUES (2, 'x'), (3, NULL)) AS v (k, n) "
    "LEFT JOIN LATERAL (SELECT s FROM t WHERE b = k ORDER BY d LIMIT 1) l ON true",
    "SELECT b, s, count(*) FROM t GROUP BY GROUPING SETS ((b), (b, s), ())",
    "SELECT 7 = ANY (array_agg(a ORDER BY d)) AS has, string_agg(s, '') FILTER (WHERE a = 7) AS s, avg(p)::float8 < 0.44 AS m, "
    "round(avg(a) FILTER (WHERE a / 2 >= 0), 1) AS a, round(avg(a / 2), 2) AS h FROM t",
    "SELECT c.count FROM (SELECT count(*) FROM t GROUP BY ts::date) AS c",
    *(
        f"SELECT {', '.join(f'{it} AS c{n}' for n, it in enumerate(listed.split('; ')))} FROM t{ending}"
        for listed, ending in {
            "upper(s || 'ß'); lower(s); trim(' ' || s || '\u00a0 '); ltrim(s, 'aS'); rtrim(s || ' '); md5(s); "
            "trim(BOTH 'ae' FROM s); left(s, a); right(s, a); left(s, -1); right(s, -1); replace(s, 'p', 'xx'); "
            "replace(s, '', 'x'); strpos(s, 'p'); position('' IN s); starts_with(s, 'a'); split_part(s, 'p', 2); "
            "concat(s, a, d); concat_ws('-', s, a, d); s || a; s ILIKE 's%'; s NOT ILIKE '_PPLE'; s ~ 'p+[a-k]'; "
            "s !~ '^S.*L$'; a > 0 IS NOT TRUE; nullif(upper(s), ''); greatest(a, b); least(d, NULL)": "",
            "nullif(a / b, 0); floor(p); ceil(x); p::int; x::int; (a > 0)::int; (a > 0)::text; a::text::int; '1.005'::numeric(5, 2); "
            "(a::text || '.125')::numeric(5, 2); (x * 0.67)::numeric(5, 2); round((x * 0.67)::numeric, 2); round(p / 3, 2); "
            "round(a::numeric / b); round(100.0 * a / 3, 1); round(a::numeric / 3 * 100, 1); (p / -0.4)::numeric(9, 1); "
            "round((a / b)::numeric, 1); round((x / 3)::numeric, 3); (a / b)::numeric(5, 1); round(p / nullif(a, 0), 4)": "",
            "d + a; d - 1; d - DATE '2024-01-01'; d + INTERVAL '1 month'; date_trunc('month', d); date_trunc('week', ts); "
            "extract(dow FROM d); extract(week FROM d); extract(quarter FROM ts); to_char(ts, 'YYYY-MM-DD HH24:MI:SS'); "
            "to_char(d, 'YYYY/MM'); d::text; d::text::date; ts::timestamptz::date; (d || 'T10:00:00+02')::timestamptz": "",
            "b; round(avg(a), 2); round(avg(p), 1); avg(p)::numeric(9, 3); round(avg(x)::numeric, 1); bool_or(a > 0); "
            "count(*) FILTER (WHERE a > 0); round(sum(a)::numeric / count(*), 2); round(sum(p) / 7, 2)": " GROUP BY b",
            "lpad(a::text, 5, '0'); rpad(s, 3, 'xy'); regexp_replace(s, '[^a-p]+', '_', 'g'); regexp_replace(s, 'p', ''); "
            "extract(epoch FROM ts); extract(epoch FROM d); ts >= d - 30; ts < now(); ts BETWEEN d - 60 AND now()": "",
            "b; string_agg(s, ',' ORDER BY d DESC); string_agg(DISTINCT s, '' ORDER BY s); round(stddev(x)::numeric, 3); "
            "percentile_cont(0.5) WITHIN GROUP (ORDER BY p)": " GROUP BY ROLLUP (b)",
            "a = ANY (ARRAY[7, b]); a <> ALL (ARRAY[7, NULL]); s = ANY ('{apple, x}'); a = ANY ('{-7,0}'); "
            "s::text = ANY ((ARRAY['apple'::varchar, '']) ::text[]); a = ANY ('{7}'::int[]); b = ANY (SELECT a + 2 FROM t); "
            "b <> ALL (SELECT a + 2 FROM t WHERE a > -9); a = ANY (r); a <> ALL (r); NOT 7 = ANY (r)": "",
            "ts AT TIME ZONE 'America/New_York'; ts::timestamptz AT TIME ZONE 'Europe/Paris'; "
            "TIMESTAMP '2024-11-03 01:30:00' AT TIME ZONE 'America/New_York'; ts - INTERVAL '2 weeks'; "
            "d + '1 month -2 days 3 hours'::interval; ts + a / 2 * INTERVAL '1 month'; d - INTERVAL '1 day' * (a / 2); "
            "extract(epoch FROM ts - (d + 1)); extract(epoch FROM ts - INTERVAL '1 day'); coalesce(d, '1900-01-01')": "",
            "a / 100.0; p / 100; a::numeric / 10 + p; a / 10; x / 10; sqrt(abs(x)); substring(s FROM a - 5); "
            "substr(s, a - 1, b + 1); substr(s, b, a + 7)": "",
            "upper(s); date_trunc('year', d); count(*)": " GROUP BY upper(s), 2",
        }.items()
    ),
]


def test_postgres_plain_core_in_the_lakehouse_gives_postgres_answers(lake, pg):
    lake.write("t", **ROWS)
    pg.sql("CREATE TABLE t (a int, b int, p numeric(10, 2), x float8, s text, d date, ts timestamp, r int[])")
    with pg.connect() as writer:
        for row in pa.table(ROWS).to_pylist():
            writer.execute("INSERT INTO t VALUES (%s, %s, %s, %s, %s, %s, %s, %s)", list(row.values()))
    for number, query in enumerate(PLAIN):
        run(lake, "postgres", view(query, name=f"v{number}"))
        assert Counter(lake.rows(f"v{number}")) == Counter(pg.sql(query)), query
        with pg.connect() as reader:
            names = [it.name for it in reader.execute(query).description]
        if pg.version < 14:  # It names the result of extract() after date_part().
            names = ["extract" if it == "date_part" else it for it in names]
        assert lake.arrow(f"v{number}").column_names == names
    assert lake.rows("v0")[0][0] == 3
    run(
        lake, "postgres", view("SELECT upper('é') || lower('É') AS s")
    )  # As in a UTF-8 locale, which this server lacks.
    assert lake.rows("v") == [("Éé",)]
    with pytest.raises(QueryError, match="Division by zero"):
        run(lake, "postgres", view("SELECT b / a AS q FROM t"))
    with pytest.raises(QueryError, match="Division by zero"):
        run(lake, "postgres", view("SELECT round(p / (b - 2), 1) AS q FROM t"))
    with pytest.raises(QueryError, match="too many digits to divide exactly"):
        run(lake, "postgres", view("SELECT (b + 1234567890123456789) / 100.0 AS q FROM t"))
    with pytest.raises(QueryError, match=r"'2\.5' can't be cast to INT"):
        run(lake, "postgres", view("SELECT (b || '.5')::int AS q FROM t WHERE b = 2"))


COLUMNS = {"a": "INT", "p": "DECIMAL(10, 2)", "x": "DOUBLE", "s": "VARCHAR(9)", "d": "DATE", "j": "JSON"}
COLUMNS |= {"ts": "DATETIME", "tz": "TIMESTAMPTZ"}


def translated(sql, written_in, runs_in):
    return Translator(runs_in, lambda table: [Field(*it) for it in COLUMNS.items()]).translate(sql, written_in)


@pytest.mark.parametrize(
    ("written_in", "runs_in", "query", "construct"),
    [
        ("postgres", "duckdb", "SELECT p / 3 FROM t", "p / 3, where neither side is cast to a double"),
        ("postgres", "duckdb", "SELECT sum(a) / count(*) FROM t", "where neither side is cast to a double"),
        ("postgres", "duckdb", "SELECT avg(a) FROM t", "avg() of a whole number"),
        ("snowflake", "duckdb", "SELECT CAST(x AS INT) FROM t", "a cast of a double to INT"),
        ("postgres", "duckdb", "SELECT concat(s, x) FROM t", "a double in CONCAT(s, x)"),
        ("postgres", "duckdb", r"SELECT s FROM t WHERE s ~ '\ya'", r"s ~ '\ya'"),
        ("postgres", "duckdb", "SELECT d + 1, d + 2 FROM t", "d + 1 with no alias"),
        ("postgres", "duckdb", "SELECT a FROM t WHERE a > ANY (ARRAY[1])", "ANY(ARRAY[1])"),
        ("redshift", "duckdb", "SELECT CAST(p AS DECIMAL(9, 1)) FROM t", "a cast of a decimal to DECIMAL(9, 1)"),
        ("redshift", "duckdb", "SELECT date_part(year, d) / 10 FROM t", "/ 10"),
        ("tsql", "duckdb", "SELECT isnull(a, 1.5) FROM t", "ISNULL(a, 1.5)"),
        ("tsql", "duckdb", "SELECT sum(p) + 0.005 FROM t", "whose decimal places differ"),
        ("athena", "duckdb", "SELECT a * 1.1 FROM t", "whose decimal places differ"),
        ("trino", "duckdb", "SELECT CAST(ts AS TIMESTAMP) FROM t", "a cast of a timestamp to TIMESTAMP"),
        ("snowflake", "duckdb", "SELECT sysdate() FROM t", "SYSDATE()"),
        ("snowflake", "duckdb", "SELECT u.a FROM t LEFT JOIN t AS u USING (a)", "an outer join with USING"),
        ("postgres", "snowflake", "SELECT extract(hour FROM tz) FROM t", "a timestamp with a zone in"),
        ("duckdb", "sqlite", "SELECT (SELECT max(a) FROM t GROUP BY s)", "a subquery that may give several rows"),
        ("postgres", "duckdb", "SELECT round(sum(a) / count(*), 2) AS r FROM t", "neither side is cast to a double"),
        ("postgres", "duckdb", "SELECT to_char(ts, 'SSSS') AS x FROM t", "TO_CHAR(ts, 'SSSS')"),
        ("postgres", "duckdb", "SELECT ts + interval '1' d FROM t", "INTERVAL '1'"),
        ("mysql", "duckdb", "SELECT * FROM t JOIN t AS u USING (a)", "* after a join with USING"),
        ("snowflake", "duckdb", "SELECT a / 3 FROM t", "a / 3"),
        ("snowflake", "postgres", "SELECT max(s) FROM t", "max() of text"),
        ("snowflake", "postgres", "SELECT greatest(a, 1) FROM t", "GREATEST(a, 1)"),
        ("mysql", "duckdb", "SELECT s FROM t GROUP BY s", "GROUP BY of text"),
        ("oracle", "duckdb", "SELECT a FROM t", "the dialect oracle"),
        ("databricks", "mysql", "SELECT a FROM t WHERE s = 'a'", "a comparison of text"),
        ("databricks", "mysql", "SELECT x / a FROM t", "whose divisor isn't in nullif"),
        ("databricks", "sqlite", "SELECT s LIKE 'a%' FROM t", "s LIKE 'a%'"),
        ("databricks", "snowflake", "SELECT substr(s, -3) FROM t", "SUBSTRING(s, -3)"),
        ("databricks", "snowflake", "SELECT a FROM t WHERE s > 1", "a text beside a whole number"),
        ("databricks", "snowflake", "SELECT a + 1 AS a FROM t GROUP BY a", "a, which is both a column and an alias"),
        ("databricks", "snowflake", "SELECT DISTINCT j FROM t", "DISTINCT of a value of another type"),
        ("databricks", "bigquery", "SELECT a * 1.1 FROM t", "a * 1.1, whose decimal places differ"),
        ("databricks", "trino", "SELECT a FROM t TABLESAMPLE (1 PERCENT)", "TABLESAMPLE"),
    ],
)
def test_what_is_outside_the_plain_core_is_refused_by_name(written_in, runs_in, query, construct):
    with pytest.raises(QueryError, match=re.escape(construct)):
        translated(query, written_in, runs_in)


@pytest.mark.parametrize(
    ("written_in", "runs_in", "query", "expected"),
    [
        ("databricks", "snowflake", "SELECT a / a FROM t", "SELECT CAST(a AS DOUBLE) / a FROM t"),
        ("databricks", "mysql", "SELECT avg(a), j FROM t", "SELECT AVG(CAST(a AS DOUBLE)), j FROM t"),
        ("duckdb", "trino", "SELECT ts::timestamp FROM t", "SELECT CAST(ts AS TIMESTAMP(6)) FROM t"),
        ("duckdb", "mysql", "SELECT ts::timestamp FROM t", "SELECT CAST(ts AS DATETIME(6)) FROM t"),
        ("trino", "postgres", "SELECT a / 2 FROM t", "SELECT a / 2 FROM t"),
        ("spark", "databricks", "SELECT anything(a) FROM t", "SELECT anything(a) FROM t"),
    ],
)
def test_the_plain_core_keeps_the_meaning_of_quotients_and_casts(written_in, runs_in, query, expected):
    assert translated(query, written_in, runs_in) == expected


@pytest.mark.parametrize("kind", [SQLite, *marked(BigQuery)])
def test_databricks_sql_on_a_warehouse_runs_with_its_columns_and_expectations(request, kind):
    (system := kind(request)).insert("t", 7, 1)
    header = "(id BIGINT, half DOUBLE, CONSTRAINT c EXPECT (id / 2 > 3) ON VIOLATION DROP ROW)"
    run(system, "databricks", view("SELECT id, id / 2 FROM t", header))
    assert system.rows("v") == [(7, 3.5)]
    with pytest.raises(QueryError, match="uses SIGN"):
        run(system, "databricks", view("SELECT id FROM t", "(CONSTRAINT c EXPECT (sign(id) > 0))"))
    run(system, "databricks", view("SELECT max(id) AS id, upper('a') AS s FROM t", VOUCHED, "w"))
    assert system.rows("w") == [(7, "A")]


def test_a_plan_on_a_warehouse_refuses_nothing_for_the_unknown_types_of_a_table_to_come(request):
    (system := SQLite(request)).insert("t", 7)
    views = view("SELECT id FROM t"), view("SELECT avg(id / 2) AS mean FROM v WHERE id > 0", name="w")
    found = forecast(project_of(*views, lakehouse=False), open_engine(system.environment), 60)
    assert [it.action for it in found.values()] == ["create"] * 2
