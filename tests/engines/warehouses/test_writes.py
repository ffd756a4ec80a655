"""A warehouse's write harms nothing of the user's, shows nothing to others, and is checked."""

import json
import re
import subprocess
import sys
from contextlib import closing
from dataclasses import replace

import pytest

from airflow_refresh_provider.engines.registry import open_keeper
from airflow_refresh_provider.engines.warehouses import swapped_target
from airflow_refresh_provider.engines.warehouses.adapters.base import MOST_COMPARED
from airflow_refresh_provider.engines.warehouses.attachments import TableDefinition
from airflow_refresh_provider.engines.warehouses.compute import WarehouseCompute, staged_tables
from airflow_refresh_provider.engines.warehouses.systems import open_adapter
from airflow_refresh_provider.errors import QueryError, RefreshError
from tests.support.cloud_systems import BigQuery, Databricks, MySQL, Snowflake, SparkThroughADriver, Trino, marked
from tests.support.systems import DuckDB, MariaDB, Postgres, PostgresThroughADriver, SQLite
from tests.upgrade.release import RELEASE_0_2, unpack

VIEW = "CREATE MATERIALIZED VIEW v AS SELECT id FROM t"
WITH_FOREIGN_KEYS = [SQLite, DuckDB, PostgresThroughADriver, MariaDB, *marked(MySQL)]
SWAPPING = marked(Trino, Databricks, BigQuery, SparkThroughADriver)
ALL = [*WITH_FOREIGN_KEYS, *marked(Snowflake), *SWAPPING]


@pytest.fixture
def system(request):
    (system := request.param(request)).insert("t", 1, 2)
    return system


def on(systems):
    return pytest.mark.parametrize("system", systems, indirect=True)


def view_of(columns):
    return f"CREATE MATERIALIZED VIEW v AS SELECT {columns} FROM t"


@on(ALL)
def test_a_target_with_nothing_attached_takes_any_columns(system):
    for columns, first in [
        ("id, 7 AS n", (1, 7)),
        ("'a' AS note, id, 7 AS n", ("a", 1, 7)),
        ("7 AS n, id, 'a' AS note", (7, 1, "a")),
        ("'007' AS n, id, 8 AS note", ("007", 1, 8)),
        ("id", (1,)),
    ]:
        system.refresh(view_of(columns))
        assert system.rows("v")[0] == first


@on(ALL)
def test_a_target_with_attachments_gains_a_column_at_its_end_and_keeps_one_that_they_need(system):
    system.refresh(view_of("id, id AS n"))
    system.attach("v")
    attached = system.attached("v")
    system.refresh(sql := view_of("'a' AS note, id, id AS n") + " WHERE id < 9")
    assert (system.rows("v"), system.attached("v")) == ([(1, 1, "a"), (2, 2, "a")], attached)
    with pytest.raises(
        RefreshError, match=r"(?i)no longer gives n, and to go on would lose .*(\b|_)n\b.* drop the table"
    ):
        system.refresh(view_of("'a' AS note, id"))
    assert system.refresh(sql).reason == "no source changed"
    system.insert("t", 9)
    assert ("result equals" in system.refresh(sql).reason) == (system.dialect != "bigquery")  # There n is masked.


@on(ALL)
def test_a_column_that_someone_added_and_filled_is_not_dropped(system):
    system.refresh(VIEW)
    system.sql("ALTER TABLE v ADD COLUMN memo int")
    system.sql("UPDATE v SET memo = 5 WHERE id = 1")
    with pytest.raises(RefreshError, match=r"(?i)someone has added memo"):
        system.refresh(VIEW, full=True)
    assert system.rows("v") == [(1, 5), (2, None)]
    system.refresh(view_of("id, 6 AS memo"))
    assert system.rows("v") == [(1, 6), (2, 6)]


@on([SQLite, DuckDB, MariaDB])
def test_a_column_whose_name_changes_only_in_case_stays_with_its_attachments(system):
    system.refresh(view_of("id, id AS n"))
    system.attach("v")
    attached = system.attached("v")
    system.refresh(view_of("id, id * id AS N"))
    assert (system.sql("SELECT N FROM v ORDER BY id"), system.attached("v")) == ([(1,), (4,)], attached)


