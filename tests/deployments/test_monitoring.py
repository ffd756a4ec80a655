"""Target lag, alarms, OpenLineage and StatsD, in an Airflow that has them all turned on."""

import json
import re
import socket
import threading
import time

import pytest

from tests.support.cluster import Cluster, moment
from tests.support.mailbox import Mailbox
from tests.support.warehouse import Warehouse

LINEAGE = "from airflow.providers.openlineage.utils.selective_enable import enable_lineage"
WITH_LINEAGE = "customize=lambda pipeline, dag: enable_lineage(dag)"
OWNER = "default_args={'email': 'owner@example.com'}"


@pytest.fixture(scope="module")
def metrics():
    """All lines that StatsD's port has got."""
    lines = []
    with socket.socket(type=socket.SOCK_DGRAM) as listener:
        listener.bind(("127.0.0.1", 0))

        def listen():
            while data := listener.recv(65_536):
                lines.extend(data.decode().splitlines())

        (thread := threading.Thread(target=listen, daemon=True)).start()
        yield listener.getsockname()[1], lines
        listener.sendto(b"", listener.getsockname())
        thread.join()


@pytest.fixture(scope="module")
def airflow(tmp_path_factory, metrics, postgres):
    home = tmp_path_factory.mktemp("airflow")
    settings = {
        "metrics.statsd_on": "True",
        "metrics.statsd_host": "127.0.0.1",
        "metrics.statsd_port": str(metrics[0]),
        "openlineage.transport": json.dumps({"type": "file", "log_file_path": str(home / "lineage"), "append": True}),
        "openlineage.selective_enable": "True",
        "dag_processor.min_file_process_interval": "15",
    }
    with Cluster(home, settings, postgres) as cluster:
        cluster.start_all()
        yield cluster


@pytest.fixture(autouse=True)
def alone(airflow):
    yield
    airflow.clear_dags()


def event(airflow, dag_id, kind):
    def found():
        file = airflow.home / "lineage"
        events = map(json.loads, file.read_text().split("\n")[:-1]) if file.exists() else ()
        return next((it for it in events if (it["job"]["name"], it["eventType"]) == (f"{dag_id}.refresh", kind)), None)

    return airflow.wait_for(f"the event {kind} of {dag_id}", found)


def names(datasets):
    return [(dataset["namespace"], dataset["name"]) for dataset in datasets]


def test_lineage_events_have_standard_names_a_schema_counts_and_expectations(airflow, postgres):
    pg = Warehouse(postgres)
    pg.sql("CREATE TABLE orders AS SELECT 1 AS id")
    airflow.connect("pg", pg)
    airflow.lake.write("m.s.t", id=[1, 2, 9])
    rules = "CONSTRAINT small EXPECT (id < 5) ON VIOLATION {}, CONSTRAINT known EXPECT (id > 0)"
    views = (
        f"CREATE MATERIALIZED VIEW m.s.{name} ({rules.format(action)}) TRIGGER ON UPDATE AS SELECT * FROM m.s.t;"
        for name, action in (("v", "DROP ROW"), ("strict", "FAIL UPDATE"))
    )
    airflow.add_sql("lineage", "".join(views), WITH_LINEAGE, LINEAGE)
    sql = "CREATE MATERIALIZED VIEW totals TRIGGER ON UPDATE AS SELECT sum(id) AS total FROM orders"
    airflow.add_sql("lineage_pg", sql, f"conn_id='pg', dialect='postgres', {WITH_LINEAGE}", LINEAGE)

    for kind in ("START", "COMPLETE"):
        found = event(airflow, "m.s.v", kind)
        assert names(found["inputs"] + found["outputs"]) == [
            ("file", str(airflow.lake.path(f"m.s.{it}"))) for it in "tv"
        ]
    [source], [target] = found["inputs"], found["outputs"]
    assert [(field["name"], field["type"]) for field in target["facets"]["schema"]["fields"]] == [("id", "BIGINT")]
    assert (
        source["inputFacets"]["inputStatistics"]["rowCount"],
        target["outputFacets"]["outputStatistics"]["rowCount"],
    ) == (3, 2)
    for output, expected in (
        (target, {"small": False, "known": True}),
        (event(airflow, "m.s.strict", "FAIL")["outputs"][0], {"small": False}),
    ):
        assert {
            it["assertion"]: it["success"] for it in output["facets"]["dataQualityAssertions"]["assertions"]
        } == expected
    found = event(airflow, "totals", "COMPLETE")
    assert names(found["inputs"] + found["outputs"]) == [
        (f"postgres://127.0.0.1:{postgres.port}", f"{pg.name}.public.{name}") for name in ("orders", "totals")
    ]


