"""Lakehouse views whose tables are in PostgreSQL."""

import os
import shutil
from contextlib import closing
from dataclasses import replace

import pytest

from airflow_refresh_provider.assets import source_uri
from airflow_refresh_provider.cli.orphans import find_orphans
from airflow_refresh_provider.engines.cancellation import Cancellation
from airflow_refresh_provider.engines.postgres.receiver import Receiver
from airflow_refresh_provider.engines.publishing.home import Home
from airflow_refresh_provider.engines.registry import open_engine, open_keeper
from airflow_refresh_provider.errors import BrokenExpectation, InvalidValue, QueryError
from airflow_refresh_provider.operators.lineage import Findings, operator_lineage
from airflow_refresh_provider.preview.explanation import explain
from airflow_refresh_provider.preview.forecast import forecast
from airflow_refresh_provider.refresh.reading import peek
from airflow_refresh_provider.refresh.run import refresh
from tests.support.definitions import pipeline_of, project_of
from tests.support.lake import Lake
from tests.support.warehouse import Warehouse

CATALOG = "CREATE FOREIGN CATALOG bi USING CONNECTION pg;"
TOTALS = "SELECT city, sum(n) AS total FROM t GROUP BY city"


def view(query=TOTALS, name="bi.public.v", header=""):
    return f"{CATALOG} CREATE MATERIALIZED VIEW {name} {header} AS {query};"


INCREMENTAL = view(header="REFRESH POLICY INCREMENTAL")


@pytest.fixture
def lake(lake, pg):
    lake.write("t", city=["A", "A", "B"], n=[1, 2, 5])
    return lake.connect(pg=pg.environment.connection)


@pytest.fixture(params=["worker", pytest.param("spark", marks=[pytest.mark.slow, pytest.mark.spark])])
def either(request, lake):
    return (
        lake.on(request.getfixturevalue(os.environ.get("SPARK_SERVER", "sail"))) if request.param == "spark" else lake
    )


def commits_in(lake):
    """The commits that have files in the lakehouse, by their view's name."""
    root = lake.root / "_refresh_private/_published"
    files = (it.relative_to(root).parts for it in root.rglob("[0-9]*"))
    return {(".".join(parts[:3]), parts[-1].partition(".")[0]) for parts in files}


def before_the_commit(monkeypatch, act):
    commit = Receiver.commit

    def once(*arguments, **options):
        monkeypatch.setattr(Receiver, "commit", commit)
        act()
        return commit(*arguments, **options)

    monkeypatch.setattr(Receiver, "commit", once)


def test_only_the_difference_is_written_and_the_caches_stay_in_the_lakehouse(either, pg):
    lake = either
    assert lake.refresh(INCREMENTAL).rows_written == 2
    assert lake.refresh(INCREMENTAL).method == "none"
    untouched = pg.sql("SELECT xmin::text, ctid FROM v WHERE city = 'B'")
    lake.table("t").delete("n = 1")
    lake.write("t", city=["C"], n=[7])
    outcome = lake.refresh(INCREMENTAL)
    assert (outcome.method, outcome.rows_inserted, outcome.rows_deleted, outcome.warnings) == ("incremental", 2, 1, [])
    assert pg.rows("v") == [("A", 2), ("B", 5), ("C", 7)]
    assert lake.refresh(view(f"{TOTALS} HAVING true")).result == "no_change"
    assert pg.sql("SELECT xmin::text, ctid FROM v WHERE city = 'B'") == untouched
    assert pg.column("pg_tables WHERE schemaname = 'public'", "tablename") == ["_airflow_refresh", "v"]
    assert len(commits_in(lake)) == 1
    assert sorted(os.listdir(lake.root)) == ["_refresh_private", "main"]


def test_new_rows_are_appended_and_an_aggregate_judges_the_whole_table(either, pg):
    header = "(CONSTRAINT small EXPECT (sum(n) < 20) ON VIOLATION FAIL UPDATE) REFRESH POLICY INCREMENTAL"
    lake, sql = either, view("SELECT * FROM t", header=header)
    lake.refresh(sql)
    lake.write("t", city=["C"], n=[7])
    assert lake.refresh(sql).method == "incremental"
    lake.write("t", city=["D"], n=[6])
    with pytest.raises(BrokenExpectation, match="would have 5 rows"):
        lake.refresh(sql)
    assert pg.column("v", "n") == [1, 2, 5, 7]
    lake.table("t").delete("n = 2")
    assert lake.refresh(sql).method == "incremental"
    assert pg.column("v", "n") == [1, 5, 6, 7]


