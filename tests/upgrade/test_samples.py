"""Samples of each kind of stored thing, as 0.1.0 wrote them."""

import json
import shutil
import sqlite3
import subprocess
from contextlib import closing
from importlib import import_module
from pathlib import Path

import pytest

from airflow_refresh_provider.builders.notifications import Told
from airflow_refresh_provider.engines.environment import Connection, Environment
from airflow_refresh_provider.engines.postgres.database import Database
from airflow_refresh_provider.engines.postgres.relations import resolve_one
from airflow_refresh_provider.engines.registry import open_engine
from airflow_refresh_provider.errors import RefreshError
from airflow_refresh_provider.model.naming import named_source
from airflow_refresh_provider.refresh.run import refresh
from airflow_refresh_provider.stored import Stored, digest
from airflow_refresh_provider.triggers.waiting import Detection, Timers, Wait
from airflow_refresh_provider.watching.spec import Halt, WatchSpec
from tests.support.definitions import pipeline_of
from tests.support.lake import Lake
from tests.support.servers import program

SAMPLES = Path(__file__).with_name("format_1")
VIEW, STREAM = (SAMPLES / "definitions.sql").read_text().splitlines()
STORED = json.loads((SAMPLES / "triggers.json").read_text())


def load_class(path):
    module, _, name = path.rpartition(".")
    return getattr(import_module(module), name)


def test_a_ledger_of_files(tmp_path):
    lake = Lake(shutil.copytree(SAMPLES / "lakehouse", tmp_path / "lakehouse"))
    [record] = lake.path("f").glob("_refresh/*[0-9].json")
    record.write_text(record.read_text().replace("/landing/", f"{tmp_path}/landing/"))
    (folder := tmp_path / "landing/2026").mkdir(parents=True)
    for n, price in ((1, "1.5"), (2, "2.5"), (3, "3")):
        (folder / f"{n}.csv").write_text(f"id,price\n{n},{price}\n")
    lake.refresh(f"CREATE STREAMING TABLE f AS SELECT * FROM STREAM read_files('{folder}/*.csv')")
    assert lake.rows("f") == [(1, 1.5), (2, 2.5), (3, 3.0)]


def restore_in_place(pg):
    """A restore gives tables new numbers. Put those in the log and the checkpoints, as if this were the old database."""
    dump = (SAMPLES / "postgres.sql").read_text().replace("'shop'", f"'{pg.name}'")
    psql = [program("psql"), "-X", "-q", "-v", "ON_ERROR_STOP=1", pg.server.url(pg.name)]
    subprocess.run(psql, input=dump, text=True, check=True, stdout=subprocess.DEVNULL)
    with Database(pg.environment) as database:
        table = resolve_one(database, named_source("t", "pg"))
    oid, layout = table.head.oid, digest(table.shape, [table.head.file])
    pg.sql(f"""
        UPDATE airflow_refresh.tracked SET relid = {oid}, member = {oid}, seal = '{table.head.seal}';
        UPDATE airflow_refresh.changes SET relid = {oid};
        UPDATE airflow_refresh.captured SET relid = {oid};
        UPDATE _airflow_refresh SET checkpoint = replace(replace(checkpoint, '[16386]', '[{oid}]'), '92167b64b1058ff3', '{layout}')""")
    with pg.connect(user="postgres") as admin:
        admin.execute(f"UPDATE airflow_refresh.consumers SET relid = {oid}, target_oid = target::regclass")


def test_a_postgres_database_with_unread_rows_and_partial_aggregates(pg):
    restore_in_place(pg)
    assert [pg.refresh(sql).result for sql in (VIEW, STREAM)] == ["recomputed", "appended"]
    assert (pg.rows("v"), pg.column("s", "id")) == ([(2,)], [1, 2, 3])


def test_a_warehouse_s_checkpoint(tmp_path):
    extra = {"refresh_version_query": "SELECT count(*) FROM {table}"}
    connection = Connection("w", "sqlite", extra=extra, connect=lambda: sqlite3.connect(tmp_path / "db"))
    engine, view = open_engine(Environment(connection=connection)), pipeline_of(VIEW, dialect="sqlite")
    with closing(sqlite3.connect(tmp_path / "db", isolation_level=None)) as database:
        database.executescript((SAMPLES / "warehouse.sql").read_text())
        assert [refresh(view, engine).method for _ in range(2)] == ["recompute", "none"]
        database.execute("INSERT INTO t VALUES (3)")
        assert (refresh(view, engine).result, database.execute("SELECT * FROM v").fetchall()) == ("recomputed", [(2,)])


def test_serialized_triggers_and_the_priority_strategy():
    from airflow_refresh_provider.plugin import RefreshPlugin

    watcher, health, sensor = triggers = [load_class(path)(**arguments) for path, arguments in STORED["triggers"]]
    assert [list(trigger.serialize()) for trigger in triggers] == STORED["triggers"]
    assert [rule.pacing.debounce for rule in WatchSpec.from_json(watcher.spec).rules] == [5, 0]
    assert (health.watched_dag_id, list(Wait.from_json(sensor.wait).spec.sources)) == ("d", ["main.default.t"])
    assert [load_class(STORED["priority_strategy"])] == RefreshPlugin.priority_weight_strategies


def test_what_sensors_and_tasks_left():
    assert Detection.from_json(STORED["sensor_event"]).signal.tables == ["main.default.t"]
    assert Timers.from_data(STORED["timers"]).watch.seen == {"main.default.t": "1"}
    assert (Halt.from_data(STORED["halt"]), Told.from_data(STORED["told"])) == (Halt(2), Told("3f2a"))


class Inner(Stored):
    MIGRATIONS = (lambda data: {"n": data["n"] + 1}, lambda data: {"n": data["n"] * 10})
    n: int


class Outer(Stored):
    inner: Inner


def test_each_kind_has_its_own_format_and_is_migrated_inside_others_too():
    stored = Outer.from_data({"format": 1, "inner": {"format": 1, "n": 1}})
    assert stored.to_data() == {"format": 1, "inner": {"format": 3, "n": 20}}
    assert (Outer.from_json(stored.to_json()), Inner.from_data({"format": 2, "n": 1}).n) == (stored, 10)
    with pytest.raises(RefreshError, match="Inner has format 4"):
        Outer.from_data({"inner": {"format": 4}})
