"""A published view and the pipelines below it, in a real Airflow."""

from datetime import datetime, timedelta, timezone

import pytest

from tests.support.servers import until

PROMPTLY = "default_schedule='TRIGGER ON UPDATE AT MOST EVERY INTERVAL 1 SECOND'"
LAKEHOUSE = """
    CREATE FOREIGN CATALOG bi USING CONNECTION bi_db;
    CREATE MATERIALIZED VIEW bi.sales.sums AS SELECT sum(id) AS id FROM to_publish;
    CREATE MATERIALIZED VIEW read_back AS SELECT * FROM bi.sales.sums"""
POSTGRES = """
    CREATE MATERIALIZED VIEW below_sums TBLPROPERTIES ('refresh.target_lag' = '20 seconds') AS SELECT * FROM sales.sums"""
SENT_AGAIN = """
    CREATE FOREIGN CATALOG reporting USING CONNECTION reporting_db;
    CREATE STREAMING TABLE sales FLOW REPLACE WHERE day >= current_date() - 7 BY NAME
        SELECT CAST(dt AS DATE) AS day, amount FROM read_files('{}', format => 'csv');
    CREATE MATERIALIZED VIEW reporting.public.revenue AS SELECT day, sum(amount) AS revenue FROM sales GROUP BY day"""


@pytest.mark.slow
def test_a_commit_reaches_the_published_table_and_the_pipelines_below_it(airflow, pg):
    airflow.lake.write("to_publish", id=[1, 2])
    airflow.connect("bi_db", pg)
    airflow.add_sql("publishing", LAKEHOUSE, PROMPTLY)
    airflow.holds("read_back", [3])
    airflow.add_sql("below_publishing", POSTGRES, "conn_id='bi_db', dialect='postgres'")
    airflow.finished("below_sums")
    airflow.lake.write("to_publish", id=[4])
    airflow.holds("read_back", [7])
    until(lambda: pg.rows("below_sums") == [(7,)], "the view in PostgreSQL to follow")
    airflow.fresh("bi.sales.sums", "main.default.read_back", "below_sums")
    assert airflow.status("bi.sales.sums", "fresh")["target"] == "sales.sums"

    airflow.pause("bi.sales.sums")
    airflow.lake.write("to_publish", id=[8])
    for below in ("main.default.read_back", "below_sums"):
        assert "bi.sales.sums" in airflow.status(below, "behind")["why"]


@pytest.mark.slow
def test_a_day_that_is_sent_again_reaches_the_published_table_with_the_right_sum(airflow, pg, tmp_path):
    def deliver(days_ago, *amounts):
        (folder := tmp_path / f"dt={datetime.now(timezone.utc).date() - timedelta(days_ago)}").mkdir(exist_ok=True)
        (folder / "sales.csv").write_text("\n".join(["amount", *map(str, amounts), ""]))

    def revenues():
        is_there = pg.sql("SELECT to_regclass('public.revenue')") != [(None,)]
        return is_there and [revenue for _, revenue in pg.sql("SELECT * FROM revenue ORDER BY day")]

    deliver(2, 1, 2), deliver(1, 10, 20)
    airflow.connect("reporting_db", pg)
    airflow.add_sql("sent_again", SENT_AGAIN.format(tmp_path), PROMPTLY)
    until(lambda: revenues() == [3, 30], "the first deliveries")
    deliver(1, 10, 5, 7)
    until(lambda: revenues() == [3, 22], "the day that was sent again")
    airflow.fresh("main.default.sales", "reporting.public.revenue")