def test_a_view_that_is_always_recomputed_sends_only_its_difference(either, pg, monkeypatch):
    lake, sql, sent, commit = either, view("SELECT * FROM t", header="REFRESH POLICY FULL"), [], Receiver.commit

    def noted(receiver, delivery, *arguments, **options):
        sent.append(delivery and delivery.write.rows)
        return commit(receiver, delivery, *arguments, **options)

    monkeypatch.setattr(Receiver, "commit", noted)
    for n in (7, 8, 9):
        lake.write("t", city=["C"], n=[n])
        lake.refresh(sql)
    lake.table("t").update({"n": "n"})
    assert lake.refresh(sql).result == "no_change"
    pg.sql("BEGIN; DELETE FROM v WHERE n = 1; UPDATE _airflow_refresh SET edited = false; COMMIT")
    lake.table("t").update({"n": "3"}, predicate="n = 1")
    lake.refresh(sql)
    assert (sent, pg.column("v", "n")) == ([4, 5, 1, None, 1, 6], [2, 3, 5, 7, 8, 9])


def test_files_are_published(lake, pg, tmp_path):
    (folder := tmp_path / "in").mkdir()
    (folder / "a.csv").write_text("id\n1\n")
    sql = view(f"SELECT id FROM read_files('{folder}', format => 'csv')")
    lake.refresh(sql)
    assert pg.rows("v") == [(1,)]
    (folder / "a.csv").unlink()
    lake.refresh(sql)
    assert pg.rows("v") == []


def test_what_users_attach_survives_and_no_reader_is_waited_for(lake, pg):
    lake.refresh(INCREMENTAL)
    pg.sql("""
        ALTER TABLE v ADD PRIMARY KEY (city), ENABLE ROW LEVEL SECURITY; CREATE POLICY open ON v USING (true);
        GRANT SELECT ON v TO PUBLIC; CREATE VIEW above AS SELECT city, total FROM v;
        CREATE TABLE notes (city text REFERENCES v ON DELETE CASCADE); INSERT INTO notes VALUES ('A')""")
    attached = "SELECT c.oid, relacl::text, relhasindex, polname FROM pg_class AS c JOIN pg_policy ON polrelid = c.oid"
    before = pg.sql(attached)
    with pg.connect() as reader:
        reader.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; TABLE v")
        lake.write("t", city=["A"], n=[10])
        lake.refresh(INCREMENTAL, cancellation=Cancellation(20))
        lake.write("t", city=["A"], n=[10])
        lake.refresh(INCREMENTAL, full=True, cancellation=Cancellation(20))
        assert sorted(reader.execute("TABLE v")) == [("A", 3), ("B", 5)]
    lake.refresh(view("SELECT city, sum(n) AS total, max(n) AS most FROM t GROUP BY city"))
    assert (pg.sql(attached), pg.rows("above"), pg.rows("notes")) == (before, [("A", 23), ("B", 5)], [("A",)])


def test_another_s_table_is_left_alone_unless_it_is_adopted(lake, pg):
    pg.sql("CREATE TABLE v AS SELECT 'X' AS city, 1::bigint AS total")
    with pytest.raises(InvalidValue, match="was not created by this provider"):
        lake.refresh(view())
    with open_keeper(lake.environment) as keeper:
        keeper.drop(pipeline_of(view()).target)
    assert pg.rows("v") == [("X", 1)]
    lake.refresh(view(header="TBLPROPERTIES ('refresh.adopt' = 'true')"))
    assert pg.rows("v") == [("A", 3), ("B", 5)]


def test_an_edit_by_hand_is_put_right_even_if_it_comes_during_a_refresh(lake, pg, monkeypatch):
    lake.refresh(INCREMENTAL)
    pg.sql("DELETE FROM v WHERE city = 'B'")
    assert lake.refresh(INCREMENTAL).reason == "someone else changed the target"
    lake.write("t", city=["C"], n=[7])
    before_the_commit(monkeypatch, lambda: pg.sql("UPDATE v SET total = 0"))
    assert lake.refresh(INCREMENTAL).reason == "someone else changed the target"
    assert pg.rows("v") == [("A", 3), ("B", 5), ("C", 7)]


def test_of_two_refreshes_at_once_only_one_commits(lake, pg, monkeypatch):
    for total in (3, 4):
        before_the_commit(monkeypatch, lambda: lake.refresh(INCREMENTAL))
        assert lake.refresh(INCREMENTAL).method == "none"
        assert pg.rows("v") == [("A", total), ("B", 5)]
        lake.write("t", city=["A"], n=[1])
    assert lake.refresh(INCREMENTAL).method == "incremental"