def refresh_until_the_disk_is_full(system, sql, monkeypatch):
    kind = type(open_adapter(system.environment))
    run = kind.run

    def run_out_of_space(adapter, statement):
        if re.match(r"(INSERT (INTO|OVERWRITE)|MERGE INTO) .v. ", statement, re.IGNORECASE):
            raise QueryError("The disk is full.")
        return run(adapter, statement)

    with monkeypatch.context() as patched:
        patched.setattr(kind, "run", run_out_of_space)
        with pytest.raises(RefreshError, match="disk is full"):
            system.refresh(sql)


@on([MariaDB, *marked(MySQL)])
@pytest.mark.parametrize(
    ("by_hand", "refusal"),
    [("MODIFY note varchar(50)", "its column note has the type"), ("ADD remark text", "someone has added remark")],
)
def test_what_is_altered_by_hand_after_a_failed_write_is_not_undone(system, by_hand, refusal, monkeypatch):
    system.refresh(view_of("id, id AS n, 'a' AS note"))
    system.attach("v")
    refresh_until_the_disk_is_full(system, sql := view_of("id, id AS n, 'a' AS note, 7 AS more"), monkeypatch)
    system.sql(f"ALTER TABLE v {by_hand}")
    with pytest.raises(RefreshError, match=refusal):
        system.refresh(sql)


@on([SQLite, DuckDB, MariaDB, *marked(MySQL, Snowflake, Databricks, BigQuery)])
def test_a_write_that_fails_after_the_columns_changed_loses_no_old_value(system, monkeypatch):
    system.refresh(view_of("id, id AS n, 'a' AS note"))
    if system.dialect == "duckdb":  # It drops no column of a table with an index.
        system.sql("COMMENT ON COLUMN v.n IS 'The highest'")
    else:
        system.attach("v")
    if system.dialect == "bigquery":  # It may drop no column of a table with a row policy.
        with pytest.raises(RefreshError, match="would lose the row access policy"):
            system.refresh(view_of("id, id AS n"))
        del system.table("v").attached["row_policy", None]
    refresh_until_the_disk_is_full(system, sql := view_of("id, id AS n, 7 AS more"), monkeypatch)
    assert system.rows("v", "id", "n", "note") == [(1, 1, "a"), (2, 2, "a")]
    system.refresh(sql)
    assert (system.rows("v"), system.refresh(sql).reason) == ([(1, 1, 7), (2, 2, 7)], "no source changed")


@pytest.mark.parametrize(
    ("system", "trigger"),
    [
        (SQLite, "BEGIN DELETE FROM notes WHERE id = old.id; END"),
        (MariaDB, "DELETE FROM notes WHERE id = old.id"),
        (PostgresThroughADriver, "EXECUTE FUNCTION tidy()"),
    ],
    indirect=["system"],
)
def test_a_delete_trigger_fires_only_for_a_row_whose_key_is_gone(system, trigger):
    system.refresh(sql := view_of("id, -id AS code, (SELECT max(id) FROM t) AS n"))
    system.insert("notes", 1, 2)
    if system.dialect == "postgres":
        body = "BEGIN DELETE FROM notes WHERE id = old.id; RETURN old; END"
        system.sql(f"CREATE FUNCTION tidy() RETURNS trigger LANGUAGE plpgsql AS '{body}'")
    system.sql(f"CREATE TRIGGER tidy AFTER DELETE ON v FOR EACH ROW {trigger}")
    system.sql("UPDATE t SET id = 3 WHERE id = 2")
    with pytest.raises(RefreshError, match="would fire the trigger tidy"):
        system.refresh(sql)
    system.sql("CREATE UNIQUE INDEX by_id ON v (id)")
    system.sql("CREATE UNIQUE INDEX by_code ON v (code)")
    system.refresh(sql)
    assert (system.rows("v"), system.ids("notes")) == ([(1, -1, 3), (3, -3, 3)], [1])


