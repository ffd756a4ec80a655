"""Databricks job settings, from Jobs API JSON or bundle YAML."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Any, Literal, TypeVar

import msgspec
import yaml

from airflow_refresh_provider.definitions.comparisons import parse_comparison
from airflow_refresh_provider.definitions.parsed import Problem
from airflow_refresh_provider.definitions.text import LINE_BREAK, UnreadableFile, Variables, decode, read_bytes
from airflow_refresh_provider.errors import InvalidValue, did_you_mean
from airflow_refresh_provider.model.pipeline import Place
from airflow_refresh_provider.model.triggers import Continuous, Cron, Every, FileArrival, TableUpdate, Trigger
from airflow_refresh_provider.timing.durations import parse_duration

T = TypeVar("T")
SUFFIXES = (".json", ".yml", ".yaml")
RunIf = Literal["ALL_SUCCESS", "AT_LEAST_ONE_SUCCESS", "NONE_FAILED", "ALL_DONE", "AT_LEAST_ONE_FAILED", "ALL_FAILED"]
_VARIABLE = re.compile(r"\$\{\s*([^{}]+?)\s*\}")
_SIGNS_OF_A_JOB = re.compile(r"\b(task_key|quartz_cron_expression|table_update|file_arrival|pause_status)\b")
_TIMERS = ("min_time_between_triggers_seconds", "wait_after_last_change_seconds")


class Emails(msgspec.Struct):
    on_start: list[str] = []
    on_success: list[str] = []
    on_failure: list[str] = []


class Dependency(msgspec.Struct, forbid_unknown_fields=True):
    task_key: str
    outcome: bool | None = None


class IfElse(msgspec.Struct, forbid_unknown_fields=True):
    op: str
    left: str | int | float | bool
    right: str | int | float | bool


class Task(msgspec.Struct):
    """Only the settings that mean something in Airflow."""

    task_key: str
    depends_on: list[Dependency] = []
    run_if: RunIf = "ALL_SUCCESS"
    condition_task: IfElse | None = None
    description: str | None = None
    timeout_seconds: int = 0
    max_retries: int | None = None
    min_retry_interval_millis: int | None = None
    email_notifications: Emails | None = None
    disabled: bool = False


class Parameter(msgspec.Struct):
    name: str
    default: Any = ""


class Settings(msgspec.Struct):
    name: str = ""
    description: str | None = None
    timeout_seconds: int = 0
    email_notifications: Emails | None = None
    parameters: list[Parameter] = []
    performance_target: Literal["STANDARD", "PERFORMANCE_OPTIMIZED"] = "STANDARD"
    max_concurrent_runs: int = 1


@dataclass
class Job:
    key: str
    place: Place
    settings: Settings = field(default_factory=Settings)
    triggers: list[Trigger] = field(default_factory=list)
    tasks: list[Task] = field(default_factory=list)
    errors: list[Problem] = field(default_factory=list)
    warnings: list[Problem] = field(default_factory=list)

    @property
    def needed_keys(self) -> list[str]:
        """The tasks whose work lives on Databricks, or that the file only mentions."""
        conditions = {task.task_key for task in self.tasks if task.condition_task}
        keys = (key for task in self.tasks for key in (*(need.task_key for need in task.depends_on), task.task_key))
        return [key for key in dict.fromkeys(keys) if key not in conditions]


def operand_template(operand: object) -> str:
    """A condition's side, with Databricks' references turned into Airflow's."""

    def translate(found: re.Match[str]) -> str:
        match [part.strip("`") for part in re.findall(r"`[^`]*`|[^.]+", found[1].strip())]:
            case ["tasks", task, "values", key]:
                return f"{{{{ ti.xcom_pull(task_ids={task!r}, key={key!r}) }}}}"
            case ["job", "parameters", parameter]:
                return f"{{{{ params[{parameter!r}] }}}}"
        raise InvalidValue(
            f"{found[0]} isn't supported. Use {{{{tasks.<key>.values.<name>}}}} or {{{{job.parameters.<name>}}}}."
        )

    return re.sub(r"\{\{(.*?)\}\}", translate, str(operand).lower() if isinstance(operand, bool) else str(operand))


def looks_like_a_job(file: str) -> bool:
    """A folder may hold any other JSON or YAML."""
    try:
        return bool(_SIGNS_OF_A_JOB.search(decode(read_bytes(file))))
    except UnreadableFile:
        return False


def read_jobs(file: str, variables: Variables, *, conn_id: str | None = None, retry: bool = True) -> list[Job]:
    """At least one. A file that can't be read gives a job that holds only the error."""
    try:
        text = decode(read_bytes(file))
        document = _parse(text, is_json=file.lower().endswith(".json"))
        bundled = _mapping(_mapping(document.get("resources") or {}, "resources").get("jobs") or {}, "resources.jobs")
        found = bundled or {Path(file).stem: document.get("settings") or document.get("new_settings") or document}
        values = {**_bundle_variables(document), **variables}
        return [
            _JobReader(file, text, values, conn_id, retry).read(
                str(key), _mapping(job, "a job"), is_bundled=bool(bundled)
            )
            for key, job in found.items()
        ]
    except InvalidValue as error:
        place = Place(file, error.line, error.column) if isinstance(error, UnreadableFile) else Place(file)
        return [Job(Path(file).stem, place, errors=[Problem(place, str(error))])]


