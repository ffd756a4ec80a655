"""The commands and the page."""

import json
import re

import httpx
import pytest
from playwright.sync_api import expect

from tests.support.browser import chromium, sign_in
from tests.support.servers import until
from tests.support.versions import AIRFLOW
from tests.support.warehouse import Warehouse

HOSTILE = "<img src=x onerror=alert(1)>"
DEFINITIONS = f"""
USE o.s;
CREATE MATERIALIZED VIEW cooling TRIGGER ON UPDATE AT MOST EVERY INTERVAL 1 HOUR AS SELECT * FROM orders;
CREATE MATERIALIZED VIEW both_ TRIGGER ON UPDATE TBLPROPERTIES ('refresh.condition' = 'ALL_UPDATED')
  AS SELECT * FROM orders JOIN customers USING (id);
CREATE MATERIALIZED VIEW settling TRIGGER ON UPDATE TBLPROPERTIES ('refresh.wait_after_last_change' = '1h') AS SELECT * FROM orders;
CREATE MATERIALIZED VIEW ticking SCHEDULE CRON '0 0 0 1 1 ?' TBLPROPERTIES ('refresh.only_if_changed' = 'true') AS SELECT * FROM orders;
CREATE MATERIALIZED VIEW quiet TRIGGER ON UPDATE AS SELECT * FROM customers;
CREATE MATERIALIZED VIEW failing TRIGGER ON UPDATE AS SELECT nope FROM customers;
CREATE MATERIALIZED VIEW hopeless TRIGGER ON UPDATE AT MOST EVERY INTERVAL 1 HOUR AS SELECT nope FROM customers;
CREATE MATERIALIZED VIEW daily SCHEDULE EVERY 1 DAY AS SELECT * FROM customers;
CREATE MATERIALIZED VIEW by_hand (id BIGINT COMMENT '{HOSTILE}', note STRING, CONSTRAINT big EXPECT (id > 5))
  AS SELECT id, '{HOSTILE}' FROM customers;
"""
POSTGRES = """
CREATE MATERIALIZED VIEW forbidden TRIGGER ON UPDATE AS SELECT * FROM secret;
CREATE MATERIALIZED VIEW sleeper TRIGGER ON UPDATE AS SELECT n, pg_sleep(n)::text AS slept FROM naps;
CREATE MATERIALIZED VIEW after_sleeper TRIGGER ON UPDATE AS SELECT * FROM sleeper JOIN naps USING (n);
"""
LEGACY = """
from airflow.sdk import DAG, task
from airflow.providers.common.sql.operators.sql import SQLExecuteQueryOperator
from airflow.providers.standard.operators.empty import EmptyOperator
from airflow_refresh_provider import HasNewRowsOperator, TableUpdate, schedule_on

with DAG("legacy", schedule="@once", start_date=__import__("datetime").datetime(2020, 1, 1), is_paused_upon_creation=False):
    sql = "INSERT INTO totals WITH o AS (SELECT * FROM sales.orders) SELECT * FROM o WHERE day = '{{ ds }}'"
    HasNewRowsOperator(task_id="gate", rows=0) >> SQLExecuteQueryOperator(task_id="load", conn_id="ops", sql=sql)

def sync(data_interval_start=None): pass

with DAG("converted", schedule=schedule_on("converted", TableUpdate("o.s.customers")), max_active_runs=1, is_paused_upon_creation=False):
    EmptyOperator(task_id="work") >> task(sync)()
"""


@pytest.fixture(scope="module")
def warehouse(airflow, postgres):
    warehouse = Warehouse(postgres)
    warehouse.sql("CREATE TABLE naps AS SELECT 0 AS n")
    warehouse.track("naps")
    with warehouse.connect(user="postgres") as admin:
        admin.execute("CREATE TABLE secret (id int)")
    airflow.connect("ops", warehouse)
    yield warehouse
    warehouse.close()