@pytest.mark.parametrize(
    ("system", "statements"),
    [
        (
            SQLite,
            [
                "CREATE TRIGGER passing AFTER INSERT ON gone BEGIN DELETE FROM notes WHERE id = new.id; END",
                "CREATE TRIGGER tidy AFTER DELETE ON v BEGIN INSERT INTO gone VALUES (old.id); END",
            ],
        ),
        (
            MariaDB,
            [
                "CREATE PROCEDURE forget(which int) DELETE n FROM notes AS n WHERE id = which",
                "CREATE TRIGGER tidy AFTER DELETE ON v FOR EACH ROW CALL forget(old.id)",
            ],
        ),
        (
            PostgresThroughADriver,
            [
                "CREATE FUNCTION forget(int) RETURNS void LANGUAGE sql AS 'DELETE FROM notes WHERE id = $1'",
                "CREATE FUNCTION tidy() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN PERFORM forget(old.id); RETURN old; END'",
                "CREATE TRIGGER tidy AFTER DELETE ON v FOR EACH ROW EXECUTE FUNCTION tidy()",
            ],
        ),
    ],
    indirect=["system"],
)
def test_a_trigger_that_deletes_through_other_code_needs_a_key_too(system, statements):
    system.refresh(VIEW)
    system.insert("notes", 1, 2)
    system.insert("gone", 0)
    for statement in (*statements, "UPDATE t SET id = 3 WHERE id = 2"):
        system.sql(statement)
    with pytest.raises(RefreshError, match="would fire the trigger tidy"):
        system.refresh(VIEW)
    assert system.ids("notes") == [1, 2]


@pytest.mark.parametrize(
    ("system", "by_hand", "cast"),
    [
        (DuckDB, "ALTER TABLE v ALTER note TYPE JSON", "CAST('7' AS JSON)"),
        (MariaDB, "ALTER TABLE v MODIFY note varchar(50)", "CAST('7' AS CHAR(50))"),
        (MariaDB, "ALTER TABLE v MODIFY note varchar(1) COLLATE utf8mb4_bin", "'7' COLLATE utf8mb4_bin"),
        (PostgresThroughADriver, "ALTER TABLE v ALTER note TYPE varchar(50)", "'7'::varchar(50)"),
        (PostgresThroughADriver, 'ALTER TABLE v ALTER note TYPE text COLLATE "POSIX"', """'7' COLLATE "POSIX\""""),
    ],
    indirect=["system"],
)
def test_a_type_or_collation_set_by_hand_is_not_undone(system, by_hand, cast):
    system.refresh(sql := view_of("id, '7' AS note"))
    system.sql(by_hand)
    system.refresh(sql)
    system.insert("t", 3)
    with pytest.raises(RefreshError, match="its column note has the type"):
        system.refresh(sql)
    system.refresh(view_of(f"id, {cast} AS note"))
    assert system.rows("v") == [(1, "7"), (2, "7"), (3, "7")]
    system.refresh(view_of("id, 8 AS note"))
    assert system.rows("v")[0] == (1, 8)


@pytest.mark.parametrize(
    ("system", "statements"),
    [
        (SQLite, ["CREATE TRIGGER audit AFTER DELETE ON v BEGIN INSERT INTO gone SELECT old.id WHERE 'delete from v' <> ''; END"]),
        (MariaDB, ["CREATE TRIGGER audit AFTER DELETE ON v FOR EACH ROW INSERT /* delete from v */ INTO gone VALUES (old.id)"]),
        (
            PostgresThroughADriver,
            [
                "CREATE FUNCTION audit() RETURNS trigger LANGUAGE plpgsql "
                "AS 'BEGIN /* delete from v */ INSERT INTO gone VALUES (old.id); RETURN old; END'",
                "CREATE TRIGGER audit AFTER DELETE ON v FOR EACH ROW EXECUTE FUNCTION audit()",
            ],
        ),
    ],
    indirect=["system"],
)  # fmt: skip
def test_a_trigger_that_only_speaks_of_deleting_needs_no_key(system, statements):
    system.refresh(VIEW)
    system.insert("gone", 0)
    for statement in (*statements, "UPDATE t SET id = 3 WHERE id = 2"):
        system.sql(statement)
    system.refresh(VIEW)
    assert (system.ids("v"), system.ids("gone")) == ([1, 3], [0, 1, 2])


