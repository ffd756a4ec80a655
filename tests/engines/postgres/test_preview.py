"""A preview finds what a refresh would, and leaves no trace."""

import subprocess
from contextlib import closing, contextmanager
from dataclasses import replace

import pytest

from airflow_refresh_provider.engines.cancellation import Cancellation
from airflow_refresh_provider.engines.exports.needs import Need
from airflow_refresh_provider.engines.exports.protocols import Request
from airflow_refresh_provider.engines.postgres.export import PostgresExporter
from airflow_refresh_provider.engines.protocols import Obstacle, Since
from airflow_refresh_provider.engines.registry import open_engine
from airflow_refresh_provider.errors import RefreshError, SourceMissing
from airflow_refresh_provider.preview.explanation import explain
from airflow_refresh_provider.preview.forecast import forecast
from airflow_refresh_provider.preview.planned import previewing
from airflow_refresh_provider.preview.rehearsal import rehearse
from airflow_refresh_provider.refresh.survey import survey
from tests.support.definitions import pipeline_of, project_of
from tests.support.servers import Postgres, program
from tests.support.warehouse import Warehouse

STREAM = "CREATE STREAMING TABLE s AS SELECT * FROM STREAM t"
CHAINED = "CREATE STREAMING TABLE chained AS SELECT * FROM STREAM s"
STRICT = (
    "CREATE MATERIALIZED VIEW v REFRESH POLICY INCREMENTAL STRICT AS SELECT id % 2 AS odd, max(id) FROM t GROUP BY 1"
)
HISTORY = """CREATE STREAMING TABLE h FLOW AUTO CDC FROM SNAPSHOT (SELECT * FROM t) WITH VERSION (SELECT max(id) FROM t)
    KEYS (id) STORED AS SCD TYPE 2"""
ALL = [STREAM, CHAINED, STRICT, HISTORY]
FOREIGN = (
    "CREATE FOREIGN CATALOG shop USING CONNECTION pg; CREATE STREAMING TABLE f AS SELECT * FROM STREAM shop.public.t"
)


@pytest.fixture
def pg(pg):
    pg.sql("CREATE TABLE t AS SELECT generate_series(1, 2) AS id")
    pg.track("t")
    return pg


@pytest.fixture
def built(pg):
    for sql in ALL:
        pg.refresh(sql)
    return pg


def plan(environment, *definitions):
    return forecast(project_of(*definitions, dialect="postgres"), open_engine(environment), 10)


def dump(pg):
    lines = subprocess.check_output([program("pg_dump"), pg.server.url(pg.name)], text=True).splitlines()
    return [line for line in lines if not line.startswith("\\")]


def onlooker(pg, kind):
    """Return the environment of a role that may read only the sources and the checkpoints, or that can't write."""
    role = pg.name if kind == "read-only" else f"{pg.name}_ci"
    with pg.connect(user="postgres") as admin:
        if role != pg.name:
            admin.execute(f"CREATE ROLE {role} LOGIN")
            for table in pg.column("pg_tables WHERE tablename IN ('t', 's', 'v', '_airflow_refresh')", "tablename"):
                admin.execute(f"GRANT SELECT ON {table} TO {role}")
        if "read-only" in kind:
            admin.execute(f"ALTER ROLE {role} SET default_transaction_read_only = on")
    if pg.server.pooler:
        pg.server.pooler.tell("RECONNECT")
    return replace(pg.environment, connection=pg.server.connection(pg.name, role))


@pytest.mark.parametrize(
    "change",
    [
        "SELECT",
        "INSERT INTO t VALUES (3)",
        "UPDATE t SET id = 5 WHERE id = 1",
        "TRUNCATE t; INSERT INTO t VALUES (7)",
        "ALTER TABLE t ADD x int; INSERT INTO t VALUES (3)",
        "DELETE FROM airflow_refresh.consumers WHERE target ~ '\"(s|v)\"'; INSERT INTO t VALUES (3)",
    ],
)
def test_it_foretells_what_each_refresh_does(built, change):
    built.sql(change)
    for sql in ALL:
        [found] = plan(built.environment, sql).values()
        if found.action == "break":
            with pytest.raises(RefreshError) as error:
                built.refresh(sql)
            assert found.why == str(error.value)
        else:
            assert (found.method, found.untried) == (built.refresh(sql).method, None)


def test_it_leaves_nothing_behind(pg):
    pg.refresh(STREAM)
    pg.sql("GRANT SELECT ON airflow_refresh.all_captured TO PUBLIC")
    elsewhere = [
        "CREATE MATERIALIZED VIEW mart.a AS SELECT * FROM chained",
        "CREATE STREAMING TABLE mart.b AS SELECT * FROM STREAM mart.a",
    ]
    before = dump(pg)
    found = plan(pg.environment, *ALL, *elsewhere)
    assert sorted(it.action for it in found.values()) == ["create"] * 5 + ["keep"]
    assert dump(pg) == before


def test_a_target_is_taken_for_tracked_only_if_the_refresh_could_track_it(pg):
    pg.refresh(STREAM)
    assert plan(pg.environment, CHAINED)["chained"].action == "create"
    with pg.connect(user="postgres") as admin:
        admin.execute(f"ALTER TABLE s OWNER TO postgres; GRANT SELECT ON s TO {pg.name}")
    with pytest.raises(RefreshError, match="is not tracked") as error:
        pg.refresh(CHAINED)
    assert plan(pg.environment, CHAINED)["chained"][:2] == ("break", str(error.value))


