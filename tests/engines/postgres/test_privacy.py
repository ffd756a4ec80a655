"""No table of ours in PostgreSQL shows a role what it couldn't read at the source or in the target."""

import subprocess
import threading
from argparse import Namespace
from contextlib import closing
from dataclasses import replace

import psycopg
import pytest

from airflow_refresh_provider.cli.track import track
from airflow_refresh_provider.engines.postgres.database import Database
from airflow_refresh_provider.engines.registry import open_engine
from airflow_refresh_provider.errors import RefreshError
from airflow_refresh_provider.refresh.run import refresh
from tests.support.definitions import pipeline_of
from tests.support.servers import program, until
from tests.upgrade.release import RELEASES, Release

MARK = "078-05-1120"
COUNT = "CREATE MATERIALIZED VIEW counted REFRESH POLICY INCREMENTAL AS SELECT count(DISTINCT ssn) FROM hr.people"
STREAM = "CREATE STREAMING TABLE streamed AS SELECT id FROM STREAM hr.people"
PIPELINES = [
    COUNT,
    STREAM,
    "CREATE MATERIALIZED VIEW grouped REFRESH POLICY INCREMENTAL AS SELECT sum(id) FROM hr.people GROUP BY ssn",
    "CREATE MATERIALIZED VIEW whole REFRESH POLICY FULL AS SELECT id FROM hr.people",
    """CREATE MATERIALIZED VIEW ranked REFRESH POLICY INCREMENTAL AS
        SELECT id FROM (SELECT *, row_number() OVER (PARTITION BY ssn ORDER BY id) AS n FROM hr.people) AS r WHERE n = 1""",
    "CREATE STREAMING TABLE latest FLOW AUTO CDC FROM STREAM(hr.people) KEYS (id) SEQUENCE BY ssn COLUMNS (id)",
    "CREATE STREAMING TABLE versions FLOW AUTO CDC FROM SNAPSHOT (SELECT * FROM hr.people) KEYS (id) COLUMNS (id) STORED AS SCD TYPE 2",
]
FOREIGN = (
    "CREATE FOREIGN CATALOG shop USING CONNECTION pg; CREATE STREAMING TABLE f AS SELECT id FROM STREAM shop.hr.people"
)


@pytest.fixture
def pg(pg):
    pg.sql(f"CREATE SCHEMA hr; CREATE TABLE hr.people AS SELECT 1 AS id, '{MARK}' AS ssn")
    return pg


def new_role(pg, name, options=""):
    with pg.connect(user="postgres") as admin:
        admin.execute(f"CREATE ROLE {pg.name}_{name} LOGIN {options}")
    return f"{pg.name}_{name}"


def give_defaults(pg, role):
    for kind in ("TABLES", "SEQUENCES", "FUNCTIONS", "TYPES", "SCHEMAS"):
        pg.sql(f"ALTER DEFAULT PRIVILEGES GRANT ALL ON {kind} TO {role}")


def give_source(pg, role):
    pg.sql(f"GRANT USAGE ON SCHEMA hr TO {role}; GRANT SELECT ON hr.people TO {role}")


def add_person(pg):
    pg.sql(f"INSERT INTO hr.people SELECT max(id) + 1, '{MARK}' FROM hr.people; ANALYZE")


def showing_the_mark(pg, role):
    """Searches every column of every relation that the role can read, the system's statistics included."""
    found = set()
    with pg.connect(user=role) as session:
        relations = session.execute("""
            SELECT oid::regclass::text, string_agg(quote_ident(attname), ', ') FROM pg_class JOIN pg_attribute ON attrelid = oid
            WHERE relkind IN ('r', 'p', 'v', 'm') AND (oid > 16383 OR relname ~ '^pg_stats') AND attnum > 0 AND NOT attisdropped
                AND has_schema_privilege(relnamespace, 'USAGE') AND has_column_privilege(oid, attnum, 'SELECT') GROUP BY oid""")
        for relation, columns in relations.fetchall():
            # The source's own statistics are PostgreSQL's business.
            rows = f"{relation} WHERE tablename <> 'people' AND" if relation == "pg_stats" else f"{relation} WHERE"
            if session.execute(f"SELECT FROM {rows} strpos(ROW({columns})::text, '{MARK}') > 0").rowcount:
                found.add("a state" if "_airflow_refresh_state" in relation else relation.rpartition(".")[2])
    return found


