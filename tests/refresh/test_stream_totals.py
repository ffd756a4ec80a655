"""Aggregates over a stream, held against the query over all rows that ever arrived.

``SEEDS="0 20"`` draws more batches.
"""

import os
import random
import shutil
from datetime import datetime
from decimal import Decimal

import pyarrow.parquet as pq
import pytest

from airflow_refresh_provider.definitions.secrets import Secrets
from airflow_refresh_provider.engines.cancellation import Cancellation
from airflow_refresh_provider.engines.registry import open_engine, open_keeper
from airflow_refresh_provider.errors import (
    BrokenExpectation,
    InvalidValue,
    LossNotAllowed,
    StateLost,
    StreamBroken,
)
from airflow_refresh_provider.incremental import meanings
from airflow_refresh_provider.incremental.rules import stage
from airflow_refresh_provider.preview.explanation import explain
from airflow_refresh_provider.preview.forecast import forecast
from airflow_refresh_provider.refresh.flows import totals_layout
from airflow_refresh_provider.refresh.run import refresh
from tests.support.definitions import pipeline_of, project_of
from tests.support.systems import SQLite

SEEDS = range(*map(int, os.environ.get("SEEDS", "0 1").split()))
COLUMNS = {"k": str, "u": int, "x": int}
STREAM = "STREAM(t) WITH (SKIPCHANGECOMMITS)"
# Quarters add up exactly in any order, so that sums of floats can be compared.
QUARTER = "CAST(x AS {double}) / 4"
QUERIES = [
    "SELECT k, count(*) AS n, count(x) AS xs, sum(x) AS total, avg(x) AS mean, min(x) AS low, max(u) AS high,"
    f" sum({QUARTER}) AS quarters FROM {{t}} GROUP BY k",
    *(
        pytest.param(query, marks=pytest.mark.slow)
        for query in [
            "SELECT DISTINCT k, u FROM {t}",
            "SELECT k, count(DISTINCT u) AS n, sum(x) + 1 AS m FROM {t} WHERE u <> 3 GROUP BY 1 HAVING count(*) % 3 <> 0",
            "SELECT count(*) AS n, sum(x) AS total, min(k) AS first, count(DISTINCT k) AS ks FROM {t} WHERE x > 7",
            "SELECT max(x) - min(x) AS spread, count(*) FILTER (WHERE x > 0) AS positive FROM {t}",
            f"SELECT {QUARTER} AS q, avg(u) AS mean, sum(DISTINCT u) AS us FROM {{t}} GROUP BY 1",
            "SELECT k, sum(CAST(x AS DECIMAL(10, 2)) * 1.5) AS total FROM {t} GROUP BY k HAVING sum(x) > 0",
            "WITH big AS (SELECT * FROM {t} WHERE x > -5) SELECT d.name, sum(x) AS total FROM big"
            " LEFT JOIN dim AS d ON d.u = big.u GROUP BY d.name",
            "SELECT k, count(*) AS n FROM {t} WHERE u IN (SELECT max(u) FROM dim GROUP BY name) GROUP BY k",
            "SELECT k, sum(x) AS total FROM (SELECT k, x FROM {t} UNION ALL SELECT name, u FROM dim"
            " UNION ALL SELECT 'all', x FROM {t}) AS b GROUP BY k",
            "SELECT k FROM {t} UNION SELECT name FROM dim",
            "SELECT k, count(*) AS users FROM (SELECT DISTINCT k, u FROM {t}) AS pairs GROUP BY k",
            "SELECT k, u, sum(x) AS total FROM {t} GROUP BY ROLLUP (k, u) HAVING count(*) > 0",
            "SELECT k, sum(x) AS total, rank() OVER (ORDER BY count(*)) AS place FROM {t} GROUP BY k",
            "SELECT u, count(*) AS n FROM {t} WHERE u > 0 GROUP BY u ORDER BY n DESC, u LIMIT 2",
            "SELECT u AS v, count(*) AS n FROM {t} GROUP BY u UNION ALL SELECT x, count(k) FROM {t} GROUP BY x",
        ]
    ),
]


def table(query, header=""):
    return f"CREATE STREAMING TABLE s {header} AS {query.replace('FROM t', f'FROM {STREAM}')}"


def arrive(home, *rows):
    home.add("t", *rows)
    home.add("ever", *rows)


def purge(home):
    home.delete("t", "1 = 1")


def over_all_rows(home, query):
    home.refresh(f"CREATE MATERIALIZED VIEW plain REFRESH POLICY FULL AS {query.replace('FROM t', 'FROM ever')}")
    return home.rows("plain")


def planned(home, sql):
    dialect = "databricks" if home.is_lake else "postgres"
    project = project_of(sql, dialect=dialect, compute=getattr(home.system, "compute", None))
    return next(iter(forecast(project, open_engine(home.system.environment), 60).values()))


