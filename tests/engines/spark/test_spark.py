"""Lakehouse pipelines whose queries run on Spark, beyond the contract of every engine."""

import gc
import json
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import date, datetime, timezone
from decimal import Decimal

import pyarrow as pa
import pytest

from airflow_refresh_provider.demo.local_airflow import free_port
from airflow_refresh_provider.engines.environment import Connection
from airflow_refresh_provider.engines.registry import open_engine
from airflow_refresh_provider.engines.spark import compute, writing
from airflow_refresh_provider.errors import InvalidValue, QueryError, RefreshError, SourceError
from airflow_refresh_provider.preview.forecast import forecast
from tests.sql.spark.cases import plain
from tests.sql.spark.compare import same_rows
from tests.support import servers
from tests.support.definitions import project_of, shared_file

pytestmark = pytest.mark.spark
real_spark = pytest.mark.skipif(os.environ.get("SPARK_SERVER") != "spark", reason="`make test-spark` runs it")
VIEW = "CREATE MATERIALIZED VIEW v AS SELECT * FROM t"
STREAM = "CREATE STREAMING TABLE v AS SELECT * FROM STREAM(t)"
ENDLESS = "CREATE MATERIALIZED VIEW v AS SELECT max(hash(t.id + many.id)) AS id FROM t, range(10000000000000) AS many"


@pytest.fixture
def lake(lake, request):
    return lake.on(request.getfixturevalue(os.environ.get("SPARK_SERVER", "sail")))


def scratch_of(lake):
    return list(lake.private_path("v").glob("*scratch"))


@pytest.mark.parametrize(
    "sql",
    [
        STREAM,
        "CREATE MATERIALIZED VIEW v AS SELECT id % 2 AS id, max(at) AS at, count(*) AS n FROM t GROUP BY id % 2",
        "CREATE STREAMING TABLE v FLOW AUTO CDC FROM (SELECT *, id % 2 AS k FROM STREAM(t)) KEYS (k) SEQUENCE BY at STORED AS SCD TYPE 2",
    ],
    ids=["stream", "view", "events"],
)
def test_a_pipeline_moves_between_the_worker_and_spark(lake, sql):
    for id_, where in enumerate([None, "spark", "spark", None, None, "spark"]):
        lake.write("t", id=[id_], at=[datetime(2020, 1, 9 - id_, tzinfo=timezone.utc)], more=[{"a b": [1.5]}])
        lake.compute = where
        assert lake.refresh(sql).warnings == []
    lake.compute = None
    lake.refresh(sql.replace(" v ", " w "))
    assert (lake.rows("v"), lake.arrow("v").schema) == (lake.rows("w"), lake.arrow("w").schema)
    assert scratch_of(lake) == []


@pytest.mark.parametrize(
    "sql",
    [
        VIEW,
        STREAM,
        "CREATE STREAMING TABLE v FLOW AUTO CDC FROM STREAM(t) KEYS (id) SEQUENCE BY id",
        "CREATE STREAMING TABLE v FLOW AUTO CDC FROM SNAPSHOT (SELECT * FROM t) KEYS (id)",
    ],
)
def test_a_move_is_told_apart_from_an_edit(lake, sql):
    lake.write("t", id=[1])
    lake.refresh(sql)
    for lake.compute, move in [(None, "it moved to the worker"), ("spark", "it moved to the Spark server 'spark'")]:
        lake.write("t", id=[len(move)])
        project = project_of(sql, compute=lake.compute)
        [foreseen] = forecast(project, open_engine(lake.environment), 60).values()
        assert move in foreseen.why
        reason = lake.refresh(sql).reason
        assert move in reason
        assert "definition" not in reason
    lake.compute = None
    lake.write("t", id=[2])
    assert "moved" not in lake.refresh(sql.replace(" v ", " v COMMENT 'edited' ")).reason


def test_a_move_that_changes_a_type_says_so(lake, sail):
    lake.write("t", amount=pa.array([Decimal("1.00")], pa.decimal128(10, 2)))
    sql = "CREATE MATERIALIZED VIEW v AS SELECT sum(amount) / count(*) AS mean, count(*) AS n FROM t"
    lake.compute = None
    lake.refresh(sql)
    [warning] = lake.on(sail).refresh(sql).warnings
    assert "'mean' of main.default.v changes from DECIMAL(38,20) to DECIMAL(24,6)" in warning


