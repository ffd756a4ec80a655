"""Published views under the real commands, a loader, kills and a pooler."""

import asyncio
import json
import os
import shutil
import subprocess
from dataclasses import replace
from types import SimpleNamespace

import pytest
from deltalake import CommitProperties

from airflow_refresh_provider import table_asset
from airflow_refresh_provider.builders.scheduling import pipeline_watch_spec
from airflow_refresh_provider.model.source import Source
from airflow_refresh_provider.runtime import local_watchers
from airflow_refresh_provider.runtime.definition_folder import Blueprint
from airflow_refresh_provider.runtime.deployment import AirflowDeployment
from airflow_refresh_provider.status import targets
from airflow_refresh_provider.watching.readings import Watched
from tests.refresh.test_races import QUERY, storm
from tests.support.dag_folder import dags_of
from tests.support.definitions import pipeline_of
from tests.support.servers import PgBouncer
from tests.support.versions import REFRESH_COMMAND

pytestmark = pytest.mark.slow
VIEW = "CREATE FOREIGN CATALOG bi USING CONNECTION pg; CREATE MATERIALIZED VIEW bi.sales.{} AS SELECT * FROM t"


@pytest.fixture
def command(lake, pg, tmp_path):
    def run(*arguments, sql=None):
        if sql:
            (tmp_path / "a.sql").write_text(sql)
        environ = {"AIRFLOW__REFRESH__LAKEHOUSE": str(lake.root), "AIRFLOW_CONN_PG": pg.server.url(pg.name)}
        full = [*REFRESH_COMMAND, *arguments]
        return subprocess.run(full, cwd=tmp_path, env=os.environ | environ, capture_output=True, text=True, check=False)

    return run


@pytest.fixture
def plan(command):
    def actions(sql, *options):
        planned = json.loads(command("plan", ".", "-o", "json", *options, sql=sql).stdout)
        return {row["name"]: row["action"] for row in planned}

    return actions


def test_a_rename_from_its_plan_to_the_drop(lake, pg, command, plan):
    lake.write("t", id=[1])
    assert command("apply", ".", sql=VIEW.format("old")).returncode == 0
    assert plan(VIEW.format("old").replace(" bi", " other")) == {"other.sales.old": "rebuild"}
    below = "CREATE MATERIALIZED VIEW w AS SELECT * FROM sales.old"
    assert plan(below, "--conn-id", "pg", "--dialect", "postgres") == {"w": "create"}
    assert plan(VIEW.format("`New`")) == {"bi.sales.New": "create", "bi.sales.old": "orphan"}
    assert "can't leave its database" in command("rename", "bi.sales.old", "main.default.new").stderr
    assert command("rename", "bi.sales.old", "`New`").returncode == 0
    assert plan(VIEW.format("`New`")) == {"bi.sales.New": "keep"}
    assert command("rename", "new", "last").returncode == 0
    assert pg.rows("sales.last") == [(1,)]
    assert command("drop", "sales.last", "--conn-id", "pg", "--yes").returncode == 0
    assert pg.sql("SELECT 1 FROM pg_tables WHERE schemaname = 'sales'") == []
    assert [it for it in (lake.root / "_refresh_private").rglob("*") if it.is_file()] == []


def test_a_delta_table_and_a_published_view_of_one_name_are_told_apart(lake, pg, command, plan):
    published, in_delta = VIEW.format("v"), VIEW.format("v").partition(";")[2]
    lake.connect(pg=pg.environment.connection).write("t", id=[1])
    lake.refresh(published)
    lake.refresh(in_delta)
    assert plan(published.replace("*", "typo")) == {"bi.sales.v": "break", "delta:bi.sales.v": "orphan"}
    assert plan(in_delta) == {"bi.sales.v": "keep", "pg:bi.sales.v": "orphan"}
    assert "could be delta:bi.sales.v or pg:bi.sales.v" in command("drop", "bi.sales.v", "--yes").stderr
    assert command("drop", "pg:bi.sales.v", "--yes").returncode == 0
    assert (pg.sql("SELECT to_regclass('sales.v')"), lake.rows("bi.sales.v")) == ([(None,)], [(1,)])
    shutil.rmtree(lake.path("bi.sales.v") / "_delta_log")
    lake.write("bi.sales.v", by_hand=[2])
    assert "No table that a pipeline made" in command("drop", "delta:bi.sales.v", "--yes").stderr
    assert lake.rows("bi.sales.v") == [(2,)]


def test_its_task_writes_the_asset_of_the_table(tmp_path):
    [task] = dags_of(tmp_path, "load_dags('sql')", a=VIEW.format("daily"))["bi.sales.daily"].tasks
    assert task.outlets == [table_asset("sales.daily", conn_id="pg")]
    with pytest.warns(UserWarning, match=r"Write table_asset\('sales.daily', conn_id='pg'\)"):
        table_asset("bi.sales.daily")


def test_a_reader_on_its_connection_finds_its_watcher(monkeypatch):
    pipeline = pipeline_of(VIEW.format("daily TRIGGER ON UPDATE").replace("sales", "public"))
    spec = pipeline_watch_spec(Blueprint(pipeline, [], None, {}, {}), None, "")
    state = SimpleNamespace(spec=spec)
    monkeypatch.setattr(local_watchers, "dag_ids", lambda: [spec.dag_id])

    async def load_state(dag_id):
        return state if dag_id == spec.dag_id else None

    def writer_of(name, conn_id):
        deployment = SimpleNamespace(load_state=load_state)
        return asyncio.run(AirflowDeployment.load_writer(deployment, Watched(Source("table", name), conn_id)))

    assert [writer_of("public.daily", "pg"), writer_of("daily", "pg"), writer_of("daily", "other")] == [
        state,
        state,
        None,
    ]


def test_a_table_that_is_gone_from_another_database_is_missed(pg, monkeypatch):
    pg.sql("CREATE TABLE here ()")
    monkeypatch.setenv("AIRFLOW_CONN_ELSEWHERE", pg.server.url(pg.name).rpartition("/")[0] + "/postgres")
    monkeypatch.setattr(targets, "_PATIENCE", 60)
    here, gone = (f"x-refresh://elsewhere/{pg.name}.public.{name}" for name in ("here", "gone"))
    assert targets.missing_targets({here: 0, gone: 0}) == {gone}


def test_refreshes_race_and_are_killed_behind_a_pooler(lake, pg, tmp_path):
    def rows_written():
        is_built = pg.sql("SELECT to_regclass('s')") != [(None,)]
        return (
            pg.sql("SELECT (checkpoint::json ->> 'rows_ever_written')::int FROM _airflow_refresh")[0][0]
            if is_built
            else 0
        )

    lake.write("t", id=[0])
    patient = {"commit_properties": CommitProperties(max_commit_retries=1000)}
    header = "CREATE FOREIGN CATALOG bi USING CONNECTION pg; CREATE MATERIALIZED VIEW"
    sql = f"{header} bi.public.s REFRESH POLICY INCREMENTAL STRICT AS {QUERY}"
    with PgBouncer(pg.server) as pooler:
        lake.connect(pg=replace(pg.environment.connection, port=pooler.admit(pg.name)))
        storm(
            tmp_path,
            lake.environment,
            "databricks",
            lambda ids, _: lake.write("t", options=patient, id=ids),
            lambda: rows_written() // 2,
            sql,
        )
        lake.write("t", id=[-7])
        assert lake.refresh(sql).method == "incremental"
    lake.refresh(f"{header} whole AS {QUERY}")
    assert pg.rows("s") == lake.rows("whole")