@pytest.fixture
def sources(home):
    home.create("t", COLUMNS)
    home.create("ever", COLUMNS)
    return home


SUMS = "SELECT k, u, sum(x) AS total FROM t WHERE x > 0 GROUP BY k, u"


@pytest.fixture
def purged(sources):
    """A table of ``SUMS`` whose source no longer has the rows."""
    arrive(sources, ("a", 1, 10), ("a", 1, 5), ("a", 2, 1), (None, 1, 7), ("b", 1, -1))
    sources.refresh(table(SUMS))
    purge(sources)
    return sources


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("query", QUERIES)
def test_the_table_equals_the_query_over_all_rows_that_ever_arrived(sources, query, seed):
    home, chance = sources, random.Random(f"{query}{seed}")
    query = query.format(t="t", double="DOUBLE" if home.is_lake else "float8")
    if "dim" in query:
        home.create("dim", {"u": int, "name": str})
        home.add("dim", (1, "one"), (2, "two"), (2, "again"), (4, None))
    for batch in range(4):
        count = chance.choice([0, 1, 8] if batch == 0 else [1, 3, 12])
        values = ["a", "b", "c", None], [1, 2, 3, 4, None], [*range(-9, 10), None, None]
        arrive(home, *(tuple(map(chance.choice, values)) for _ in range(count)))
        before, outcome = home.rows("s") if batch else None, home.refresh(table(query))
        assert home.rows("s") == over_all_rows(home, query)
        if batch:
            assert (outcome.method, outcome.result == "no_change") == ("incremental", home.rows("s") == before)
        if chance.random() < 0.7:
            purge(home)


def test_only_the_changed_groups_are_written_and_an_equal_result_wakes_nothing(sources):
    home, sql = sources, table("SELECT k, max(x) AS high FROM t GROUP BY k HAVING count(*) < 4")
    arrive(home, ("a", 1, 5), ("b", 1, 5), ("c", 1, 5))
    home.refresh(sql)
    arrive(home, ("a", 1, 6))
    raised = home.refresh(sql)
    assert (raised.result, raised.rows_inserted, raised.rows_deleted) == ("incremental", 1, 1)
    arrive(home, ("a", 1, 0))
    same = home.refresh(sql)
    assert (same.result, same.checkpoint.data_id) == ("no_change", raised.checkpoint.data_id)
    arrive(home, ("a", 1, 0))  # The row that changed nothing was still counted.
    assert (home.refresh(sql).rows_deleted, home.rows("s")) == (1, [("b", 5), ("c", 5)])


def test_an_edit_that_the_totals_can_answer_needs_no_old_rows(purged):
    query = "SELECT k, sum(x) * 2 AS twice, u AS who FROM t WHERE x > 0 GROUP BY u, k HAVING sum(x) > 1"
    assert planned(purged, table(query)).action == "follow"
    arrive(purged, ("a", 2, 3))
    assert purged.refresh(table(query)).result == "recomputed"
    assert purged.rows("s") == over_all_rows(purged, query) != []


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("x > 0", "x > 5", "a filter, a join or a union under its aggregate has changed"),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                ("sum(x)", "max(x)", "its totals don't have a max computed from x"),
                ("sum(x) AS total", "sum(x) AS total, count(*) AS n", "its totals don't have a count of rows"),
                ("sum(x)", "avg(x)", "its totals don't have a count computed from x"),
                ("sum(x)", "sum(x * 2)", "its totals don't have a sum computed from x"),
                ("sum(x) AS total", "sum(x) AS total, count(DISTINCT x) AS xs", "groups or distinct values of x"),
                (SUMS, "SELECT k, u, x AS total FROM t", "it no longer aggregates its stream"),
            ]
        ),
    ],
)
def test_an_edit_that_needs_rows_that_are_gone_is_refused(purged, old, new, cause):
    edited, before = table(SUMS.replace(old, new)), purged.rows("s")
    assert (plan := planned(purged, edited)).action == "break"
    with pytest.raises(LossNotAllowed, match=cause) as refusal:
        purged.refresh(edited)
    assert (plan.why, purged.rows("s")) == (str(refusal.value), before)
    arrive(purged, ("a", 1, 6))
    assert purged.refresh(table(SUMS)).result == "incremental"
    assert purged.rows("s") == over_all_rows(purged, SUMS)
    purged.refresh(edited, allow_loss=True)
    assert [row[:2] for row in purged.rows("s")] == [("a", 1)]


