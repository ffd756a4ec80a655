"""One DAG for each table and system. The benchmark unpauses one system at a time."""

import os
from datetime import datetime

from airflow.providers.common.sql.operators.sql import SQLExecuteQueryOperator
from airflow.providers.common.sql.sensors.sql import SqlSensor
from airflow.providers.postgres.hooks.postgres import PostgresHook
from airflow.sdk import DAG, Asset, task

from airflow_refresh_provider import load_dags

load_dags("sql", conn_id="source", dialect="postgres", dag_id_prefix="provider_")

for table in os.environ["BENCH_TABLES"].split():
    has_new_rows = f"SELECT (SELECT count(*) FROM {table}) > (SELECT n FROM {table}_by_hand)"
    update = f"UPDATE {table}_by_hand SET n = (SELECT count(*) FROM {table})"

    with DAG(f"cron_{table}", schedule="* * * * *", max_active_runs=1):

        @task.short_circuit
        def gate(sql):
            return PostgresHook("source").get_first(sql)[0]

        gate(has_new_rows) >> SQLExecuteQueryOperator(task_id="refresh", conn_id="source", sql=update)

    with DAG(f"sensor_{table}", schedule="@continuous", start_date=datetime(2026, 1, 1), max_active_runs=1):
        wait = SqlSensor(task_id="wait", conn_id="source", sql=has_new_rows, deferrable=True, poke_interval=1)
        wait >> SQLExecuteQueryOperator(task_id="refresh", conn_id="source", sql=update)

with DAG("floor", schedule=[Asset("floor")], is_paused_upon_creation=False):
    task(task_id="refresh")(lambda: None)()