QUOTIENTS = [
    "CREATE MATERIALIZED VIEW v AS SELECT amount / 3 AS third, count(*) AS n FROM t GROUP BY 1",
    "CREATE STREAMING TABLE v FLOW AUTO CDC FROM SNAPSHOT (SELECT id, amount / 3 AS third FROM t) KEYS (id)",
]


def add_amount(lake, id_):
    lake.write("t", id=[id_], amount=pa.array([Decimal("1.25")], pa.decimal128(10, 2)))


@pytest.mark.parametrize("sql", QUOTIENTS)
def test_a_server_of_another_version_recomputes_once(lake, sql, monkeypatch):
    add_amount(lake, 1)
    lake.refresh(sql)
    monkeypatch.setattr(compute.SparkCompute, "server_version", lambda _: "9.0.0")
    assert lake.refresh(sql).method == "none"
    add_amount(lake, 2)
    assert "is now of version 9.0.0" in lake.refresh(sql).reason
    add_amount(lake, 3)
    assert lake.refresh(sql).method == "incremental"


@real_spark
@pytest.mark.parametrize("sql", QUOTIENTS)
def test_spark_doesnt_build_on_sail_s_values(lake, sail, spark, sql):
    add_amount(lake, 1)
    lake.on(sail).refresh(sql)
    add_amount(lake, 2)
    lake.on(spark).refresh(sql)
    assert set(lake.arrow("v")["third"].to_pylist()) == {Decimal("0.416667")}


def test_a_server_that_refuses_a_session_is_named(lake, tmp_path, monkeypatch):
    (tmp_path / "pyspark.py").write_text("__version__ = '99.0.0'")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with servers.Sail() as server, pytest.raises(SourceError, match=r"'spark' refuses a session: .*99\.0\.0"):
        lake.on(server).refresh("CREATE MATERIALIZED VIEW v AS SELECT 1 AS id")


@pytest.mark.parametrize(
    "sql",
    [
        "CREATE MATERIALIZED VIEW v (id INT, CONSTRAINT some EXPECT (id > 0)) AS SELECT * FROM t",
        STREAM,
        "CREATE STREAMING TABLE v FLOW AUTO CDC FROM SNAPSHOT (SELECT * FROM t) KEYS (id)",
    ],
)
def test_a_refresh_with_nothing_to_do_never_contacts_the_server(lake, sql):
    lake.write("t", id=[1])
    lake.refresh(sql)
    lake.connect(spark=Connection("", "spark_connect", "127.0.0.1", free_port()))
    assert lake.refresh(sql).method == "none"


@pytest.mark.slow
def test_a_server_that_cant_be_reached_is_named_and_changes_nothing(lake):
    lake.write("t", id=[1])
    lake.refresh(VIEW)
    lake.write("t", id=[2])
    lake.connect(spark=Connection("", "spark_connect", "127.0.0.1", free_port(), password="dummy-token"))
    with pytest.raises(SourceError, match="can't reach the Spark server 'spark'") as caught:
        lake.refresh(VIEW)
    assert (lake.rows("v"), "dummy-token" in str(caught.value)) == ([(1,)], False)


def test_partitions_are_read_written_and_patched_by_their_values(lake):
    sql = "CREATE MATERIALIZED VIEW v PARTITIONED BY (kind, day) AS SELECT * FROM t"
    kinds, days = ["a/b =%2F", None, "é [*]", "é [*]"], [date(2020, 1, 1), date(2020, 1, 1), None, None]
    lake.write("t", options={"partition_by": ["day"]}, id=[1, 2, 3, 4], kind=kinds, day=days)
    lake.refresh(sql)
    for id_ in (3, 1):
        lake.table("t").delete(f"id = {id_}")
        assert (lake.refresh(sql).method, lake.rows("v")) == ("incremental", lake.rows("t"))
    lake.refresh("CREATE MATERIALIZED VIEW w AS SELECT * FROM v")
    assert lake.rows("w") == lake.rows("t")
    lake.refresh(sql.replace("(kind, day)", "(id)"))
    assert (lake.table("v").metadata().partition_columns, lake.rows("v")) == (["id"], lake.rows("t"))