@pytest.mark.slow
@pytest.mark.parametrize("first", [SUMS, "SELECT k, x FROM t"])
def test_such_an_edit_reads_the_rows_again_if_the_source_still_has_them(sources, first):
    arrive(sources, ("a", 1, 10), ("a", 2, -5))
    sources.refresh(table(first))
    query = "SELECT k, min(x) AS low FROM t GROUP BY k"
    assert planned(sources, table(query)).action == "rebuild"
    assert (sources.refresh(table(query)).result, sources.rows("s")) == ("recomputed", [("a", -5)])
    arrive(sources, ("a", 1, -6))
    assert (sources.refresh(table(query)).result, sources.rows("s")) == ("incremental", [("a", -6)])


@pytest.mark.slow
def test_on_the_user_s_word_an_edit_applies_to_new_rows_only(purged):
    query = SUMS.replace("x > 0", "x > 5").replace("sum(x)", "sum(x * 2)")
    with pytest.raises(LossNotAllowed, match="edited_values' to 'changes'"):
        purged.refresh(table(query))
    purged.refresh(table(query, "TBLPROPERTIES ('refresh.edited_values' = 'changes')"))
    arrive(purged, ("a", 1, 100), ("a", 1, 3))
    purged.refresh(table(query))
    assert purged.rows("s") == [("a", 1, 215), ("a", 2, 1), (None, 1, 7)]


@pytest.mark.slow
@pytest.mark.parametrize(
    "query", ["SELECT k, sum(x) FROM t WHERE x > 0 GROUP BY k", "SELECT sum(x) FROM t WHERE x > 0"]
)
def test_totals_that_an_edit_leaves_out_are_dropped_only_on_the_user_s_word(purged, query):
    query = query.replace(") FROM", ") AS n FROM")
    with pytest.raises(LossNotAllowed, match="which its query no longer needs"):
        purged.refresh(table(query))
    purged.refresh(table(query), allow_loss=True)
    arrive(purged, ("a", 9, 9))
    purged.refresh(table(query))
    assert purged.rows("s") == over_all_rows(purged, query)


@pytest.mark.slow
def test_a_key_that_multiplies_rows_can_t_be_merged_away(sources):
    pair = "explode(array(1, 2))" if sources.is_lake else "jsonb_array_elements('[1, 2]')"
    sources.add("t", ("a", 1, 10))
    sources.refresh(table(f"SELECT k, i, sum(x) AS n FROM (SELECT k, x, {pair} AS i FROM t) AS m GROUP BY k, i"))
    sources.refresh(table("SELECT k, sum(x) AS n FROM (SELECT k, x FROM t) AS m GROUP BY k"))
    assert sources.rows("s") == [("a", 10)]


def test_a_release_that_spells_its_sql_otherwise_finds_the_totals(sources, monkeypatch):
    query = (
        "SELECT k, sum(CASE WHEN u = 1 THEN x END) AS first, sum(CASE WHEN u = 2 THEN x END) AS second,"
        " count(DISTINCT u) AS users FROM t WHERE x > 0 GROUP BY k"
    )
    arrive(sources, ("a", 1, 10), ("a", 2, 1))
    before = sources.refresh(table(query)).checkpoint.totals
    purge(sources)
    digest = meanings.digest
    monkeypatch.setattr(meanings, "digest", lambda *values: digest("another release", *values))
    arrive(sources, ("a", 2, 2))
    [after] = sources.refresh(table(query)).checkpoint.totals
    assert (after.state, sources.rows("s")) == ("totals0", [("a", 10, 3, 2)])
    assert not {it.expression for it in after.columns} & {it.expression for it in before[0].columns}


@pytest.mark.slow
def test_a_table_moves_between_the_worker_and_spark_with_its_totals(lake_on_spark):
    lake, sql = (
        lake_on_spark,
        table("SELECT k, sum(x) AS total, avg(x) AS mean, count(DISTINCT x) AS xs FROM t GROUP BY k"),
    )
    for value, lake.compute in enumerate([None, "spark", None], start=1):
        lake.write("t", k=["a"], x=[value])
        lake.refresh(sql)
        lake.table("t").delete()
    assert lake.rows("s") == [("a", 6, 2.0, 3)]


def _state_files(lake):
    return [*lake.path("s").glob("_refresh/*.durable-*"), *lake.private_path("s").glob("*.durable-*")]


def _state_tables(pg, kind):
    return pg.column(f"pg_tables WHERE tablename ~ '_airflow_refresh_state_.*{kind}'", "tablename")


