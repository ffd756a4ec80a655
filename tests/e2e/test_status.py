"""Nothing is called fresh that isn't."""

import shutil

import pytest

HEAD = "CREATE MATERIALIZED VIEW f.{0}.head TRIGGER ON UPDATE AS SELECT * FROM f.{0}.t;"
BELOW = """
CREATE MATERIALIZED VIEW f.{0}.middle TRIGGER ON UPDATE AS SELECT * FROM f.{0}.head;
CREATE MATERIALIZED VIEW f.{0}.tip TRIGGER ON UPDATE AS SELECT * FROM f.{0}.middle;
"""
FAILING = """
from airflow.sdk import DAG, task
from airflow_refresh_provider import TableUpdate, schedule_on
with DAG("leaky", schedule=schedule_on("leaky", TableUpdate("f.leaky.t")), max_active_runs=1, is_paused_upon_creation=False):
    task(lambda: int("4111-1111"), task_id="convert")()
"""


def chain(airflow, schema):
    airflow.lake.write(f"f.{schema}.t", id=[1])
    airflow.add_sql(f"status_{schema}", (HEAD + BELOW).format(schema))
    airflow.fresh(f"f.{schema}.tip")


@pytest.mark.slow
def test_a_change_under_a_paused_head_and_a_missing_target_show_at_the_tip(airflow):
    chain(airflow, "paused")
    airflow.pause("f.paused.head")
    airflow.parsed("f.paused.head", again=True)
    assert airflow.status("f.paused.tip", "fresh")["lag_seconds"] == 0
    airflow.lake.write("f.paused.t", id=[2])
    tip = airflow.status("f.paused.tip", "behind")
    assert (tip["held_by"], tip["lag_seconds"] > 0, tip["why"].endswith("DAG is paused")) == (
        "f.paused.head",
        True,
        True,
    )
    airflow.pause("f.paused.head", False)
    airflow.status("f.paused.tip", "fresh")
    assert airflow.lake.column("f.paused.tip", "id") == [1, 2]
    shutil.rmtree(airflow.lake.path("f.paused.tip"))
    assert airflow.status("f.paused.tip", "missing")["needs_attention"]
    airflow.trigger("f.paused.tip")
    airflow.status("f.paused.tip", "fresh")


@pytest.mark.slow
def test_a_broken_definition_and_an_orphan_show_on_the_pipelines_that_they_affect(airflow):
    chain(airflow, "edited")
    airflow.add("status_edited/definitions.sql", (HEAD.replace("SELECT *", "SELECT (") + BELOW).format("edited"))
    assert "definitions.sql:1:" in airflow.status("f.edited.head", "error")["why"]
    assert "f.edited.head upstream is in trouble" in airflow.status("f.edited.tip", "behind")["why"]
    airflow.add("status_edited/definitions.sql", (HEAD + BELOW).format("edited"))
    airflow.status("f.edited.tip", "fresh")
    airflow.add("status_edited/definitions.sql", (HEAD.replace(".head", ".renamed") + BELOW).format("edited"))
    assert "it reads f.edited.head, whose pipeline is gone" in airflow.status("f.edited.middle", "orphaned")["why"]
    assert airflow.status("f.edited.tip", "behind")["lag_seconds"] is None


@pytest.mark.slow
def test_a_failed_dag_shows_its_cause_but_not_to_a_viewer(airflow):
    airflow.lake.write("f.leaky.t", id=[1])
    airflow.add("leaky.py", FAILING)
    assert "the task convert failed: ValueError" in airflow.status("leaky", "retry", "4111")["why"]
    for path in ("api/pipelines", "api/pipelines/leaky", "api/runs?outcome=failed", "api/graph"):
        assert "4111-1111" in airflow.page(path).text
        seen = airflow.page(path, user="viewer").text
        assert ("4111-1111" in seen, "the task convert failed" in seen) == (False, True)
