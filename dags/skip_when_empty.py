"""Refresh as a task, go on only if there are new rows, and branch on how many."""

from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.sdk import DAG

from airflow_refresh_provider import ConditionOperator, HasNewRowsOperator, RefreshOperator

with DAG("publish_sales", schedule="@hourly", max_active_runs=1):
    refresh = RefreshOperator(task_id="refresh", sql="REFRESH MATERIALIZED VIEW shop.silver.sales", path="sql")
    new_rows = HasNewRowsOperator(task_id="has_new_rows")
    refresh >> new_rows
    ConditionOperator(
        task_id="is_large",
        left=new_rows.output,
        op=">=",
        right=1000,
        if_true=EmptyOperator(task_id="bulk_load"),
        if_false=EmptyOperator(task_id="row_by_row"),
    )