@pytest.mark.parametrize("harm", ["damaged", pytest.param("lost", marks=pytest.mark.slow)])
def test_a_state_that_is_lost_or_damaged_stops_the_table_and_loses_no_row(purged, harm):
    before = purged.rows("s")
    if purged.is_lake:
        saved = {file: file.read_bytes() for file in _state_files(purged.system)}
        for file, data in saved.items():
            file.unlink() if harm == "lost" else file.write_bytes(data[:-20] + bytes(20))
    else:
        [state] = _state_tables(purged.system, "totals0")
        purged.system.sql(f"DROP TABLE {state}" if harm == "lost" else f"UPDATE {state} SET p0 = 9")
    arrive(purged, ("a", 1, 1))
    with pytest.raises(StateLost, match="A full refresh drops the 3 rows"):
        purged.refresh(table(SUMS))
    with pytest.raises(LossNotAllowed):
        purged.refresh(table(SUMS), full=True)
    assert purged.rows("s") == before
    if purged.is_lake:
        assert planned(purged, table(SUMS)).action == "break"
        for file, data in saved.items():
            file.write_bytes(data)
        purged.refresh(table(SUMS))
        assert purged.rows("s") == over_all_rows(purged, SUMS)


@pytest.mark.slow
def test_a_lost_cache_is_built_again_from_the_totals(sources):
    home, query = sources, "SELECT k, count(DISTINCT u) AS users FROM t GROUP BY k"
    arrive(home, ("a", 1, 0), ("a", 2, 0))
    home.refresh(table(query))
    purge(home)
    if home.is_lake:
        for file in home.system.private_path("s").glob("*.stage-*"):
            file.unlink()
    else:
        home.system.sql(f"DROP TABLE {_state_tables(home.system, '_[0-9a-f]{12}$')[0]}")
    arrive(home, ("a", 2, 0), ("a", 3, 0))
    assert (home.refresh(table(query)).result, home.rows("s")) == ("recomputed", [("a", 3)])


@pytest.mark.slow
def test_an_edit_by_hand_is_undone_only_on_the_user_s_word(purged):
    purged.delete("s", "k = 'a'")
    arrive(purged, ("a", 1, 1))
    with pytest.raises(LossNotAllowed, match="Someone else changed rows"):
        purged.refresh(table(SUMS))
    purged.refresh(table(SUMS), allow_loss=True)
    assert purged.rows("s") == over_all_rows(purged, SUMS)


@pytest.mark.slow
def test_expectations_and_declared_columns_apply_to_the_groups(sources):
    header = """(name VARCHAR(5), total DECIMAL(8, 1), CONSTRAINT positive EXPECT (total > 0) ON VIOLATION DROP ROW,
        CONSTRAINT small EXPECT (total < 100) ON VIOLATION FAIL UPDATE, CONSTRAINT few EXPECT (count(*) < 2))"""
    home, sql = sources, table("SELECT k, sum(x) FROM t GROUP BY k", header)
    home.add("t", ("a", 1, 5), ("b", 1, -5))
    assert (home.refresh(sql).violations, home.rows("s")) == ({"positive": 1, "small": 0, "few": 0}, [("a", 5)])
    home.add("t", ("a", 1, 200), ("b", 1, 6))
    with pytest.raises(BrokenExpectation):
        home.refresh(sql)
    home.add("t", ("a", 1, -200))
    outcome = home.refresh(sql)
    assert (outcome.result, outcome.violations["few"], home.rows("s")) == ("incremental", 1, [("a", 5), ("b", 1)])


@pytest.mark.slow
def test_a_chain_that_doesn_t_exist_yet_is_planned(sources):
    project = project_of(
        """CREATE STREAMING TABLE raw AS SELECT k, x * 2 AS x FROM STREAM t;
        CREATE STREAMING TABLE s (name, total) AS SELECT k, sum(x) FROM STREAM raw GROUP BY k;
        CREATE MATERIALIZED VIEW v AS SELECT max(total) AS most FROM s""",
        dialect="databricks" if sources.is_lake else "postgres",
        compute=getattr(sources.system, "compute", None),
    )
    plans = forecast(project, open_engine(sources.system.environment), 60).values()
    assert [(it.action, it.untried) for it in plans] == [("create", None)] * 3


def _flow(name, source):
    query = f"SELECT '{source}' AS origin, k, sum(x) AS total FROM {STREAM.replace('(t)', f'({source})')} GROUP BY k"
    return f"CREATE FLOW {name} AS INSERT INTO s BY NAME {query};"


@pytest.mark.slow
def test_each_flow_has_its_own_totals_which_follow_it_through_a_rename(sources):
    home, both = sources, f"CREATE STREAMING TABLE s; {_flow('f', 't')} {_flow('g', 'ever')}"
    home.add("t", ("a", 1, 1))
    home.refresh(f"CREATE STREAMING TABLE s; {_flow('f', 't')}")
    purge(home)
    home.add("ever", ("a", 1, 10))
    home.refresh(both)
    home.add("t", ("a", 1, 2))
    assert (home.refresh(both).result, home.rows("s")) == ("incremental", [("ever", "a", 10), ("t", "a", 3)])
    arrive(home, ("a", 1, 100))
    home.refresh(f"CREATE STREAMING TABLE s; {_flow('g', 't')} {_flow('h', 'ever')}")
    assert home.rows("s") == [("ever", "a", 110), ("t", "a", 103)]
    alone = f"CREATE STREAMING TABLE s; {_flow('h', 'ever')}"
    with pytest.raises(LossNotAllowed, match=r"keeps the totals of .*t, which"):
        home.refresh(alone)
    home.refresh(alone, allow_loss=True)
    assert home.rows("s") == [("ever", "a", 110)]


