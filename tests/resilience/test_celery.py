"""The stack of ``docker-compose.yaml``, as plain processes. The workers share no folder with anything."""

import shutil
from pathlib import Path

import yaml

from tests.support.cluster import Cluster
from tests.support.servers import Redis

COMPOSE = yaml.safe_load((Path(__file__).parents[2] / "docker-compose.yaml").read_text())
NAMES = [f"copy_{n}" for n in range(4)]


def test_two_workers_refresh_postgres(tmp_path, postgres, pg):
    pg.sql("CREATE TABLE t AS SELECT 1 AS id")
    pg.track("t")
    with Redis() as redis, Cluster(tmp_path / "main", database_server=postgres) as airflow:
        # Only addresses, logins and secrets are the test's own.
        airflow.environ = {**COMPOSE["x-airflow"]["environment"], **airflow.environ}
        airflow.environ["AIRFLOW__CELERY__BROKER_URL"] = f"redis://127.0.0.1:{redis.port}/0"
        sql = "".join(f"CREATE STREAMING TABLE {name} TRIGGER ON UPDATE AS SELECT * FROM t;" for name in NAMES)
        airflow.add_sql("pg", sql, "conn_id='wh', dialect='postgres'")
        airflow.start_all()
        airflow.connect("wh", pg)
        for n in range(COMPOSE["services"]["worker"]["deploy"]["replicas"]):
            shutil.copytree(airflow.dags, (home := tmp_path / f"worker{n}") / "dags")
            airflow.environ["AIRFLOW_HOME"] = str(home)
            airflow.start(f"worker{n}", "celery", "worker", "--celery-hostname", f"worker{n}@localhost")
        for name in NAMES:
            airflow.finished(name)
        pg.sql("INSERT INTO t VALUES (2)")
        for name in NAMES:
            assert [run["state"] for run in airflow.finished(name, 2)] == ["success"] * 2
            assert pg.column(name, "id") == [1, 2]
    assert all(list((tmp_path / f"worker{n}").glob("logs/dag_id=copy_*")) for n in range(2))