def dump_as(pg, role):
    address = f"postgres://{role}@127.0.0.1:{pg.server.port}/{pg.name}"
    return subprocess.check_output([program("pg_dump"), address], text=True)


EVERYWHERE = {"people", "a state", "all_captured", "changed_rows", "captured"}


@pytest.mark.parametrize("grantee", ["the role", "its group", "PUBLIC"])
def test_a_role_with_every_default_privilege_finds_no_value_of_the_source(pg, lake, grantee):
    group = new_role(pg, "group")
    analyst, backup = (new_role(pg, name, f"IN ROLE {group}") for name in ("analyst", "backup"))
    give_source(pg, backup)
    give_defaults(pg, {"the role": f"{analyst}, {backup}", "its group": group}.get(grantee, grantee))
    pg.track("hr.people")
    lake.connect(pg=pg.environment.connection)
    for options in ({}, {}, {"full": True, "allow_loss": True}):
        for system, sql in [*((pg, sql) for sql in PIPELINES), (lake, FOREIGN)]:
            assert all("Rebuilding" in it or "sequence" in it for it in system.refresh(sql, **options).warnings)
        add_person(pg)
        assert (showing_the_mark(pg, analyst), showing_the_mark(pg, backup) - {"pg_stats"}) == (set(), EVERYWHERE)
    assert "pg_stats" in showing_the_mark(pg, backup)  # A state is sampled once it has a few rows.
    assert dump_as(pg, backup).count(MARK) > 10


def run_track(pg, monkeypatch):
    monkeypatch.setenv("AIRFLOW_CONN_DB", pg.server.url(pg.name))
    flags = dict.fromkeys(("status", "remove", "dry_run", "subscribers_ready", "forget"), False)
    track(Namespace(tables=["hr.people"], conn_id="db", database="", output="table", **flags))


def test_track_waits_for_a_running_refresh_only_to_hide_its_states(filled, monkeypatch, capsys):
    analyst, tracking = new_role(filled, "analyst"), threading.Thread(target=run_track, args=(filled, monkeypatch))
    with Database(filled.environment) as refreshing, refreshing.transaction():
        refreshing.wait_for_lock('"public"."counted"')
        run_track(filled, monkeypatch)
        filled.sql(f"GRANT SELECT ON ALL TABLES IN SCHEMA public TO {analyst}")
        assert showing_the_mark(filled, analyst) == {"a state"}
        tracking.start()
        until(lambda: filled.sql("SELECT 1 FROM pg_locks WHERE locktype = 'advisory' AND NOT granted"), "track to wait")
        assert capsys.readouterr().err.count('Waiting for the running refresh of "public"."counted"') == 1
    tracking.join()
    assert showing_the_mark(filled, analyst) == set()


@pytest.mark.parametrize("commit", RELEASES)
@pytest.mark.parametrize("by", ["refresh", "track"])
def test_what_a_release_left_open_is_closed_without_any_change_to_the_source(pg, tmp_path, monkeypatch, commit, by):
    analyst, blind = new_role(pg, "analyst"), new_role(pg, "blind")
    pg.sql(f"GRANT SELECT ON hr.people TO {blind}")  # It has no USAGE on the schema.
    give_defaults(pg, analyst)
    grouped = "CREATE MATERIALIZED VIEW g AS SELECT sum(id) FROM hr.people GROUP BY ssn"
    with closing(Release(commit, tmp_path)) as release:
        release.track(pg, "hr.people")
        release.refresh(pg, STREAM)
        add_person(pg)
        release.refresh(pg, grouped)
    if pg.server.pooler:  # 0.1.0 leaves its locks in a pooler's sessions.
        pg.server.pooler.tell("RECONNECT")
        locks = "SELECT 1 FROM pg_locks JOIN pg_database AS it ON it.oid = database WHERE locktype = 'advisory'"
        until(lambda: not pg.sql(f"{locks} AND datname = current_database()"), "those sessions to end")
    assert ("a state" in showing_the_mark(pg, analyst), "captured" in showing_the_mark(pg, blind)) == (True, True)
    if by == "track":
        run_track(pg, monkeypatch)
    else:
        assert pg.refresh(grouped).result == "no_change"
    assert (showing_the_mark(pg, analyst), showing_the_mark(pg, blind)) == (set(), set())
    assert pg.refresh(STREAM).rows_inserted == 1


