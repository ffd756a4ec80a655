"""A Databricks job's triggers, graph and conditions, with Airflow tasks in place of its notebooks."""

from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.sdk import task

from airflow_refresh_provider import load_job


@task(multiple_outputs=True)
def count_orders():
    return {"orders": 20}


dag = load_job("jobs/orders.yml", tasks={"count_orders": count_orders, "publish": EmptyOperator})