@pytest.mark.slow
def test_a_view_below_follows_the_groups_and_a_stream_below_follows_distinct_rows(sources):
    home, view = sources, "CREATE MATERIALIZED VIEW v AS SELECT sum(total) AS total FROM s"
    distinct = "CREATE STREAMING TABLE d AS SELECT DISTINCT * FROM STREAM t"
    copy, log = (f"CREATE STREAMING TABLE {it}_copy AS SELECT * FROM STREAM {it}" for it in "ds")
    home.add("t", ("a", 1, 1), ("a", 1, 1))
    for sql in (table(SUMS), view, log, distinct, copy):
        home.refresh(sql)
    home.add_column("t", "more", str)
    home.add("t", ("a", 1, 1, None), ("a", 1, 1, "new"))
    for sql in (table(SUMS), distinct, copy):
        home.refresh(sql)
    assert (home.refresh(view).result, home.rows("v")) == ("incremental", [(4,)])
    assert home.rows("d_copy") == [("a", 1, 1, "new"), ("a", 1, 1, None)]
    with pytest.raises(StreamBroken, match="only takes appended rows"):
        home.refresh(log)


@pytest.mark.slow
def test_files_may_be_deleted_and_their_types_may_widen(lake, tmp_path):
    (landing := tmp_path / "in").mkdir()
    sql = f"""CREATE STREAMING TABLE s AS SELECT k, sum(x) AS total, avg(x) AS mean, count(x) AS n, max(x) AS high
        FROM STREAM read_files('{landing}', format => 'csv', header => true) GROUP BY k"""
    for number, value in enumerate(["1", "4", "2.5"]):
        (file := landing / f"{number}.csv").write_text(f"k,x\na,{value}\n")
        lake.refresh(sql)
        file.unlink()
    assert lake.rows("s") == [("a", 7.5, 2.5, 3, 4.0)]
    assert lake.refresh(sql).result == "no_change"
    lake.refresh(sql.replace("AS total", "* 2 AS twice"))
    assert lake.rows("s") == [("a", 15.0, 2.5, 3, 4.0)]


@pytest.mark.slow
def test_a_column_that_widens_in_postgres_widens_the_totals(pg):
    sql = table("SELECT k, sum(x) AS total, max(x) AS high FROM t GROUP BY k")
    pg.sql("CREATE TABLE t (k int, x int); INSERT INTO t VALUES (1, 1)")
    pg.track("t")
    pg.refresh(sql)
    pg.sql("DELETE FROM t")
    pg.refresh(sql)
    pg.sql("ALTER TABLE t ALTER k TYPE bigint, ALTER x TYPE numeric; INSERT INTO t VALUES (1, 1.5)")
    pg.refresh(sql)
    assert pg.rows("s") == [(1, 2.5, 1.5)]


@pytest.mark.slow
def test_an_average_of_decimals_is_exact_but_refused_on_spark(sources):
    query = "SELECT avg(CAST(x AS DECIMAL(10, 2))) AS mean, count(DISTINCT k) AS ks FROM t"
    if getattr(sources.system, "compute", None):
        with pytest.raises(InvalidValue, match=r"in the way: avg\(\).*Write sum\(x\) / count\(x\)"):
            sources.refresh(table(query))
        return
    for value in (1, 1, 2):
        arrive(sources, ("a", 1, value))
        sources.refresh(table(query))
    assert sources.rows("s") == over_all_rows(sources, query)


@pytest.mark.slow
def test_databricks_sql_is_aggregated_in_postgres_too(pg):
    sql = table("SELECT k, count_if(x > 1) AS big, avg(x) AS mean, min(k) AS low FROM t GROUP BY ALL")
    pg.sql("CREATE TABLE t (k text, x numeric(6, 2))")
    pg.track("t")
    for value in (1, 2, 6):
        pg.sql(f"DELETE FROM t; INSERT INTO t VALUES ('a', {value})")
        outcome = refresh(pipeline_of(sql, lakehouse=False), open_engine(pg.environment))
    assert (outcome.result, pg.rows("s")) == ("incremental", [("a", 2, 3, "a")])


