"""Starting a triggered run during a backfill."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from airflow.providers.standard.operators.trigger_dagrun import TriggerDagRunOperator

from airflow_refresh_provider import compat
from airflow_refresh_provider.runtime.state import watcher_state
from airflow_refresh_provider.triggers.health import wanted_run

if TYPE_CHECKING:
    from airflow.sdk import Context


class RelayOperator(TriggerDagRunOperator):
    """Airflow counts a backfill's runs against ``max_active_runs`` for an asset event, but not for a manual run."""

    def execute(self, context: Context) -> Any:
        self.trigger_run_id = wanted_run(watcher_state(self.trigger_dag_id))
        if self.trigger_run_id is None:
            raise compat.exception("AirflowSkipException")("No run is waiting behind a backfill.")
        return super().execute(context)
