"""``erase`` on tables that aggregate a stream. The person has the id ``HER``, and ``SECRET`` in her address."""

import pytest

from airflow_refresh_provider.engines.cancellation import Cancellation
from airflow_refresh_provider.engines.registry import open_engine
from airflow_refresh_provider.errors import LossNotAllowed
from airflow_refresh_provider.refresh.erasure.condition import Condition
from airflow_refresh_provider.refresh.erasure.table import erase_from, search_totals
from tests.refresh.test_erase import HER, SECRET, Tables
from tests.support.traces import traces

WHERE = f"customer_id = {HER}"
ORDERS = [(1, 1, "a@x", 10), (1, HER, "SECRET@x", 5), (2, HER, "SECRET@x", 7), (3, 2, "b@x", 1), (1, 2, "b@x", -1)]
FROM = "FROM STREAM(feed) WITH (SKIPCHANGECOMMITS)"
DAILY = f"AS SELECT d, sum(total) AS revenue, count(DISTINCT customer_id) AS n {FROM} GROUP BY d"


def purged(home, definition, *more):
    """Return the tables once their source no longer has the rows."""
    home.create("feed", {"d": int, "customer_id": int, "email": str, "total": int})
    home.add("feed", *ORDERS)
    (tables := Tables(home.system, f"CREATE STREAMING TABLE s {definition};", *more)).refresh()
    home.delete("feed", "1 = 1")
    return tables


def on_s(step, tables, where=WHERE):
    return step(
        tables.project.find("s"), open_engine(tables.environment), Condition(where, tables.dialect), Cancellation(60)
    )


def ours(home, *marks):
    return [it for it in traces(home.system, *marks) if "default/feed" not in it]


def slow(*case):
    return pytest.param(*case, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("definition", "where", "left", "later"),
    [
        (DAILY, WHERE, [(1, 9, 2), (3, 1, 1)], [(1, 9, 2), (3, 5, 2)]),
        slow(
            f"AS SELECT customer_id AS who, max(email) AS email {FROM} GROUP BY 1",
            WHERE,
            [(1, "a@x"), (2, "b@x")],
            [(1, "c@x"), (2, "b@x")],
        ),
        slow(
            f"(who, n) AS SELECT customer_id, count(*) {FROM} GROUP BY 1 HAVING count(*) < 2",
            f"who = {HER}",
            [(1, 1)],
            [],
        ),
        slow(
            f"AS SELECT count(DISTINCT CASE WHEN total > 1 THEN customer_id END) AS n {FROM} WHERE d = 2",
            WHERE,
            [(0,)],
            [(0,)],
        ),
        slow(
            f"AS SELECT customer_id, rank() OVER (ORDER BY sum(total) DESC) AS place {FROM} GROUP BY 1",
            WHERE,
            [(1, 1), (2, 2)],
            [(1, 1), (2, 2)],
        ),
        slow(f"AS SELECT count(DISTINCT lower(email)) AS n {FROM}", "totals0_c0 = 'secret@x'", [(2,)], [(3,)]),
    ],
)
def test_her_groups_and_distinct_values_leave_and_the_table_goes_on(home, definition, where, left, later):
    tables = purged(home, definition)
    found, marks = on_s(search_totals, tables, where), (HER, SECRET, "secret@")
    assert ours(home, *marks)
    tables.erase(where)
    assert tables.findings["s"].erased == found.matching > 0
    assert (home.rows("s"), ours(home, *marks), on_s(search_totals, tables, where)) == (left, [], (0, "", []))
    with pytest.raises(LossNotAllowed, match="rows were erased from it"):
        tables.refresh(full=True)
    home.add("feed", (3, 1, "c@x", 4))
    tables.refresh()
    assert home.rows("s") == later


@pytest.mark.slow
def test_a_stream_below_distinct_rows_goes_on(home):
    below = "CREATE STREAMING TABLE below AS SELECT * FROM STREAM s;"
    tables = purged(home, f"AS SELECT DISTINCT customer_id, email {FROM}", below)
    assert (tables.erase(WHERE), ours(home, HER, SECRET)) == ({}, [])
    home.add("feed", (1, 3, "c@x", 1), (1, 1, "a@x", 1))
    tables.refresh()
    assert home.rows("below") == [(1, "a@x"), (2, "b@x"), (3, "c@x")]


@pytest.mark.slow
def test_files_that_are_gone_aren_t_missed_and_unread_ones_aren_t_lost(lake, tmp_path):
    (landing := tmp_path / "in").mkdir()
    files = f"STREAM read_files('{landing}', format => 'csv', header => true)"
    tables = Tables(lake, f"CREATE STREAMING TABLE s AS SELECT count(DISTINCT Customer_Id) AS n FROM {files}")
    (landing / "1.csv").write_text(f"Customer_Id\n1\n{HER}\n")
    tables.refresh()
    (landing / "1.csv").unlink()
    assert on_s(search_totals, tables).matching == 1
    (landing / "2.csv").write_text("Customer_Id\n2\n3\n")
    assert (on_s(erase_from, tables).rows, lake.rows("s")) == (1, [(1,)])
    tables.refresh()
    assert lake.rows("s") == [(3,)]


@pytest.mark.parametrize(
    ("outputs", "doubt"),
    [
        ("d, sum(total) AS revenue, max(total) AS most", None),
        ("d, max(customer_id) AS last", "a max of customer_id, which may be the person's"),
        slow("d, min(customer_id) AS first", None),
        slow("d, max(email) AS last", "a max of email, which may be the person's"),
        slow("d, count(DISTINCT email) AS n", "values of email, which the condition can't judge"),
        slow("DISTINCT d, email", "erase it by the column email"),
        slow("d, count(DISTINCT customer_id + 1) AS n", "erase it by the column totals0_c1"),
        slow("d, count(DISTINCT customer_id + 1) AS n, count(DISTINCT nullif(customer_id, 1)) AS m", "totals0_c1"),
    ],
)
def test_totals_that_can_t_be_judged_are_doubted_unless_they_are_anonymous(home, outputs, doubt):
    groups = " GROUP BY d" * ("DISTINCT d," not in outputs)
    tables = purged(home, f"AS SELECT {outputs} {FROM} WHERE d <> 2{groups}")
    found = on_s(search_totals, tables)
    assert any(doubt in it for it in found.doubts) if doubt else found.doubts == []
    assert tables.erasure(WHERE).preview()[-1].problems == found.doubts
    if "nullif" not in outputs:
        assert (found.matching, on_s(erase_from, tables).rows) == (None, 0)
        assert found.note.startswith("Its totals aren't kept by the condition's columns, so they stay.")
        assert ("a max of total, which may come from one of the rows" in found.note) == ("most" in outputs)


@pytest.mark.slow
def test_a_name_that_two_sources_have_erases_only_what_the_table_calls_so(home):
    for lookup in ("people", "days"):
        home.create(lookup, {"id": int})
        home.add(lookup, (1,), (2,), (3,))
    joins = "JOIN people ON people.id = customer_id JOIN days ON days.id = d"
    tables = purged(home, f"AS SELECT DISTINCT people.id AS who, days.id AS day_id {FROM} {joins}")
    assert (on_s(erase_from, tables, "id = 1").rows, len(on_s(search_totals, tables, "id = 1").doubts)) == (0, 2)
    assert (on_s(erase_from, tables, "who = 1").rows, home.rows("s")) == (1, [(2, 1), (2, 3)])
