"""What a job or a task says that isn't carried over, so that none of it is dropped without a word."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from airflow_refresh_provider.errors import did_you_mean

_CONCERN_DATABRICKS_ONLY = {
    *("access_control_list", "budget_policy_id", "compute", "deployment", "edit_mode", "environments", "format"),
    *("git_source", "id", "job_clusters", "job_id", "lifecycle", "permissions", "run_as", "tags", "usage_policy_id"),
    *(
        "disable_auto_optimization",
        "environment_key",
        "existing_cluster_id",
        "job_cluster_key",
        "libraries",
        "new_cluster",
    ),
}
WEIGHED = {"queue", "retry_on_timeout", "timeout_seconds", "continuous", "webhook_notifications"}
"""The keys whose values decide whether there is anything to say."""
_NOT_CARRIED_OVER = {
    "webhook_notifications": "Pass Airflow notifiers in notifiers=.",
    "notification_settings": "Skipped runs send nothing, and a task's failure is told after its last try.",
    "max_retries": "Set it on each task.",
    "health": "Give the DAG a deadline.",
    "for_each_task": "Its operator in tasks= must go through the inputs itself, as a mapped task does.",
}
_EVENTS = ("on_start", "on_success", "on_failure", "no_alert_for_skipped_runs")


def omissions(given: Mapping[str, Any], read: Collection[str]) -> Iterator[tuple[str, str]]:
    """Each key that is passed over though it may matter, and what to say of it."""
    for key, value in given.items():
        is_work = str(key).endswith("_task")
        if key in _NOT_CARRIED_OVER and key not in read:
            if value:
                yield key, f"{key} is not carried over. {_NOT_CARRIED_OVER[key]}"
        elif not is_work and key not in {*read, *_CONCERN_DATABRICKS_ONLY, "queue", "retry_on_timeout"}:
            yield str(key), f"'{key}' is not read.{did_you_mean(str(key), read)}"
    emails = given.get("email_notifications")
    for event in emails if isinstance(emails, Mapping) else ():
        if event not in _EVENTS and emails and emails[event]:
            yield str(event), f"No email is sent for '{event}'.{did_you_mean(str(event), _EVENTS)}"
    if given.get("queue") == {"enabled": False}:
        yield "queue", "A run that comes while another is active waits here, and is not skipped."
    if given.get("timeout_seconds") and given.get("max_retries") and not given.get("retry_on_timeout"):
        yield "max_retries", "A timeout is retried like any failure here."
    if isinstance(given.get("continuous"), Mapping) and given["continuous"].get("task_retry_mode") == "ON_FAILURE":
        yield (
            "task_retry_mode",
            "task_retry_mode is not carried over. The whole run is tried again, or set max_retries.",
        )
