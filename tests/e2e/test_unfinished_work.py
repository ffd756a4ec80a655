"""A change is dealt with only when its work was done, whatever a run's colour."""

import json
import sqlite3
from contextlib import closing

import pytest

from tests.support.servers import S3

PRELUDE = """
import os, time
from datetime import datetime
from pathlib import Path
from airflow.sdk import DAG, task
from airflow.providers.standard.operators.empty import EmptyOperator
from airflow_refresh_provider import *

HOME = Path(os.environ["AIRFLOW_HOME"])

def make(dag_id, schedule):
    return DAG(dag_id, schedule=schedule, start_date=datetime(2020, 1, 1), max_active_runs=1, is_paused_upon_creation=False)

def wait_while(name):
    while (HOME / name).exists():
        (HOME / f"{name}.reached").touch()
        time.sleep(0.1)

@task
def work(dag=None, dag_run=None):
    if dag_run.run_type == "backfill":
        wait_while(f"{dag.dag_id}.hold")
    return what_changed()
"""
CUSTOMIZE = """
def customize(pipeline, dag):
    refresh = dag.get_task("refresh")
    if pipeline.name == "u.s.cleaned":
        refresh >> EmptyOperator(task_id="cleanup", trigger_rule="all_done")
        refresh._pre_execute_hook = lambda _: 1 / (not (HOME / "break").exists())
    if pipeline.name == "u.s.marked":
        task(lambda: wait_while("before"), task_id="before")() >> refresh
    if pipeline.name == "u.s.late":
        leave = refresh._leave_receipt
        refresh._leave_receipt = lambda *args, **kwargs: (wait_while("after"), leave(*args, **kwargs))
"""


def pipeline(airflow, name):
    airflow.lake.write(f"u.s.{name}_source", id=[1])
    sql = f"CREATE MATERIALIZED VIEW u.s.{name} TRIGGER ON UPDATE AS SELECT * FROM u.s.{name}_source"
    airflow.add_sql(f"unfinished_{name}", sql, "customize=customize", PRELUDE + CUSTOMIZE)
    airflow.fresh(f"u.s.{name}")


def summary(airflow, name):
    return airflow.page(f"api/pipelines/{name}").json()


def backfill(airflow, dag_id, first, last):
    dates = {"from_date": f"{first}-01-01T00:00:00Z", "to_date": f"{last}-01-01T00:00:00Z"}
    return airflow.backfill(dag_id, **dates, max_active_runs=1)["id"]


def runs_of(airflow, dag_id, *, backfills):
    return [run for run in airflow.runs(dag_id) if (run["run_type"] == "backfill") == backfills]


@pytest.mark.slow
def test_a_green_run_without_a_refresh_is_tried_again(airflow):
    for name in ("cleaned", "marked"):
        pipeline(airflow, name)
    for file in ("break", "before"):
        (airflow.home / file).touch()
    for name in ("cleaned", "marked"):
        airflow.lake.write(f"u.s.{name}_source", id=[2])
    airflow.wait_for("the first task", (airflow.home / "before.reached").exists)
    airflow.api(
        f"dags/u.s.marked/dagRuns/{airflow.runs('u.s.marked')[-1]['dag_run_id']}", "PATCH", {"state": "success"}
    )
    assert airflow.finished("u.s.cleaned", 2)[1]["state"] == "success"
    for file in ("break", "before"):
        (airflow.home / file).unlink()
    for name in ("u.s.cleaned", "u.s.marked"):
        airflow.wait_for("a retry", lambda name=name: summary(airflow, name)["state"] == "retry")
        assert summary(airflow, name)["rows"] == 1
    airflow.holds("u.s.cleaned", [1, 2])
    airflow.holds("u.s.marked", [1, 2])


@pytest.mark.slow
def test_a_stop_that_comes_too_late_says_so(airflow):
    pipeline(airflow, "late")
    (airflow.home / "after").touch()
    airflow.lake.write("u.s.late_source", id=[2])
    airflow.wait_for("the commit", (airflow.home / "after.reached").exists)
    airflow.page("api/pipelines/u.s.late/stop", "POST").raise_for_status()
    (airflow.home / "after").unlink()
    airflow.fresh("u.s.late")
    found = airflow.wait_for("its report", lambda: (found := summary(airflow, "u.s.late"))["rows"] == 2 and found)
    assert (found["last_outcome"], "finished before its stop" in found["why"]) == ("incremental", True)
    assert [run["state"] for run in airflow.runs("u.s.late")] == ["success", "failed"]


