"""An update that reaches the end of a chain, in a real Airflow."""

import json

import pytest

CHAIN = """
CREATE MATERIALIZED VIEW m.s.paid TRIGGER ON UPDATE AT MOST EVERY INTERVAL 1 SECOND
AS SELECT * FROM m.s.orders WHERE status = 'paid';
CREATE MATERIALIZED VIEW m.s.revenue TRIGGER ON UPDATE AT MOST EVERY INTERVAL 1 SECOND
AS SELECT sum(total) AS total FROM m.s.paid;
"""


@pytest.mark.slow
def test_an_update_is_maintained_down_a_chain_and_explained(airflow):
    airflow.lake.write("m.s.orders", status=["paid", "paid"], total=[10, 20])
    airflow.add_sql("maintained", CHAIN)
    airflow.finished("m.s.revenue")
    airflow.lake.table("m.s.orders").update({"status": "'refunded'"}, predicate="total = 20")
    assert [airflow.outcome(airflow.finished(name, 2)[-1]) for name in ("m.s.paid", "m.s.revenue")] == [
        "incremental"
    ] * 2
    assert airflow.lake.rows("m.s.revenue") == [(10,)]
    explained = json.loads(airflow.command("explain", "revenue", "-o", "json").stdout)
    assert explained["sources"] == [{"source": "m.s.paid", "incremental_for": "all changes", "obstacle": None}]
    assert "  add the changes to each group's totals (stored)\n" in airflow.command("explain", "revenue").stdout