def test_a_refresh_that_fails_in_postgres_leaves_the_caches_as_they_were(lake, pg, monkeypatch):
    lake.refresh(INCREMENTAL)
    pg.sql("ALTER TABLE v ADD CONSTRAINT small CHECK (total < 10)")
    lake.write("t", city=["A"], n=[10])
    with monkeypatch.context() as killed:
        killed.setattr(Home, "discard", lambda *_: None)
        with pytest.raises(QueryError, match="small"):
            lake.refresh(INCREMENTAL)
    assert (pg.rows("v"), len(commits_in(lake))) == ([("A", 3), ("B", 5)], 2)
    pg.sql("ALTER TABLE v DROP CONSTRAINT small")
    assert lake.refresh(INCREMENTAL).method == "incremental"
    assert (pg.rows("v"), len(commits_in(lake))) == ([("A", 13), ("B", 5)], 1)


def test_lost_caches_and_a_renamed_catalog_cost_one_recompute(lake, pg):
    lake.refresh(INCREMENTAL)
    shutil.rmtree(lake.root / "_refresh_private")
    assert "its caches are gone" in lake.refresh(INCREMENTAL).reason
    renamed = INCREMENTAL.replace(" bi", " other")
    assert lake.refresh(renamed).result == "no_change"
    assert [name for name, _ in commits_in(lake)] == ["other.public.v"]
    lake.write("t", city=["A"], n=[1])
    assert lake.refresh(renamed).method == "incremental"
    assert pg.rows("v") == [("A", 4), ("B", 5)]


def test_another_lakehouse_s_table_is_left_alone_unless_that_has_moved_here(lake, pg, tmp_path):
    lake.refresh(view())
    laptop = Lake(tmp_path / "laptop").connect(pg=pg.environment.connection)
    laptop.write("t", city=["Test"], n=[0])
    with pytest.raises(InvalidValue, match="published from another lakehouse"):
        laptop.refresh(view())
    assert (pg.rows("v"), os.listdir(laptop.root)) == ([("A", 3), ("B", 5)], ["main"])
    moved = Lake(lake.root.rename(tmp_path / "moved")).connect(pg=pg.environment.connection)
    assert moved.refresh(view()).result == "no_change"
    laptop.refresh(view(header="TBLPROPERTIES ('refresh.adopt' = 'true')"))
    laptop.refresh(view())
    assert pg.rows("v") == [("Test", 0)]


@pytest.mark.slow
def test_the_table_that_an_edited_catalog_leaves_behind_is_an_orphan(lake, pg):
    def orphans(sql):
        with open_keeper(lake.environment) as keeper:
            return list(find_orphans(project_of(sql), keeper, None))

    with closing(Warehouse(pg.server)) as new:
        lake.connect(pooled=pg.environment.connection, new=new.environment.connection).refresh(view())
        pooled, moved = (view().replace("CONNECTION pg", f"CONNECTION {it}") for it in ("pooled", "new"))
        assert (orphans(pooled), lake.refresh(pooled).warnings) == ([], [])
        next((lake.root / "_refresh_private").rglob("[0-9]*.json")).unlink()
        assert lake.refresh(view()).warnings == []
        for sql in (moved, view(), moved):
            [warning] = lake.refresh(sql).warnings
        [orphan] = orphans(moved)
        assert f"`airflow refresh drop {orphan.name}`" in warning
        with open_keeper(lake.environment) as keeper:
            keeper.drop(orphan)
        assert (pg.sql("SELECT to_regclass('v')"), new.rows("v")) == ([(None,)], [("A", 3), ("B", 5)])
        assert (orphans(moved), lake.refresh(moved).method) == ([], "none")


def test_a_pipeline_moves_from_postgres_to_the_lakehouse_and_leaves_nothing_there(lake, pg):
    pg.sql("CREATE TABLE t AS SELECT 'Z' AS city, 1 AS n")
    pg.track("t")
    pg.refresh(f"CREATE MATERIALIZED VIEW v REFRESH POLICY INCREMENTAL AS {TOTALS}")
    left = "SELECT count(*) FROM pg_tables WHERE tablename ~ '_state_' UNION ALL SELECT count(*) FROM airflow_refresh.consumers"
    assert pg.sql(left) == [(1,), (1,)]
    lake.refresh(view())
    assert (pg.rows("v"), pg.sql(left)) == ([("A", 3), ("B", 5)], [(0,), (0,)])


def test_pipelines_below_it_are_planned_and_follow_its_changes(lake, pg):
    top = view("SELECT city, sum(n) AS total, named_struct('n', count(*)) AS more FROM t GROUP BY city")
    policy = "REFRESH POLICY INCREMENTAL"
    project = project_of(top, view("SELECT total, upper(more) AS more FROM bi.public.v", "below", policy))
    engine, in_postgres = open_engine(lake.environment), f"CREATE MATERIALIZED VIEW w {policy} AS SELECT total FROM v"
    assert project.parents["main.default.below"] == {"bi.public.v": "bi.public.v"}
    assert [(it.action, it.untried) for it in forecast(project, engine, 60).values()] == [("create", None)] * 2
    assert (pg.sql("SELECT 1 FROM pg_tables WHERE schemaname = 'public'"), os.listdir(lake.root)) == ([], ["main"])
    for method in ("recompute", "incremental"):
        lake.write("t", city=["A"], n=[1])
        *_, below = (refresh(it, engine) for it in project.pipelines.values())
        assert (below.method, pg.refresh(in_postgres).method) == (method, method)
    assert (lake.rows("below"), pg.rows("w")) == ([(5, '{"N": 1}'), (5, '{"N": 4}')], [(5,), (5,)])
    assert [(it.action, it.method) for it in forecast(project, engine, 60).values()] == [("keep", "none")] * 2