@pytest.mark.slow
def test_a_backfill_neither_uses_up_a_change_nor_blocks_triggering(airflow):
    airflow.lake.write("u.s.filled", id=[1])
    triggers = "TableUpdate('u.s.filled', wait_after_last_change=25), Cron('0 0 0 1 1 ? 2020-2025')"
    airflow.add("filled.py", f"{PRELUDE}\nwith make('filled', schedule_on('filled', {triggers})): work()")
    airflow.fresh("filled")
    before = len(runs_of(airflow, "filled", backfills=False))

    def next_run(count):
        def ended():
            runs = runs_of(airflow, "filled", backfills=False)
            return len(runs) == before + count and runs[-1]["state"] == "success" and runs[-1]

        return airflow.xcom(airflow.wait_for("a triggered run", ended, 120), "work")["tables"]

    airflow.lake.write("u.s.filled", id=[2])
    airflow.wait_for("the debounce", lambda: summary(airflow, "filled")["state"] == "debounce")
    backfill(airflow, "filled", 2025, 2025)  # The last tick, or Airflow would follow it with a scheduled run.
    assert next_run(1) == ["u.s.filled"]
    assert runs_of(airflow, "filled", backfills=True)[0]["state"] == "success"

    airflow.fresh("filled")
    (airflow.home / "filled.hold").touch()
    airflow.api(f"backfills/{backfill(airflow, 'filled', 2021, 2023)}/pause", "PUT")
    (airflow.home / "filled.hold").unlink()
    airflow.lake.write("u.s.filled", id=[3])
    assert next_run(2) == ["u.s.filled"]
    airflow.fresh("filled")
    assert "queued" in {run["state"] for run in runs_of(airflow, "filled", backfills=True)}


@pytest.mark.slow
def test_gates_let_backfills_and_cleared_runs_do_their_work(airflow):
    airflow.lake.write("u.s.gated", id=[1])
    body = """
with make('gates', QuartzTimetable('0 0 0 1 1 ? 2020-2025')):
    TableChangedOperator(task_id='changed', tables='u.s.gated') >> EmptyOperator(task_id='a')
    TableUpdateSensor(task_id='sensor', tables='u.s.gated', timeout=1, soft_fail=True) >> EmptyOperator(task_id='b')
    refresh = RefreshOperator(task_id='refresh', sql='CREATE MATERIALIZED VIEW u.s.behind_gate AS SELECT * FROM u.s.gated')
    refresh >> HasNewRowsOperator(task_id='rows') >> EmptyOperator(task_id='c')
"""
    airflow.add("gates.py", PRELUDE + body)

    def work_of(run):
        return {airflow.states(run)[task] for task in "abc"}

    first = airflow.trigger("gates")
    airflow.finished("gates")
    airflow.trigger("gates")
    assert [work_of(run) for run in airflow.finished("gates", 2)] == [{"success"}, {"skipped"}]
    airflow.api(f"dags/gates/dagRuns/{first['dag_run_id']}/clear", "POST", {"dry_run": False})
    airflow.finished("gates", 2)
    assert work_of(first) == {"success"}
    airflow.lake.write("u.s.gated", id=[2])
    airflow.api(f"dags/gates/dagRuns/{first['dag_run_id']}/clear", "POST", {"dry_run": False})
    airflow.finished("gates", 2)
    backfill(airflow, "gates", 2025, 2025)
    airflow.finished("gates", 3)
    assert work_of(runs_of(airflow, "gates", backfills=True)[0]) == {"success"}
    manual = airflow.trigger("gates")
    airflow.finished("gates", 4)
    assert work_of(manual) == {"success"}


@pytest.mark.slow
def test_edited_connections_reach_a_running_triggerer(airflow, tmp_path):
    import boto3

    for name in ("old", "new"):
        with closing(sqlite3.connect(tmp_path / name)) as database:
            database.execute(f"CREATE TABLE {name} AS SELECT 1 AS id")
    with S3() as old, S3() as new:
        keys = {"aws_access_key_id": "dummy", "aws_secret_access_key": "dummy-secret", "region_name": "us-east-1"}
        boto3.client("s3", endpoint_url=new.endpoint, **keys).create_bucket(Bucket="inbox")

        def define(method, file, server):
            query = {"refresh_version_query": "SELECT count(*) FROM {table}"}
            lite = {
                "connection_id": "edited_db",
                "conn_type": "sqlite",
                "host": str(tmp_path / file),
                "extra": json.dumps(query),
            }
            store = {"connection_id": "edited_s3", "conn_type": "aws", "login": "dummy", "password": "dummy-secret"}
            store["extra"] = json.dumps({"endpoint_url": server.endpoint, "region_name": "us-east-1"})
            for body in (lite, store):
                airflow.api("connections" + f"/{body['connection_id']}" * (method == "PATCH"), method, body)

        define("POST", "old", old)
        triggers = {
            "edited_db": "TableUpdate('new', conn_id='edited_db')",
            "edited_s3": "FileArrival('s3://edited_s3@inbox/')",
        }
        dags = (f"with make({name!r}, schedule_on({name!r}, {trigger})): work()" for name, trigger in triggers.items())
        airflow.add("edited.py", "\n".join([PRELUDE, *dags]))
        for name in triggers:
            airflow.wait_for("a fault", lambda name=name: summary(airflow, name).get("state") == "fault")
        define("PATCH", "new", new)
        airflow.fresh(*triggers)
        (airflow.dags / "edited.py").unlink()
