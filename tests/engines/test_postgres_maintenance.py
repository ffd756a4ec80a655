"""What is particular to maintaining views in PostgreSQL: its SQL, its types, and the capture of old rows."""

import pytest

from airflow_refresh_provider.engines.cancellation import Cancellation
from airflow_refresh_provider.engines.registry import open_engine
from airflow_refresh_provider.refresh.explanation import explain
from tests.support.definitions import pipeline_of

SHOP = """
CREATE TYPE mood AS ENUM ('sad', 'glad');
CREATE COLLATION any_case (provider = icu, locale = 'und-u-ks-level2', deterministic = false);
CREATE AGGREGATE product(numeric) (sfunc = numeric_mul, stype = numeric, initcond = 1);
CREATE TABLE "Customers" (id int PRIMARY KEY, "Full Name" text, boss int, mood mood, email text COLLATE any_case);
CREATE TABLE orders (
    id bigint PRIMARY KEY, customer int REFERENCES "Customers" ON DELETE CASCADE, total numeric, wait interval, doc json, tags text[]);
INSERT INTO "Customers" VALUES (1, 'Ann', NULL, 'sad', 'a@x'), (2, 'Bo', 1, 'glad', 'b@x'), (3, 'Cy', 2, NULL, 'c@x');
INSERT INTO orders VALUES (1, 1, 1.0, '1 mon', '{"a": 1}', '{x,y}'), (2, 1, 2.125, '1 day', '{"a": 2}', '{}'),
    (3, 2, 'NaN', NULL, NULL, NULL), (4, 2, 3, '2 days', '{"b": []}', '{z}'), (5, 3, 4, NULL, '{}', '{x}')"""
CHANGES = [
    "UPDATE orders SET total = 1.00, wait = '30 days', doc = '{\"a\":1}' WHERE id = 1",
    "DELETE FROM orders WHERE id IN (2, 3)",
    "INSERT INTO orders VALUES (4, 1, 5), (6, 2, 6) ON CONFLICT (id) DO UPDATE SET customer = excluded.customer",
    """UPDATE "Customers" SET email = upper(email), mood = 'glad'; DELETE FROM "Customers" WHERE id = 3""",
]
QUERIES = [
    "SELECT * FROM orders",
    "SELECT customer, sum(total), avg(total), sum(wait) AS wait FROM orders GROUP BY customer",
    "SELECT total, count(*) FROM orders GROUP BY total",
    'SELECT DISTINCT email, mood FROM "Customers"',
    'SELECT c.id, c."Full Name", count(o.id) FROM "Customers" c LEFT JOIN orders o ON o.customer = c.id GROUP BY c.id',
    "SELECT customer, product(total), string_agg(id::text, ',' ORDER BY id), jsonb_agg(doc ORDER BY id) FROM orders GROUP BY 1",
    "SELECT id, tag, n FROM orders, unnest(tags) WITH ORDINALITY AS t (tag, n)",
    "SELECT o.id, e.key FROM orders o LEFT JOIN LATERAL json_each(o.doc) e ON true",
    "SELECT customer FROM (SELECT customer, unnest(tags) AS tag FROM orders) AS t",
    'SELECT c.id, o.total FROM "Customers" c LEFT JOIN LATERAL (SELECT * FROM orders WHERE customer = c.id ORDER BY id LIMIT 1) o ON true',
    'SELECT id, ARRAY(SELECT total FROM orders WHERE customer = c.id ORDER BY id DESC) AS totals FROM "Customers" c',
    'SELECT * FROM "Customers" FULL JOIN orders USING (id)',
    "SELECT id, total FROM orders UNION SELECT NULL, NULL UNION ALL SELECT 7, '8.5'",
    "SELECT id, sum(total) OVER w AS so_far, lag(id) OVER w FROM orders WINDOW w AS (PARTITION BY customer ORDER BY id)",
    "SELECT customer, wait, grouping(customer, wait), count(*) FROM orders WHERE id > 1 GROUP BY CUBE (customer, wait)",
    "SELECT customer, sum(total) / (SELECT sum(total) FROM orders) AS share FROM orders GROUP BY 1",
    'SELECT customer, max(id) FROM orders o GROUP BY 1 HAVING EXISTS (SELECT FROM "Customers" WHERE id < max(o.id))',
    "SELECT name, count(*) FROM orders JOIN (VALUES (1, 'one'), (2, 'two')) AS v (customer, name) USING (customer) GROUP BY 1",
]


@pytest.fixture
def shop(pg):
    pg.sql(SHOP)
    pg.track('"Customers"', "orders")
    return pg


def view(query, name="v"):
    return f"CREATE MATERIALIZED VIEW {name} AS {query}"


def as_text(pg, query):
    return sorted(pg.sql(f'SELECT ROW(_row.*)::text COLLATE "C" FROM ({query}) AS _row'))