@pytest.mark.slow
def test_files_with_new_columns_give_distinct_rows_and_counts_by_file(lake, tmp_path):
    (landing := tmp_path / "in").mkdir()
    files = f"STREAM read_files('{landing}', format => 'json')"
    for name, lines in enumerate(['{"b": 1}\n{"b": 1}', '{"a": "x", "b": 1}\n{"b": 1}', '{"b": 1.5}']):
        (file := landing / f"{name}.json").write_text(lines)
        lake.refresh(f"CREATE STREAMING TABLE d AS SELECT DISTINCT * FROM {files}")
        lake.refresh(f"CREATE STREAMING TABLE n AS SELECT _metadata.file_name, count(*) AS n FROM {files} GROUP BY 1")
        file.unlink()
    rows = [(row["a"], row["b"]) for row in lake.arrow("d").to_pylist()]
    assert sorted(rows, key=repr) == [("x", 1), (None, 1), (None, 1.5)]
    assert lake.rows("n") == [("0.json", 2), ("1.json", 2), ("2.json", 1)]


@pytest.mark.slow
def test_a_table_in_postgres_is_aggregated_in_the_lakehouse(pg, lake):
    sql = """CREATE FOREIGN CATALOG shop USING CONNECTION pg; CREATE STREAMING TABLE s AS
        SELECT k, sum(x) AS total FROM STREAM(shop.public.t) WITH (SKIPCHANGECOMMITS) WHERE x > 1 GROUP BY k"""
    pg.sql("CREATE TABLE t (k text, x int)")
    pg.track("t")
    lake.connect(pg=pg.environment.connection)
    for value in (2, 1, 3):
        pg.sql(f"DELETE FROM t; INSERT INTO t VALUES ('a', {value})")
        lake.refresh(sql)
    assert lake.rows("s") == [("a", 5)]


@pytest.mark.slow
def test_totals_that_no_row_shows_yet_are_history_too(sources):
    sql = table("SELECT k FROM t GROUP BY k HAVING count(*) > 1")
    sources.add("t", ("a", 1, 1))
    sources.refresh(sql)
    purge(sources)
    with pytest.raises(LossNotAllowed):
        sources.refresh(sql, full=True)


@pytest.mark.slow
def test_the_totals_go_along_when_the_table_is_renamed(sources):
    home, sql = sources, table("SELECT count(DISTINCT u) AS users FROM t")
    home.add("t", ("a", 1, 1))
    home.refresh(sql)
    purge(home)
    renamed = sql.replace("TABLE s", "TABLE moved")
    old, new = (pipeline_of(it, dialect="databricks" if home.is_lake else "postgres").target for it in (sql, renamed))
    with open_keeper(home.system.environment) as keeper:
        keeper.rename(keeper.qualify(old), keeper.qualify(new))
    home.add("t", ("a", 2, 1))
    home.refresh(renamed)
    assert home.rows("moved") == [(2,)]


@pytest.mark.slow
def test_a_filter_on_the_clock_still_only_adds_distinct_rows(sources):
    sql = table("SELECT DISTINCT k FROM t WHERE current_date > DATE '2000-01-01'")
    for key in "ab":
        sources.add("t", (key, 1, 1), ("a", 1, 1))
        sources.refresh(sql)
        sources.refresh("CREATE STREAMING TABLE below AS SELECT * FROM STREAM s")
    assert sources.rows("below") == [("a",), ("b",)]


@pytest.mark.slow
def test_tumbling_windows_take_late_rows(lake):
    sql = table("SELECT window.start AS start, count(*) AS n FROM t GROUP BY window(at, '1 hour')")
    for hours in ([1, 2], [2], [1, 3]):
        lake.write("t", at=[datetime(2027, 1, 1, hour, 30) for hour in hours])
        lake.refresh(sql)
    assert [(start.hour, count) for start, count in lake.rows("s")] == [(1, 2), (2, 2), (3, 1)]


@pytest.mark.slow
@pytest.mark.spark
def test_on_spark_a_window_is_refused_with_what_to_write(lake_on_spark):
    lake = lake_on_spark
    lake.write("t", at=[datetime(2027, 1, 1, 1, 30)], x=[Decimal("1.50")])
    with pytest.raises(InvalidValue, match=r"window\(...\) on Spark. Group by date_trunc"):
        lake.refresh(table("SELECT window.start AS start, count(*) AS n FROM t GROUP BY window(at, '1 hour')"))
    sql = table("SELECT date_trunc('hour', at) AS start, sum(x) AS n FROM t GROUP BY 1")
    lake.refresh(sql)
    lake.write("t", at=[datetime(2027, 1, 1, 1, 40)], x=[Decimal("2.25")])
    lake.refresh(sql)
    assert lake.column("s", "n") == [Decimal("3.75")]


@pytest.mark.slow
def test_an_aggregate_that_is_translated_into_one_with_no_totals_is_named(lake):
    lake.write("t", x=[1])
    with pytest.raises(InvalidValue, match=r"in the way: (list|array_agg)\(\)"):
        lake.refresh(table("SELECT array_agg(DISTINCT x) AS xs FROM t"))


