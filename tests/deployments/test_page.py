"""The page of a busy deployment, under a path, and with the FAB auth manager's rights on single DAGs."""

import re
from decimal import Decimal

import pytest
from playwright.sync_api import expect

from airflow_refresh_provider.demo.local_airflow import free_port
from tests.support.browser import chromium, sign_in
from tests.support.cluster import Cluster
from tests.support.servers import module

LONG = "p.s." + "a_name_that_goes_on_" * 5 + "end"
HINDI = "बिक्री"
DEFINITIONS = f"""
USE p.s;
CREATE MATERIALIZED VIEW secret TRIGGER ON UPDATE AS SELECT CAST(card AS BIGINT) AS id FROM cards;
CREATE MATERIALIZED VIEW shared TRIGGER ON UPDATE AS SELECT * FROM secret;
CREATE STREAMING TABLE events AS SELECT * FROM STREAM orders;
CREATE MATERIALIZED VIEW `{HINDI}` TRIGGER ON UPDATE AS SELECT * FROM orders;
CREATE MATERIALIZED VIEW {LONG} TRIGGER ON UPDATE AS SELECT * FROM `{HINDI}`;
CREATE MATERIALIZED VIEW busy AS SELECT id FROM orders;
CREATE MATERIALIZED VIEW converted TRIGGER ON UPDATE AS SELECT id FROM orders;
""" + "".join(f"CREATE MATERIALIZED VIEW q.s.v{n:03} AS SELECT * FROM q.s.t{n // 5};" for n in range(120))
PAST_RUNS = """
INSERT INTO dag_run (dag_id, run_id, run_type, state, run_after, start_date, end_date, log_template_id, clear_number, span_status)
SELECT '{}', 'scheduled__' || n, 'scheduled', CASE WHEN n IN (700, 2000) THEN 'failed' ELSE 'success' END, at, at,
    at + (2 + n % 7) * interval '1 second', 1, 0, 'ended'
FROM generate_series({}, 1, -1) AS n, LATERAL (SELECT now() - n * interval '{}' AS at) AS _"""
READS = ("Website", "Plugins", "DAG Runs", "DAG:p.s.shared")

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def airflow(tmp_path_factory, postgres):
    module("airflow.providers.fab")
    url = f"http://127.0.0.1:{(port := free_port())}/data/airflow"
    settings = {
        "core.auth_manager": "airflow.providers.fab.auth_manager.fab_auth_manager.FabAuthManager",
        "core.execution_api_server_url": f"{url}/execution/",
        "api.port": str(port),
        "api.base_url": url,
        "dag_processor.min_file_process_interval": "20",
        "fab.auth_rate_limited": "False",
    }
    with Cluster(tmp_path_factory.mktemp("airflow"), settings, postgres) as cluster:
        cluster.url = cluster._client.base_url = url
        cluster.lake.write("p.s.cards", card=["1"])
        cluster.lake.write("p.s.orders", id=[1], note=["word " * 200], amount=[Decimal("0E-10")])
        cluster.add_sql("pipelines", DEFINITIONS)
        cluster.create_database()
        cluster.cli("dags", "reserialize").check_returncode()
        cluster.database.sql(PAST_RUNS.format("p.s.busy", 2870, "1 minute"))
        cluster.database.sql(PAST_RUNS.format("p.s.converted", 5, "1 day"))
        add_user(cluster, "admin", "Admin")
        cluster.cli("roles", "create", "Narrow").check_returncode()
        cluster.cli("sync-perm", "--include-dags").check_returncode()
        cluster.cli("roles", "add-perms", "Narrow", "-a", "can_read", "-r", *READS).check_returncode()
        add_user(cluster, "viewer", "Narrow")
        cluster.start_all()
        cluster.fresh("p.s.shared", LONG, "p.s.converted")
        cluster.trigger("p.s.events")
        cluster.finished("p.s.events")
        cluster.lake.write("p.s.cards", card=["4111-1111"])
        cluster.status("p.s.shared", "behind", "4111")
        yield cluster


def add_user(airflow, name, role):
    about = ["-u", name, "-f", name, "-l", name, "-e", f"{name}@example.com", "-r", role]
    airflow.cli("users", "create", *about, f"--password={airflow.passwords[name]}").check_returncode()


@pytest.fixture
def page(airflow):
    with chromium() as browser:
        page = browser.new_context(viewport={"width": 900, "height": 900}, timezone_id="America/New_York").new_page()
        errors = []
        page.on("pageerror", lambda error: "/refresh/" in error.stack and errors.append(error))
        page.goto(f"{airflow.url}/refresh/#p.s.events")
        sign_in(page, "admin", airflow.passwords["admin"])
        page.get_by_role("link", name="All pipelines").click()
        expect(page.get_by_role("link", name="p.s.shared")).to_be_visible()
        yield page
        assert errors == []


