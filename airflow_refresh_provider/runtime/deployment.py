"""What a watcher asks of Airflow. Each request is made on a thread, so that none blocks the triggerer's loop."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import get_args

from airflow_refresh_provider import compat
from airflow_refresh_provider.assets import TASK_ID, dag_asset_uri, dag_id_for, source_uri
from airflow_refresh_provider.model.source import Source
from airflow_refresh_provider.runtime import local_watchers
from airflow_refresh_provider.runtime.polling import Subscription
from airflow_refresh_provider.runtime.state import (
    FAILURE_KEY,
    HALT_KEY,
    RECEIPT_KEY,
    WATCHER_KEY,
    awaits_first_load,
    last_report,
    load,
    save,
    watcher_state,
)
from airflow_refresh_provider.watching.dispatch.agenda import RunState
from airflow_refresh_provider.watching.dispatch.state import Report
from airflow_refresh_provider.watching.readings import Reading, Watched
from airflow_refresh_provider.watching.spec import Halt, Receipt, TaskFailure, WatcherState
from airflow_refresh_provider.watching.watch import Runs


class AirflowDeployment:
    async def count_runs(self, dag_id: str, *, is_known_to_run: bool, among: Sequence[str] = ()) -> Runs:
        in_states = partial(compat.count_runs, dag_id, among=among)

        def count() -> Runs:
            if active := in_states("queued", "running"):
                running = active if is_known_to_run else in_states("running")
                return Runs(queued=max(active - running, 0), running=running)
            return Runs(succeeded=in_states("success"), failed=in_states("failed"))

        return await compat.ask_airflow(count)

    async def count_ended(self, dag_id: str) -> Runs:
        in_state = partial(compat.count_runs, dag_id)
        return await compat.ask_airflow(lambda: Runs(succeeded=in_state("success"), failed=in_state("failed")))

    async def went_well(self, dag_id: str, run_id: str) -> bool:
        def ask() -> bool:
            is_green = compat.count_runs(dag_id, "success", among=[run_id])
            return bool(is_green and not compat.count_tasks(dag_id, TASK_ID, run_id, "failed"))

        return await compat.ask_airflow(ask)

    async def has_failed_since(self, dag_id: str, moment: float) -> bool:
        def ask() -> bool:
            failure = load(TaskFailure, dag_asset_uri(dag_id), FAILURE_KEY)
            return bool(
                failure and failure.at >= moment and compat.count_runs(dag_id, "failed", among=[failure.run_id])
            )

        return await compat.ask_airflow(ask)

    async def run_ids(self, dag_id: str, task_id: str) -> list[str]:
        return await compat.ask_airflow(partial(compat.run_ids, dag_id, task_id))

    async def states_unless(
        self, dag_id: str, run_ids: Sequence[str], usual: Sequence[RunState]
    ) -> dict[str, RunState | None]:
        """Airflow only counts runs for a trigger, so halve the list until those that differ stand alone."""

        def unusual(among: Sequence[str]) -> dict[str, RunState | None]:
            if not among or compat.count_runs(dag_id, *usual, among=among) == len(among):
                return {}
            if len(among) > 1:
                return unusual(among[: len(among) // 2]) | unusual(among[len(among) // 2 :])
            states = (it for it in get_args(RunState) if compat.count_runs(dag_id, it, among=among))
            return {among[0]: next(states, None)}

        return await compat.ask_airflow(partial(unusual, run_ids))

    async def has_active_run(self, dag_id: str) -> bool:
        return bool(await compat.ask_airflow(partial(compat.count_runs, dag_id, "queued", "running")))

    async def load_state(self, dag_id: str) -> WatcherState | None:
        return local_watchers.recall(dag_id) or await compat.ask_airflow(partial(watcher_state, dag_id))

    async def load_writer(self, table: Watched) -> WatcherState | None:
        if table.source.kind != "table":
            return None
        dag_id = dag_id_for(table.source.name)
        prefixed = (it for it in local_watchers.dag_ids() if it.endswith(dag_id))
        spellings = table.source, Source("table", f"public.{table.source.name}")
        assets = {source_uri(source, table.conn_id) for source in spellings}
        for candidate in dict.fromkeys([dag_id, *prefixed]):
            state = await self.load_state(candidate)
            if state and state.spec.published_as in assets:
                return state
            if (
                state
                and state.spec.target == table.source.name
                and {it.conn_id for it in state.spec.sources.values()} == {table.conn_id}
            ):
                return state
        return None

    async def awaits_first_load(self, table: Watched) -> bool:
        return await compat.ask_airflow(partial(awaits_first_load, table.source, table.conn_id))

    async def save_state(self, state: WatcherState) -> None:
        await compat.ask_airflow(partial(save, state, dag_asset_uri(state.spec.dag_id), WATCHER_KEY))
        local_watchers.remember(state)

    async def load_halt(self, dag_id: str) -> Halt | None:
        return await compat.ask_airflow(partial(load, Halt, dag_asset_uri(dag_id), HALT_KEY))

    async def load_receipt(self, dag_id: str) -> Receipt | None:
        return await compat.ask_airflow(partial(load, Receipt, dag_asset_uri(dag_id), RECEIPT_KEY))

    async def load_report(self, dag_id: str) -> Report | None:
        return await compat.ask_airflow(partial(last_report, dag_id))

    async def poll_once(self, sources: Mapping[str, Watched]) -> dict[str, Reading]:
        with Subscription(sources) as subscription:
            await subscription.poll_now()
            return subscription.readings()
