"""What the planner refuses, under which name, and what it expects maintenance to cost."""

import re

import pytest

from airflow_refresh_provider.incremental.estimate import relative_cost
from airflow_refresh_provider.incremental.rules.stage import NotMaintainable
from tests.support.in_memory import A, B, MemoryView

SORTED = "(SELECT k, v FROM a ORDER BY v)"


@pytest.mark.parametrize(
    ("query", "construct"),
    [
        ("SELECT k FROM a ASOF JOIN b USING (k)", "ASOF JOIN"),
        ("SELECT k FROM a TABLESAMPLE (10 PERCENT)", "TABLESAMPLE"),
        ("SELECT k FROM a ORDER BY ALL LIMIT 1", "ORDER BY ALL"),
        ("SELECT k FROM a LIMIT (SELECT count(*) FROM b)", "a subquery in LIMIT"),
        ("SELECT DISTINCT k FROM a ORDER BY v LIMIT 1", "DISTINCT that is sorted by something else"),
        (f"SELECT k FROM {SORTED} LIMIT 1", "a LIMIT that relies on a subquery's ORDER BY"),
        (f"SELECT k, list(v) AS l FROM {SORTED} GROUP BY k", "an aggregate that relies on a subquery's ORDER BY"),
        (f"SELECT DISTINCT ON (k) v FROM {SORTED}", "a DISTINCT ON that may rely on a subquery's ORDER BY"),
        (f"SELECT row_number() OVER () AS n FROM {SORTED}", "a window function that may rely on a subquery's ORDER BY"),
        ("SELECT k + 1 AS v FROM a GROUP BY k, v HAVING v > 1", "v, which is both a column and an alias"),
        ("SELECT a AS whole FROM a", "a, which may mean a system column or a whole row"),
    ],
)
def test_a_query_with_no_rule_is_refused_by_name(bench, query, construct):
    with pytest.raises(NotMaintainable, match=f"^{re.escape(construct)}$"):
        MemoryView(bench, query)


@pytest.mark.parametrize(
    ("part", "construct"),
    [
        ("WITH RECURSIVE r AS (SELECT k FROM b UNION SELECT k FROM r) SELECT k FROM r", "a recursive CTE"),
        ("SELECT rank() OVER (ORDER BY v) AS k FROM b", "a window function over all rows"),
        ("SELECT k FROM b ORDER BY k OFFSET 1", "LIMIT and OFFSET over all rows"),
    ],
)
def test_a_part_is_an_obstacle_only_when_its_own_source_changes(bench, part, construct):
    view = MemoryView(bench, f"SELECT a.v FROM a JOIN ({part}) AS part USING (k)").view
    assert (view.obstacle([A]), view.obstacle([B]), view.obstacle([A, B])) == (None, construct, construct)


def test_a_state_s_name_follows_its_meaning_and_not_its_spelling(bench):
    def states(query):
        return MemoryView(bench, query).view.states

    totals = states("SELECT k, sum(v) AS s FROM a GROUP BY k")
    assert states("select T.K as key, SUM(t.v) total from a t group by 1") == totals
    assert states("SELECT k, sum(v) AS s FROM b GROUP BY k").isdisjoint(totals)
    assert states("SELECT k, sum(v) AS s FROM a WHERE v > 0 GROUP BY k").isdisjoint(totals)


def cost(bench, query, changed, groups=1000):
    """Of maintaining the view when so many of a million rows of ``a`` change. A recompute costs 1."""
    view = MemoryView(bench, query).view
    return relative_cost(view, {A: (changed, 10**6)}, dict.fromkeys(view.states, groups))


@pytest.mark.parametrize("query", ["SELECT k, sum(v) AS s FROM a GROUP BY k", "SELECT k FROM a JOIN b USING (k)"])
def test_a_small_change_is_cheaper_than_a_recompute_and_a_large_one_is_not(bench, query):
    assert cost(bench, query, 1000) < 0.1
    assert cost(bench, query, 500_000) > 1


def test_looking_rows_up_costs_more_than_filtering_them(bench):
    assert cost(bench, "SELECT k FROM a JOIN b USING (k)", 1000) > cost(bench, "SELECT k FROM a WHERE v > 0", 1000)


@pytest.mark.parametrize(("aggregate", "regroups"), [("median(v)", True), ("sum(x)", True), ("sum(v)", False)])
def test_computing_groups_again_costs_a_recompute_once_all_of_them_change(bench, aggregate, regroups):
    query = f"SELECT k, {aggregate} AS s FROM a GROUP BY k"
    assert cost(bench, query, 100, groups=100_000) < 0.1
    assert (cost(bench, query, 100, groups=10) > 1) == regroups


def test_a_stage_that_reads_all_rows_costs_more_than_a_recompute(bench):
    assert cost(bench, "SELECT rank() OVER (ORDER BY v) AS n FROM a", 1) > 1