@pytest.fixture
def filled(pg):
    """With a state, and with copies that the stream has yet to read."""
    pg.track("hr.people")
    pg.refresh(STREAM)
    add_person(pg)
    pg.refresh(COUNT)
    return pg


@pytest.mark.parametrize(
    "grants",
    [
        "GRANT SELECT (rows) ON airflow_refresh.all_captured TO {0}",
        "GRANT SELECT ON ALL TABLES IN SCHEMA public, airflow_refresh TO {0}",
        "GRANT SELECT ON ALL TABLES IN SCHEMA public, airflow_refresh, hr TO {0}",
        "GRANT SELECT ON ALL TABLES IN SCHEMA public, airflow_refresh TO {0}; GRANT USAGE ON SCHEMA hr TO {0};"
        "GRANT SELECT (id) ON hr.people TO {0}",
    ],
    ids=["a column of ours", "all tables", "no usage", "a column of the source"],
)
def test_a_later_grant_lasts_until_the_next_refresh(filled, grants):
    filled.sql(grants.format(analyst := new_role(filled, "analyst")))
    assert "all_captured" in showing_the_mark(filled, analyst)
    assert filled.refresh(COUNT).result == "no_change"
    assert showing_the_mark(filled, analyst) == set()


def test_tracking_another_table_takes_the_log_from_a_role_that_may_not_read_it(filled):
    give_source(filled, analyst := new_role(filled, "analyst"))
    filled.sql(
        f"GRANT SELECT ON ALL TABLES IN SCHEMA public, airflow_refresh TO {analyst}; CREATE TABLE hr.pay (id int)"
    )
    filled.track("hr.pay")
    assert showing_the_mark(filled, analyst) - {"pg_stats"} == {"people", "a state", "changed_rows", "captured"}


def test_a_backup_role_can_dump_after_new_states_and_new_sources(filled):
    give_source(filled, backup := new_role(filled, "backup"))
    filled.sql(
        f"GRANT SELECT ON ALL TABLES IN SCHEMA public, airflow_refresh TO {backup}; CREATE TABLE hr.pay (id int)"
    )
    filled.track("hr.pay")
    filled.sql(f"GRANT SELECT ON hr.pay TO {backup}")
    filled.refresh(COUNT.replace("ssn", "lower(ssn)"))
    assert "_airflow_refresh_state" in dump_as(filled, backup)


@pytest.mark.parametrize("way", ["grants", "pg_read_all_data"])
def test_a_source_s_row_security_holds_for_our_tables_too(filled, way):
    pg = filled
    if way == "pg_read_all_data" and not pg.sql("SELECT to_regrole('pg_read_all_data')")[0][0]:
        pytest.skip("That role came with PostgreSQL 14")
    member = f"IN ROLE {way}" * (way != "grants")
    analyst, backup, auditor = (new_role(pg, *it) for it in (("a", member), ("b", f"BYPASSRLS {member}"), ("c",)))
    for role in (analyst, backup, auditor) if way == "grants" else (auditor,):
        give_source(pg, role)
        pg.sql(f"GRANT SELECT ON ALL TABLES IN SCHEMA public, airflow_refresh TO {role}")
    pg.sql(f"ALTER TABLE hr.people ENABLE ROW LEVEL SECURITY; CREATE POLICY p ON hr.people TO {auditor} USING (true)")
    pg.refresh(COUNT)
    assert (showing_the_mark(pg, analyst), MARK in dump_as(pg, backup)) == (set(), True)
    assert {"a state", "all_captured"} <= showing_the_mark(pg, auditor)
    pg.sql("CREATE TABLE open (ssn text)")
    for broken in (COUNT.replace("people", "peeple"), COUNT.replace("hr.people", "open")):
        with pytest.raises(RefreshError):
            pg.refresh(broken)
        assert showing_the_mark(pg, analyst) == set()
    pg.sql("ALTER TABLE hr.people DISABLE ROW LEVEL SECURITY; DELETE FROM hr.people WHERE id = 1")
    pg.refresh(COUNT)
    assert pg.sql("SELECT relname FROM pg_class WHERE relrowsecurity") == []


