"""``check`` and ``apply``, which work on files and need no scheduler."""

from __future__ import annotations

import os
from argparse import Namespace
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import msgspec
from msgspec.structs import replace

from airflow_refresh_provider import __version__, compat, settings
from airflow_refresh_provider.builders.scheduling import read_default_schedule
from airflow_refresh_provider.cli.orphans import orphan_warnings, unwritten_asset_warnings
from airflow_refresh_provider.cli.output import note, say, show
from airflow_refresh_provider.cli.twins import refuse_twins
from airflow_refresh_provider.definitions.jobs.documents import SUFFIXES, looks_like_a_job
from airflow_refresh_provider.definitions.jobs.reader import JobOptions, read_jobs
from airflow_refresh_provider.definitions.loading import find_files, load_project
from airflow_refresh_provider.definitions.parsed import Problem
from airflow_refresh_provider.definitions.project import Project
from airflow_refresh_provider.definitions.secrets import Secrets
from airflow_refresh_provider.engines.cancellation import Cancellation
from airflow_refresh_provider.engines.folders import is_remote
from airflow_refresh_provider.engines.protocols import Engine
from airflow_refresh_provider.engines.registry import open_engine, open_keeper
from airflow_refresh_provider.errors import InvalidValue, RefreshError
from airflow_refresh_provider.model.pipeline import Pipeline
from airflow_refresh_provider.model.triggers import describe_trigger
from airflow_refresh_provider.refresh.outcome import Outcome, failure_report
from airflow_refresh_provider.runtime import connections
from airflow_refresh_provider.runtime.definition_folder import make_parser, with_secrets
from airflow_refresh_provider.runtime.series import allowed_to_lose, refresh_in_order, timeout_of
from airflow_refresh_provider.timing.durations import describe_duration
from airflow_refresh_provider.timing.schedules import describe_schedule

_NOT_SQL = (".py", ".ipynb", ".scala", ".r", *SUFFIXES)


def _variables(args: Namespace) -> dict[str, str]:
    for pair in args.var:
        if "=" not in pair:
            raise InvalidValue("--var takes KEY=VALUE, and one of them has no '='.")
    return dict(pair.split("=", 1) for pair in args.var)


def _job_files(paths: list[str]) -> list[str]:
    found = [file for path in paths for file in find_files(path, SUFFIXES) if file.lower().endswith(SUFFIXES)]
    return sorted({file for file in found if file in paths or looks_like_a_job(file)})


def load(args: Namespace, job_files: Sequence[str] = ()) -> Project:
    """Read the definitions. Their secrets are bound, since a command runs their queries and stores no definition."""
    paths = [path for path in args.paths if path not in job_files]
    others = [path for path in paths if os.path.isfile(path) and path.lower().endswith(_NOT_SQL)]
    project = Project()
    if paths := [path for path in paths if path not in others]:
        parser = make_parser(args.conn_id, args.dialect, _variables(args), args.compute)
        project = load_project(paths, replace(parser, default_schedule=read_default_schedule(args.default_schedule)))
    remedy = "Only SQL is read, and by check also Databricks jobs. Give the path that load_dags is given."
    project.errors += [Problem.at(path, f"This is no file of definitions. {remedy}") for path in others]
    if not project.contents and not job_files and not others:
        project.errors.append(Problem.at(args.paths[0], "There is no .sql file here. Check the path."))
    secrets = Secrets(project.pipelines.values(), _variables(args))
    project.pipelines = {name: with_secrets(it, secrets) for name, it in project.pipelines.items()}
    return project


def _problems(problems: list[Problem]) -> list[dict[str, Any]]:
    return [{**msgspec.to_builtins(problem.place), "message": problem.message} for problem in problems]


def _unheard(pipelines: list[Pipeline]) -> list[Problem]:
    """One warning for all, since a single argument of the loader would mend them all."""
    unheard = [pipeline for pipeline in pipelines if pipeline.options.notify_on and not pipeline.options.notify_email]
    if not unheard or settings.text("notify_email"):
        return []
    who = unheard[0].name + (f" and {len(unheard) - 1} more" if len(unheard) > 1 else "")
    remedy = "Set 'refresh.notify_email', or [refresh] notify_email, unless the loader's default_args have one."
    return [Problem(unheard[0].place, f"No email address is told when {who} fail{'s' * (len(unheard) == 1)}. {remedy}")]


def _note_untested_airflow() -> None:
    """Say it on stderr, apart from the files' warnings, since no edit to a file would end it."""
    if installed := compat.untested_airflow():
        tested = ".".join(map(str, compat.NEWEST_TESTED))
        note(
            f"note: Airflow {installed} is newer than any that airflow-refresh-provider {__version__} was tested on "
            f"(up to {tested}). Look for a newer provider, or try your pipelines outside production first."
        )