@pytest.fixture(scope="module", autouse=True)
def pipelines(airflow, warehouse):
    for name in ("orders", "customers"):
        airflow.lake.write(f"o.s.{name}", id=[1])
    airflow.add("operated/broken.sql", "CREATE MATERIALIZED VIEW broken SCHEDULE NEVER AS SELECT 1")
    airflow.add_sql("operated", DEFINITIONS)
    airflow.add_sql("operated_pg", POSTGRES, "conn_id='ops', dialect='postgres'")
    airflow.add("legacy.py", LEGACY)
    for name in ("cooling", "both_", "settling", "ticking", "quiet", "failing", "hopeless", "daily"):
        airflow.finished(f"o.s.{name}")
    airflow.lake.write("o.s.orders", id=[2])


@pytest.fixture(scope="module")
def command(airflow):
    def run(*arguments, code=0):
        result = airflow.command(*arguments, "--output", "json")
        assert result.returncode == code, result.stderr
        return json.loads(result.stdout) if result.stdout else result.stderr

    return run


@pytest.fixture(scope="module")
def says(airflow):
    """Waits for an answer on the page's data, which is quicker to ask than the command and has the same source."""

    def wait(name, pattern):
        def matches():
            answers.append(
                next((row["why"] for row in airflow.page("api/pipelines").json() if row["name"] == name), "")
            )
            return re.search(pattern, answers[-1])

        answers = []
        try:
            airflow.wait_for(f"{name} to say {pattern}", matches, 60)
        finally:
            print(answers[-1])
        return answers[-1]

    return wait


TIME = r"(\d{4}-\d\d-\d\d )?\d\d:\d\d:\d\d"


@pytest.mark.parametrize(
    ("name", "answer"),
    [
        ("o.s.failing", f"the last run failed; trying again at {TIME} .*nope"),
        ("o.s.cooling", f"^o.s.orders changed at {TIME}; cooling down until {TIME}$"),
        ("o.s.both_", r"waiting for o.s.customers \(ALL_UPDATED\)$"),
        ("o.s.settling", f"waiting for more changes until {TIME}$"),
        ("o.s.ticking", r"waiting for the tick at \d{4}-01-01 00:00:00$"),
        ("o.s.quiet", "^nothing has changed since the last successful run$"),
        ("converted", "^nothing has changed"),
        ("o.s.daily", f"^the next scheduled run is at {TIME}$"),
        ("o.s.by_hand", "runs when you start it"),
        ("forbidden", "^no SELECT on secret. Run: GRANT"),
        ("refresh_error.operated.broken.sql", "broken.sql:1:42: Expected EVERY or CRON"),
    ],
)
def test_why(says, name, answer):
    assert says(name, answer)


def test_a_failure_shows_through_a_cooldown(airflow):
    assert airflow.status("o.s.hopeless", "cooldown", "the last run failed")["needs_attention"]
    assert not airflow.status("o.s.cooling", "cooldown")["needs_attention"]


@pytest.mark.slow
def test_the_commands_agree_with_the_page(airflow, command, says):
    assert airflow.command("why", "cooling").stdout == says("o.s.cooling", "cooling down") + "\n"
    says("converted", "^nothing has changed")
    listed = {row["name"]: row for row in command("list")}
    assert (listed["converted"]["kind"], listed["converted"]["sources"]) == ("dag", ["o.s.customers"])
    assert "legacy" not in listed
    assert "Did you mean 'o.s.cooling'" in command("why", "coolnig", code=1)


@pytest.fixture(scope="module")
def runs_by_hand(command):
    return [command("run", "by_hand"), command("sql", "REFRESH MATERIALIZED VIEW o.s.by_hand")]


@pytest.mark.slow
def test_run_describe_and_history(command, runs_by_hand):
    assert [run["outcome"] for run in runs_by_hand] == ["recomputed", "no_change"]
    described = command("sql", "DESCRIBE TABLE EXTENDED o.s.by_hand")
    assert described["columns"][0] == {"name": "id", "type": "BIGINT", "comment": HOSTILE}
    assert (described["schedule"], described["timeout_seconds"], described["rows"]) == ("MANUAL", 172_800, 1)
    assert (described["last_refresh_type"], described["expectations"][0]["violations"]) == ("no_change", 1)
    history = command("history", "by_hand")
    assert [run["outcome"] for run in history] == ["no_change", "recomputed"]
    assert [(run["method"], run["rows_inserted"], run["rows_deleted"]) for run in history] == [
        ("none", 0, 0),
        ("recompute", 1, 0),
    ]
    assert "nope" in command("run", "failing", code=1)["reason"]
    assert command("sql", "SELECT max(id) AS id FROM o.s.orders;") == [{"id": 2}]


