"""Eight writers, while refreshes race each other and are killed at random points."""

import os
import pickle
import random
import signal
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import count, pairwise

import pytest
from deltalake import CommitProperties

from airflow_refresh_provider.engines.duckdb import scratch
from tests.support.change_feeds import Home
from tests.support.definitions import pipeline_of

STREAM = "CREATE STREAMING TABLE s AS SELECT * FROM STREAM t"
QUERY = (
    "SELECT a.id % 7 AS k, count(*) AS n, max(b.id) AS id FROM t AS a LEFT JOIN t AS b ON b.id = a.id + 1 GROUP BY 1"
)
VIEW = f"CREATE MATERIALIZED VIEW s REFRESH POLICY INCREMENTAL STRICT AS {QUERY}"
AGGREGATE = "SELECT id % 7 AS k, count(*) AS n, sum(id) AS total, count(DISTINCT id % 50) AS kinds FROM {} GROUP BY 1"
TOTALS = f"CREATE STREAMING TABLE s AS {AGGREGATE.format('STREAM t')}"
KILLS_PER_RACER = 4


def storm(tmp_path, environment, dialect, write, commits, sql=STREAM):
    (arguments := tmp_path / "arguments").write_bytes(pickle.dumps((pipeline_of(sql, dialect=dialect), environment)))
    done = threading.Event()

    def race(seed):
        chance = random.Random(seed)
        for kills in count():
            if done.is_set() or (kills >= KILLS_PER_RACER and commits() > 8):
                return
            with subprocess.Popen(
                [sys.executable, "-m", "tests.support.refresher", arguments], stdout=subprocess.PIPE
            ) as racer:
                racer.stdout.readline()
                # On a busy machine the backlog would outgrow a fixed life, and no refresh would ever commit.
                time.sleep(chance.uniform(0.2, 1.8) * 2 ** (kills // KILLS_PER_RACER))
                racer.kill()
            assert racer.returncode == -signal.SIGKILL

    def keep_writing(writer):
        chance = random.Random(writer)
        for batch in count():
            write([writer * 10**6 + batch * 10 + n for n in range(chance.randint(1, 5))], chance)
            if done.wait(chance.uniform(0, 0.6)):
                return

    with ThreadPoolExecutor(11) as pool:
        writers = [pool.submit(keep_writing, writer) for writer in range(1, 9)]
        try:
            list(pool.map(race, range(3)))
        finally:
            done.set()
        for writer in writers:
            writer.result()


@pytest.mark.slow
def test_on_the_lakehouse(lake, tmp_path):
    lake.write("t", id=[0])
    patient = {"commit_properties": CommitProperties(max_commit_retries=1000)}
    storm(
        tmp_path,
        lake.environment,
        "databricks",
        lambda ids, _: lake.write("t", options=patient, id=ids),
        lambda: len(list(lake.path("s").glob("_delta_log/*.json"))),
    )
    lake.refresh(STREAM)
    assert lake.column("s", "id") == lake.column("t", "id")


@pytest.mark.slow
def test_on_postgres(pg, tmp_path):
    def write(ids, chance):
        with pg.connect(autocommit=False) as writer:
            writer.execute(f"SET TRANSACTION ISOLATION LEVEL {chance.choice(['READ COMMITTED', 'REPEATABLE READ'])}")
            for id_ in ids:
                writer.execute(
                    f"SAVEPOINT s; INSERT INTO t VALUES ({id_}); {chance.choice(['RELEASE s'] * 3 + ['ROLLBACK TO s'])}"
                )
                time.sleep(chance.uniform(0, 0.05))
            if chance.random() < 0.2:
                writer.rollback()

    pg.sql("CREATE TABLE t (id int)")
    pg.track("t")
    storm(tmp_path, pg.environment, "postgres", write, lambda: pg.sql("SELECT count(DISTINCT xmin::text) FROM s")[0][0])
    pg.refresh(STREAM)
    assert pg.column("s", "id") == pg.column("t", "id")
    assert pg.sql("TABLE airflow_refresh.captured") == []


@pytest.mark.slow
def test_a_view_under_deletes_on_the_lakehouse(lake, tmp_path):
    def write(ids, chance):
        with one_at_a_time:  # Delta's own deletes would fail on each other.
            lake.write("t", id=ids)
            lake.table("t").delete(f"id % 11 = {chance.randrange(11)}")

    one_at_a_time = threading.Lock()
    lake.write("t", id=[0])
    lake.refresh(VIEW)
    storm(tmp_path, lake.environment, "databricks", write, lambda: lake.table("s").version(), VIEW)
    lake.refresh(VIEW)
    lake.refresh(f"CREATE MATERIALIZED VIEW plain REFRESH POLICY FULL AS {QUERY}")
    assert lake.rows("s") == lake.rows("plain")


@pytest.mark.slow
def test_a_view_under_updates_and_deletes_on_postgres(pg, tmp_path):
    def write(ids, chance):
        own = f"id / 1000000 = {ids[0] // 10**6}"
        with pg.connect(autocommit=False) as writer:
            writer.execute(f"SET TRANSACTION ISOLATION LEVEL {chance.choice(['READ COMMITTED', 'REPEATABLE READ'])}")
            for statement in (
                f"INSERT INTO t SELECT unnest(ARRAY{ids})",
                f"UPDATE t SET id = id + 1 WHERE {own} AND id % 5 = {chance.randrange(5)}",
                f"DELETE FROM t WHERE {own} AND id % 7 = {chance.randrange(7)}",
            ):
                writer.execute(f"SAVEPOINT s; {statement}; {chance.choice(['RELEASE s'] * 3 + ['ROLLBACK TO s'])}")
                time.sleep(chance.uniform(0, 0.05))
            if chance.random() < 0.2:
                writer.rollback()

    def commits():
        seen.add(pg.sql("SELECT checkpoint FROM _airflow_refresh WHERE target = 's'")[0])
        return 2 * len(seen)

    seen = set()
    pg.sql("CREATE TABLE t (id int)")
    pg.track("t")
    pg.refresh(VIEW)
    storm(tmp_path, pg.environment, "postgres", write, commits, VIEW)
    pg.refresh(VIEW)
    assert pg.rows("s") == pg.rows(f"({QUERY}) AS plain")
    assert pg.sql("TABLE airflow_refresh.changed_rows") == []


REPLACING = {
    "using": "USING (k) SEQUENCE BY batch BY NAME SELECT id, id % 3 AS k, id - id % 10 AS batch FROM STREAM t",
    "where": "WHERE k > 0 BY NAME SELECT id % 7 AS k, count(*) AS n, max(id) AS id FROM t GROUP BY 1",
}


@pytest.mark.slow
@pytest.mark.parametrize("clause", REPLACING.values(), ids=REPLACING)
@pytest.mark.parametrize("engine", ["lake", "pg"])
def test_flows_that_replace(request, tmp_path, engine, clause):
    def write(ids, _):
        with one_at_a_time:
            batch = next(batches) // 2 * 10  # Each sequence comes in two deliveries.
            home.add("t", *((batch + id_ % 10,) for id_ in ids))

    def commits():
        seen.add(tuple(home.rows("s")))
        return 3 * len(seen)

    home, one_at_a_time, batches, seen = Home(request.getfixturevalue(engine)), threading.Lock(), count(), set()
    home.create("t", {"id": int})
    home.refresh(sql := f"CREATE STREAMING TABLE s FLOW REPLACE {clause}")
    storm(tmp_path, home.system.environment, "databricks" if home.is_lake else "postgres", write, commits, sql)
    outcome = home.refresh(sql)
    home.refresh(f"CREATE STREAMING TABLE at_once FLOW REPLACE {clause}")
    assert home.rows("s") == home.rows("at_once")
    assert outcome.checkpoint.rows == len(home.rows("s"))


@pytest.mark.slow
def test_a_stream_s_totals_on_the_lakehouse(lake, tmp_path):
    lake.write("t", id=[0])
    lake.refresh(TOTALS)
    patient = {"commit_properties": CommitProperties(max_commit_retries=1000)}

    def write(ids, _):
        lake.write("t", options=patient, id=ids)

    storm(tmp_path, lake.environment, "databricks", write, lambda: lake.table("s").version(), TOTALS)
    lake.refresh(TOTALS)
    lake.refresh(f"CREATE MATERIALIZED VIEW plain REFRESH POLICY FULL AS {AGGREGATE.format('t')}")
    assert lake.rows("s") == lake.rows("plain")


@pytest.mark.slow
def test_a_stream_s_totals_on_postgres(pg, tmp_path):
    def write(ids, chance):
        with pg.connect(autocommit=False) as writer:
            writer.execute(f"INSERT INTO t SELECT unnest(ARRAY{ids})")
            time.sleep(chance.uniform(0, 0.05))
            if chance.random() < 0.2:
                writer.rollback()

    def commits():
        seen.add(pg.sql("SELECT sum(n) FROM s")[0])
        return 2 * len(seen)

    seen = set()
    pg.sql("CREATE TABLE t (id int)")
    pg.track("t")
    pg.refresh(TOTALS)
    storm(tmp_path, pg.environment, "postgres", write, commits, TOTALS)
    pg.refresh(TOTALS)
    assert pg.rows("s") == pg.rows(f"({AGGREGATE.format('t')}) AS plain")


def test_a_killed_refresh_s_scratch_folder_goes_and_a_running_one_s_stays(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    code = f"import os, {scratch.__name__} as s\nwith s.scratch_folder(): os.kill(os.getpid(), 9)"
    subprocess.run([sys.executable, "-c", code], env={**os.environ, "TMPDIR": str(tmp_path)}, check=False)
    [abandoned] = tmp_path.iterdir()
    with scratch.scratch_folder() as running:
        for folder in (abandoned, running):
            os.utime(folder, (0, 0))
        with scratch.scratch_folder():
            assert (abandoned.exists(), running.exists()) == (False, True)


@pytest.mark.slow
@pytest.mark.parametrize(
    "definition",
    [
        "CREATE MATERIALIZED VIEW s AS SELECT * FROM shop.public.t",
        "CREATE STREAMING TABLE s FLOW AUTO CDC FROM SNAPSHOT (SELECT * FROM shop.public.t) KEYS (id) STORED AS SCD TYPE 2",
    ],
    ids=["copy", "history"],
)
def test_from_postgres_to_the_lakehouse(pg, lake, tmp_path, definition):
    def write(ids, chance):
        own = f"id / 1000000 = {ids[0] // 10**6}"
        with pg.connect(autocommit=False) as writer:
            for statement in (
                f"INSERT INTO t SELECT unnest(ARRAY{ids}), 0",
                f"UPDATE t SET n = n + 1 WHERE {own} AND id % 5 = {chance.randrange(5)}",
                f"DELETE FROM t WHERE {own} AND id % 17 = {chance.randrange(17)}",
            ):
                writer.execute(statement)
                time.sleep(chance.uniform(0, 0.05))
            if chance.random() < 0.2:
                writer.rollback()

    pg.sql("CREATE TABLE t (id int PRIMARY KEY, n int)")
    pg.track("t")
    lake.connect(pg=pg.environment.connection).refresh(
        sql := f"CREATE FOREIGN CATALOG shop USING CONNECTION pg; {definition}"
    )
    storm(tmp_path, lake.environment, "databricks", write, lambda: lake.table("s").version(), sql)
    assert lake.refresh(sql).method != "recompute"
    assert [row[:2] for row in lake.rows("s") if row[3:] in ((), (None,))] == pg.rows("t")
    assert pg.sql("TABLE airflow_refresh.changed_rows") == []
    if "SCD" in sql:
        versions = sorted(lake.rows("s"))
        successors = [(old, new) for old, new in pairwise(versions) if old[0] == new[0]]
        assert successors
        assert all(old[1] < new[1] and old[2] < old[3] == new[2] for old, new in successors)
