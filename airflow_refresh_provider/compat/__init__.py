"""Everything that we need from Airflow beyond its public interface, and all that differs between its versions."""

from __future__ import annotations

import asyncio
import json
import os
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager
from datetime import datetime
from functools import cache
from hashlib import sha256
from importlib import import_module
from typing import Any, TypeVar, cast
from weakref import WeakKeyDictionary

from airflow_refresh_provider.errors import RefreshError

T = TypeVar("T")
NEWEST_TESTED = (3, 4)
"""The newest minor version of Airflow in the test matrix."""
_SHORTEST_DEFERRAL = 5
"""Seconds, in which even a busy scheduler goes round its loop."""


def _minor_version() -> tuple[int, ...]:
    from airflow import __version__

    return tuple(map(int, __version__.split(".")[:2]))


def untested_airflow() -> str | None:
    """Return the installed Airflow's version, if its minor version is newer than any that was tested."""
    from airflow import __version__

    return __version__ if _minor_version() > NEWEST_TESTED else None


@cache
def _first_found(name: str, sdk_module: str, core_module: str) -> Any:
    """Airflow 3.2 moved these from its core to the SDK."""
    return getattr(import_module(sdk_module), name, None) or getattr(import_module(core_module), name)


def configuration() -> Any:
    return _first_found("conf", "airflow.sdk", "airflow.configuration")


def api_secret_key() -> str:
    """From the core's configuration, since the SDK's gives a placeholder where no key is set."""
    from airflow.configuration import conf

    return str(conf.get("api", "secret_key"))


def exception(name: str) -> type[Exception]:
    """``AirflowSkipException`` and its like."""
    found: type[Exception] = _first_found(name, "airflow.sdk.exceptions", "airflow.exceptions")
    return found


def redact(text: str) -> str:
    """Hide the secrets that Airflow knows of, as it does in logs."""
    from airflow.sdk._shared.secrets_masker import redact

    return str(redact(text))


def mask(secret: str) -> None:
    """Have Airflow hide a value in this process's logs, and in ``redact``."""
    from airflow.sdk.log import mask_secret

    mask_secret(secret)


def sensitive_words() -> tuple[str, ...]:
    """Return the words that make the name of a Variable or a field sensitive."""
    from airflow.sdk._shared.secrets_masker import DEFAULT_SENSITIVE_FIELDS

    added = configuration().get("core", "sensitive_var_conn_names", fallback="") or ""
    return tuple(sorted(DEFAULT_SENSITIVE_FIELDS | set(added.lower().replace(",", " ").split())))


def bundle_of(task_instance: Any) -> tuple[str, str]:
    """Return the name and the folder of the DAG bundle that a task runs from."""
    if bundle := getattr(task_instance, "bundle_instance", None):
        return bundle.name, str(bundle.path)
    dag = task_instance.task.dag  # `airflow dags test` makes no bundle for its tasks.
    return "dags-folder", dag.fileloc.removesuffix(dag.relative_fileloc or os.path.basename(dag.fileloc)).rstrip("/")


def bundle_folders() -> list[str]:
    """Return the folders in which this Airflow keeps the files of its DAG bundles."""
    from airflow.dag_processing.bundles.base import get_bundle_storage_root_path

    bundles = configuration().getjson("dag_processor", "dag_bundle_config_list") or ()
    paths = [bundle.get("kwargs", {}).get("path") for bundle in bundles]
    paths += [configuration().get("core", "dags_folder"), get_bundle_storage_root_path()]
    return [os.path.abspath(path) for path in paths if path]


def dag_files(folder: str) -> list[str]:
    """Return the Python files that Airflow would parse in a folder, which ``.airflowignore`` has a say in."""
    try:
        from airflow.sdk._shared.module_loading import find_path_from_directory
    except ImportError:  # Airflow 3.1 has it here.
        from airflow.utils.file import find_path_from_directory  # type: ignore[no-redef]

    syntax = configuration().get("core", "dag_ignore_file_syntax", fallback="glob") or "glob"
    return sorted(file for file in find_path_from_directory(folder, ".airflowignore", syntax) if file.endswith(".py"))


@contextmanager
def parsing_all_dags() -> Iterator[None]:
    """Have ``get_parsing_context`` name no DAG, as in the DAG processor, so that a DAG file makes all of its DAGs."""
    named = {key: os.environ.pop(key) for key in list(os.environ) if key.startswith("_AIRFLOW_PARSING_CONTEXT_")}
    try:
        yield
    finally:
        os.environ.update(named)


