"""Targets and unread rows that an earlier release's own code made go on under this one, with no rebuild."""

import shutil
import subprocess
from contextlib import closing

import pytest

from airflow_refresh_provider.engines.postgres.database import Database
from airflow_refresh_provider.engines.postgres.log import LOG_FORMAT, log_format
from airflow_refresh_provider.errors import RefreshError
from tests.compatibility.release import RELEASES, Release
from tests.support.servers import program
from tests.support.warehouse import Warehouse

CHAIN = [
    "CREATE STREAMING TABLE s AS SELECT * FROM STREAM t",
    "CREATE STREAMING TABLE chained AS SELECT * FROM STREAM s",
    "CREATE MATERIALIZED VIEW total AS SELECT id % 2 AS odd, sum(id) AS id, avg(id) AS mean FROM s GROUP BY 1",
    "CREATE MATERIALIZED VIEW copied AS SELECT * FROM t WHERE id > 0",
]
FILES = "CREATE STREAMING TABLE f AS SELECT id FROM STREAM read_files('{}', format => 'csv')"


@pytest.fixture(scope="module", params=RELEASES)
def release(request, tmp_path_factory):
    with closing(Release(request.param, tmp_path_factory.mktemp("release"))) as release:
        yield release


def check_chain(release, system, insert, has_unread_rows):
    for n in (1, 2):
        insert(n)
        results = [release.refresh(system, sql) for sql in CHAIN]
    assert results == ["appended", "appended", "incremental", "incremental"]
    if has_unread_rows:
        insert(3)
        release.refresh(system, CHAIN[0])
    else:
        assert [system.refresh(sql).method for sql in CHAIN] == ["none"] * 4
        insert(3)
    insert(4)
    assert [system.refresh(sql).method for sql in CHAIN] == ["incremental"] * 4
    assert [system.refresh(sql).method for sql in CHAIN] == ["none"] * 4
    assert [system.column(name, "id") for name in ("s", "chained", "copied")] == [[1, 2, 3, 4]] * 3
    assert system.rows("total") == [(0, 6, 3), (1, 4, 2)]
    assert "Upgrade airflow-refresh-provider" in release.refresh(system, CHAIN[0])


@pytest.mark.parametrize("has_unread_rows", [True, False])
def test_on_the_lakehouse(release, lake, has_unread_rows):
    check_chain(release, lake, lambda n: lake.write("t", id=[n]), has_unread_rows)


@pytest.mark.parametrize("has_unread_rows", [True, False])
@pytest.mark.parametrize("upgrades_the_log", [True, False])
def test_on_postgres(release, pg, has_unread_rows, upgrades_the_log):
    def insert(n):
        pg.sql(f"INSERT INTO t VALUES ({n})")
        if n == 4 and upgrades_the_log:
            pg.track("t")

    pg.sql("CREATE TABLE t (id int)")
    release.track(pg, "t")
    check_chain(release, pg, insert, has_unread_rows)
    with Database(pg.environment) as database:
        assert log_format(database) == (LOG_FORMAT if upgrades_the_log else 1)
    assert pg.sql("TABLE airflow_refresh.captured") == []


def test_a_source_that_is_respelled_along_with_the_upgrade(release, lake, pg):
    pg.sql("CREATE TABLE t AS SELECT 1 AS id")
    release.track(pg, "t")
    lake.write("t", id=[1])
    for system, name in ((pg, "public.t"), (lake, f"delta.`{lake.path('t')}`")):
        release.refresh(system, CHAIN[0])
        assert system.refresh(f"CREATE STREAMING TABLE s AS SELECT * FROM STREAM {name}").result == "no_change"


@pytest.mark.parametrize(
    ("before", "after"), [("in/a", "in/a"), ("in/a/*.csv", "in/*/*.csv"), ("in/a/1.csv", "in"), ("in", "in/a")]
)
@pytest.mark.parametrize("new_commit", [False, True])
def test_a_ledger_of_files(release, lake, tmp_path, before, after, new_commit):
    (folder := tmp_path / "versions/aaaaaaa").joinpath("in/a").mkdir(parents=True)
    (folder / "in/a/1.csv").write_text("id\n1\n")
    assert release.refresh(lake, FILES.format(before), folder) == "appended"
    if new_commit:
        folder = shutil.copytree(folder, tmp_path / "versions/bbbbbbb", copy_function=shutil.copyfile)
    (folder / "in/a/2.csv").write_text("id\n2\n")
    assert (lake.refresh(FILES.format(after), folder).rows_inserted, lake.column("f", "id")) == (1, [1, 2])


def test_a_view_over_files_is_not_rebuilt_and_remembers_their_columns(release, lake, tmp_path):
    (tmp_path / "in").mkdir()
    (file := tmp_path / "in/1.csv").write_text("id\n1\n")
    release.refresh(lake, sql := "CREATE MATERIALIZED VIEW v AS SELECT * FROM read_files('in/*.csv')", tmp_path)
    assert lake.refresh(sql, tmp_path).method == "none"
    file.unlink()
    assert (lake.refresh(sql, tmp_path).rows_deleted, lake.rows("v")) == (1, [])


def test_an_upgraded_log_equals_a_fresh_one(release, postgres, pg):
    def schema(warehouse):
        command = [
            program("pg_dump"),
            "--schema-only",
            "--no-owner",
            "-n",
            "airflow_refresh",
            postgres.url(warehouse.name),
        ]
        return [line for line in subprocess.check_output(command, text=True).splitlines() if not line.startswith("\\")]

    with closing(Warehouse(postgres)) as fresh:
        for warehouse in (pg, fresh):
            warehouse.sql("CREATE TABLE t (id int)")
        release.track(pg, "t")
        fresh.track("t")
        assert schema(pg) != schema(fresh)
        pg.track("t")
        assert schema(pg) == schema(fresh)
        for warehouse in (pg, fresh):  # As after a restore with --no-comments.
            warehouse.sql("COMMENT ON TABLE airflow_refresh.tracked IS NULL")
        pg.track("t")
        assert schema(pg) == schema(fresh)


def test_a_log_of_a_later_format_is_refused(pg):
    pg.sql("CREATE TABLE t (id int)")
    pg.track("t")
    pg.sql("COMMENT ON TABLE airflow_refresh.tracked IS 'format 99'")
    with pytest.raises(RefreshError, match=r"trigger log .* has format 99.*Upgrade"):
        pg.refresh(CHAIN[0])
