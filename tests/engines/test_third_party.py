"""A system from outside, installed under its entry point."""

import sqlite3
from contextlib import closing

import pytest

from airflow_refresh_provider.engines import registry
from airflow_refresh_provider.engines.cancellation import Cancellation
from airflow_refresh_provider.engines.environment import Connection, Environment
from airflow_refresh_provider.engines.registry import open_engine, open_probe
from airflow_refresh_provider.errors import RefreshError
from airflow_refresh_provider.model.naming import named_source
from airflow_refresh_provider.preview.forecast import forecast
from airflow_refresh_provider.refresh.reading import select
from airflow_refresh_provider.refresh.run import refresh
from airflow_refresh_provider.watching.readings import Version
from tests.engines import third_party
from tests.support.definitions import pipeline_of, project_of

STREAM = "CREATE STREAMING TABLE s AS SELECT * FROM STREAM t"


@pytest.fixture
def journal(tmp_path, monkeypatch):
    (installed := tmp_path / "journal-1.dist-info").mkdir()
    (installed / "METADATA").write_text("Name: journal\nVersion: 1\n")
    (installed / "entry_points.txt").write_text(f"[{registry.GROUP}]\njournal = {third_party.__name__}:SYSTEM\n")
    monkeypatch.syspath_prepend(tmp_path)
    environment = Environment(connection=Connection("j", "journal", str(tmp_path / "db")))
    with closing(sqlite3.connect(tmp_path / "db", isolation_level=None)) as database:
        database.execute("CREATE TABLE t AS SELECT 1 AS id")
        yield database, environment, lambda sql: refresh(pipeline_of(sql, dialect="sqlite"), open_engine(environment))


def test_a_third_party_s_system(journal):
    database, environment, run = journal
    definitions = ("CREATE MATERIALIZED VIEW v AS SELECT sum(id) AS total FROM t", STREAM)
    assert [run(sql).result for sql in definitions] == ["recomputed", "appended"]
    database.execute("INSERT INTO t VALUES (2)")
    foretold = forecast(project_of(*definitions, dialect="sqlite"), open_engine(environment), 60)
    assert (
        [foretold[name].method for name in "vs"]
        == [run(it).method for it in definitions]
        == ["recompute", "incremental"]
    )
    assert [run(sql).result for sql in definitions] == ["no_change"] * 2
    assert select(environment, "SELECT * FROM v, s", limit=9, cancellation=Cancellation()).rows == [(3, 1), (3, 2)]
    with closing(open_probe(environment, source := named_source("t", "j"))) as probe:
        assert probe.read([source]) == {"t": Version("2")}


@pytest.mark.parametrize(("choice", "ids"), [("same", [1, 2]), ("new", [1, 1, 2])])
def test_where_a_system_can_t_recognize_a_renamed_source_the_user_chooses(journal, choice, ids):
    database, _, run = journal
    run(STREAM)
    database.executescript("ALTER TABLE t RENAME TO u; INSERT INTO u VALUES (2)")
    with pytest.raises(RefreshError, match=r"read t and now reads u.*moved_source"):
        run("CREATE STREAMING TABLE s AS SELECT * FROM STREAM u")
    run(f"CREATE STREAMING TABLE s TBLPROPERTIES ('refresh.moved_source' = '{choice}') AS SELECT * FROM STREAM u")
    assert [id_ for (id_,) in database.execute("SELECT id FROM s ORDER BY id")] == ids