def _parse(text: str, *, is_json: bool) -> Mapping[str, Any]:
    try:
        if is_json:  # An excerpt may lack the outer braces.
            return _mapping(json.loads(f"{{{text}}}" if text.lstrip().startswith('"') else text), "the file")
        return _mapping(yaml.safe_load(text), "the file")
    except json.JSONDecodeError as error:
        raise UnreadableFile(f"This is not valid JSON: {error.msg}.", error.lineno, error.colno) from None
    except yaml.MarkedYAMLError as error:
        line, column = (error.problem_mark.line + 1, error.problem_mark.column + 1) if error.problem_mark else (1, 1)
        raise UnreadableFile(f"This is not valid YAML: {error.problem}.", line, column) from None
    except (yaml.YAMLError, RecursionError) as error:
        raise UnreadableFile(f"This file can't be parsed: {error}.") from None


def _mapping(value: object, what: str) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise InvalidValue(f"Expected keys and values for {what}, but found {str(value)[:40]!r}.")
    return value


def _bundle_variables(document: Mapping[str, Any]) -> dict[str, Any]:
    declared = _mapping(document.get("variables") or {}, "variables")
    defaults = {name: spec.get("default") if isinstance(spec, Mapping) else spec for name, spec in declared.items()}
    defaults["bundle.name"] = _mapping(document.get("bundle") or {}, "bundle").get("name")
    return {name: value for name, value in defaults.items() if value is not None}


