"""Triggers, sensors and conditions in hand-written DAGs."""

import json
import sqlite3
import time
from contextlib import closing
from pathlib import Path

import pytest

from tests.support.cluster import moment

PRELUDE = """
import os
from pathlib import Path
from airflow.sdk import DAG, Asset, TaskGroup, task, task_group
from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.providers.standard.sensors.python import PythonSensor
from airflow_refresh_provider import *

HOME = Path(os.environ["AIRFLOW_HOME"])

def make(dag_id, *triggers):
    schedule = schedule_on(dag_id, *triggers) if triggers else None
    return DAG(dag_id, schedule=schedule, max_active_runs=1, is_paused_upon_creation=False)

@task
def work(rendered=None, dag=None):
    assert not (HOME / f"fail-{dag.dag_id}").exists()
    return {**what_changed(), "rendered": rendered}
"""
TRIGGERS = """
tables = TableUpdate(["h.s.a", "h.s.b"], condition="ALL_UPDATED")
with make("mixed", tables, FileArrival(HOME / "inbox"), Asset("plain"), TableUpdate("h.s.c", paused=True)):
    work("{{ macros.refresh.what_changed().tables | join(',') }}")
with make("debounced", TableUpdate("h.s.slow", wait_after_last_change=35)):
    work()
with make("on_tick", TableUpdate("h.s.tick", at=Cron("*/10 * * * * ?"))):
    work()
with make("retried", TableUpdate("h.s.c")):
    work()
with make("blind", TableUpdate("h.s.missing")):
    work()
with make("sensing"):
    TableUpdateSensor(task_id="wait", tables="h.s.slow", wait_after_last_change=35) >> work()
with make("file_sensing"):
    FileArrivalSensor(task_id="wait", url=HOME / "drop", deferrable=False) >> work()
with make("impatient"):
    FileArrivalSensor(task_id="soft", url=HOME / "empty", timeout=10, soft_fail=True)
    FileArrivalSensor(task_id="hard", url=HOME / "empty", timeout=2, deferrable=False)
"""
CONDITIONS = """
def branch(name):
    with TaskGroup(f"{name}_group") as group:
        EmptyOperator(task_id="one")
        EmptyOperator(task_id="two")
    mapped = task(task_id=f"{name}_mapped")(lambda n: n).expand(n=[1, 2])
    return [PythonSensor(task_id=f"{name}_sensor", python_callable=lambda: True), mapped, group]

with make("short"):
    gate = HasNewRowsOperator(task_id="gate")
    task(task_id="count")(lambda: 0)() >> gate >> branch("after")
    counted = HasNewRowsOperator(task_id="counted", sql="SELECT count(*) FROM h.s.a")
    [gate, counted] >> EmptyOperator(task_id="join", trigger_rule="none_failed_min_one_success")
    HasNewRowsOperator(task_id="missing", rows="{{ ti.xcom_pull(task_ids='count', key='typo') }}")

with make("if_else"):
    yes, no = EmptyOperator(task_id="yes"), branch("no")
    ConditionOperator(task_id="if", left="{{ 10 }}", op="GREATER_THAN", right="9", if_true=yes, if_false=no)
    [yes, no[0]] >> EmptyOperator(task_id="join", trigger_rule="none_failed_min_one_success")

with make("embedded"):
    refresh = RefreshOperator(task_id="refresh", sql="CREATE STREAMING TABLE h.s.copy AS SELECT * FROM h.s.c")
    refresh >> HasNewRowsOperator(task_id="gate")

with make("changed"):
    TableChangedOperator(task_id="gate", tables="h.s.gated") >> EmptyOperator(task_id="after")
"""


@pytest.fixture(scope="module", autouse=True)
def dags(airflow):
    for name in ("a", "b", "c", "slow", "tick", "gated"):
        airflow.lake.write(f"h.s.{name}", id=[1])
    for folder in ("inbox", "drop", "empty"):
        (airflow.home / folder).mkdir()
    (airflow.home / "fail-retried").touch()
    airflow.add("hand_written.py", PRELUDE + TRIGGERS + CONDITIONS)
    airflow.finished("retried")
    (airflow.home / "fail-retried").unlink()


@pytest.mark.smoke
def test_any_one_trigger_starts_a_run_and_tasks_learn_which(airflow):
    def next_run(number):
        return airflow.xcom(airflow.finished("mixed", number)[number - 1], "work")

    first = next_run(1)
    airflow.lake.write("h.s.a", id=[2])
    airflow.stays_quiet("mixed", seconds=4)
    airflow.lake.write("h.s.b", id=[2])
    second = next_run(2)
    assert (second["triggers"], second["rendered"], second["since"]) == (
        ["table_update"],
        "h.s.a,h.s.b",
        first["until"],
    )

    (file := airflow.home / "inbox/new.csv").write_text("id\n1\n")
    third = next_run(3)
    assert (third["triggers"], third["files"], third["tables"]) == (["file_arrival"], [str(file)], [])
    file.unlink()

    [asset] = airflow.api("assets", name_pattern="plain")["assets"]
    airflow.api("assets/events", "POST", {"asset_id": asset["id"]})
    assert next_run(4)["triggers"] == ["asset"]
    assert len(airflow.runs("mixed")) == 4


def test_a_tick_with_nothing_new_creates_no_run(airflow):
    [first] = airflow.finished("on_tick")
    airflow.stays_quiet("on_tick", seconds=max(moment(first["end_date"]) + 12 - time.time(), 0))
    airflow.lake.write("h.s.tick", id=[2])
    assert moment(airflow.xcom(airflow.finished("on_tick", 2)[1], "work")["until"]) % 10 < 3


