"""A report on the hour, but only in hours in which orders changed. Other ticks create no run at all."""

from airflow.providers.standard.operators.bash import BashOperator
from airflow.sdk import DAG

from airflow_refresh_provider import Cron, TableUpdate, schedule_on

hourly_if_changed = TableUpdate("shop.raw.orders", at=Cron("0 0 * * * ?", "Europe/Paris"))

with DAG("hourly_report", schedule=schedule_on("hourly_report", hourly_if_changed), max_active_runs=1):
    BashOperator(
        task_id="report",
        bash_command='echo "Changed: $TABLES"',
        env={"TABLES": "{{ macros.refresh.what_changed().tables | join(', ') }}"},
    )