def test_lag_outcomes_rows_and_faults_reach_statsd_and_the_log_tells_the_story(airflow, metrics):
    def sent(pattern):
        airflow.wait_for(pattern, lambda: any(re.fullmatch(f"airflow.refresh.{pattern}", line) for line in metrics[1]))

    airflow.lake.write("n.s.t", id=[1, 2])
    airflow.add_sql(
        "measured",
        """USE n.s;
        CREATE MATERIALIZED VIEW v TRIGGER ON UPDATE AT MOST EVERY INTERVAL 1 HOUR AS SELECT * FROM t;
        CREATE MATERIALIZED VIEW tip TRIGGER ON UPDATE AS SELECT * FROM v;
        CREATE MATERIALIZED VIEW lost TRIGGER ON UPDATE AS SELECT * FROM nowhere;""",
    )
    for pattern in (
        r"outcome.recomputed.n.s.v:1\|c",
        r"rows_inserted.n.s.v:2\|c",
        r"rows.n.s.v:2\|g",
        r"duration.n.s.v:.*\|ms",
    ):
        sent(pattern)
    sent(r"lag_seconds.n.s.tip:0\|g")
    airflow.lake.write("n.s.t", id=[3])
    for pattern in (r"lag_seconds.n.s.tip:[1-9].*\|g", r"probe_faults.n.s.lost:1\|g", r"outcome.failed.n.s.lost:1\|c"):
        sent(pattern)
    log = json.dumps(airflow.task(airflow.finished("n.s.v")[0], "refresh", "/logs/1"))
    assert all(line in log for line in ("Plan: recompute. Why: first load.", "Rows in: 2 from n.s.t.", "Time: "))


def test_a_miss_and_a_silence_are_told_once_and_so_are_their_ends(airflow):
    airflow.lake.write("a.s.t", id=[1])
    airflow.lake.write("a.s.feed", id=[1])
    airflow.add_sql(
        "alarmed",
        """USE a.s;
        CREATE MATERIALIZED VIEW head AS SELECT * FROM t;
        CREATE MATERIALIZED VIEW tip TBLPROPERTIES ('refresh.target_lag' = '20 seconds') AS SELECT * FROM head;""",
        OWNER,
    )
    airflow.add(
        "fed.py",
        f"""
        from airflow.sdk import DAG, task
        from airflow_refresh_provider import TableUpdate, schedule_on
        schedule = schedule_on("fed", TableUpdate("a.s.feed", expect_change_within=40))
        with DAG("fed", schedule=schedule, max_active_runs=1, is_paused_upon_creation=False, {OWNER}):
            task(lambda: None, task_id="work")()""",
    )
    with Mailbox(airflow) as mailbox:

        def told(name, count):
            airflow.wait_for(f"{count} mails on {name}", lambda: len(mailbox.about(name)) >= count)
            return [mail["Subject"] for mail in mailbox.about(name)]

        airflow.fresh("a.s.tip")
        airflow.pause("a.s.head")
        airflow.lake.write("a.s.t", id=[2])
        told("a.s.tip", 1)
        assert airflow.status("a.s.tip", "behind", "missed its target lag")["needs_attention"]
        told("fed", 1)
        airflow.status("fed", "silent")
        airflow.restart("triggerer")
        airflow.pause("a.s.head", False)
        assert told("a.s.tip", 2) == [
            "[Airflow] a.s.tip missed its target lag",
            "[Airflow] a.s.tip meets its target lag again",
        ]
        airflow.lake.write("a.s.feed", id=[2])
        assert told("fed", 2) == ["[Airflow] fed has silent sources", "[Airflow] fed has new data again"]
    assert "a.s.head upstream has yet to read" in mailbox.about("a.s.tip")[0].get_body().get_content()


@pytest.mark.timeout(600)
def test_a_commit_each_second_keeps_the_tip_within_a_minute_at_two_runs_a_minute(airflow):
    airflow.lake.write("l.s.t", at=[time.time()])
    airflow.add_sql(
        "lagging",
        """USE l.s;
        CREATE MATERIALIZED VIEW head TRIGGER ON UPDATE AS SELECT * FROM t;
        CREATE MATERIALIZED VIEW middle TBLPROPERTIES ('refresh.target_lag' = 'downstream') AS SELECT * FROM head;
        CREATE MATERIALIZED VIEW tip TBLPROPERTIES ('refresh.target_lag' = '1 minute') AS SELECT max(`at`) AS `at` FROM middle;""",
    )
    airflow.fresh("l.s.tip")
    began, minutes, commits, lags = time.time(), 4, [], []
    for second in range(60 * minutes):
        time.sleep(max(began + second - time.time(), 0))
        commits.append(time.time())
        airflow.lake.write("l.s.t", at=commits[-1:])
        [held] = airflow.lake.column("l.s.tip", "at")
        lags.append(time.time() - next((at for at in commits if at > held), time.time()))
    runs = {
        name: sum(moment(run["run_after"]) > began for run in airflow.runs(f"l.s.{name}"))
        for name in ("head", "middle", "tip")
    }
    print(f"Longest lag: {max(lags):.1f} s. Runs in {minutes} minutes: {runs}")
    assert max(lags) > 20, "it ran more often than it had to"
    assert sum(lag < 60 for lag in lags) >= 0.99 * len(lags)
    assert max(runs.values()) <= 2 * minutes
    assert airflow.runs("refresh_health.l.s.tip") == []