@on([PostgresThroughADriver])
@pytest.mark.parametrize("action", ["DELETE FROM notes WHERE id = old.id", "SELECT wipe()"])
def test_a_rule_that_removes_other_rows_needs_a_key(system, action):
    system.refresh(VIEW)
    system.insert("notes", 1, 2)
    system.sql("CREATE FUNCTION wipe() RETURNS void LANGUAGE sql AS 'TRUNCATE notes'")
    system.sql(f"CREATE RULE tidy AS ON DELETE TO v DO ALSO {action}; UPDATE t SET id = 3 WHERE id = 2")
    with pytest.raises(RefreshError, match="would fire a trigger or a rule"):
        system.refresh(VIEW)
    assert system.ids("notes") == [1, 2]


@on([Postgres, PostgresThroughADriver, MariaDB, DuckDB])
def test_a_column_of_the_user_s_keeps_its_type_when_the_query_begins_to_give_it(system):
    system.refresh(VIEW)
    system.sql("ALTER TABLE v ADD amount decimal(12, 2)")
    with pytest.raises(RefreshError, match="its column amount has the type"):
        system.refresh(view_of("id, id AS amount"))
    system.refresh(view_of("id, CAST(id AS decimal(12, 2)) AS amount"))
    assert system.rows("v") == [(1, 1), (2, 2)]


@on([Postgres, PostgresThroughADriver])
def test_a_renamed_enum_is_no_type_set_by_hand(system):
    system.sql("CREATE TYPE mood AS ENUM ('ok'); CREATE TABLE people AS SELECT 1 AS id, 'ok'::mood AS mood")
    system.refresh(sql := "CREATE MATERIALIZED VIEW v AS SELECT mood FROM people")
    system.sql("""ALTER TYPE mood RENAME TO old_mood; CREATE TYPE mood AS ENUM ('ok', 'glad');
        ALTER TABLE people ALTER mood TYPE mood USING mood::text::mood; INSERT INTO people VALUES (2, 'glad')""")
    system.refresh(sql)
    assert system.sql("SELECT mood::text FROM v ORDER BY 1") == [("glad",), ("ok",)]


@on([PostgresThroughADriver])
def test_a_replaced_comment_gets_its_mark_back_before_the_key_changes(system):
    for key, comment in [("first", None), ("first", "Sales"), ("second", None)]:
        if comment:
            system.sql(f"COMMENT ON TABLE v IS '{comment}'")
        system.environment = replace(system.environment, secret_key=lambda key=key: key)
        system.refresh(VIEW)
    system.sql("COMMENT ON TABLE v IS 'Sales'")
    system.environment = replace(system.environment, secret_key=lambda: "third")
    with pytest.raises(RefreshError, match=r"refresh\.adopt.*signed with another key"):
        system.refresh(VIEW)


def stored_checkpoint(system):
    with open_keeper(system.environment) as keeper:
        return json.loads(keeper.inspect(system.source("v")).checkpoint)


@on([PostgresThroughADriver, MariaDB, *marked(Snowflake), *SWAPPING])
def test_a_checkpoint_confirms_no_guess_without_the_secret_key(system):
    def refresh_with(key):
        system.environment = replace(system.environment, secret_key=lambda: key)
        outcome, stored = system.refresh(view_of("count(*) AS n")), stored_checkpoint(system)
        return outcome, {stored["seal"]["rows"], *stored["positions"].values()}

    _, guessable = refresh_with("")
    outcome, signed = refresh_with("first")
    assert (outcome.reason, len(signed), signed & guessable) == ("no source changed", 2, set())
    outcome, signed_anew = refresh_with("second")
    assert (outcome.result, signed_anew & signed) == ("no_change", set())
    assert "signed with another key" in outcome.reason
    assert refresh_with("second")[0].reason == "no source changed"


@on([MariaDB])
def test_the_secret_key_is_airflow_s_unless_it_is_set(system):
    for name, key, reason in [
        ("API", "one", "first load"),
        ("API", "two", "another key"),
        ("REFRESH", "two", "no source changed"),
        ("API", "three", "no source changed"),
    ]:
        system.setenv(f"AIRFLOW__{name}__SECRET_KEY", key)
        assert reason in system.refresh(VIEW).reason