def test_why_upstream_and_running_and_stop_cancels_the_query(airflow, warehouse, command, says):
    def sleepers():
        return warehouse.sql("SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'PgSleep'")[0][0]

    airflow.fresh("sleeper", "after_sleeper")
    warehouse.sql("UPDATE naps SET n = 600")
    until(sleepers, "the query")
    says("sleeper", f"^running since {TIME}$")
    says("after_sleeper", "^waiting for sleeper upstream, which is running$")
    assert len(command("stop", "sleeper")["stopped"]) == 1
    until(lambda: not sleepers(), "the query to end", 20)
    says("sleeper", "was stopped .*waiting for a new change")
    assert warehouse.column("sleeper", "n") == [0]


@pytest.mark.slow
def test_why_paused_and_waiting_for_the_next_parse(airflow, command, says):
    command("pause", "quiet")
    assert says("o.s.quiet", "paused") == "DAG is paused"
    assert "Resume it first" in command("run", "quiet", code=1)
    airflow.parsed("o.s.quiet", again=True)
    airflow.stop("dag-processor")
    try:
        command("resume", "quiet")
        says("o.s.quiet", "^waiting for the next parse")
    finally:
        airflow.start("dag-processor")


@pytest.mark.slow
def test_alter_edits_the_file_or_prints_the_diff(airflow, command):
    file = airflow.dags / "operated/definitions.sql"
    before, statement = file.read_text(), "ALTER MATERIALIZED VIEW o.s.daily ALTER SCHEDULE EVERY 5 HOURS"
    file.chmod(0o444)
    assert "+CREATE MATERIALIZED VIEW daily SCHEDULE EVERY 5 HOURS" in command("sql", statement, code=1)["diff"]
    assert file.read_text() == before
    file.chmod(0o644)
    assert command("sql", statement)["written"]
    assert file.read_text() == before.replace("EVERY 1 DAY", "EVERY 5 HOURS")
    airflow.wait_for("the new schedule", lambda: airflow.api("dags/o.s.daily")["timetable_summary"] == "Every 5 hours")


@pytest.mark.slow
def test_check_connect(airflow, command):
    report = command("check", "dags/operated_pg", "--connect", "--conn-id", "ops", "--dialect", "postgres", code=1)
    assert [error["message"].partition(".")[0] for error in report["errors"]] == ["no SELECT on secret"]
    report = command("check", "dags/operated/definitions.sql", "--connect", code=1)
    assert [(error["line"], "nope" in error["message"]) for error in report["errors"]] == [(9, True), (10, True)]


@pytest.mark.usefixtures("runs_by_hand")
@pytest.mark.slow
def test_advise_and_savings(airflow, command):
    airflow.finished("legacy")
    advised = {row["dag_id"]: row for row in command("advise", "--days", "3650")}
    assert (advised["converted"]["date_templates"], advised["converted"]["suggestion"]) == (
        ["data_interval_start"],
        None,
    )
    advice = advised["legacy"]
    assert (advice["runs"], advice["runs_that_skipped"], advice["date_templates"]) == (1, 1, ["ds"])
    line = "schedule=schedule_on('legacy', TableUpdate(['sales.orders'], conn_id='ops', date_column='day'), run_for_each='day')"
    assert advice["suggestion"] == (line if AIRFLOW >= (3, 3) else None)
    saved = {row["name"]: row for row in command("savings", "--cron", "*/2 * * * * ?", "--days", "1")["pipelines"]}
    assert (saved["o.s.by_hand"]["no_change_runs"], saved["o.s.by_hand"]["rows_spared"]) == (1, 1)
    assert saved["o.s.quiet"]["estimated_runs_avoided"] > 3
    unclaimed = command("savings")
    assert unclaimed["estimated_runs_avoided"] == 0
    assert {row["name"] for row in unclaimed["pipelines"] if row["estimated_against"]} == {"o.s.ticking"}


