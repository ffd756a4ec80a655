"""Everything that we need from Airflow beyond its public interface, and all that differs between its versions."""

from __future__ import annotations

import asyncio
import contextvars
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from airflow.sdk import DAG

T = TypeVar("T")


def configuration() -> Any:
    from airflow.sdk import conf

    return conf


def exception(name: str) -> type[Exception]:
    """``AirflowSkipException`` and its like."""
    from airflow.sdk import exceptions

    found: type[Exception] = getattr(exceptions, name)
    return found


def redact(text: str) -> str:
    """Hide the secrets that Airflow knows of, as it does in logs."""
    from airflow.sdk._shared.secrets_masker import redact

    return str(redact(text))


def dags_being_parsed() -> list[DAG]:
    """The DAGs that ``with`` blocks and ``@dag`` have made in the file that Airflow is importing."""
    from airflow.sdk.definitions._internal.contextmanager import DagContext

    return [dag for dag, _ in DagContext.autoregistered_dags]


# From a task or a trigger.


def read_state(asset: str, key: str) -> Any:
    """The public accessor reaches only the caller's own assets."""
    from airflow.sdk.execution_time.context import AssetStateStoreAccessor

    return AssetStateStoreAccessor(name=asset).get(key)


def write_state(asset: str, key: str, value: dict[str, Any]) -> None:
    from airflow.sdk.execution_time.context import AssetStateStoreAccessor

    AssetStateStoreAccessor(name=asset).set(key, value)


def count_runs(dag_id: str, *states: str, run_id: str | None = None) -> int:
    from airflow.sdk.execution_time.task_runner import RuntimeTaskInstance

    return RuntimeTaskInstance.get_dr_count(dag_id, run_ids=[run_id] if run_id else None, states=list(states) or None)


def count_tasks(dag_id: str, task_id: str, run_id: str, *states: str) -> int:
    from airflow.sdk.execution_time.task_runner import RuntimeTaskInstance

    return RuntimeTaskInstance.get_ti_count(dag_id, task_ids=[task_id], run_ids=[run_id], states=list(states))


@cache
def _caller() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1, "refresh-airflow-calls")


async def ask_airflow(call: Callable[[], T]) -> T:
    """Make a blocking call to Airflow from a trigger.

    Airflow answers one at a time, so they queue on a thread of ours and leave the loop's pool to other triggers.
    """
    return await asyncio.get_running_loop().run_in_executor(_caller(), contextvars.copy_context().run, call)


def cli() -> Any:
    """The module with ``Arg``, ``ActionCommand`` and ``GroupCommand``."""
    from airflow.cli import cli_config

    return cli_config
