"""Views under updates and deletes: the cases that random queries don't reach, on both engines."""

import random

import pytest

from airflow_refresh_provider.engines.cancellation import Cancellation
from airflow_refresh_provider.engines.registry import open_engine, open_keeper
from airflow_refresh_provider.errors import BrokenExpectation, RefreshError
from airflow_refresh_provider.model.naming import named_source
from airflow_refresh_provider.preview.explanation import explain
from airflow_refresh_provider.refresh import costs
from tests.support.definitions import pipeline_of
from tests.support.tables import OnLakehouse, OnPostgres

TOTALS = "SELECT k, sum(price) AS total FROM a GROUP BY k"


@pytest.fixture(params=[(OnLakehouse, "lake"), (OnPostgres, "pg")], ids=["lakehouse", "postgres"])
def tables(request):
    kind, home = request.param
    return kind(request.getfixturevalue(home), None)


def row(k=None, j=None, tag=None, price=None, x=None):
    return k, j, tag, price, x


def test_a_float_sum_is_exact_after_a_large_value_goes(tables):
    tables.insert("a", [row(1, x=1.0)])
    tables.refresh(query := "SELECT k, sum(x) AS s FROM a GROUP BY k")
    for value in (1e17, float("inf")):
        tables.insert("a", [row(1, 9, x=value)])
        tables.check(query)
        tables.delete("a", "j = 9")
        tables.check(query)
        assert tables.home.rows("v") == [(1, 1.0)]


def test_rows_that_never_existed_together_never_meet(tables):
    tables.insert("a", [row(1, 1)])
    tables.insert("c", [row(1, 2)])
    tables.refresh(query := "SELECT 12 / (c.j - a.j) AS share FROM a JOIN c ON a.k = c.k")
    for table in "ac":
        tables.update(table, "j", "j + 1", "k = 1")
    assert tables.check(query).result == "no_change"


def test_an_empty_global_aggregate_keeps_its_row(tables):
    tables.insert("a", [row(1, 5)])
    tables.refresh(query := "SELECT count(*) AS n, sum(j) AS s, min(j) AS m, count(DISTINCT k) AS d FROM a")
    tables.delete("a", "k = 1")
    tables.check(query)
    assert tables.home.rows("v") == [(0, None, None, 0)]


def test_only_as_many_duplicates_go_as_were_deleted(tables):
    tables.insert("a", [row(1, 1), row(1, 2), row(1, 3)])
    tables.refresh(query := "SELECT k FROM a")
    tables.delete("a", "j < 3")
    outcome = tables.check(query)
    assert (outcome.rows_inserted, outcome.rows_deleted, tables.home.rows("v")) == (0, 2, [(1,)])


def test_a_change_to_a_column_that_is_not_read_writes_nothing(tables):
    tables.insert("a", [row(1, 1)])
    before = tables.refresh(TOTALS).checkpoint
    tables.update("a", "j", "2", "k = 1")
    outcome = tables.check(TOTALS)
    assert (outcome.result, outcome.method, outcome.checkpoint.data_id) == ("no_change", "incremental", before.data_id)


def test_a_zero_keeps_its_sign(tables):
    tables.insert("c", [row(1, x=0.0)])
    tables.refresh(query := "SELECT x FROM c")
    tables.delete("c", "k = 1")
    tables.insert("c", [row(1, x=-0.0)])
    tables.check(query)
    assert repr(tables.home.rows("v")) == "[(-0.0,)]"


@pytest.mark.parametrize(
    "query",
    [
        "SELECT k, j FROM (SELECT *, row_number() OVER (PARTITION BY k ORDER BY x) AS n FROM a) AS r WHERE n = 1",
        "SELECT k, (SELECT j FROM a WHERE a.k = c.k ORDER BY x LIMIT 1) AS j FROM c",
        "SELECT k, j FROM a ORDER BY x LIMIT 1",
    ],
)
def test_a_pick_among_ties_goes_when_its_row_does(tables, query):
    tables.insert("c", [row(1)])
    tables.insert("a", [row(1, j, x=0.0) for j in range(5)])
    tables.refresh(query)
    for left in (4, 3, 2, 1):
        [(_, picked)] = tables.home.rows("v")
        tables.delete("a", f"j = {picked}")
        assert tables.refresh(query).method == "incremental"
        rows = tables.plain("SELECT k, j FROM a")
        assert len(rows) == left
        assert tables.home.rows("v")[0] in rows


def test_a_chain_is_incremental_with_no_further_set_up(tables):
    chain = {
        "v": "SELECT k, price FROM a WHERE j > 1",
        "w": TOTALS.replace("FROM a", "FROM v"),
        "z": "SELECT max(total) AS m FROM w",
    }
    chance = random.Random(1)
    for name, query in chain.items():
        tables.refresh(query, name, "")
    for _ in range(4):
        tables.insert(
            "a", [row(chance.randint(1, 2), chance.randint(1, 3), price=chance.randint(1, 9)) for _ in range(3)]
        )
        tables.update("a", "j", "j - 1", "k = 1")
        for name, query in chain.items():
            tables.check(query, name, "")