@on([SQLite])
def test_sqlite_s_rows_may_refer_to_each_other(system):
    system.sql("CREATE TABLE v (id int PRIMARY KEY, boss int REFERENCES v (id))")
    sql = "CREATE MATERIALIZED VIEW v TBLPROPERTIES ('refresh.adopt' = 'true') AS SELECT id, (SELECT max(id) FROM t) AS boss FROM t"
    system.refresh(sql)
    system.sql("UPDATE t SET id = 3 WHERE id = 2")
    system.refresh(sql)
    assert system.rows("v") == [(1, 3), (3, 3)]


def with_notes(system, action):
    """Adopts a table with two keys, and returns a function that refreshes it."""
    system.sql("CREATE TABLE people (id int, code varchar(9), name varchar(9))")
    system.sql("INSERT INTO people VALUES (1, 'a', 'Ann'), (2, 'b', 'Bob'), (3, 'c', NULL)")
    system.sql("CREATE TABLE v (id int PRIMARY KEY, code varchar(9) UNIQUE, name varchar(9))")
    sql = "CREATE MATERIALIZED VIEW v TBLPROPERTIES ('refresh.adopt' = 'true') AS SELECT * FROM people"
    system.refresh(sql)
    system.refer_to("v", "" if system.dialect == "duckdb" else action)
    system.insert("notes", 2)
    return lambda: system.refresh(sql, full=True)


@on(WITH_FOREIGN_KEYS)
@pytest.mark.parametrize("action", ["ON DELETE CASCADE", "ON DELETE SET NULL", ""])
def test_rows_that_foreign_keys_refer_to_are_updated_in_place(system, action):
    refresh = with_notes(system, action)
    system.sql("UPDATE people SET name = CASE id WHEN 1 THEN 'ann' END, id = CASE id WHEN 3 THEN 4 ELSE id END")
    refresh()
    assert (system.rows("v"), system.ids("notes")) == ([(1, "a", "ann"), (2, "b", None), (4, "c", None)], [1, 2])


@on(WITH_FOREIGN_KEYS)
def test_a_foreign_key_holds_back_a_row_that_is_gone_and_a_key_may_not_repeat(system):
    refresh = with_notes(system, "")
    before = system.rows("v")
    for change, says in [
        ("id = 3 WHERE id = 2", "several rows with the same"),
        ("id = 4 WHERE code = 'b'", "(?i)foreign key"),
    ]:
        system.sql(f"UPDATE people SET {change}")
        with pytest.raises(RefreshError, match=says):
            refresh()
        assert (system.rows("v"), system.ids("notes")) == (before, [1, 2])


@on([SQLite, PostgresThroughADriver, MariaDB])
def test_a_row_that_keeps_one_of_two_referenced_keys_is_not_deleted(system):
    refresh = with_notes(system, "ON DELETE CASCADE")
    system.sql("CREATE TABLE labels (code varchar(9), FOREIGN KEY (code) REFERENCES v (code) ON DELETE CASCADE)")
    system.sql("INSERT INTO labels VALUES ('a')")
    system.sql("UPDATE people SET id = 7 WHERE id = 1")
    with pytest.raises(RefreshError, match=r"by both|constraint fails"):
        refresh()
    assert (system.ids("notes"), system.sql("SELECT * FROM labels")) == ([1, 2], [("a",)])


@pytest.mark.parametrize(
    ("system", "interference"),
    [
        (SQLite, "CREATE TRIGGER keep BEFORE DELETE ON v WHEN old.id = 1 BEGIN SELECT raise(IGNORE); END"),
        (SQLite, "CREATE TRIGGER skip BEFORE INSERT ON v WHEN new.id = 3 BEGIN SELECT raise(IGNORE); END"),
        (PostgresThroughADriver, "CREATE RULE keep AS ON DELETE TO v DO INSTEAD NOTHING"),
        (
            PostgresThroughADriver,
            "ALTER TABLE v ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY; CREATE POLICY p ON v USING (id > 1)",
        ),
    ],
    indirect=["system"],
)
def test_a_write_that_misses_rows_commits_nothing(system, interference):
    system.refresh(VIEW)
    system.sql(interference)
    system.sql("UPDATE t SET id = 3 WHERE id = 1")
    with pytest.raises(RefreshError, match=r"(?i)nothing was written"):
        system.refresh(VIEW)
    if "POLICY" in interference:
        system.sql("ALTER TABLE v DISABLE ROW LEVEL SECURITY")
    assert system.ids("v") == [1, 2]


