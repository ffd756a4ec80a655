"""Each rule's changes are the difference between two recomputes."""

import random
from collections import Counter

import pytest

from airflow_refresh_provider.errors import OutOfStep
from tests.support.in_memory import MemoryView

RULES = [
    ("Table", "SELECT k FROM a"),
    ("Join", "SELECT k, v * 2 AS w FROM a WHERE v > 1"),
    ("Join", "SELECT a.v, b.v AS w FROM a JOIN b USING (k)"),
    ("Join", "SELECT a.k, b.v FROM a LEFT JOIN b ON a.k = b.k AND b.v > 1"),
    ("Join", "SELECT one.v, two.v AS w FROM a AS one JOIN a AS two ON one.k = two.v"),
    ("Join", "SELECT k, v FROM a WHERE NOT EXISTS (SELECT 1 FROM b WHERE b.k = a.k AND b.v > a.v)"),
    ("Join", "SELECT k FROM a WHERE v NOT IN (SELECT v FROM b WHERE k = 1)"),
    ("FullJoin", "SELECT k, a.v, b.v AS w FROM a FULL JOIN b USING (k)"),
    ("Picks", "SELECT k, (SELECT b.v FROM b WHERE b.k = a.k ORDER BY b.v LIMIT 1) AS least FROM a"),
    ("Partials", "SELECT k, count(*) AS n, count(v) AS m, sum(v) AS s FROM a GROUP BY k"),
    ("Partials", "SELECT k, min(v) AS least, max(v) AS most, sum(x) AS s FROM a GROUP BY k HAVING count(*) > 1"),
    ("Partials", "SELECT count(DISTINCT v) AS n, avg(x) AS mean FROM a"),
    ("Partials", "SELECT DISTINCT k, v FROM a"),
    ("Partitions", "SELECT k, median(v) AS middle FROM a GROUP BY k"),
    ("Partitions", "SELECT k, v FROM a QUALIFY rank() OVER (PARTITION BY k ORDER BY v) = 1"),
    ("Partitions", "SELECT DISTINCT ON (k) k, v FROM a ORDER BY k, v"),
    ("Partitions", "SELECT k FROM a EXCEPT ALL SELECT k FROM b"),
    ("Top", "SELECT k, v FROM a ORDER BY v DESC, k LIMIT 3"),
    ("UnionAll", "SELECT k FROM a UNION ALL SELECT v FROM b"),
]


def some_rows(draw, count):
    """Of few values, so that keys meet, rows repeat and NULLs are common."""
    return [(*draw.choices([1, 2, 3, None], k=2), draw.choice([0.5, 2.0, None])) for _ in range(count)]


@pytest.mark.parametrize(("rule", "query"), RULES)
def test_a_rule_gives_what_a_recompute_would_change(bench, rule, query):
    draw = random.Random(query)
    view = MemoryView(bench, query, a=some_rows(draw, 6), b=some_rows(draw, 4))
    assert rule in {type(stage).__name__ for stage in view.view.stages}
    results = [view.recomputed()]
    # Each step gives tables their numbers of inserted and deleted rows. The last one empties them.
    for step in [{"a": (3, 0)}, {"b": (2, 2)}, {"a": (0, 3)}, {"a": (3, 3), "b": (2, 2)}, {"a": (0, 6), "b": (0, 4)}]:
        rows = {source.name: list(counts.elements()) for source, counts in view.rows.items()}
        changes = {it: (some_rows(draw, new), draw.sample(rows[it], gone)) for it, (new, gone) in step.items()}
        gained, lost = view.change(**changes)
        before, after = results[-1], view.recomputed()
        assert (gained, lost) == (after - before, before - after)
        results.append(after)
    assert any(result != results[0] for result in results)


def test_a_change_to_a_column_that_is_not_read_changes_no_state(bench):
    view = MemoryView(bench, "SELECT k, count(*) AS n FROM a GROUP BY k", a=[(1, 1, None)])
    before = dict(view.states.tables)
    assert view.change(a=([(1, 2, None)], [(1, 1, None)])) == (Counter(), Counter())
    assert view.states.tables == before


def test_a_sum_of_floats_is_computed_again_after_a_delete(bench):
    view = MemoryView(bench, "SELECT k, sum(x) AS s FROM a GROUP BY k", a=[(1, 1, 1.0), (1, 2, 1e17)])
    assert view.change(a=([], [(1, 2, 1e17)])) == ({(1, 1.0): 1}, {(1, 1e17): 1})


def test_the_next_best_row_takes_the_place_of_a_deleted_one(bench):
    view = MemoryView(bench, "SELECT v FROM a ORDER BY v DESC LIMIT 2", a=[(1, v, None) for v in (10, 20, 30)])
    assert view.change(a=([(1, 5, None)], [(1, 30, None)])) == ({(10,): 1}, {(30,): 1})


def test_a_delete_that_no_group_has_counted_is_noticed(bench):
    view = MemoryView(bench, "SELECT k, count(*) AS n FROM a GROUP BY k", a=[(1, 1, None)])
    with pytest.raises(OutOfStep, match="weren't counted"):
        view.change(a=([], [(2, 1, None)]))


def test_a_window_keeps_only_the_rows_that_qualify(bench):
    query = "SELECT k, v FROM a QUALIFY row_number() OVER (PARTITION BY k ORDER BY v) = 1"
    view = MemoryView(bench, query, a=[(k, v, None) for k in (1, 2) for v in range(5)])
    assert list(view.state_rows.values()) == [2]


def test_a_part_with_no_rule_is_kept_and_joined_to_the_changes_of_other_tables(bench):
    counting = "SELECT k FROM b UNION ALL SELECT k - 1 FROM down WHERE k > 1"
    query = f"WITH RECURSIVE down AS ({counting}) SELECT a.v FROM a JOIN down USING (k)"
    view = MemoryView(bench, query, b=[(2, None, None)])
    assert list(view.state_rows.values()) == [2]
    assert view.change(a=([(1, 10, None), (3, 30, None)], [])) == ({(10,): 1}, {})
