"""A task's memory of what it handled in its DAG's last successful run."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Generic, TypeVar

import msgspec

from airflow_refresh_provider import compat
from airflow_refresh_provider.runtime.state import load, save
from airflow_refresh_provider.stored import Stored, digest

T = TypeVar("T")


class Receipts(Stored):
    confirmed: Any = None
    claimed: Any = None
    claimed_by: str | None = None


def is_replay(context: Mapping[str, Any]) -> bool:
    """A backfill or a cleared run redoes past work. Nothing holds it back, and it uses up no change."""
    run = context["dag_run"]
    return bool(run.run_type == "backfill" or run.clear_number)


class Delivery(Generic[T]):
    """A task can't know how its run will end. It makes a claim, which the next run confirms if that one succeeded."""

    def __init__(self, shape: type[T], asset: str | None, task_instance: Any) -> None:
        self._asset, self._run_id = asset, task_instance.run_id
        dag_id, task_id, map_index = task_instance.dag_id, task_instance.task_id, task_instance.map_index
        self.key = f"delivery.{digest(dag_id, task_id, -1 if map_index is None else map_index)}"
        receipts = load(Receipts, asset, self.key) or Receipts()
        claimant = receipts.claimed_by
        # A run also counts as a success when a task fails and a later one covers for it.
        delivered = (
            claimant is not None
            and compat.count_runs(dag_id, "success", among=[claimant])
            and compat.count_tasks(dag_id, task_id, claimant, "success")
        )
        self.was_claimed_by_this_run = claimant == self._run_id
        self._confirmed = receipts.claimed if delivered else receipts.confirmed
        self.confirmed: T | None = None if self._confirmed is None else msgspec.convert(self._confirmed, shape)

    def claim(self, value: T) -> None:
        save(Receipts(self._confirmed, msgspec.to_builtins(value), self._run_id), self._asset, self.key)
