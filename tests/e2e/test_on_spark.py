"""A loader whose pipelines run on Spark, in a real Airflow."""

import json

import pytest


@pytest.mark.slow
def test_a_commit_is_refreshed_on_the_loader_s_compute(airflow, sail):
    where = {"host": "127.0.0.1", "port": sail.port}
    airflow.api("connections", "POST", {"connection_id": "big", "conn_type": "spark_connect", **where})
    airflow.lake.write("k.s.t", id=[1])
    # The worker has no such function.
    sql = """CREATE MATERIALIZED VIEW k.s.v TRIGGER ON UPDATE AT MOST EVERY INTERVAL 1 SECOND
        AS SELECT hll_sketch_estimate(hll_sketch_agg(id)) AS id FROM k.s.t"""
    airflow.add_sql("on_spark", sql, "compute='big'")
    airflow.holds("k.s.v", [1])
    airflow.lake.write("k.s.t", id=[5])
    airflow.holds("k.s.v", [2])
    assert json.loads(airflow.command("describe", "k.s.v", "--output", "json").stdout)["compute"] == "big"
