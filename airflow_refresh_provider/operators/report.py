"""Tasks that fail on purpose, so that a problem shows in the UI and sets off alerts."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from airflow.sdk import BaseOperator
from msgspec.structs import replace

from airflow_refresh_provider import compat
from airflow_refresh_provider.errors import RefreshError
from airflow_refresh_provider.runtime.changes import triggering_payloads
from airflow_refresh_provider.runtime.state import watcher_state
from airflow_refresh_provider.timing.durations import describe_age
from airflow_refresh_provider.triggers.health import ToldAlarm, lasting_outages, note_as_told, told_alarm
from airflow_refresh_provider.watching.spec import AlarmKind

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


class AlarmOperator(ReportOperator):
    """Fails when another DAG's alarm is raised, and succeeds when it has ended. Otherwise it skips itself."""

    def __init__(self, *, watched_dag_id: str, kind: AlarmKind, **kwargs: Any) -> None:
        super().__init__(message="", **kwargs)
        self.watched_dag_id, self.kind = watched_dag_id, kind

    def execute(self, context: Context) -> None:
        state, told = watcher_state(self.watched_dag_id), told_alarm(self.watched_dag_id, self.kind)
        alarm = state.alarms.get(self.kind) if state else None
        if alarm is None or told == ToldAlarm.of(alarm):
            raise compat.exception("AirflowSkipException")("There is nothing new to tell.")
        # One that has ended before it was told is still told first. Its end follows in the next run.
        if alarm.ended is None or told is None or told.has_ended:
            note_as_told(self.watched_dag_id, self.kind, replace(alarm, ended=None))
            self._fail(alarm.message, context)
        else:
            note_as_told(self.watched_dag_id, self.kind, alarm)
            self.log.info("It has recovered, after %s.", describe_age(alarm.ended - alarm.since))