def test_declared_columns_and_expectations_apply_to_what_goes_too(tables):
    header = (
        "(n BIGINT, CONSTRAINT known EXPECT (n > 0) ON VIOLATION DROP ROW, CONSTRAINT small EXPECT (coalesce(n, 0) < 99) "
        "ON VIOLATION FAIL UPDATE)"
    )
    tables.insert("a", [row(1, price=-1), row(2, price=5), row(3, price=7)])
    tables.refresh(query := "SELECT price FROM a", header=header)
    tables.delete("a", "k = 1")
    tables.update("a", "price", "5.01", "k = 2")
    tables.update("a", "price", "0", "k = 3")
    outcome = tables.refresh(query, header=header)
    assert (outcome.result, outcome.rows_inserted, outcome.rows_deleted) == ("incremental", 0, 1)
    assert (outcome.violations, tables.home.rows("v")) == ({"known": 1, "small": 0}, [(5,)])
    tables.update("a", "price", "100", "k = 2")
    with pytest.raises(BrokenExpectation):
        tables.refresh(query, header=header)
    tables.update("a", "price", "6", "k = 2")
    assert (tables.refresh(query, header=header).result, tables.home.rows("v")) == ("incremental", [(6,)])


def test_a_failed_refresh_leaves_the_state_as_it_was(tables):
    query = "SELECT k, 10 / sum(j) AS share FROM a GROUP BY k"
    tables.insert("a", [row(1, 1), row(2, 1)])
    tables.refresh(query)
    tables.insert("a", [row(1, -1), row(2, 1)])
    with pytest.raises(RefreshError, match=r"(?i)by zero"):
        tables.refresh(query)
    tables.insert("a", [row(1, 5)])
    tables.check(query)


def test_auto_recomputes_a_large_change_and_says_why(tables, monkeypatch):
    monkeypatch.setattr(costs, "SMALL_SOURCE", 1000)
    monkeypatch.setattr(costs, "_measured_cost", lambda *_: 0)
    tables.insert("a", [row(n % 3, n, price=1) for n in range(40_000)])
    tables.refresh(TOTALS, header="")
    tables.update("a", "price", "2", "j < 30000")
    outcome = tables.refresh(TOTALS, header="")
    assert (outcome.method, "of the rows changed, and maintaining it is estimated" in outcome.reason) == (
        "recompute",
        True,
    )
    tables.update("a", "price", "3", "j = 1")
    assert "of a recompute's time" in tables.check(TOTALS, header="").reason
    tables.update("a", "price", "4", "j < 30000")
    tables.check(TOTALS)


def test_a_renamed_target_keeps_its_state_and_a_dropped_one_leaves_none(tables):
    tables.insert("a", [row(1, price=1), row(2, price=1)])
    tables.refresh(TOTALS)
    conn_id = "pg" if tables.dialect == "postgres" else None
    with open_keeper(tables.home.environment) as keeper:
        old, new = (keeper.qualify(named_source(name, conn_id)) for name in "vw")
        keeper.rename(old, new)
        tables.delete("a", "k = 1")
        tables.check(TOTALS, "w")
        keeper.drop(new)
    if conn_id:
        assert tables.plain("SELECT relname FROM pg_class WHERE starts_with(relname, '_airflow_refresh')") == []
    else:
        assert not tables.home.path("w").exists()


def explained(tables, query):
    pipeline = pipeline_of(
        f"CREATE MATERIALIZED VIEW v AS {query}", dialect=tables.dialect, lakehouse=tables.dialect != "postgres"
    )
    return explain(pipeline, open_engine(tables.home.environment), Cancellation(None))


def test_explain_names_the_stages_and_what_is_in_the_way(tables):
    found = explained(
        tables,
        "SELECT a.k, sum(place) AS s FROM a JOIN (SELECT k, rank() OVER (ORDER BY j) AS place FROM c) AS r ON r.k = a.k GROUP BY 1",
    )
    assert [(it["incremental_for"], it["obstacle"]) for it in found["sources"]] == [
        ("all changes", None),
        ("nothing", "a window function over all rows"),
    ]
    assert [line.replace("main.default.", "") for line in found["stages"]] == [
        "add the changes to each group's totals (stored)",
        "  join by the keys of the changed rows",
        "    read a",
        "    compute a window function again (stored)",
        "      read c",
    ]


def test_subqueries_that_give_the_same_rows_share_a_state_and_change_it_once(home):
    totals = "(SELECT id, count(*) AS n, max(size) AS most FROM t GROUP BY id)"
    sql = f"CREATE MATERIALIZED VIEW v AS SELECT * FROM {totals} AS a UNION ALL SELECT * FROM {totals} AS b"
    home.create("t", {"id": int, "size": int})
    for size in (1, 2, 3):
        home.add("t", (1, size))
        home.refresh(sql)
    home.delete("t", "size = 3")
    assert (home.refresh(sql).method, home.rows("v")) == ("incremental", [(1, 2, 2)] * 2)