@pytest.mark.slow
def test_a_key_that_reads_the_clock_keeps_the_time_of_each_batch(sources):
    sql = table("SELECT now() AS at, count(*) AS n FROM t GROUP BY 1")
    for count in (1, 2):
        sources.add("t", *[("a", 1, 1)] * count)
        sources.refresh(sql)
    (first, one), (second, two) = sorted(sources.rows("s"))
    assert (first < second, one, two) == (True, 1, 2)


@pytest.mark.parametrize(
    "query",
    [
        "SELECT k, count(DISTINCT ssn) AS n FROM t GROUP BY k",
        pytest.param("SELECT ssn, count(*) AS n FROM t GROUP BY ssn HAVING count(*) > 5", marks=pytest.mark.slow),
        pytest.param("SELECT length(ssn) AS n FROM t GROUP BY ssn", marks=pytest.mark.slow),
        pytest.param("SELECT k, length(max(ssn)) AS n FROM t GROUP BY k", marks=pytest.mark.slow),
    ],
)
def test_the_target_s_folder_has_no_value_that_the_target_doesn_t_show(lake, query):
    for _ in range(2):
        lake.write("t", k=["a"], ssn=["078-05-1120"])
        lake.refresh(table(query))
    assert _state_files(lake)
    assert "078-05" not in lake.text_in_files("s")


def test_the_target_s_folder_has_no_count_that_the_target_doesn_t_show(lake):
    def counts():
        newest = max(lake.path("s").glob("_refresh/*.durable-*"))
        return [(row["p0"], row["p1"]) for row in pq.read_table(newest).to_pylist()]

    sums = "SELECT k, sum(x) AS total FROM t GROUP BY k"
    lake.write("t", k=["a"] * 3, x=[2] * 3)
    lake.refresh(table(sums.replace("total", "total, count(*) AS n")))
    assert counts() == [(3, 1)]
    lake.table("t").delete()
    lake.write("t", k=["a"] * 2, x=[2] * 2)
    with pytest.raises(LossNotAllowed, match="keeps a count of rows, which its query no longer needs"):
        lake.refresh(table(sums))
    lake.refresh(table(sums), allow_loss=True)
    assert (counts(), lake.rows("s")) == ([(1, 1)], [("a", 10)])


@pytest.mark.slow
def test_totals_that_the_target_shows_go_on_from_a_copy_of_its_folder(lake):
    sql = table("SELECT k, sum(x) AS total, max(x) AS high FROM t GROUP BY k")
    for _ in range(2):
        lake.write("t", k=["a"], x=[2])
        lake.refresh(sql)
        shutil.rmtree(lake.private_path("s"), ignore_errors=True)
    assert lake.rows("s") == [("a", 4, 2)]
    lake.refresh(f"{sql} HAVING sum(x) > 9")
    assert not any(pq.read_table(it).num_rows for it in lake.path("s").glob("_refresh/*.durable-*"))


@pytest.mark.slow
@pytest.mark.parametrize(
    "sql",
    [
        table("SELECT count(DISTINCT sha2(concat(k, :hash_secret), 256)) AS n FROM t WHERE k <> :hash_secret"),
        table(
            """SELECT count(DISTINCT k) AS n FROM t WHERE k NOT IN (WITH RECURSIVE r (v, n) AS
            (SELECT :hash_secret, 1 UNION ALL SELECT v, n + 1 FROM r WHERE n < 2) SELECT v FROM r)"""
        ),
        "CREATE MATERIALIZED VIEW s REFRESH POLICY INCREMENTAL AS SELECT count(DISTINCT concat(k, :hash_secret)) AS n FROM t",
    ],
)
def test_no_quick_hash_of_a_secret_is_stored(lake, monkeypatch, sql):
    hashed, digest, variables = [], meanings.digest, {"hash_secret": "it's open sesame"}
    for module in (meanings, totals_layout, stage):
        monkeypatch.setattr(module, "digest", lambda *values, **more: hashed.append(values) or digest(*values, **more))
    parsed = pipeline_of(sql, **variables)
    for key in "aab":
        lake.write("t", k=[key])
        refresh(Secrets([parsed], variables).bound(parsed), open_engine(lake.environment))
    assert (lake.rows("s"), "hash_secret" in str(hashed), "sesame" in str(hashed)) == ([(2,)], True, False)


def test_in_postgres_the_totals_are_hidden_from_a_role_that_may_read_only_the_target(pg):
    with pg.server.connect(pg.name) as administrator:
        administrator.execute(f"CREATE ROLE {pg.name}_analyst")
    pg.sql("CREATE TABLE t (ssn text); INSERT INTO t VALUES ('078-05-1120')")
    pg.sql(f"ALTER DEFAULT PRIVILEGES GRANT SELECT ON TABLES TO {pg.name}_analyst")
    pg.track("t")
    pg.refresh(table("SELECT count(DISTINCT ssn) FROM t"))
    [state] = _state_tables(pg, "totals0")
    may_read = [
        pg.sql(f"SELECT has_table_privilege('{pg.name}_analyst', '{it}', 'SELECT')")[0][0] for it in ("s", state)
    ]
    assert may_read == [True, False]