@on([SQLite])
def test_sqlite_s_old_type_stays_only_while_it_changes_no_value(system):
    system.refresh(view_of("id, id AS n"))
    system.sql("CREATE INDEX by_id ON v (id)")
    system.refresh(view_of("id, id + 0.5 AS n"))
    with pytest.raises(RefreshError, match=r"would change a value.*CREATE INDEX by_id"):
        system.refresh(view_of("id, '007' AS n"))
    assert system.rows("v") == [(1, 1.5), (2, 2.5)]


@on([SQLite, DuckDB])
def test_a_large_table_that_took_a_target_s_name_and_size_is_not_ours(system):
    system.insert("t", *range(MOST_COMPARED))
    system.refresh(VIEW)
    system.drop("v")
    system.sql("CREATE TABLE v AS SELECT -id AS id FROM t")
    with pytest.raises(RefreshError, match="left alone"):
        system.refresh(VIEW, full=True)


class Killed(BaseException):
    pass


def kill_after(system, monkeypatch, method):
    """Nothing is tidied away, as when the process is killed."""
    kind = type(open_adapter(system.environment))
    original = getattr(kind, method)

    def die(*arguments):
        original(*arguments)
        raise Killed

    monkeypatch.setattr(kind, method, die)
    monkeypatch.setattr(WarehouseCompute, "drop_staged", lambda _: None)


@on(SWAPPING)
def test_a_killed_refresh_leaves_no_rows_beside_the_target_and_no_checkpoint_that_lies(system, monkeypatch):
    monkeypatch.setattr(swapped_target, "LEAST_PATIENCE", 0)
    system.refresh(sql := view_of("id, id AS n"))
    system.attach("v")
    with monkeypatch.context() as patched:
        kill_after(system, patched, "overwrite")
        with pytest.raises(Killed):
            system.refresh(view_of("id, -id AS n"))
    with closing(open_adapter(system.environment)) as adapter:
        left = staged_tables(adapter, ("v",))
    assert [system.sql(f"SELECT count(*) FROM {table[-1]}") for table in left] == [[(0,)]]
    assert (system.refresh(sql).reason, system.rows("v")) == ("first load", [(1, 1), (2, 2)])


@on(marked(Trino, SparkThroughADriver))
def test_a_query_that_runs_again_writes_no_row_that_fails_an_expectation(system, monkeypatch):
    sql = "CREATE MATERIALIZED VIEW v (CONSTRAINT positive EXPECT (id > 0) ON VIOLATION FAIL UPDATE) AS SELECT id FROM t WHERE id <> 0"
    system.insert("t", 0)
    system.refresh(sql)
    stage_model = WarehouseCompute.stage_model
    monkeypatch.setattr(WarehouseCompute, "stage_model", lambda *given: system.insert("t", -1) or stage_model(*given))
    with pytest.raises(RefreshError, match="broke the expectation positive"):
        system.refresh(sql, full=True)
    assert system.ids("v") == [1, 2]


@on(ALL)
def test_a_result_that_breaks_an_expectation_on_the_table_is_not_written(system):
    rules = "EXPECT (count(*) > 2) ON VIOLATION FAIL UPDATE, CONSTRAINT small EXPECT (max(id) < 3)"
    sql = f"CREATE MATERIALIZED VIEW v ({rules}) AS SELECT id FROM t"
    with pytest.raises(RefreshError, match="would have 2 rows"):
        system.refresh(sql)
    system.insert("t", 3)
    assert (system.refresh(sql).violations["small"], system.ids("v")) == (1, [1, 2, 3])


