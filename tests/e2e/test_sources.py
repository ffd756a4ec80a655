"""PostgreSQL, files, chains of pipelines and notifications."""

import subprocess

import pytest

from tests.support.mailbox import Mailbox
from tests.support.servers import program
from tests.support.warehouse import Warehouse

LAKEHOUSE = """
USE d.s;
CREATE STREAMING TABLE arrivals TRIGGER ON UPDATE AS SELECT * FROM STREAM read_files('{inbox}/*.csv');
CREATE MATERIALIZED VIEW head TRIGGER ON UPDATE AS SELECT * FROM source WHERE id > 0;
CREATE MATERIALIZED VIEW long_side TRIGGER ON UPDATE AS SELECT * FROM head;
CREATE MATERIALIZED VIEW short_side TRIGGER ON UPDATE AS SELECT * FROM source WHERE id > 0;
CREATE MATERIALIZED VIEW tip TRIGGER ON UPDATE AS SELECT id FROM long_side JOIN short_side USING (id);
CREATE MATERIALIZED VIEW up_paused TRIGGER ON UPDATE AS SELECT * FROM feed;
CREATE MATERIALIZED VIEW up_cooling TRIGGER ON UPDATE AT MOST EVERY INTERVAL 1 HOUR AS SELECT * FROM feed;
CREATE MATERIALIZED VIEW up_failing (CONSTRAINT small EXPECT (id < 2) ON VIOLATION FAIL UPDATE) TRIGGER ON UPDATE AS SELECT * FROM feed;
CREATE MATERIALIZED VIEW below_stuck TRIGGER ON UPDATE
  AS SELECT id FROM feed LEFT JOIN up_paused USING (id) LEFT JOIN up_cooling USING (id) LEFT JOIN up_failing USING (id);
CREATE MATERIALIZED VIEW up_busy TRIGGER ON UPDATE AS SELECT * FROM flood;
CREATE MATERIALIZED VIEW below_busy TRIGGER ON UPDATE AS SELECT * FROM up_busy;
CREATE MATERIALIZED VIEW loud TBLPROPERTIES ('refresh.notify_on' = 'start,success', 'refresh.notify_email' = 'team@example.com')
  AS SELECT 1 AS id;
CREATE MATERIALIZED VIEW failing AS SELECT * FROM nowhere;
"""
POSTGRES = """
CREATE MATERIALIZED VIEW totals TRIGGER ON UPDATE AS SELECT sum(id) AS id FROM untracked;
CREATE STREAMING TABLE copied TRIGGER ON UPDATE AS SELECT * FROM STREAM tracked;
"""
NOTIFIER = """
import os, pathlib
def note(context):
    with open(pathlib.Path(os.environ["AIRFLOW_HOME"]) / "notes", "a") as notes:
        notes.write(context["dag"].dag_id + "\\n")
"""
DIAMOND = [f"d.s.{name}" for name in ("head", "long_side", "short_side", "tip")]


@pytest.fixture(scope="module")
def warehouse(airflow, postgres):
    warehouse = Warehouse(postgres)
    warehouse.sql("CREATE TABLE untracked AS SELECT 1 AS id; CREATE TABLE tracked AS SELECT 1 AS id")
    airflow.connect("wh", warehouse)
    yield warehouse
    warehouse.close()


@pytest.fixture(scope="module", autouse=True)
def pipelines(airflow, warehouse):
    (inbox := airflow.home / "arrivals").mkdir()
    (airflow.home / "notes").touch()
    for name in ("source", "feed", "flood"):
        airflow.lake.write(f"d.s.{name}", id=[1])
    arguments = "default_args={'email': 'owner@example.com'}, notifiers=note"
    airflow.add_sql("lake", LAKEHOUSE.format(inbox=inbox), arguments, NOTIFIER)
    planned = airflow.command("track", "tracked", "--conn-id", "wh", "--dry-run")
    assert "CREATE TRIGGER" in planned.stdout, planned.stderr
    assert warehouse.sql("SELECT count(*) FROM pg_trigger") == [(0,)]
    assert airflow.command("track", "tracked", "--conn-id", "wh").returncode == 0
    airflow.add_sql("warehouse", POSTGRES, "conn_id='wh', dialect='postgres'")


def test_postgres_pipelines_fed_by_psql(airflow, warehouse):
    for name in ("totals", "copied"):
        airflow.finished(name)
    inserts = "INSERT INTO untracked VALUES (2); INSERT INTO tracked VALUES (2)"
    subprocess.run([program("psql"), "-X", warehouse.server.url(warehouse.name), "-c", inserts], check=True)
    assert [airflow.outcome(airflow.finished(name, 2)[1]) for name in ("totals", "copied")] == [
        "recomputed",
        "appended",
    ]
    assert (warehouse.column("totals", "id"), warehouse.column("copied", "id")) == ([3], [1, 2])