def test_the_list_keeps_its_status_in_view_its_focus_and_one_time_zone(airflow, page, tmp_path):
    expect(page.locator("tbody tr").first).to_contain_text("p.s.secret")
    assert page.evaluate(
        "[...document.querySelectorAll('html, .scrolls')].every(it => it.scrollWidth <= it.clientWidth)"
    )
    expect(page.get_by_text("Times are in America/New_York.")).to_be_visible()
    shown = re.search(r"holds a change from [\d -]*?(\d\d):", page.locator("tr", has_text="p.s.shared").inner_text())[1]
    assert shown != re.search(r"holds a change from [\d -]*?(\d\d):", airflow.status("p.s.shared", "behind")["why"])[1]
    page.screenshot(path=tmp_path / "list.png")
    link = page.get_by_role("link", name="q.s.v080")
    link.focus()
    scrolled = page.evaluate("scrollY")
    for _ in range(2):
        page.wait_for_event("response", lambda response: "api/pipelines" in response.url)
    expect(link).to_be_focused()
    assert page.evaluate("scrollY") == scrolled > 0
    for search, found in ((HINDI, 2), ("false", 0), ("behind", 1)):
        page.get_by_label("Search").fill(search)
        expect(page.locator("tbody tr")).to_have_count(found)


def test_the_graph_has_every_pipeline_coloured_by_its_state(page, tmp_path):
    page.get_by_role("link", name="Graph").click()
    expect(page.locator("svg .pipeline")).to_have_count(127)
    page.screenshot(path=tmp_path / "graph.png")
    page.get_by_label("Search").fill("shared")
    expect(page.locator("svg .table, svg .bad, svg .waiting")).to_have_text(
        [re.compile(it) for it in ("secret", "shared", "cards")]
    )


def test_two_failures_in_48_busy_hours_are_found_and_opened_and_the_way_back_is_kept(airflow, page, tmp_path):
    page.goto(f"{airflow.url}/plugin/refresh")
    frame = page.frame_locator("iframe")
    frame.get_by_label("Search").fill("busy")
    frame.get_by_role("link", name="p.s.busy").click()
    rows = frame.locator(".run-list tbody tr")
    expect(rows).to_have_count(20)
    newest = rows.first.inner_text()
    frame.get_by_role("button", name="Older").click()
    expect(rows.first).not_to_have_text(newest, use_inner_text=True)
    frame.get_by_label("Outcome").select_option("failed")
    expect(rows).to_have_count(2)
    page.screenshot(path=tmp_path / "busy.png")
    frame.locator("svg.runs rect.bad").first.click()
    page.wait_for_url(f"{airflow.url}/dags/p.s.busy/runs/scheduled__700")
    for come_back in (page.go_back, page.reload):
        come_back()
        expect(rows).to_have_count(2)
        assert re.fullmatch(rf"{airflow.url}/plugin/refresh.*#p.s.busy\?outcome=failed", page.url)
    page.evaluate("history.back()")
    expect(frame.get_by_label("Search")).to_have_value("busy")


def test_double_clicks_start_one_run_or_none_and_cells_can_be_read(airflow, page, tmp_path):
    page.goto(f"{airflow.url}/refresh/#p.s.events")
    expect(page.locator("table.sample td").last).to_have_text("0")
    assert page.locator("table.sample td").nth(1).bounding_box()["width"] < 300
    page.get_by_role("button", name="Full refresh").dblclick()
    expect(page.get_by_role("dialog")).to_contain_text("drops its 1 rows")
    page.screenshot(path=tmp_path / "dialog.png")
    page.get_by_role("button", name="Cancel").click()
    page.get_by_role("button", name="Refresh", exact=True).dblclick()
    expect(page.locator(".run-list").get_by_text("no change")).to_be_visible()
    assert [run["conf"] for run in airflow.runs("p.s.events")] == [{}, {}]


def test_signing_out_elsewhere_clears_the_page(airflow, page):
    page.context.new_page().goto(f"{airflow.url}/api/v2/auth/logout")
    page.bring_to_front()
    expect(page.locator("input[name=password]")).to_be_visible()
    expect(page.get_by_text("p.s.shared")).to_have_count(0)


def test_a_user_with_rights_on_one_dag_learns_nothing_of_the_others(airflow):
    one = "api/pipelines/p.s.shared"
    for path in ("api/pipelines", "api/graph", "api/runs", "api/savings", one, f"{one}/lineage"):
        seen = airflow.page(path, user="viewer").raise_for_status().text
        assert ("p.s.shared" in seen, "4111-" in seen, "p.s.busy" in seen, "p.s.cards" in seen) == (
            True,
            False,
            False,
            False,
        )
    assert "which you may not see, holds a change" in airflow.page(one, user="viewer").json()["why"]
    for path in ("api/pipelines/p.s.secret", "api/runs?pipeline=p.s.secret", f"{one}/sample"):
        assert airflow.page(path, user="viewer").status_code == 403
    assert airflow.page(f"{one}/refresh", "POST", user="viewer").status_code == 403


def test_savings_are_against_a_dag_s_own_former_schedule(airflow):
    saved = {row["name"]: row for row in airflow.page("api/savings").json()["pipelines"]}
    claims = [
        (saved[name]["estimated_runs_avoided"], saved[name]["estimated_against"])
        for name in ("p.s.converted", "p.s.shared")
    ]
    assert claims == [(0, "its former runs, about every 1 day"), (0, None)]