@pytest.mark.parametrize("sql", [VIEW, STREAM])
def test_a_new_column_arrives_even_if_it_needs_a_feature(lake, sql):
    lake.write("t", id=[1])
    lake.refresh(sql)
    lake.write("t", options={"schema_mode": "merge"}, id=[2], at=[datetime(2020, 1, 1)])
    lake.refresh(sql)
    assert (lake.rows("v"), lake.refresh(sql).method) == (lake.rows("t"), "none")


@pytest.mark.slow
def test_a_table_of_many_partitions(lake):
    lake.write("t", options={"partition_by": ["day"]}, id=list(range(1000)), day=list(range(1000)))
    lake.refresh("CREATE MATERIALIZED VIEW v REFRESH POLICY FULL AS SELECT count(*) AS n, sum(id - day) AS off FROM t")
    assert lake.rows("v") == [(1000, 0)]


def test_the_garbage_collector_has_no_session_to_close(lake, monkeypatch):
    lake.write("t", id=[1])
    lake.refresh(VIEW)
    gc.collect()
    closed, client = [], sys.modules["pyspark.sql.connect.client.core"].SparkConnectClient
    monkeypatch.setattr(client, "close", lambda it, close=client.close: (closed.append(id(it)), close(it)))
    lake.refresh(VIEW, full=True)
    gc.collect()
    assert len(closed) == 1


def test_a_query_goes_as_it_is_written(lake):
    lake.refresh("CREATE MATERIALIZED VIEW v AS SELECT hex(X '1F') AS digits")
    assert lake.rows("v") == [("1F",)]


def test_an_empty_result_makes_a_table_with_its_columns(lake):
    lake.write("t", id=[1])
    sql = "CREATE MATERIALIZED VIEW v AS SELECT id, count(*) AS n, NULL AS nothing FROM t WHERE id > 1 GROUP BY id"
    lake.refresh(sql)
    assert lake.arrow("v").column_names == ["id", "n", "nothing"]
    lake.write("t", id=[2])
    assert (lake.refresh(sql).method, lake.rows("v")) == ("incremental", [(2, 1, None)])


def test_text_files_and_foreign_tables_are_read_by_the_worker_s_rules(lake, pg, tmp_path):
    pg.sql("CREATE TABLE names (id int, name text); INSERT INTO names VALUES (1, 'a'), (2, 'b')")
    (folder := tmp_path / "in").mkdir()
    sql = f"""CREATE FOREIGN CATALOG far USING CONNECTION pg; CREATE STREAMING TABLE v AS
        SELECT f.*, name, _metadata.file_name FROM STREAM read_files('{folder}/*.csv') f JOIN far.public.names AS n ON n.id = f.id"""
    lake.connect(pg=pg.environment.connection)
    for id_, text in enumerate(["id;n\n1;5\n", "n;id\n6;2\n"], start=1):
        (folder / f"{id_}.csv").write_text(text)
        lake.refresh(sql)
    assert lake.rows("v") == [(1, 5, "a", "1.csv"), (2, 6, "b", "2.csv")]


def test_new_partitions_do_not_overwrite_a_commit_that_came_meanwhile(lake, monkeypatch):
    lake.write("t", id=[1], n=[1])
    lake.refresh(VIEW)

    def after_another(*given, real=writing.moved_in):
        monkeypatch.setattr(writing, "moved_in", real)
        added = real(*given)
        lake.write("t", id=[2], n=[2])
        lake.refresh(VIEW)
        return added

    monkeypatch.setattr(writing, "moved_in", after_another)
    lake.refresh(VIEW.replace(" AS ", " PARTITIONED BY (n) AS "))
    assert (lake.rows("v"), lake.table("v").metadata().partition_columns) == ([(1, 1), (2, 2)], ["n"])


def test_what_a_killed_refresh_left_goes_with_the_next_commit(lake):
    lake.write("t", id=[1])
    (left := lake.private_path("v") / "1000000000000000000.scratch/0").mkdir(parents=True)
    (left / "part.parquet").touch()
    lake.refresh(VIEW)
    assert scratch_of(lake) == []


def test_a_result_that_the_worker_cant_see_is_never_taken_for_empty(lake, tmp_path, monkeypatch):
    lake.write("t", id=[1])
    monkeypatch.setattr(compute, "for_spark", lambda path: path.replace("/default/v/", "/default/elsewhere/"))
    with pytest.raises(SourceError, match="can't be seen from this worker"):
        lake.refresh(VIEW)


