"""Sensors that wait for a change since their DAG's last successful run."""

from __future__ import annotations

import os
import time
from collections.abc import Iterable, Mapping
from datetime import timedelta
from typing import TYPE_CHECKING, Any, NoReturn

from airflow.sdk import BaseSensorOperator, PokeReturnValue

from airflow_refresh_provider.model.triggers import DataTrigger, Duration, FileArrival, TableUpdate
from airflow_refresh_provider.operators.tracker import Tracker, with_inlets
from airflow_refresh_provider.runtime.changes import WhatChanged
from airflow_refresh_provider.triggers.completeness import LoadTrigger
from airflow_refresh_provider.triggers.own_dispatch import DispatchTrigger
from airflow_refresh_provider.triggers.waiting import ChangeTrigger, Detection

if TYPE_CHECKING:
    from airflow.sdk import Context

_WORTH_DEFERRING = 10
"""Seconds. A shorter wait stays in the worker, since Airflow before 3.4 can fail a task that resumes so soon."""


class _ChangeSensor(BaseSensorOperator):
    def __init__(self, *, trigger: DataTrigger, deferrable: bool, **kwargs: Any) -> None:
        super().__init__(**with_inlets(trigger, kwargs))
        self._trigger = trigger
        self.deferrable = deferrable

    def execute(self, context: Context) -> Any:
        tracker = Tracker(self._trigger, context)
        if tracker.redoes_past_work:  # One that is cleared after it timed out waits again.
            return tracker.everything()
        if not self.deferrable or self.timeout < _WORTH_DEFERRING:
            return super().execute(context)
        if changes := tracker.look(0):  # Quicker than deferring.
            return changes
        if tracker.wait.spec.dispatch or tracker.incomplete:
            self._defer_until_needed(tracker, time.time() + self.timeout)
        trigger = ChangeTrigger(tracker.wait.to_json())
        return self.defer(trigger=trigger, method_name="execute_complete", timeout=timedelta(seconds=self.timeout))

    def execute_complete(self, context: Context, event: str) -> WhatChanged:
        return Tracker(self._trigger, context).claim(Detection.from_json(event))

    def look_again(self, context: Context, event: str, deadline: float) -> WhatChanged:
        """Only a task can tell which dates changed, and whether they are ready. If none is, the wait goes on."""
        tracker = Tracker(self._trigger, context)
        return tracker.look(0) or self._defer_until_needed(tracker, deadline)

    def _defer_until_needed(self, tracker: Tracker, deadline: float) -> NoReturn:
        self.log.info("Waiting: %s", tracker.why_not)
        load, left = tracker.incomplete, timedelta(seconds=max(deadline - time.time(), 0.001))
        trigger = LoadTrigger(load.to_json()) if load else DispatchTrigger(tracker.wait.to_json())
        self.defer(trigger=trigger, method_name="look_again", kwargs={"deadline": deadline}, timeout=left)

    def poke(self, context: Context) -> PokeReturnValue:
        # While it holds a slot anyway, one long poke keeps its probe and notices at once.
        changes = Tracker(self._trigger, context).look(0 if self.reschedule else self.timeout)
        return PokeReturnValue(changes is not None, changes)


class TableUpdateSensor(_ChangeSensor):
    """Waits for tables to change, and returns what changed. It takes ``TableUpdate``'s arguments.

    With no earlier successful run it can't know what was missed, and so passes at once.
    """

    def __init__(
        self,
        *,
        tables: str | Iterable[str],
        conn_id: str | None = None,
        condition: str = "ANY_UPDATED",
        min_time_between_triggers: Duration | None = None,
        wait_after_last_change: Duration | None = None,
        max_wait: Duration | None = None,
        date_column: str | Mapping[str, str | None] | None = None,
        look_back: Duration | None = None,
        ready_when: str | None = None,
        ready_conn_id: str | None = None,
        deferrable: bool = True,
        **kwargs: Any,
    ) -> None:
        trigger = TableUpdate(
            tables,
            conn_id=conn_id,
            condition=condition,
            date_column=date_column,
            look_back=look_back,
            ready_when=ready_when,
            ready_conn_id=ready_conn_id,
            min_time_between_triggers=min_time_between_triggers,
            wait_after_last_change=wait_after_last_change,
            max_wait=max_wait,
        )
        super().__init__(trigger=trigger, deferrable=deferrable, **kwargs)


class FileArrivalSensor(_ChangeSensor):
    """Waits for new files, and returns which. It takes ``FileArrival``'s arguments."""

    def __init__(
        self,
        *,
        url: str | os.PathLike[str],
        conn_id: str | None = None,
        pattern: str | None = None,
        allow_overwrites: bool = False,
        min_time_between_triggers: Duration | None = None,
        wait_after_last_change: Duration | None = None,
        max_wait: Duration | None = None,
        date_pattern: str | None = None,
        look_back: Duration | None = None,
        ready_marker: str | None = None,
        ready_when: str | None = None,
        ready_conn_id: str | None = None,
        deferrable: bool = True,
        **kwargs: Any,
    ) -> None:
        trigger = FileArrival(
            url,
            conn_id=conn_id,
            pattern=pattern,
            allow_overwrites=allow_overwrites,
            date_pattern=date_pattern,
            look_back=look_back,
            ready_marker=ready_marker,
            ready_when=ready_when,
            ready_conn_id=ready_conn_id,
            min_time_between_triggers=min_time_between_triggers,
            wait_after_last_change=wait_after_last_change,
            max_wait=max_wait,
        )
        super().__init__(trigger=trigger, deferrable=deferrable, **kwargs)
