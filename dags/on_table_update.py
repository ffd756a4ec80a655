"""A hand-written DAG that runs when orders change, and at six each morning whatever happens."""

from datetime import timedelta

from airflow.sdk import DAG, task

from airflow_refresh_provider import Cron, TableUpdate, schedule_on, what_changed

orders = TableUpdate("shop.raw.orders", wait_after_last_change=5, max_wait=timedelta(minutes=10))

with DAG("export_orders", schedule=schedule_on("export_orders", orders, Cron("0 0 6 * * ?")), max_active_runs=1):

    @task
    def export():
        changes = what_changed()
        print(f"{changes['triggers']}: exporting what changed from {changes['since']} to {changes['until']}")

    export()