@pytest.mark.usefixtures("runs_by_hand")
def test_the_routes_need_a_login_a_right_and_the_page_s_own_origin(airflow):
    one = "api/pipelines/o.s.by_hand"
    for path in (
        "",
        "static/page.js",
        "api/pipelines",
        "api/savings",
        one,
        f"{one}/sample",
        f"{one}/columns",
        f"{one}/lineage",
    ):
        assert httpx.get(f"{airflow.url}/refresh/{path}", trust_env=False).status_code == 401
        assert airflow.page(path, user="viewer").status_code == (403 if path.endswith("sample") else 200)
    airflow.finished("sleeper")
    assert airflow.page("api/pipelines/sleeper/sample").json() == {"columns": ["n", "slept"], "rows": [["0", ""]]}
    runs = len(airflow.runs("o.s.by_hand"))
    for action in ("refresh", "full-refresh", "stop", "pause"):
        assert airflow.page(f"{one}/{action}", "POST", user="viewer").status_code == 403
    cookie = {"Cookie": f"_token={airflow.token()}"}
    for headers in ({}, cookie, {**cookie, "X-Requested-With": "x", "Sec-Fetch-Site": "cross-site"}):
        assert httpx.post(f"{airflow.url}/refresh/{one}/refresh", headers=headers, trust_env=False).status_code in (
            401,
            403,
        )
    assert len(airflow.runs("o.s.by_hand")) == runs


@pytest.mark.usefixtures("runs_by_hand")
@pytest.mark.parametrize("user", ["admin", "viewer"])
@pytest.mark.slow
def test_the_page_in_a_browser(airflow, user, tmp_path):
    with chromium() as browser:
        page = browser.new_page(
            color_scheme="dark" if user == "viewer" else "light", viewport={"width": 1400, "height": 1100}
        )
        foreign = []
        page.on(
            "request",
            lambda request: (
                "/refresh/" in request.frame.url
                and not request.url.startswith(airflow.url)
                and foreign.append(request.url)
            ),
        )
        page.goto(airflow.url)
        sign_in(page, user, airflow.passwords[user])
        page.get_by_role("link", name="Refresh", exact=True).click()
        frame = page.frame_locator("iframe")
        expect(frame.get_by_role("link", name="o.s.cooling")).to_be_visible(timeout=30_000)
        expect(frame.get_by_text("Rows spared")).to_be_visible(timeout=30_000)
        page.screenshot(path=tmp_path / "list.png")
        frame.get_by_label("Search").fill("by_hand")
        expect(frame.locator("tbody tr")).to_have_count(1)
        frame.get_by_role("link", name="o.s.by_hand").click()
        expect(frame.locator(".data")).to_contain_text(HOSTILE, timeout=30_000)
        assert (frame.locator("img").count(), frame.locator("html.dark").count(), foreign) == (
            0,
            int(user == "viewer"),
            [],
        )
        button, rows = frame.get_by_role("button", name="Full refresh"), frame.locator(".run-list .good")
        if user == "viewer":
            expect(button).to_be_disabled()
        else:
            finished = rows.count()
            button.click()
            expect(rows).to_have_count(finished + 1, timeout=60_000)
            assert airflow.runs("o.s.by_hand")[-1]["conf"] == {"full": True}
        page.screenshot(path=tmp_path / "pipeline.png")
        frame.locator(".run-list a").first.click()
        page.wait_for_url(re.compile("/dags/o.s.by_hand/runs/manual"))


@pytest.mark.slow
def test_why_without_a_triggerer_with_a_full_one_and_without_a_scheduler(airflow, command):
    def answers():
        return {row["why"].partition(":")[0] for row in command("list")}

    airflow.stop("triggerer")
    try:
        airflow.wait_for("no triggerer", lambda: command("why", "quiet")["why"] == "no triggerer is running")
        airflow.environ["AIRFLOW__TRIGGERER__CAPACITY"] = "2"
        airflow.start("triggerer")
        airflow.wait_for("a full triggerer", lambda: "triggerer is full" in answers())
        assert "would be full" in str(command("check", "dags/operated/definitions.sql", "--connect", code=1)["errors"])
        airflow.stop("scheduler")
        airflow.wait_for("no scheduler", lambda: command("why", "daily")["why"] == "no scheduler is running")
    finally:
        airflow.environ.pop("AIRFLOW__TRIGGERER__CAPACITY", None)
        airflow.stop(*{"triggerer", "scheduler"} & airflow.processes.keys())
        airflow.start("scheduler")
        airflow.start("triggerer")