def test_a_temporary_view_may_have_its_name_in_the_catalog(lake, pg):
    helper = (
        "USE CATALOG bi; USE SCHEMA public; CREATE TEMPORARY VIEW large AS SELECT * FROM main.default.t WHERE n > 2;"
    )
    lake.refresh(helper + view("SELECT * FROM large", "v"))
    assert pg.rows("v") == [("B", 5)]


def test_it_is_explained_and_shown(lake):
    pipeline = pipeline_of(INCREMENTAL)
    lake.refresh(INCREMENTAL)
    lake.write("t", city=["A"], n=[1])
    assert explain(pipeline, open_engine(lake.environment), Cancellation())["next_refresh"]["method"] == "incremental"
    sample = peek(lake.environment, pipeline.target, limit=5, cancellation=Cancellation())
    assert (sample.fields, sorted(sample.rows)) == ([("city", "text"), ("total", "bigint")], [("A", 3), ("B", 5)])


@pytest.mark.slow
def test_lineage_knows_it_as_a_table_of_its_database(pg, monkeypatch):
    pipeline = pipeline_of(view())
    assert source_uri(pipeline.target, None) == "x-refresh://pg/public.v"
    monkeypatch.setenv("AIRFLOW_CONN_PG", pg.server.url(pg.name))
    [output] = operator_lineage(pipeline, None, Findings()).outputs
    assert (output.namespace.partition(":")[0], output.name) == ("postgres", f"{pg.name}.public.v")


def test_its_caches_and_claims_move_and_go_with_it(lake, pg):
    pg.sql("CREATE TABLE t AS SELECT 'Z' AS city, 1 AS n")
    pg.track("t")
    old = INCREMENTAL.replace("FROM t", "FROM bi.public.t")
    new = old.replace("bi.public.v", "bi.`Sales`.`Totals`")
    lake.refresh(old)
    with open_keeper(lake.environment) as keeper:
        keeper.rename(pipeline_of(old).target, target := pipeline_of(new).target)
        assert keeper.targets([]) == [target]
        pg.sql("UPDATE t SET n = 2")
        assert lake.refresh(new).method == "incremental"
        assert (pg.rows('"Sales"."Totals"'), len(pg.rows("airflow_refresh.consumers"))) == ([("Z", 2)], 1)
        keeper.drop(target)
        assert (keeper.targets([]), commits_in(lake), pg.rows("airflow_refresh.consumers")) == ([], set(), [])
    assert pg.sql("SELECT 1 FROM pg_tables WHERE schemaname = 'Sales'") == []


def test_a_catalog_may_name_another_database(lake, pg):
    sql = view().replace("CONNECTION pg", f"CONNECTION pg OPTIONS (database '{pg.name}')")
    lake.connect(pg=replace(pg.environment.connection, schema="postgres")).refresh(sql)
    assert pg.rows("v") == [("A", 3), ("B", 5)]


def test_any_other_system_is_refused_by_name(lake, pg):
    lake.connect(pg=replace(pg.environment.connection, conn_type="sqlite"))
    with pytest.raises(InvalidValue, match="'pg' is a 'sqlite' connection, and only a 'postgres' one"):
        lake.refresh(view())
    assert os.listdir(lake.root) == ["main"]


@pytest.mark.parametrize(
    ("sql", "error"),
    [
        ("CREATE STREAMING TABLE bi.public.s AS SELECT * FROM STREAM t", "bi.public.s is a streaming table, and only"),
        ("CREATE VIEW bi.public.s AS SELECT 1", "bi.public.s is a plain view, and only"),
        (view().replace("MATERIALIZED", "PRIVATE MATERIALIZED"), "readers may see. Remove PRIVATE"),
        (view().replace("MATERIALIZED VIEW", "TEMPORARY LIVE TABLE"), "readers may see. Remove TEMPORARY"),
        (view() + view().replace(" bi", " twin"), "is the same table as"),
        (view("SELECT * FROM bi.public.v"), "Dependency cycle"),
    ],
)
def test_what_can_t_be_published_is_refused_on_loading(sql, error):
    [found] = project_of(CATALOG + sql).errors
    assert error in found.message