def test_what_cant_be_done_there_is_refused_by_name(lake):
    lake.write("t", id=[1])
    with pytest.raises(QueryError, match="no INTERVAL type for the column 'wait'"):
        lake.refresh("CREATE MATERIALIZED VIEW v AS SELECT INTERVAL 1 DAY AS wait")
    lake.refresh(VIEW)
    lake.table("v").alter.add_constraint({"some": "id > 0"})
    with pytest.raises(InvalidValue, match="has had constraints"):
        lake.refresh(VIEW, full=True)


def test_a_definition_names_its_compute_and_a_check_asks_each_pipeline_s_own(lake):
    lake.write("t", id=[1])
    on_spark = "TBLPROPERTIES ('refresh.compute' = 'spark')"
    project = project_of(
        "CREATE MATERIALIZED VIEW a AS SELECT named_struct('x', id) AS s FROM t",
        f"CREATE MATERIALIZED VIEW b {on_spark} AS SELECT array(s.x) AS xs, bitmap_bucket_number(s.x) AS n FROM a",
        "CREATE MATERIALIZED VIEW c AS SELECT xs[0] + n AS n FROM b",
        "CREATE MATERIALIZED VIEW d AS SELECT hll_sketch_estimate(hll_sketch_agg(id)) AS n FROM t",
    )
    found = forecast(project, open_engine(lake.environment), 60)
    assert found["main.default.c"].table.fields == [("n", "BIGINT")]
    assert "'refresh.compute'" in found["main.default.d"].why
    [error] = project_of(f"CREATE MATERIALIZED VIEW v {on_spark} AS SELECT 1", dialect="postgres").errors
    assert "Keep one of the two" in error.message


@real_spark
def test_an_executor_that_is_killed_loses_and_doubles_no_row(lake, spark):
    sql = "CREATE MATERIALIZED VIEW v AS SELECT id, crc32(sha2(repeat(string(id), 99), 512)) AS h FROM range(0, 6000000, 1, 12)"
    with ThreadPoolExecutor() as pool:
        refreshed = pool.submit(lake.refresh, sql)
        servers.until(
            lambda: list(lake.private_path("v").glob("*scratch/*/_temporary/0/task_*")), "the first task's files"
        )
        spark.executors()[0].kill()
    assert refreshed.result().rows_written == 6_000_000
    assert pa.compute.count_distinct(ids := lake.arrow("v")["id"]).as_py() == len(ids) == 6_000_000


@real_spark
def test_a_timeout_frees_the_executors(lake):
    lake.write("t", id=[1])
    with pytest.raises(RefreshError, match="timed out"):
        lake.refresh(f"SET STATEMENT_TIMEOUT = 10; {ENDLESS}")
    assert lake.refresh(f"SET STATEMENT_TIMEOUT = 60; {VIEW}").rows_written == 1


@pytest.mark.slow
def test_a_server_that_is_lost_midway_leaves_the_old_rows(lake):
    lake.write("t", id=[1])
    with servers.Sail() as server:
        lake.on(server).refresh(VIEW)
        threading.Timer(2, server.stop).start()
        with pytest.raises(SourceError, match="Lost or can't reach"):
            lake.refresh(ENDLESS)
    assert (lake.rows("v"), scratch_of(lake)) == ([(1,)], [])


@real_spark
@pytest.mark.timeout(3600)
def test_the_examples_reach_delta_with_spark_s_values(lake):
    differing, refused = {}, 0
    vectors = list(map(json.loads, shared_file("vectors/spark.jsonl").read_text().splitlines()))
    for number, vector in enumerate(vectors):
        # Examples may give two columns one name.
        columns = ", ".join(f"c{place}" for place in range(len(vector.get("types") or ())))
        try:
            lake.refresh(f"CREATE MATERIALIZED VIEW v{number} {f'({columns})' * bool(columns)} AS {vector['sql']}")
            found = plain(lake.rows(f"v{number}"))
        except (RefreshError, AssertionError) as error:
            refused += (is_unstorable := "Delta has no" in str(error))
            found = vector["rows"] if is_unstorable else None if vector["rows"] is None else repr(error)
        if found != vector["rows"] and not (isinstance(found, list) and same_rows(found, vector["rows"] or ())):
            differing[vector["sql"]] = found, vector["rows"]
    assert differing == {}
    assert refused < len(vectors) / 20