def test_values_are_spelled_as_a_recompute_spells_them(shop):
    for change in ["SELECT", *CHANGES]:
        shop.sql(change)
        for number, query in enumerate(QUERIES):
            outcome = shop.refresh(view(query, f"v{number}"))
            assert as_text(shop, f"TABLE v{number}") == as_text(shop, query), (query, change)
            assert change == "SELECT" or outcome.method != "recompute", (query, change, outcome.reason)


def test_a_part_with_no_rule_is_kept_until_its_own_source_changes(shop):
    query = """
        WITH RECURSIVE team AS (
            SELECT id, id AS top FROM "Customers" WHERE boss IS NULL
            UNION ALL SELECT c.id, top FROM "Customers" c JOIN team ON c.boss = team.id)
        SELECT top, count(*) FROM team JOIN orders ON customer = team.id GROUP BY top"""
    shop.refresh(view(query))
    shop.sql("DELETE FROM orders WHERE id = 1")
    assert (shop.refresh(view(query)).method, shop.rows("v")) == ("incremental", [(1, 4)])
    shop.sql('UPDATE "Customers" SET boss = NULL WHERE id = 3')
    assert (shop.refresh(view(query)).reason, shop.rows("v")) == ("a recursive CTE", [(1, 3), (3, 1)])


def test_an_aggregate_over_a_sorted_subquery_is_recomputed(shop):
    query = "SELECT customer, array_agg(id) FROM (SELECT * FROM orders ORDER BY id DESC) AS o GROUP BY 1"
    shop.refresh(view(query))
    shop.sql("DELETE FROM orders WHERE id = 5")
    assert shop.refresh(view(query)).reason == "an aggregate that relies on a subquery's ORDER BY"


def test_truncate_recomputes(shop):
    shop.refresh(view(QUERIES[2]))
    shop.sql("DELETE FROM orders WHERE id = 1; TRUNCATE orders; INSERT INTO orders VALUES (9, 1, 2)")
    assert ("TRUNCATE" in shop.refresh(view(QUERIES[2])).reason, shop.rows("v")) == (True, [(2, 1)])


def test_old_rows_are_captured_only_while_a_view_has_a_use_for_them(shop):
    def captures():
        shop.sql("UPDATE orders SET total = total + 1")
        return shop.sql("SELECT count(*) > 0 FROM airflow_refresh.changed_rows") == [(True,)]

    shop.refresh("CREATE STREAMING TABLE s AS SELECT id FROM STREAM(orders) WITH (SKIPCHANGECOMMITS)")
    shop.refresh(view("SELECT rank() OVER (ORDER BY total) FROM orders"))
    assert not captures()
    shop.refresh(view(QUERIES[2]))
    assert captures()
    assert shop.refresh(view(QUERIES[2])).method == "incremental"
    assert shop.sql("TABLE airflow_refresh.changed_rows") == []
    shop.refresh("CREATE STREAMING TABLE s AS SELECT id FROM STREAM(orders) WITH (SKIPCHANGECOMMITS)")
    assert shop.column("s", "id") == [1, 2, 3, 4, 5]


def test_a_large_target_gets_an_index_and_explain_asks_for_the_source_s(shop):
    shop.sql("INSERT INTO orders SELECT n, n % 3 + 1, n % 7 FROM generate_series(10, 30000) AS n")
    query = view('SELECT o.id, total, "Full Name" FROM orders o JOIN "Customers" c ON c.id = customer')
    shop.refresh(query)
    shop.sql("UPDATE orders SET total = 9 WHERE id = 20")
    assert shop.refresh(query).rows_deleted == 1
    assert shop.sql("SELECT indexdef LIKE '%btree (id)' FROM pg_indexes WHERE tablename = 'v'") == [(True,)]

    def advice():
        return explain(pipeline_of(query, dialect="postgres"), open_engine(shop.environment), Cancellation(None))[
            "missing_indexes"
        ]

    assert advice() == ['CREATE INDEX ON "public"."orders" ("customer")']
    shop.sql(advice()[0])
    assert advice() == []


def test_a_state_that_someone_has_changed_or_dropped_is_built_again(shop):
    shop.refresh(view(query := "SELECT customer, count(*) FROM orders GROUP BY 1"))
    [(state,)] = shop.sql("SELECT tablename FROM pg_tables WHERE tablename LIKE '%state%' AND schemaname = 'public'")
    for tampering, id_ in ((f"DROP TABLE {state}", 1), (f"UPDATE {state} SET p0 = 9", 3)):
        shop.sql(f"{tampering}; DELETE FROM orders WHERE id = {id_}")
        assert shop.refresh(view(query)).method == "recompute"
        assert as_text(shop, "TABLE v") == as_text(shop, query)
