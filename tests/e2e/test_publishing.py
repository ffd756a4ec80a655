"""A published view and the pipelines below it, in a real Airflow."""

import pytest

from tests.support.servers import until

PROMPTLY = "default_schedule='TRIGGER ON UPDATE AT MOST EVERY INTERVAL 1 SECOND'"
LAKEHOUSE = """
    CREATE FOREIGN CATALOG bi USING CONNECTION bi_db;
    CREATE MATERIALIZED VIEW bi.sales.sums AS SELECT sum(id) AS id FROM to_publish;
    CREATE MATERIALIZED VIEW read_back AS SELECT * FROM bi.sales.sums"""
POSTGRES = """
    CREATE MATERIALIZED VIEW below_sums TBLPROPERTIES ('refresh.target_lag' = '20 seconds') AS SELECT * FROM sales.sums"""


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