def test_a_folder_of_arriving_files(airflow):
    assert airflow.finished("d.s.arrivals")[0]["state"] == "success"
    for ids in ([1], [1, 2]):
        (airflow.home / f"arrivals/{ids[-1]}.csv").write_text(f"id\n{ids[-1]}\n")
        airflow.holds("d.s.arrivals", ids)


def test_one_commit_under_a_diamond_is_one_run_of_each(airflow):
    airflow.holds("d.s.tip", [1])
    airflow.fresh(*DIAMOND)
    before = {name: len(airflow.finished(name, len(airflow.runs(name)))) for name in DIAMOND}
    airflow.lake.write("d.s.source", id=[2])
    assert airflow.outcome(airflow.finished("d.s.tip", before["d.s.tip"] + 1)[-1]) == "incremental"
    assert airflow.lake.column("d.s.tip", "id") == [1, 2]

    # This row is filtered out, so the first two cut off early and the rest sleep on.
    airflow.lake.write("d.s.source", id=[-1])
    for name in ("d.s.head", "d.s.short_side"):
        assert airflow.states(airflow.finished(name, before[name] + 2)[-1]) == {"refresh": "skipped"}
    airflow.stays_quiet(*DIAMOND, seconds=4)
    assert [len(airflow.runs(name)) - before[name] for name in DIAMOND] == [2, 1, 2, 1]


@pytest.mark.slow
def test_a_paused_failing_cooling_or_never_idle_upstream_holds_nothing_for_long(airflow):
    for name in ("d.s.up_paused", "d.s.up_cooling", "d.s.up_failing", "d.s.below_stuck", "d.s.below_busy"):
        airflow.holds(name, [1])
    airflow.pause("d.s.up_paused")
    airflow.lake.write("d.s.feed", id=[2])

    def both_ran_during_the_flood():
        airflow.lake.write("d.s.flood", id=[2])
        return all(2 in airflow.lake.column(name, "id") for name in ("d.s.below_stuck", "d.s.below_busy"))

    # Far short of the ten minutes after which any wait ends.
    airflow.wait_for("the pipelines below", both_ran_during_the_flood, 120)
    assert [airflow.lake.column(f"d.s.up_{name}", "id") for name in ("paused", "cooling", "failing")] == [[1]] * 3


@pytest.mark.slow
def test_an_optimized_refresh_goes_first_when_slots_are_short(airflow):
    names = ["d.s.a_standard", "d.s.m_optimized", "d.s.z_standard"]
    view = "CREATE MATERIALIZED VIEW {} SCHEDULE EVERY 1 DAY TBLPROPERTIES ('refresh.performance_optimized' = '{}') AS SELECT 1 AS id;"
    airflow.api("pools", "POST", {"name": "narrow", "slots": 0})
    definitions = "".join(view.format(name, str("optimized" in name).lower()) for name in names)
    airflow.add_sql("queueing", definitions, "default_args={'pool': 'narrow'}")
    airflow.wait_for("all three to wait", lambda: airflow.api("pools/narrow")["scheduled_slots"] == 3)
    airflow.api("pools/narrow", "PATCH", {"pool": "narrow", "slots": 1, "include_deferred": False})
    starts = {name: airflow.task(airflow.finished(name)[0], "refresh")["start_date"] for name in names}
    assert min(starts, key=starts.get) == "d.s.m_optimized"


@pytest.mark.slow
def test_notifications(airflow):
    mailbox = Mailbox(airflow)
    airflow.trigger("d.s.loud")
    [run] = airflow.finished("d.s.loud")
    assert run["state"] == "success", "the mail server is down"
    assert airflow.task(run, "refresh")["priority_weight"] == 100
    airflow.wait_for("the notifier", lambda: (airflow.home / "notes").read_text().count("d.s.loud") == 2)

    with mailbox:
        for number in (1, 2):
            airflow.trigger("d.s.failing")
            airflow.finished("d.s.failing", number)
        airflow.trigger("d.s.loud")
        airflow.wait_for(
            "two mails",
            lambda: len(mailbox.about("d.s.loud")) >= 2 and "started" in mailbox.about("d.s.loud")[-2]["Subject"],
        )
    assert [(mail["To"], mail["Subject"].split()[-1]) for mail in mailbox.about("d.s.loud")[-2:]] == [
        ("team@example.com", "started"),
        ("team@example.com", "succeeded"),
    ]
    [failure] = mailbox.about("d.s.failing")
    body = failure.get_body().get_content()
    assert failure["To"] == "owner@example.com"
    assert "d.s.nowhere" in body
    assert f"{airflow.url}/dags/d.s.failing/runs" in body