def check(args: Namespace) -> bool:
    _note_untested_airflow()
    project = load(args, job_files := _job_files(args.paths))
    pipelines = sorted(project.pipelines.values(), key=lambda pipeline: pipeline.place)
    options = JobOptions(_variables(args), args.target, args.conn_id, sensitive=compat.sensitive_words())
    # Several files of a bundle may have a part in one job.
    by_home = {
        (os.path.realpath(job.place.file), job.key): job for file in job_files for job in read_jobs(file, options)
    }
    found_jobs = list(by_home.values())
    project.errors += [error for job in found_jobs for error in job.errors]
    project.warnings += [*(warning for job in found_jobs for warning in job.warnings + job.hints), *_unheard(pipelines)]
    good_jobs = [job for job in found_jobs if not job.errors]
    if args.connect:
        from airflow_refresh_provider.cli.connecting import check_connections

        check_connections(project, good_jobs, args.conn_id)
        project.warnings += unwritten_asset_warnings(project, args.conn_id)
    # Without --connect nothing leaves this machine, but a lakehouse that is on it can be looked at.
    if project.pipelines and (args.connect or not (args.conn_id or is_remote(settings.lakehouse()))):
        with suppress(RefreshError), open_keeper(connections.environment(args.conn_id)) as keeper:
            project.warnings += orphan_warnings(project, keeper, args.conn_id)
    report = {
        "pipelines": [
            {
                "name": pipeline.name,
                "kind": pipeline.kind,
                "schedule": msgspec.to_builtins(pipeline.schedule),
                "sources": pipeline.source_names,
                "timeout_seconds": timeout_of(pipeline),
                "file": pipeline.place.file,
                "line": pipeline.place.line,
            }
            for pipeline in pipelines
        ],
        "jobs": [
            {
                "name": job.key,
                "triggers": [describe_trigger(trigger) for trigger in job.triggers],
                "tasks": [task.task_key for task in job.tasks],
                "needs_operators": job.needed_keys,
                "file": job.place.file,
                "line": job.place.line,
            }
            for job in good_jobs
        ],
        "errors": _problems(project.errors),
        "warnings": _problems(project.warnings),
    }
    rows: list[dict[str, Any]] = [
        {
            "name": pipeline.name,
            "kind": pipeline.kind.replace("_", " "),
            "schedule": describe_schedule(pipeline.schedule),
            "sources": pipeline.source_names,
            "timeout": describe_duration(timeout_of(pipeline)),
        }
        for pipeline in pipelines
    ]
    for job in good_jobs:
        described = [describe_trigger(trigger) for trigger in job.triggers]
        schedule = " or ".join(trigger["type"] + " (paused)" * trigger["paused"] for trigger in described) or "MANUAL"
        sources = [source for trigger in described for source in trigger.get("sources", ())]
        timeout = describe_duration(job.settings.timeout_seconds) if job.settings.timeout_seconds else None
        rows.append({"name": job.key, "kind": "job", "schedule": schedule, "sources": sources, "timeout": timeout})
    show(report, args.output, rows)
    if args.output == "table":
        for label, problems in (("warning", project.warnings), ("error", project.errors)):
            for problem in problems:
                say(f"{problem.place}: {label}: {problem.message}")
        say(", ".join(f"{len(items)} {key[:-1] if len(items) == 1 else key}" for key, items in report.items()))
    return not project.errors


def apply(args: Namespace) -> bool:
    project = load(args)
    for problem in project.errors:
        note(f"{problem.place}: error: {problem.message}")
    refuse_twins(project, args.conn_id)
    selected = project.select(args.select or ()) or project.pipelines.keys()
    engines = {mode: open_engine(connections.environment(args.conn_id, optimized=mode)) for mode in (False, True)}
    allowed = allowed_to_lose(project, selected, args.allow_loss, args.conn_id, full=args.full)
    results = refresh_in_order(
        project,
        selected,
        lambda it: _apply(it, engines[it.options.performance_optimized], args.full, it.name in allowed),
    )
    rows = [
        _failure(name, connections.describe_error(result))
        if isinstance(result, Exception)
        else {"name": name, **result.report(), "error": None}
        for name, result in results.items()
    ]
    rows += [_failure(problem.place.file, str(problem)) for problem in project.errors]
    columns = ("name", "outcome", "method", "rows_written", "rows_inserted", "rows_deleted")
    show(
        rows,
        args.output,
        [{**{key: row[key] for key in columns}, "detail": row["error"] or row["reason"]} for row in rows],
    )
    return not any(row["error"] for row in rows)


def _failure(name: str, error: str) -> dict[str, Any]:
    return {"name": name, **failure_report(None), "error": error}


def _apply(pipeline: Pipeline, engine: Engine, full: bool, allow_loss: bool) -> Outcome:
    from airflow_refresh_provider.refresh.run import refresh

    outcome = refresh(
        pipeline, engine, full=full, allow_loss=allow_loss, cancellation=Cancellation(timeout_of(pipeline))
    )
    for warning in outcome.warnings:
        note(f"{pipeline.name}: warning: {warning}")
    return outcome