def test_a_missing_source_is_an_error_once_it_is_asked_for(pg):
    pipeline = pipeline_of("CREATE MATERIALIZED VIEW v AS SELECT * FROM nowhere.t", dialect="postgres")
    with open_engine(pg.environment).preview(pipeline, Cancellation(None)) as transaction:
        assert not transaction.writer.inspect().exists
        with pytest.raises(SourceMissing):
            transaction.reader(pipeline.sources[0])


def test_an_untracked_source_is_not_scanned(pg):
    pg.sql("CREATE TABLE u AS TABLE t")
    pg.refresh(sql := "CREATE MATERIALIZED VIEW w AS SELECT * FROM u")
    pg.sql("DELETE FROM u")
    explained = explain(pipeline_of(sql, dialect="postgres"), open_engine(pg.environment), Cancellation(None))
    assert (explained["next_refresh"]["method"], explained["sources"][0]["incremental_for"]) == ("unknown", "nothing")
    assert plan(pg.environment, sql)["w"][:3] == ("keep", "its definition is unchanged", None)


@pytest.mark.parametrize("sql", ALL, ids=["stream", "chained", "view", "history"])
def test_it_neither_waits_for_a_refresh_nor_holds_one_up(built, sql):
    built.sql("INSERT INTO t VALUES (3)")
    pipeline, engine = pipeline_of(sql, dialect="postgres"), open_engine(built.environment)
    with previewing(pipeline, engine, Cancellation(None)) as attempt:
        rehearse(attempt, survey(attempt), "incremental")
        locks = (
            "SELECT locktype FROM pg_locks JOIN pg_stat_activity USING (pid) WHERE application_name = 'airflow-refresh'"
        )
        assert built.sql(f"{locks} AND datname = current_database() AND locktype !~ 'xid|transactionid'") == []
    with engine.transaction(pipeline, Cancellation(None)) as refresh:
        states = built.column("pg_tables WHERE tablename ~ '^_airflow_refresh_state'", "tablename")
        refresh.workspace.compute.fetch(f"LOCK TABLE {', '.join([pipeline.name, *states])}")
        assert plan(built.environment, sql)[pipeline.name].action == "keep"


@pytest.mark.parametrize("kind", ["another role", "read-only", "another role, read-only"])
def test_what_an_onlooker_can_t_see_is_a_guess(built, kind):
    built.sql("INSERT INTO t VALUES (3)")
    environment = onlooker(built, kind)
    new = "CREATE STREAMING TABLE n AS SELECT * FROM STREAM v"
    found = plan(environment, *ALL, new)
    assert {name: (it.action, it.method) for name, it in found.items()} == {
        **dict.fromkeys(("s", "chained", "v", "h"), ("keep", None)),
        "n": ("create", "recompute"),
    }
    assert "nothing" in plan(environment, STRICT.replace("max(id)", "max(nothing)"))["v"].why
    with built.connect(user="postgres") as admin:
        admin.execute("DELETE FROM t WHERE id = 1")
    assert "had updates or deletes" in plan(environment, STREAM)["s"].why


@pytest.mark.parametrize(
    "blinding",
    [
        "ALTER TABLE t ENABLE ROW LEVEL SECURITY; CREATE POLICY p ON t USING (id > 1)",
        "REVOKE USAGE ON SCHEMA airflow_refresh FROM PUBLIC",
    ],
)
def test_an_onlooker_may_not_see_the_log_at_all(built, blinding):
    built.sql(f"INSERT INTO t VALUES (3); {blinding}")
    assert {it.action for it in plan(onlooker(built, "another role"), STREAM, STRICT).values()} == {"keep"}


class Standby(Postgres):
    def __init__(self, primary):
        super().__init__()
        self._primary = primary

    def set_up(self):
        primary = ["-h", "127.0.0.1", "-p", str(self._primary.port), "-U", "postgres"]
        self.run(program("pg_basebackup"), *primary, "-D", "data", "-R", "-N", "--checkpoint=fast")


def test_on_a_standby():
    with Postgres() as primary, closing(Warehouse(primary)) as pg:  # A copy of the shared server would be large.
        pg.sql("CREATE TABLE t AS SELECT 1 AS id")
        pg.track("t")
        for sql in ALL:
            pg.refresh(sql)
        pg.sql("INSERT INTO t VALUES (2)")
        with Standby(primary) as standby:
            found = plan(replace(pg.environment, connection=standby.connection(pg.name)), *ALL)
    assert [(it.action, it.untried) for it in found.values()] == [("keep", None)] * 4


@contextmanager
def foreign_preview(environment, claimant):
    pipeline = pipeline_of(FOREIGN)
    [source] = pipeline.sources
    request = Request(pipeline, {source: Need()}, claimant, Cancellation(None), is_preview=True)
    with PostgresExporter(environment).export(request) as export:
        yield export.reader(source)
        assert export.acknowledge(has_committed=False, followed=None) == []


@pytest.mark.parametrize("kind", [None, "another role", "read-only"])
def test_behind_a_foreign_catalog(pg, lake, kind):
    before = dump(pg)
    with foreign_preview(pg.environment, "new") as reader:
        assert not isinstance(reader.compare(Since()).new_rows, Obstacle)
    assert dump(pg) == before
    lake.connect(pg=pg.environment.connection)
    [position] = lake.refresh(FOREIGN).checkpoint.positions.values()
    pg.sql("INSERT INTO t VALUES (3)")
    [claimant] = pg.column("airflow_refresh.consumers", "target")
    with foreign_preview(onlooker(pg, kind) if kind else pg.environment, claimant) as reader:
        change = reader.compare(Since((position,)))
    assert (change.kind, change.is_guess, callable(change.new_rows)) == ("appended", kind is not None, True)
