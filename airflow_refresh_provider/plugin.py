"""Airflow's plugin for this provider."""

from __future__ import annotations

from airflow.plugins_manager import AirflowPlugin

from airflow_refresh_provider.changes import MACROS
from airflow_refresh_provider.performance import ManualFirst
from airflow_refresh_provider.timetables.ticks import EveryTimetable, QuartzTimetable, TicksTimetable
from airflow_refresh_provider.timetables.triggered import TriggeredTimetable


class RefreshPlugin(AirflowPlugin):
    name = "refresh"
    timetables = [QuartzTimetable, EveryTimetable, TicksTimetable, TriggeredTimetable]
    priority_weight_strategies = [ManualFirst]
    macros = MACROS
