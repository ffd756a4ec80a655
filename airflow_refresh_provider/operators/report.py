"""Tasks that fail on purpose, so that a problem shows in the UI and sets off alerts."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from airflow.sdk import BaseOperator

from airflow_refresh_provider.errors import RefreshError
from airflow_refresh_provider.runtime.changes import triggering_payloads
from airflow_refresh_provider.runtime.state import watcher_state
from airflow_refresh_provider.triggers.health import lasting_outages

if TYPE_CHECKING:
    from airflow.sdk import Context


class ReportOperator(BaseOperator):
    ui_color = "#f8d7da"

    def __init__(self, *, message: str, **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "retries": 0})
        self.message = message

    def execute(self, context: Context) -> None:
        self._fail(self.message, context)

    def _fail(self, message: str, context: Context) -> None:
        context["ti"].xcom_push("return_value", {"outcome": "failed", "reason": message})
        raise RefreshError(message)


class FaultReportOperator(ReportOperator):
    """Fails with the cause if another DAG's watcher can't read its sources."""

    def __init__(self, *, watched_dag_id: str, **kwargs: Any) -> None:
        super().__init__(message=f"The triggers of {watched_dag_id} can't fire", **kwargs)
        self.watched_dag_id = watched_dag_id

    def execute(self, context: Context) -> None:
        causes = [outage.message for outage in lasting_outages(watcher_state(self.watched_dag_id))]
        if causes := causes or [payload["fault"] for payload in triggering_payloads(context)[0] if "fault" in payload]:
            self._fail(f"{self.message}: {'; '.join(dict.fromkeys(causes))}", context)