@pytest.mark.slow
def test_explain_shows_the_totals_and_the_next_refresh(purged):
    def explained(query):
        dialect = "databricks" if purged.is_lake else "postgres"
        pipeline = pipeline_of(table(query), dialect=dialect, compute=getattr(purged.system, "compute", None))
        return explain(pipeline, open_engine(purged.system.environment), Cancellation(60))

    arrive(purged, ("a", 1, 1))
    found = explained(SUMS)
    assert found["next_refresh"]["method"] == "incremental"
    assert found["stages"][0] == "add the changes to each group's totals (kept for good)"
    assert explained(SUMS.replace("sum", "max"))["next_refresh"]["method"] == "refused"


@pytest.mark.parametrize(
    ("sql", "cause"),
    [
        (table("SELECT k, median(x) FROM t GROUP BY k"), "the aggregate median()"),
        (table("SELECT count(*) FROM t GROUP BY session_window(at, '5 minutes')"), "session_window()"),
        (table("SELECT approx_count_distinct(x) FROM t"), "the aggregate approx_"),
        (table("SELECT k, sum(x) OVER (PARTITION BY k) FROM t"), "window function"),
        (table("SELECT DISTINCT rank() OVER (ORDER BY x) FROM t"), "window function"),
        (table("SELECT sum(x) FROM (SELECT x FROM t LIMIT 5)"), "LIMIT"),
        (table("SELECT count(*) FROM dim LEFT JOIN STREAM t USING (u)"), "optional side"),
        (table("SELECT count(*) FROM t JOIN STREAM b USING (u)"), "two inputs that both get new rows"),
        (
            table("SELECT * FROM (SELECT u, count(*) FROM t GROUP BY u) JOIN dim USING (u)"),
            "other rows with an aggregate",
        ),
        (table("SELECT max(x) FROM t UNION ALL SELECT x FROM t"), "other rows with an aggregate"),
        (table("SELECT count(*) FROM t WHERE x > (SELECT avg(x) FROM t)"), "other rows with an aggregate"),
        (table("SELECT count(*) FROM t JOIN t AS b USING (u)"), "a lookup of main.default.t"),
        (table("SELECT count(*) FROM STREAM t WATERMARK at DELAY OF INTERVAL 1 HOUR"), "WATERMARK"),
        (
            "CREATE STREAMING TABLE s FLOW AUTO CDC FROM (SELECT DISTINCT * FROM STREAM t) KEYS (k) SEQUENCE BY u",
            "DISTINCT",
        ),
        (f"{table('SELECT DISTINCT k FROM t')}; CREATE FLOW f AS INSERT ONCE INTO s BY NAME SELECT 'a' k", "only one"),
        ("CREATE VIEW v AS SELECT median(x) FROM t; CREATE STREAMING TABLE s AS SELECT * FROM STREAM v", "median()"),
    ],
)
def test_what_has_no_totals_is_refused_by_name_when_it_is_parsed(sql, cause):
    [error] = project_of(sql).errors
    assert cause in error.message


def test_an_aggregate_in_a_declared_view_keeps_totals():
    sql = "CREATE VIEW v AS SELECT sum(x) AS n FROM STREAM t; CREATE STREAMING TABLE s AS SELECT * FROM v"
    assert pipeline_of(sql).flow_kind == "totals"


@pytest.mark.parametrize(
    ("query", "cause"),
    [
        ("SELECT k FROM t GROUP BY k HAVING sum(x) > (SELECT max(x) FROM ever)", "other rows with an aggregate"),
        ("SELECT k, product(x) FROM t GROUP BY k", r"in the way: product\(\)"),
    ],
)
def test_what_only_the_stages_show_is_refused_before_anything_is_written(pg, query, cause):
    pg.sql("CREATE TABLE t (k text, x int); CREATE TABLE ever (LIKE t)")
    pg.sql("CREATE AGGREGATE product(int) (SFUNC = int4mul, STYPE = int)")
    pg.track("t")
    with pytest.raises(InvalidValue, match=f"{cause}.*Use a materialized view"):
        pg.refresh(table(query))
    assert pg.sql("SELECT to_regclass('s')") == [(None,)]


@pytest.mark.slow
def test_a_system_that_keeps_no_state_refuses(request):
    system = SQLite(request)
    system.insert("t", 1)
    with pytest.raises(InvalidValue, match="Only the lakehouse and PostgreSQL can"):
        system.refresh("CREATE STREAMING TABLE s AS SELECT count(*) AS n FROM STREAM t")
