"""A view's states are named after the text that sqlglot writes, which must be the same on each of its versions."""

import pytest

from airflow_refresh_provider.incremental.view import View
from airflow_refresh_provider.refresh import attempt
from tests.support.tables import OnLakehouse, OnPostgres

# The names are those that 0.2.0 stored, with sqlglot 30.41.
ON_LAKEHOUSE = {
    "SELECT k - j % 3 * 2 AS m, sum(price * 1.50BD) AS s, avg(x) AS x FROM a GROUP BY 1": "6f76a47adc82",
    "SELECT k, tag, max(j) AS j FROM a WHERE tag <> '\\u00e9' GROUP BY ROLLUP (k), tag": "96146f3601c6 cb023307c6a0",
    "SELECT tag, max_by(k, j) AS k FROM a JOIN b USING (k, j, tag) GROUP BY tag": "af41a4bbc59f",
    "SELECT k FROM a UNION SELECT k FROM b INTERSECT SELECT j FROM c": "42c6cb64e9a4 62adff0594ca",
}
ON_POSTGRES = {
    "SELECT k - j % 3 * 2 AS m, k > j IS TRUE AS more, sum(price) AS s, avg(x) AS x FROM a GROUP BY 1, 2": "3888a158ea6a",
    "SELECT k, tag, max(j) AS j FROM a WHERE tag !~ E'\\\\d' GROUP BY ROLLUP (k), tag": "45f9b5f6db91 aa4299502687",
    "SELECT date_part('dow', DATE '2027-01-01' + k) AS d, to_jsonb(a.j) ->> 0 AS e, count(*) FROM a GROUP BY 1, 2": (
        "3b65ce0c30fa 7d09ea5083b3"
    ),
    "SELECT k FROM a UNION SELECT k FROM b INTERSECT SELECT j FROM c": "29ec0869c0b8 ba163e8fdc70",
}
ROWS = [(1, 2, "a", 1, 0.5), (4, 2, "1", 2, 1.5), (2, 1, None, None, None)]


@pytest.fixture
def maintained(monkeypatch):
    """Gives a function that takes a view through changes in every table, and returns the names of its states."""
    views = []
    monkeypatch.setattr(attempt, "View", lambda *given, **more: views.append(View(*given, **more)) or views[-1])

    def maintain(tables, query):
        tables.insert("a", ROWS[:1])
        tables.refresh(query)
        for table in "abc":
            tables.insert(table, ROWS)
        tables.delete("a", "k = 4")
        tables.check(query)
        return " ".join(sorted(views[-1].states))

    return maintain


@pytest.mark.parametrize(("query", "names"), ON_LAKEHOUSE.items(), ids=range(len(ON_LAKEHOUSE)))
def test_on_the_lakehouse(lake, maintained, query, names):
    assert maintained(OnLakehouse(lake, None), query) == names


@pytest.mark.parametrize(("query", "names"), ON_POSTGRES.items(), ids=range(len(ON_POSTGRES)))
def test_on_postgres(pg, maintained, query, names):
    assert maintained(OnPostgres(pg, None), query) == names


def test_json_operators_with_any_operand_are_maintained_on_postgres(pg, maintained):
    document = "jsonb_build_object('a', j, 'it''s', k, 'l', jsonb_build_array(k, j))"
    picks = "d ->> tag AS p, d -> 'a'::text AS q, d -> 'l' -> -1 AS r, d ->> 'it''s' AS s, d #>> ARRAY['l', '0'] AS t"
    query = f"SELECT {picks}, count(*) FROM (SELECT {document} AS d, tag FROM a) AS docs GROUP BY 1, 2, 3, 4, 5"
    assert maintained(OnPostgres(pg, None), query)
