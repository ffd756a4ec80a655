"""Triggers, the sensor and the gate in a real Airflow, with no option but a short poll."""

import json

import pytest

from tests.support.cloud_systems import BigQuery, Databricks, MySQL
from tests.support.cluster import Cluster

pytestmark = [pytest.mark.warehouses, pytest.mark.slow, pytest.mark.timeout(900)]
WAITING = """
from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.sdk import DAG

from airflow_refresh_provider import TableChangedOperator, TableUpdateSensor

with DAG("gate_{0}", is_paused_upon_creation=False):
    TableChangedOperator(task_id="gate", tables="t", conn_id="{0}") >> EmptyOperator(task_id="after")

with DAG("sensor_{0}", is_paused_upon_creation=False):
    TableUpdateSensor(task_id="wait", tables="t", conn_id="{0}")
"""


def test_each_way_of_waiting_for_a_table(request, tmp_path):
    systems = {kind.dialect: kind(request) for kind in (MySQL, Databricks, BigQuery)}
    with Cluster(tmp_path / "airflow", {"refresh.poll_interval": "1", "core.dagbag_import_timeout": "120"}) as airflow:
        airflow.start_all()
        for name, system in systems.items():
            system.insert("t", 1)
            system.insert("u", 1)
            extra = json.dumps(system.connection["extra"] or {})
            airflow.api("connections", "POST", {**system.connection, "connection_id": name, "extra": extra})
            sql = "CREATE MATERIALIZED VIEW v TRIGGER ON UPDATE AS SELECT id FROM t WHERE id >= (SELECT min(id) FROM u)"
            airflow.add_sql(name, sql, f"conn_id={name!r}, dialect={name!r}, dag_id_prefix='{name}.'")
            airflow.add(f"waiting_{name}.py", WAITING.format(name))
        for name, system in systems.items():
            assert airflow.finished(f"{name}.v", timeout=300)[0]["state"] == "success"
            for number, expected in enumerate(["success", "skipped"], start=1):
                airflow.trigger(f"gate_{name}")
                assert airflow.states(airflow.finished(f"gate_{name}", number)[-1])["after"] == expected
            airflow.trigger(f"sensor_{name}")
            airflow.finished(f"sensor_{name}")
            run = airflow.trigger(f"sensor_{name}")
            airflow.wait_for("the sensor to defer", lambda run=run: airflow.states(run)["wait"] == "deferred")
            # Also, Airflow fails a task that resumes before the process that deferred it has ended.
            airflow.stays_quiet(f"{name}.v")
            assert len(airflow.runs(f"{name}.v")) == 1
            system.insert("t", 2)
            assert airflow.finished(f"sensor_{name}", 2)[1]["state"] == "success"
            assert (airflow.finished(f"{name}.v", 2)[1]["state"], system.ids("v")) == ("success", [1, 2])
        statements = [len(systems[name].service.database.statements) for name in ("databricks", "bigquery")]
        airflow.stays_quiet(*(f"{name}.v" for name in systems))
        assert [len(systems[name].service.database.statements) for name in ("databricks", "bigquery")] == statements
