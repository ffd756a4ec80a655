"""A snapshot whose ``WITH VERSION`` picks the next of many versions."""

import pytest

from airflow_refresh_provider.errors import NotReady, SourceError
from tests.support.definitions import project_of

SNAPSHOT = "SELECT id, city FROM dumps WHERE n = (SELECT n FROM current_snapshot_version())"
NEXT = """SELECT n FROM dumps WHERE NOT EXISTS (SELECT 1 FROM last_snapshot_version())
    OR n > (SELECT n FROM last_snapshot_version()) ORDER BY n LIMIT 1"""
JOINED = """SELECT d.n FROM dumps AS d LEFT JOIN last_snapshot_version() AS l ON true
    WHERE l.n IS NULL OR d.n > l.n ORDER BY d.n LIMIT 1"""


def history(version=NEXT, snapshot=SNAPSHOT):
    return f"""CREATE STREAMING TABLE t
        FLOW AUTO CDC FROM SNAPSHOT ({snapshot}) WITH VERSION ({version}) KEYS (id) STORED AS SCD TYPE 2"""


@pytest.fixture
def home(home):
    home.create("dumps", {"id": int, "city": str, "n": int})
    return home


@pytest.mark.parametrize("version", [NEXT, JOINED])
def test_one_refresh_reads_each_new_version_in_order(home, version):
    assert home.refresh(history(version)).reason == "WITH VERSION gives no version yet"
    home.add("dumps", (1, "B", 2), (1, "A", 1), (2, "C", 1))
    assert home.refresh(history(version)).checkpoint.rows == 3
    assert home.rows("t") == [(1, "A", 1, 2), (1, "B", 2, None), (2, "C", 1, 2)]
    assert home.refresh(history(version)).method == "none"
    home.add("dumps", (1, "B", 3), (1, "D", 4), (1, "late", 0))
    outcome = home.refresh(history(version))
    assert home.rows("t") == [(1, "A", 1, 2), (1, "B", 2, 4), (1, "D", 4, None), (2, "C", 1, 2)]
    assert (outcome.result != "no_change", outcome.rows_inserted - outcome.rows_deleted) == (True, 1)
    home.refresh(history(version), full=True, allow_loss=True)
    assert (home.rows("t")[-2], len(home.rows("t"))) == ((1, "late", 0, 1), 5)


def test_the_least_later_version_is_null_once_all_are_read_and_its_name_may_be_quoted(home):
    name = "`N`" if home.is_lake else '"N"'
    version = f"SELECT min(n) AS {name} FROM dumps WHERE n > coalesce((SELECT {name} FROM last_snapshot_version()), 0)"
    sql = history(version, SNAPSHOT.replace("SELECT n", f"SELECT {name}"))
    assert home.refresh(sql).reason == "WITH VERSION gives no version yet"
    home.add("dumps", (1, "A", 1), (1, "B", 2))
    home.refresh(sql)
    assert home.rows("t") == [(1, "A", 1, 2), (1, "B", 2, None)]


@pytest.mark.parametrize(
    "sql",
    [
        history("SELECT max(n) FROM dumps"),
        history(NEXT.replace("n FROM dumps", "n AS v FROM dumps"), SNAPSHOT.replace("SELECT n", "SELECT v")),
    ],
)
def test_a_column_that_the_version_lacks_is_not_taken_from_the_outer_query(sql):
    assert "isn't named 'n'" in project_of(sql).errors[0].message


def test_a_file_s_text_stays_text_when_the_version_is_read_from_the_same_files(lake, tmp_path):
    (file := tmp_path / "in" / "a.csv").parent.mkdir()
    files = f"read_files('{file.parent}', format => 'csv')"
    for rows in ("1,1.50,1\n2,none,1", "1,1.50,2"):
        file.write_text(f"id,price,n\n{rows}\n")
        lake.refresh(history(f"SELECT max(n) FROM {files}", f"SELECT id, price FROM {files}"))
    assert lake.rows("t") == [(1, "1.50", 1, None), (2, "none", 1, 2)]


def test_a_version_that_fails_keeps_the_earlier_ones_and_is_read_once_it_is_mended(home):
    home.add("dumps", (1, "A", 1), (1, "B", 2), (1, "twice", 2))
    with pytest.raises(SourceError, match="several rows"):
        home.refresh(history())
    assert home.rows("t") == [(1, "A", 1, None)]
    home.delete("dumps", "city = 'twice'")
    home.refresh(history())
    assert home.rows("t") == [(1, "A", 1, 2), (1, "B", 2, None)]
    home.delete("dumps", "true")
    with pytest.raises(NotReady, match="Nothing was written"):
        home.refresh(history(), full=True, allow_loss=True)


def test_files_are_read_one_by_one_under_a_version_with_two_parts(lake, tmp_path):
    (folder := tmp_path / "in").mkdir()
    files = f"read_files('{folder}', format => 'csv')"
    sql = history(
        f"""SELECT struct(_metadata.file_size AS size, _metadata.file_name AS name) AS version FROM {files}
            WHERE NOT EXISTS (SELECT 1 FROM last_snapshot_version())
                OR struct(_metadata.file_size AS size, _metadata.file_name AS name) > (SELECT version FROM last_snapshot_version())
            ORDER BY 1 LIMIT 1""",
        f"SELECT * FROM {files} WHERE _metadata.file_name = (SELECT version.name FROM current_snapshot_version())",
    )
    for names in ("ab", "c"):
        for name in names:
            (folder / f"{name}.csv").write_text(f"id,city\n1,{name}\n")
        lake.refresh(sql)
    assert [(city, start["name"]) for _, city, start, _ in lake.rows("t")] == [(it, f"{it}.csv") for it in "abc"]


@pytest.mark.parametrize(
    "sql",
    [history(snapshot=NEXT), history(version=SNAPSHOT), f"CREATE MATERIALIZED VIEW v AS {SNAPSHOT}"],
)
def test_each_function_belongs_to_its_clause(sql):
    assert "can only be read in" in project_of(sql).errors[0].message