def is_asset(value: object) -> bool:
    """An asset, a reference, an alias or an expression of them."""
    from airflow.sdk.definitions.asset import BaseAsset

    return isinstance(value, BaseAsset)


def databricks_api(hook: Any) -> Callable[[str, str, dict[str, Any] | None], Any]:
    """The hook has public methods for jobs and clusters, and none for Unity Catalog."""
    return lambda method, path, arguments: hook._do_api_call((method, path), arguments, wrap_http_errors=False)


def has_metrics() -> bool:
    switches = ("statsd_on", "statsd_datadog_enabled", "otel_on")
    return any(configuration().getboolean("metrics", switch, fallback=False) for switch in switches)


def stats(*, in_task: bool) -> Any:
    """Since Airflow 3.2 the core and the SDK each have a client, and a process sets up only its own."""
    try:
        return import_module(f"airflow{'.sdk' * in_task}._shared.observability.metrics.stats").Stats
    except ImportError:
        return import_module("airflow.stats").Stats


# From a task or a trigger.


@cache
def _accessor_class() -> Any:
    """None before Airflow 3.3. The public accessor reaches only the caller's own assets."""
    from airflow.sdk.execution_time import context

    return getattr(context, "AssetStateStoreAccessor", None)


def state_variable(asset: str | None, key: str) -> str:
    """Where state lives when there is no asset, or no asset state store."""
    name = ".".join(filter(None, ("refresh", asset and asset.partition("://")[2], key))).replace("/", ".")
    return (
        name
        if len(name) <= 200 and name.isascii() and "%" not in name
        else f"refresh.{sha256(name.encode()).hexdigest()[:32]}"
    )


def read_state(asset: str | None, key: str) -> Any:
    from airflow.sdk import Variable

    store = _accessor_class()(name=asset) if asset and _accessor_class() else None
    if store and (found := store.get(key)) is not None:
        return found
    text = Variable.get(state_variable(asset, key), default=None)
    try:
        found = json.loads(text) if text else None
    except ValueError:
        return None
    if store and found:  # Left by an Airflow before 3.3.
        store.set(key, found)
        Variable.delete(state_variable(asset, key))
    return found


def write_state(asset: str | None, key: str, value: dict[str, Any]) -> None:
    from airflow.sdk import Variable

    if asset and _accessor_class():
        _accessor_class()(name=asset).set(key, value)
    else:
        Variable.set(state_variable(asset, key), json.dumps(value), "Kept by airflow-refresh-provider. Safe to delete.")


def count_runs(dag_id: str, *states: str, among: Sequence[str] = ()) -> int:
    from airflow.sdk.execution_time.task_runner import RuntimeTaskInstance

    return RuntimeTaskInstance.get_dr_count(dag_id, run_ids=list(among) or None, states=list(states) or None)


def run_ids(dag_id: str, task_id: str) -> list[str]:
    """Airflow lets a trigger list task instances, but not runs."""
    from airflow.sdk.execution_time.task_runner import RuntimeTaskInstance

    return list(RuntimeTaskInstance.get_task_states(dag_id, task_ids=[task_id]))


def count_tasks(dag_id: str, task_id: str, run_id: str | None, *states: str) -> int:
    from airflow.sdk.execution_time.task_runner import RuntimeTaskInstance

    return RuntimeTaskInstance.get_ti_count(
        dag_id, task_ids=[task_id], run_ids=[run_id] if run_id else None, states=list(states)
    )


def starts_dated_runs() -> bool:
    """Before Airflow 3.3 a task can't give a run its ``run_after``, from which the data interval comes."""
    return _minor_version() >= (3, 3)


@asynccontextmanager
async def deferred_wait() -> AsyncIterator[None]:
    """Make a deferred task's wait last a few seconds at least.

    Before Airflow 3.4 the scheduler fails a task that resumes before the executor has reported its deferral.
    """
    earliest = time.monotonic() + _SHORTEST_DEFERRAL
    yield
    if _minor_version() < (3, 4):
        await asyncio.sleep(earliest - time.monotonic())


def has_dag_overview_slot() -> bool:
    """Before Airflow 3.4 a plugin can't add to a DAG's overview, and one that tries is left out of the UI."""
    return _minor_version() >= (3, 4)


