"""The two performance modes: where a refresh queues, and how much of its worker the embedded engine takes."""

from __future__ import annotations

from typing import Any

from airflow.task.priority_strategy import PriorityWeightStrategy

from airflow_refresh_provider import compat, settings

_AUTOMATIC = ("scheduled__", "asset_triggered__", "backfill__")
_SLOTS = {
    "LocalExecutor": ("core", "parallelism"),
    "Celery": ("celery", "worker_concurrency"),
    "EdgeExecutor": ("edge", "worker_concurrency"),
}


def _mode(optimized: bool) -> str:
    return "optimized" if optimized else "standard"


def is_manual(run_id: str | None) -> bool:
    return run_id is not None and not run_id.startswith(_AUTOMATIC)


def task_arguments(optimized: bool) -> dict[str, Any]:
    """An empty setting leaves the choice to ``default_args`` and Airflow."""
    chosen = {name: settings.text(f"{_mode(optimized)}_{name}") for name in ("pool", "queue")}
    priority = {"priority_weight": settings.number(f"{_mode(optimized)}_priority"), "weight_rule": ManualFirst()}
    return {name: value for name, value in chosen.items() if value} | priority


def cores(optimized: bool) -> dict[str, Any]:
    """Return the fields of an ``Environment`` that say how many threads the embedded engine takes."""
    return {
        "threads": settings.number(f"{_mode(optimized)}_threads") or None,
        "share_of_cores": 1 if optimized else 0.5,
    }


def slots() -> int:
    """Return how many tasks may run beside each other on this worker. Other executors give each task a container."""
    configuration = compat.configuration()
    executors = str(configuration.get("core", "executor", fallback=""))
    found = (configuration.get(*key, fallback="") for executor, key in _SLOTS.items() if executor in executors)
    return max((int(it) for it in found if str(it).isdecimal()), default=1) or 1


class ManualFirst(PriorityWeightStrategy):
    """Someone is waiting for a manual refresh, so it queues like an optimized one."""

    def get_weight(self, ti: Any, **_: Any) -> int:
        own = int(ti.task.priority_weight) if ti.task else 1
        return max(own, settings.number("optimized_priority")) if is_manual(ti.run_id) else own
