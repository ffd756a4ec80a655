"""Refresh materialized views, streaming tables and DAGs in Apache Airflow when their data changes.

The names below are the public interface. They load on first use, since every Airflow process imports this package.
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from airflow_refresh_provider.assets import table_asset as table_asset
    from airflow_refresh_provider.errors import RefreshError as RefreshError
    from airflow_refresh_provider.loader import load_dags as load_dags
    from airflow_refresh_provider.operators.refresh import RefreshOperator as RefreshOperator
    from airflow_refresh_provider.timetables.ticks import EveryTimetable as EveryTimetable
    from airflow_refresh_provider.timetables.ticks import QuartzTimetable as QuartzTimetable
    from airflow_refresh_provider.timing.cron import QuartzCron as QuartzCron

__version__ = "0.1.0"

_MODULES = {
    "EveryTimetable": "timetables.ticks",
    "QuartzCron": "timing.cron",
    "QuartzTimetable": "timetables.ticks",
    "RefreshError": "errors",
    "RefreshOperator": "operators.refresh",
    "load_dags": "loader",
    "table_asset": "assets",
}
__all__ = sorted(_MODULES)


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