def seconds_to_store_an_edit() -> float:
    """Soon after one edit, Airflow starts the next one's watcher at once, but stores its DAG only at a later parse."""
    spacing: float = configuration().getfloat("core", "min_serialized_dag_update_interval")
    return spacing and spacing + configuration().getfloat("dag_processor", "min_file_process_interval")


def run_before(dag_id: str, logical_date: datetime, state: str | None) -> Any:
    """Return a DAG's run with the latest logical date before this one. The SDK asks only for a task's own DAG."""
    from airflow.sdk.execution_time import comms, task_runner

    answer: Any = task_runner.SUPERVISOR_COMMS.send(
        comms.GetPreviousDagRun(dag_id=dag_id, logical_date=logical_date, state=state)
    )
    return answer.dag_run


def start_dated_run(dag_id: str, run_id: str, logical_date: datetime, *, clears: bool) -> None:
    """Airflow's operator starts one run and ends its task. With ``clears``, a run of that id is cleared instead."""
    from airflow.sdk.execution_time import comms, task_runner

    request = comms.TriggerDagRun(
        dag_id=dag_id, run_id=run_id, logical_date=logical_date, run_after=logical_date, reset_dag_run=clears
    )
    if isinstance(task_runner.SUPERVISOR_COMMS.send(request), comms.ErrorResponse):
        raise RefreshError(f"{dag_id} got another run for {logical_date.isoformat()} at the same moment.")


def has_post_execute_hook(task: Any) -> bool:
    return task._post_execute_hook is not None


@contextmanager
def skipping_mapped_tasks_too(task_instance: Any) -> Iterator[None]:
    """A branch in Airflow 3.1 names only the index -1, so a task that is already expanded would run."""
    skipped: Any = exception("DownstreamTasksSkipped")
    try:
        yield
    except skipped as skip:
        dag = task_instance.task.dag
        for task_id in [task_id for task_id, _ in skip.tasks if dag.get_task(task_id).get_needs_expansion()]:
            instances = count_tasks(dag.dag_id, task_id, task_instance.run_id)
            skip.tasks += [(task_id, index) for index in range(instances)]
        raise


_CALLS_QUEUED = 50
"""A call in the thread's queue takes several kB. Thousands of watchers that start together wait for a turn instead."""
_turns: WeakKeyDictionary[asyncio.AbstractEventLoop, asyncio.Semaphore] = WeakKeyDictionary()


@cache
def _caller() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1, "refresh-airflow-calls")


async def ask_airflow(call: Callable[[], T]) -> T:
    """Make a blocking call to Airflow from a trigger.

    Airflow answers one at a time, so they queue on a thread of ours and leave the loop's pool to other triggers.
    """
    async with _turns.setdefault(asyncio.get_running_loop(), asyncio.Semaphore(_CALLS_QUEUED)):
        return await on_thread(_caller(), call)


def on_thread(executor: Executor, call: Callable[[], T]) -> asyncio.Future[T]:
    """For any call that may ask Airflow something, as a hook does for its connection.

    In Airflow 3.1 a thread reaches the triggerer's socket safely only under ``sync_to_async``, and a request that is
    cancelled leaves its answer there for the next one, which ends the triggerer.
    """
    from asgiref.sync import sync_to_async

    work = _start_unlogged(sync_to_async(call, thread_sensitive=False, executor=cast(Any, executor))())

    async def outcome() -> T:
        await asyncio.wait([work])  # From Python 3.14, asyncio.shield would log the error of work that was given up.
        return work.result()

    return _start_unlogged(outcome())


def _start_unlogged(work: Awaitable[T]) -> asyncio.Future[T]:
    """If nobody waits any more, asyncio logs an error that wasn't looked at, with any secret in it."""
    task = asyncio.ensure_future(work)
    task.add_done_callback(lambda done: done.cancelled() or done.exception())
    return task


def cli() -> Any:
    """The module with ``Arg``, ``ActionCommand`` and ``GroupCommand``."""
    from airflow.cli import cli_config

    return cli_config


def use_metadata_database() -> None:
    """Outside a task, the SDK looks for connections in Airflow's database only if it is told to."""
    os.environ.setdefault("_AIRFLOW_PROCESS_CONTEXT", "server")


def default_timezone() -> Any:
    from airflow import settings

    return settings.TIMEZONE