@pytest.mark.parametrize("gone", ["its table", "its flow"])
def test_kept_events_of_a_backfill_stay_hidden_when_it_is_gone(pg, gone):
    sql = """CREATE STREAMING TABLE d; CREATE FLOW f AS AUTO CDC INTO d FROM STREAM(open) KEYS (id) SEQUENCE BY ssn COLUMNS (id);
        CREATE FLOW g AS AUTO CDC ONCE INTO d FROM hr.people KEYS (id) SEQUENCE BY ssn COLUMNS (id)"""
    give_defaults(pg, analyst := new_role(pg, "analyst"))
    pg.sql("CREATE TABLE open (LIKE hr.people)")
    pg.track("open")
    pg.refresh(sql)
    if gone == "its table":
        pg.sql(f"DROP TABLE hr.people; CREATE TABLE hr.pay (); REVOKE ALL ON hr.pay FROM {analyst}")
    else:
        pg.refresh(sql := sql.rpartition(";")[0])
    pg.sql("DELETE FROM d")  # So that the events are stored anew.
    assert (pg.refresh(sql, allow_loss=True).result, showing_the_mark(pg, analyst)) == ("recomputed", set())


def test_a_dropped_column_s_copies_show_only_to_the_table_s_pipelines(filled):
    filled.sql("ALTER TABLE hr.people DROP ssn")
    give_source(filled, analyst := new_role(filled, "analyst"))
    assert (showing_the_mark(filled, analyst), filled.refresh(STREAM).rows_inserted) == (set(), 1)


def test_copies_under_an_oid_that_a_restore_gave_to_another_table_show_to_nobody(filled):
    pg, analyst = filled, new_role(filled, "analyst")
    pg.sql(f"CREATE TABLE open (id int); GRANT SELECT ON open TO {analyst}")
    pg.track("open")
    pg.sql("""UPDATE airflow_refresh.all_captured SET relid = 'open'::regclass;
        UPDATE airflow_refresh.tracked SET seal = 'of the old server'""")
    assert showing_the_mark(pg, analyst) == set()
    pg.track("open")
    assert showing_the_mark(pg, analyst) == set()


def test_a_role_that_doesn_t_own_the_log_hides_it_or_says_who_must(pg, tmp_path):
    analyst, worker = new_role(pg, "analyst"), new_role(pg, "worker")
    give_source(pg, worker)
    pg.sql(f"GRANT CREATE ON SCHEMA public TO {worker}")
    environment = replace(pg.environment, connection=pg.server.connection(pg.name, worker))
    stream = pipeline_of(STREAM, dialect="postgres")
    with closing(Release(RELEASES[1], tmp_path)) as release:
        release.track(pg, "hr.people")
    [warning] = refresh(stream, open_engine(environment)).warnings
    assert "As the owner of the schema airflow_refresh, run `airflow refresh track`" in warning
    pg.track("hr.people")
    pg.sql(f"GRANT SELECT ON airflow_refresh.all_captured TO {analyst}")
    add_person(pg)
    outcome = refresh(stream, open_engine(environment))
    assert (outcome.rows_inserted, outcome.warnings) == (1, [])
    with pg.connect(user=analyst) as session, pytest.raises(psycopg.errors.InsufficientPrivilege):
        session.execute("TABLE airflow_refresh.all_captured")