@on(marked(Trino, SparkThroughADriver))
def test_a_query_that_runs_again_writes_no_table_that_fails_an_expectation(system, monkeypatch):
    sql = "CREATE MATERIALIZED VIEW v (CONSTRAINT few EXPECT (count(*) < 3) ON VIOLATION FAIL UPDATE) AS SELECT id, -id AS n FROM t"
    system.refresh(sql)
    stage_model = WarehouseCompute.stage_model
    monkeypatch.setattr(WarehouseCompute, "stage_model", lambda *given: system.insert("t", 3) or stage_model(*given))
    with pytest.raises(RefreshError, match="broke the expectation few"):
        system.refresh(sql, full=True)
    assert system.ids("v") == [1, 2]


@on([SQLite, MariaDB])
def test_a_checkpoint_holds_no_value_of_a_version_query_or_of_a_row(system):
    system.insert("t", 918273645)
    system.set_options(version_query="SELECT max(id), 'marked' FROM {table}")
    system.refresh(VIEW)
    [(state,)] = system.sql("SELECT state FROM _airflow_refresh")
    assert ("918273645" in state, "marked" in state) == (False, False)


def test_a_definition_is_split_whatever_its_clauses_are():
    sql = "CREATE TABLE t (a MAP<STRING, INT>, `b, (` DECIMAL(5,2) NEW CLAUSE 'x, y)', c INT NOT NULL, CHECK (c > 0)) MORE (a)"
    definition = TableDefinition(sql, "spark", {"a": "map<string,int>", "b, (": "decimal(5,2)", "c": "int"})
    assert [list(it.columns) for it in definition.attachments()] == [["b, ("], ["c"], ["c"]]
    assert definition.tail == "MORE (a)"


# The release is run with the test's own connection. On DuckDB it needs a driver whose cursors share a session.
_RELEASED_REFRESH = """
import dataclasses, os, sys
import airflow_refresh_provider
from airflow_refresh_provider.engines.registry import open_engine
from airflow_refresh_provider.refresh.run import refresh
from airflow_refresh_provider.runtime import connections
from tests.support.definitions import pipeline_of

assert airflow_refresh_provider.__file__.startswith(os.getcwd())
sql, dialect = sys.argv[1:]
environment = connections.environment("under_test")
if dialect == "snowflake":
    import functools, snowflake.connector as connector
    connector.connect = functools.partial(connector.connect, protocol="http", platform_detection_timeout_seconds=0.0)
if dialect == "duckdb":
    class OneSession:
        def __init__(self, session): self.session = session
        def __getattr__(self, name): return getattr(self.session, name)
        def cursor(self): return self
        def close(self): pass
    session = OneSession(environment.connection.connect())
    environment = dataclasses.replace(environment, connection=dataclasses.replace(environment.connection, connect=lambda: session))
refresh(pipeline_of(sql, dialect=dialect, lakehouse=False), open_engine(environment))
"""


def refresh_as_released(system, sql, tmp_path):
    (folder := tmp_path / "release").mkdir()
    unpack(RELEASE_0_2, folder, "tests/__init__.py", "tests/support")
    subprocess.run([sys.executable, "-c", _RELEASED_REFRESH, sql, system.dialect], cwd=folder, check=True)


@on([MariaDB])
def test_a_type_set_by_hand_before_an_upgrade_is_not_undone(system, tmp_path):
    refresh_as_released(system, sql := view_of("id, '7' AS note"), tmp_path)
    system.sql("ALTER TABLE v MODIFY note varchar(50)")
    assert system.refresh(sql).reason == "no source changed"
    system.insert("t", 3)
    with pytest.raises(RefreshError, match="its column note has the type varchar"):
        system.refresh(sql)


@on([SQLite, DuckDB, MariaDB, *marked(Trino, Snowflake, Databricks, BigQuery)])
def test_a_target_of_the_second_release_goes_on(system, tmp_path):
    sql = "CREATE MATERIALIZED VIEW v AS SELECT id, count(*) AS n FROM t GROUP BY id"
    refresh_as_released(system, sql, tmp_path)
    assert system.refresh(sql).reason == "no source changed"
    system.insert("t", 3)
    assert (system.refresh(sql).rows_inserted, system.rows("v")) == (1, [(1, 1), (2, 1), (3, 1)])
    system.refresh(view_of("id, 'a' AS note"))
    assert system.rows("v") == [(1, "a"), (2, "a"), (3, "a")]