def test_a_lasting_fault_fails_the_health_dag_and_starts_no_task(airflow):
    [run] = airflow.finished("refresh_health.blind")
    assert "h.s.missing doesn't exist" in airflow.xcom(run, "report")["reason"]
    assert airflow.runs("blind") == airflow.runs("refresh_health.mixed") == []


def test_short_circuits_reach_sensors_mapped_tasks_and_groups(airflow):
    for dag_id in ("short", "if_else"):
        airflow.trigger(dag_id)
    skipped = ["sensor", "mapped", "group.one", "group.two"]
    assert airflow.states(airflow.finished("short")[0]) == {
        **{f"after_{name}": "skipped" for name in skipped},
        "count": "success",
        "gate": "skipped",
        "counted": "success",
        "join": "success",
        "missing": "failed",
    }
    assert airflow.states(airflow.finished("if_else")[0]) == {
        **{f"no_{name}": "skipped" for name in skipped},
        **dict.fromkeys(["if", "yes", "join"], "success"),
    }


def test_a_refresh_in_any_dag_feeds_the_short_circuit(airflow):
    airflow.trigger("embedded")
    assert airflow.xcom(airflow.finished("embedded")[0], "gate") == 1
    assert airflow.lake.rows("h.s.copy") == [(1,)]


def test_table_changed_passes_once_for_each_change(airflow):
    for number, expected in enumerate(["success", "skipped", "success"], start=1):
        if number == 3:
            airflow.lake.write("h.s.gated", id=[3])
        airflow.trigger("changed")
        assert airflow.states(airflow.finished("changed", number)[-1])["after"] == expected


@pytest.mark.slow
def test_a_failed_run_is_tried_again(airflow):
    first, second = airflow.finished("retried", 2)
    assert (first["state"], second["state"]) == ("failed", "success")
    assert moment(second["start_date"]) - moment(first["end_date"]) >= 60


@pytest.mark.slow
def test_timers_survive_a_restart_in_the_middle_of_a_debounce(airflow):
    airflow.finished("debounced")
    airflow.trigger("sensing")
    [first] = airflow.finished("sensing")
    assert first["state"] == "success"
    assert not list((airflow.home / "logs/dag_id=sensing").rglob("*.trigger.*")), "with no need to defer"
    run = airflow.trigger("sensing")
    airflow.wait_for("the sensor to defer", lambda: airflow.states(run)["wait"] == "deferred")
    airflow.lake.write("h.s.slow", id=[2])
    committed = time.time()
    airflow.stays_quiet("debounced", seconds=7)
    airflow.restart("triggerer")
    signals = [
        airflow.xcom(airflow.finished("debounced", 2)[1], "work"),
        airflow.xcom(airflow.finished("sensing", 2)[1], "wait"),
    ]
    for changes in signals:
        assert changes["tables"] == ["h.s.slow"]
        # Timers that began again could not end within 7 + 35 seconds and the restart.
        assert 35 <= moment(changes["until"]) - committed < 46


@pytest.mark.smoke
def test_a_run_that_fails_after_the_sensor_does_not_use_up_the_change(airflow):
    (airflow.home / "fail-file_sensing").touch()
    airflow.trigger("file_sensing")
    (file := airflow.home / "drop/ready.flag").touch()
    assert airflow.finished("file_sensing")[0]["state"] == "failed"
    (airflow.home / "fail-file_sensing").unlink()
    airflow.trigger("file_sensing")
    assert airflow.xcom(airflow.finished("file_sensing", 2)[1], "wait")["files"] == [str(file)]


@pytest.mark.slow
def test_sensors_honour_timeout_and_soft_fail(airflow):
    airflow.trigger("impatient")
    assert airflow.states(airflow.finished("impatient")[0]) == {"soft": "skipped", "hard": "failed"}


@pytest.mark.slow
def test_a_databricks_job_runs_on_its_trigger_and_follows_its_condition(airflow):
    airflow.lake.write("shop.raw.orders", id=[1])
    for name in ("jobs/orders.yml", "from_databricks.py"):
        airflow.add(name, (Path(__file__).parents[2] / "dags" / name).read_text())
    airflow.parsed("orders_job")
    airflow.pause("orders_job", False)
    [run] = airflow.finished("orders_job")
    assert run["run_type"] == "asset_triggered"
    assert airflow.states(run) == dict.fromkeys(["count_orders", "any_orders", "publish"], "success")


@pytest.mark.slow
def test_a_probe_whose_hook_asks_airflow_for_its_connection(airflow):
    with closing(sqlite3.connect(file := airflow.home / "warehouse.db", isolation_level=None)) as warehouse:
        warehouse.execute("CREATE TABLE t (id int)")
        extra = json.dumps({"refresh_version_query": "SELECT count(*) FROM {table}"})
        connection = {"connection_id": "lite", "conn_type": "sqlite", "host": str(file), "extra": extra}
        airflow.api("connections", "POST", connection)
        airflow.add("hooked.py", PRELUDE + "with make('hooked', TableUpdate('t', conn_id='lite')):\n    work()")
        airflow.finished("hooked")
        warehouse.execute("INSERT INTO t VALUES (1)")
    assert airflow.xcom(airflow.finished("hooked", 2)[1], "work")["tables"] == ["t"]


def test_continuous_keeps_one_run_going(airflow):
    airflow.add("endless.py", PRELUDE + "with make('endless', Continuous()):\n    EmptyOperator(task_id='t')")
    first, second, *_ = airflow.finished("endless", 2)
    assert moment(first["end_date"]) <= moment(second["start_date"])