class _JobReader:
    def __init__(self, file: str, text: str, variables: Mapping[str, Any], conn_id: str | None, retry: bool) -> None:
        self._file, self._text, self._variables, self._conn_id, self._retry = file, text, variables, conn_id, retry
        self._start = 0

    def read(self, key: str, given: Mapping[str, Any], *, is_bundled: bool) -> Job:
        self._start = max(self._text.find(f"{key}:"), 0) if is_bundled else 0
        job = self._job = Job(key, self._place(""))
        with self._reporting("name"):
            job.settings = self._convert(given, Settings)
            job.key = key if is_bundled else job.settings.name or key
        if job.settings.max_concurrent_runs > 1:
            job.warnings.append(Problem(self._place("max_concurrent_runs"), "Runs are one at a time here."))
        entries = [{kind: given[kind]} for kind in ("schedule", "continuous") if given.get(kind) is not None]
        for entry in [*entries, *filter(None, [given.get("trigger")]), *self._list(given, "triggers")]:
            with self._reporting(
                *(key for key in entry if key != "pause_status") if isinstance(entry, Mapping) else "triggers"
            ):
                job.triggers.append(self._trigger(_mapping(self._filled(entry), "a trigger")))
        if len(job.triggers) > 1 and any(isinstance(trigger, Continuous) for trigger in job.triggers):
            job.errors.append(Problem(self._place("continuous"), "continuous stands alone. Remove the other triggers."))
        for entry in self._list(given, "tasks"):
            with self._reporting(str(entry.get("task_key", "tasks")) if isinstance(entry, Mapping) else "tasks"):
                job.tasks.append(self._task(_mapping(entry, "a task")))
        self._check_graph()
        if not (job.tasks or job.triggers or job.errors):
            job.errors.append(Problem(job.place, "This is not a job: it has no tasks and no triggers."))
        return job

    def _list(self, given: Mapping[str, Any], key: str) -> list[Any]:
        with self._reporting(key):
            return msgspec.convert(given.get(key) or [], list)
        return []

    def _place(self, word: str) -> Place:
        lines = LINE_BREAK.split(self._text[: max(self._text.find(word, self._start), self._start)])
        return Place(self._file, len(lines), len(lines[-1]) + 1)

    @contextmanager
    def _reporting(self, word: str = "trigger", *_: str) -> Iterator[None]:
        try:
            yield
        except (InvalidValue, msgspec.ValidationError) as error:
            self._job.errors.append(Problem(self._place(word), f"In '{word}': {error}"))

    def _filled(self, value: Any, depth: int = 0) -> Any:
        if isinstance(value, Mapping):
            return {key: self._filled(item, depth) for key, item in value.items()}
        if isinstance(value, list):
            return [self._filled(item, depth) for item in value]
        if not isinstance(value, str):
            return value

        def look_up(found: re.Match[str]) -> Any:
            name = found[1] if found[1] in self._variables else found[1].removeprefix("var.")
            if name not in self._variables or depth > 10:
                raise InvalidValue(
                    f"{found[0]} has no value. Pass it as variables={{'{name}': ...}}, or as --var {name}=..."
                )
            return self._filled(self._variables[name], depth + 1)

        whole = _VARIABLE.fullmatch(value)
        return look_up(whole) if whole else _VARIABLE.sub(lambda found: str(look_up(found)), value)

    def _convert(self, given: Mapping[str, Any], shape: type[T]) -> T:
        """Variables are filled only into what we read. A cluster's or a pipeline's id needs no value."""
        fields = getattr(shape, "__struct_fields__", ())
        return msgspec.convert(
            {key: self._filled(value) for key, value in given.items() if key in fields}, shape, strict=False
        )

    def _task(self, given: Mapping[str, Any]) -> Task:
        task = self._convert(given, Task)
        for key in given.keys() - set(Task.__struct_fields__):
            if re.fullmatch(r"depend\w*|run_?if\w*|condition\w*", str(key), re.IGNORECASE):
                raise InvalidValue(f"Unknown key '{key}'.{did_you_mean(key, Task.__struct_fields__)}")
        if task.disabled:
            raise InvalidValue("disabled is not supported. Remove the task from the file.")
        if any(other.task_key == task.task_key for other in self._job.tasks):
            raise InvalidValue("Two tasks have this key. Rename one.")
        if condition := task.condition_task:
            comparison = parse_comparison(condition.op)
            task.condition_task = IfElse(
                comparison, operand_template(condition.left), operand_template(condition.right)
            )
        return task

    def _check_graph(self) -> None:
        tasks = {task.task_key: task for task in self._job.tasks}
        for task in tasks.values():
            for need in task.depends_on:
                if need.task_key not in tasks and not self._job.errors:
                    message = f"'{need.task_key}' isn't defined here.{did_you_mean(need.task_key, tasks)} load_job needs it in tasks=."
                    self._job.warnings.append(Problem(self._place(need.task_key), message))
                elif need.outcome is not None and need.task_key in tasks and not tasks[need.task_key].condition_task:
                    message = (
                        f"'{task.task_key}' waits for an outcome of '{need.task_key}', which is no condition_task."
                    )
                    self._job.errors.append(Problem(self._place("outcome"), message))
        try:
            TopologicalSorter(
                {key: [need.task_key for need in task.depends_on] for key, task in tasks.items()}
            ).prepare()
        except CycleError as error:
            self._job.errors.append(
                Problem(self._place(error.args[1][0]), f"Dependency cycle: {', '.join(error.args[1])}.")
            )

    def _trigger(self, entry: Mapping[str, Any]) -> Trigger:
        # Each kind's required keys, its optional ones, and what makes it.
        kinds: dict[str, tuple[tuple[str, ...], tuple[str, ...], Callable[..., Trigger]]] = {
            "schedule": (("quartz_cron_expression",), ("timezone_id",), _cron),
            "periodic": (("interval", "unit"), (), _periodic),
            "continuous": ((), ("task_retry_mode",), lambda given, paused: Continuous(paused=paused)),
            "table_update": (("table_names",), ("condition", *_TIMERS), self._table_update),
            "file_arrival": (("url",), _TIMERS, self._file_arrival),
        }
        kinds["table"] = kinds["table_update"]
        named = [key for key in entry if key != "pause_status"]
        if len(named) != 1 or named[0] not in kinds:
            hint = did_you_mean(str(named[0]), kinds) if len(named) == 1 else ""
            raise InvalidValue(f"A trigger has exactly one of: {', '.join(kinds)}.{hint}")
        (required, optional, make), given = kinds[named[0]], _mapping(entry[named[0]] or {}, named[0])
        for key in given.keys() - {*required, *optional, "pause_status"}:
            raise InvalidValue(f"Unknown key '{key}'.{did_you_mean(str(key), (*required, *optional))}")
        for key in set(required) - given.keys():
            raise InvalidValue(f"'{key}' is missing.")
        statuses = {entry.get("pause_status"), given.get("pause_status")} - {None}
        if statuses - {"PAUSED", "UNPAUSED"}:
            raise InvalidValue("pause_status must be PAUSED or UNPAUSED.")
        return make(given, "PAUSED" in statuses)

    def _timers(self, given: Mapping[str, Any]) -> dict[str, Any]:
        timers = {
            key.removesuffix("_seconds"): msgspec.convert(given.get(key), float | None, strict=False) for key in _TIMERS
        }
        return {**timers, "retry": self._retry}

    def _table_update(self, given: Mapping[str, Any], paused: bool) -> Trigger:
        condition = given.get("condition") or "ANY_UPDATED"
        return TableUpdate(
            given["table_names"], conn_id=self._conn_id, condition=condition, paused=paused, **self._timers(given)
        )

    def _file_arrival(self, given: Mapping[str, Any], paused: bool) -> Trigger:
        return FileArrival(given["url"], paused=paused, **self._timers(given))


def _cron(given: Mapping[str, Any], paused: bool) -> Trigger:
    return Cron(str(given["quartz_cron_expression"]), given.get("timezone_id") or "UTC", paused=paused)


def _periodic(given: Mapping[str, Any], paused: bool) -> Trigger:
    return Every(parse_duration(f"{given['interval']} {given['unit']}"), paused=paused)
