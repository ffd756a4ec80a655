"""A nightly DAG that waits up to four hours for new orders, without holding a worker."""

from airflow.sdk import DAG, task

from airflow_refresh_provider import TableUpdateSensor

with DAG("nightly_close", schedule="0 1 * * *", max_active_runs=1):
    orders = TableUpdateSensor(task_id="orders", tables="shop.raw.orders", timeout=4 * 3600, soft_fail=True)

    @task
    def close(changes):
        print("Closing the day, since these changed:", changes["tables"])

    close(orders.output)
