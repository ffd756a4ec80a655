"""Starting, stopping and pausing."""

from __future__ import annotations

from airflow_refresh_provider.compat import metadata
from airflow_refresh_provider.errors import InvalidValue
from airflow_refresh_provider.runtime.state import HALT_KEY
from airflow_refresh_provider.status.overview import PIPELINE_KINDS, Status
from airflow_refresh_provider.watching.spec import Halt


def start(status: Status, *, full: bool, user: str, via: str) -> str:
    """Returns the run's id. ``via`` is ``cli`` or ``ui``."""
    if status.dag.is_paused:
        raise InvalidValue(f"{status.name} is paused, so a run would only wait. Resume it first.")
    if status.dag.has_import_errors:
        raise InvalidValue(f"{status.name} can't run: {status.answer.why}.")
    if full and status.kind not in PIPELINE_KINDS:
        raise InvalidValue(f"{status.name} is not a SQL pipeline, so it has no full refresh.")
    return metadata.start_run(status.name, {"full": True} if full else {}, user, via)


def stop(status: Status, *, user: str) -> list[str]:
    """Returns the ids of the runs that were stopped. The watcher doesn't try them again."""
    failed_before, run_ids = metadata.count_failed(status.name), metadata.runs_to_stop(status.name)
    if not run_ids:
        return []
    if status.dag.is_watched:
        metadata.put_state(status.name, HALT_KEY, Halt(failed_before, run_ids).to_json())
    return metadata.fail_runs(status.name, run_ids, user)


def pause(status: Status, paused: bool, *, user: str) -> None:
    metadata.set_paused(status.name, paused, user)
