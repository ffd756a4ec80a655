"""Views that 0.2.0 built with a translation that it hadn't checked."""

from contextlib import closing
from datetime import datetime, timezone

import pytest

from airflow_refresh_provider.errors import NewRowsMisfit, QueryError
from tests.sql.test_char_columns import AB, write
from tests.sql.test_other_dialects import SAMPLED, run, view
from tests.upgrade.release import RELEASE_0_2, Release


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    with closing(Release(RELEASE_0_2, tmp_path_factory.mktemp("release"))) as release:
        yield release


def test_one_that_is_now_refused_is_not_called_fresh_and_a_checked_one_is_not_rebuilt(release, lake):
    lake.write("t", at=[datetime(2027, 1, 1, 12, tzinfo=timezone.utc)])
    checked = view(SAMPLED.partition(" TABLESAMPLE")[0], name="checked")
    assert [release.refresh(lake, sql) for sql in (view(SAMPLED), checked)] == ["recomputed"] * 2
    for _ in range(2):
        with pytest.raises(QueryError, match="uses TABLESAMPLE"):
            lake.refresh(view(SAMPLED))
        assert lake.refresh(checked).method == "none"


@pytest.mark.parametrize(
    ("home", "dialect", "value", "before", "after"),
    [("lake", "postgres", "7 / 2", 3.5, 3), ("pg", "databricks", "substr('Spark SQL', -3)", "Spark SQL", "SQL")],
)
def test_one_whose_values_are_now_corrected_is_recomputed_once(request, release, home, dialect, value, before, after):
    system = request.getfixturevalue(home)
    system.write("t", id=[1]) if home == "lake" else system.sql("CREATE TABLE t AS SELECT 1 AS id")
    assert release.refresh(system, sql := view(f"SELECT {value} AS x FROM t"), dialect=dialect) == "recomputed"
    assert system.rows("v") == [(before,)]
    assert [run(system, dialect, sql).method for _ in range(2)] == ["recompute", "none"]
    assert system.rows("v") == [(after,)]


def test_a_stream_in_postgres_sql_keeps_the_names_that_duckdb_gave_its_columns(release, lake):
    sql = "CREATE STREAMING TABLE s AS SELECT lower(name), id + 1, id::text FROM STREAM t"
    lake.write("t", id=[1], name=["A"])
    assert release.refresh(lake, sql, dialect="postgres") == "appended"
    for _ in range(2):
        lake.write("t", id=[1], name=["A"])
        run(lake, "postgres", sql)
    assert lake.rows("s") == [("a", 2, "1")] * 3


def test_a_stream_of_files_in_duckdb_s_sql_keeps_the_names_of_its_columns(release, lake, tmp_path):
    (folder := tmp_path / "in").mkdir()
    sql = f"""CREATE STREAMING TABLE s AS SELECT len(name), mod(id, 2), substr(name, 2), upper(name), id + 1
        FROM STREAM read_files('{folder}', format => 'csv')"""
    (folder / "1.csv").write_text("id,name\n1,ab\n")
    assert release.refresh(lake, sql, dialect="duckdb") == "appended"
    for id_ in (3, 5):
        (folder / f"{id_}.csv").write_text(f"id,name\n{id_},ab\n")
        run(lake, "duckdb", sql)
    assert lake.rows("s") == [(2, 1, "b", "AB", id_ + 1) for id_ in (1, 3, 5)]


def test_one_that_compared_a_char_as_plain_text_is_recomputed_once(release, lake):
    write(lake, AB)
    assert release.refresh(lake, sql := view("SELECT count(*) AS n FROM t WHERE c = 'ab'")) == "recomputed"
    assert lake.rows("v") == [(0,)]
    assert [lake.refresh(sql).method for _ in range(2)] == ["recompute", "none"]
    assert lake.rows("v") == [(1,)]


@pytest.mark.parametrize("zone", ["UTC", "Europe/Paris"])
def test_a_stream_s_times_are_never_shifted_to_fit_the_type_that_they_had(release, pg, zone):
    sql = "CREATE STREAMING TABLE s AS SELECT date_trunc('day', at) AS day FROM STREAM t"
    pg.sql(
        f"ALTER DATABASE {pg.name} SET timezone = '{zone}'; CREATE TABLE t AS SELECT timestamp '2027-01-01 12:00' AS at"
    )
    release.track(pg, "t")
    assert release.refresh(pg, sql, dialect="databricks") == "appended"
    pg.sql("INSERT INTO t SELECT * FROM t")
    if zone != "UTC":
        with pytest.raises(NewRowsMisfit, match="Cast it in the query"):
            run(pg, "databricks", sql)
        sql = sql.replace("date_trunc('day', at)", "CAST(date_trunc('day', at) AS TIMESTAMP_NTZ)")
    run(pg, "databricks", sql)
    assert pg.rows("s") == [(datetime(2027, 1, 1),)] * 2
