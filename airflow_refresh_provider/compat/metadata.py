"""Airflow's metadata database, for the commands and the page. Each function asks about many DAGs in one go."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from datetime import datetime, timedelta, timezone
from typing import Any, NamedTuple

from airflow.jobs.job import Job
from airflow.models import asset as assets
from airflow.models.dag import DagModel, DagTag
from airflow.models.dagrun import DagRun
from airflow.models.log import Log
from airflow.models.serialized_dag import SerializedDagModel
from airflow.models.taskinstance import TaskInstance
from airflow.models.trigger import Trigger
from airflow.models.variable import Variable
from airflow.models.xcom import XComModel
from airflow.utils.session import create_session
from sqlalchemy import case, exists, func, or_, select
from sqlalchemy.exc import DBAPIError
from sqlalchemy.orm import Session

from airflow_refresh_provider import compat
from airflow_refresh_provider.assets import SCHEME, TAG, TASK_ID, dag_asset_uri
from airflow_refresh_provider.errors import RefreshError

ACTIVE = ("queued", "running")
_Asset, _Scheduled = assets.AssetModel, assets.DagScheduleAssetReference
_TABLES = _Asset.metadata.tables
_WATCHERS = _TABLES["asset_watcher" if "asset_watcher" in _TABLES else "asset_trigger"]  # Renamed in Airflow 3.2.
_MOST_PARAMETERS = 900


class DatabaseUnavailable(RefreshError):
    """Airflow's own database can't be read."""


class Dag(NamedTuple):
    dag_id: str
    is_paused: bool
    has_import_errors: bool
    summary: str | None
    description: str | None
    next_run: datetime | None
    tags: list[str]
    inlets: list[str]
    outlets: list[str]
    is_watched: bool
    has_trigger: bool
    triggerer_id: int | None


class Run(NamedTuple):
    dag_id: str
    run_id: str
    state: str
    kind: str
    queued_at: datetime | None
    start: datetime | None
    end: datetime | None
    report: dict[str, Any]
    """What our task returned, if the DAG has one."""
    has_other_failure: bool = False
    """Whether it failed, and a task other than the refresh did."""
    run_after: datetime | None = None

    @property
    def refreshed(self) -> bool:
        return self.report.get("outcome") not in (None, "failed")

    @property
    def finished_first(self) -> bool:
        """It was stopped, or marked as failed, too late to keep its refresh from committing."""
        return self.state == "failed" and self.refreshed and not self.has_other_failure


class Services(NamedTuple):
    has_scheduler: bool
    triggerers: set[int]
    triggers: int
    capacity: int
    """Of all live triggerers together."""


@contextmanager
def session() -> Iterator[Session]:
    try:
        with create_session(scoped=False) as opened:
            yield opened
    except DBAPIError as error:
        cause = str(error.orig).strip().splitlines()[0]
        raise DatabaseUnavailable(
            f"Can't read Airflow's database: {cause}. Check AIRFLOW_HOME, or run `airflow db migrate`."
        ) from None


def _in_chunks(values: Collection[Any]) -> Iterator[list[Any]]:
    listed = list(values)
    return (listed[start : start + _MOST_PARAMETERS] for start in range(0, len(listed), _MOST_PARAMETERS))


def _own_assets() -> Any:
    return _Asset.uri.startswith(dag_asset_uri(""), autoescape=True)


def managed_dags(only: str | None = None) -> list[Dag]:
    """Pipelines, stand-ins and DAGs on ``schedule_on``."""

    def narrowed(query: Any, column: Any) -> Any:
        return query.where(column == only) if only else query

    with session() as db:
        watchers = narrowed(
            select(_Scheduled.dag_id, Trigger.id, Trigger.triggerer_id)
            .join(_Asset, _Asset.id == _Scheduled.asset_id)
            .outerjoin(_WATCHERS, _WATCHERS.c.asset_id == _Asset.id)
            .outerjoin(Trigger, Trigger.id == _WATCHERS.c.trigger_id)
            .where(_own_assets()),
            _Scheduled.dag_id,
        )
        watched = {dag_id: (trigger is not None, triggerer) for dag_id, trigger, triggerer in db.execute(watchers)}
        tagged = select(DagTag.dag_id).where(DagTag.name == TAG)
        is_ours: list[Any] = [
            DagModel.dag_id.in_(tagged),
            DagModel.dag_id.in_(watchers.with_only_columns(_Scheduled.dag_id)),
        ]
        if hasattr(DagModel, "timetable_type"):  # Since Airflow 3.2.
            is_ours.append(DagModel.timetable_type.endswith(".TicksTimetable"))
        lists: dict[str, dict[str, list[str]]] = {name: defaultdict(list) for name in ("tags", "inlets", "outlets")}
        for dag_id, tag in db.execute(
            narrowed(select(DagTag.dag_id, DagTag.name).where(DagTag.dag_id.in_(tagged)), DagTag.dag_id)
        ):
            lists["tags"][dag_id].append(tag)
        references: dict[str, Any] = {
            "inlets": assets.TaskInletAssetReference,
            "outlets": assets.TaskOutletAssetReference,
        }
        for name, reference in references.items():
            query = (
                select(reference.dag_id, _Asset.uri)
                .join(_Asset, _Asset.id == reference.asset_id)
                .where(_Asset.uri.startswith(SCHEME))
            )
            for dag_id, uri in db.execute(narrowed(query, reference.dag_id).distinct().order_by(_Asset.uri)):
                lists[name][dag_id].append(uri)
        columns = "dag_id is_paused has_import_errors timetable_summary description next_dagrun_create_after"
        query = select(*(getattr(DagModel, column) for column in columns.split()))
        # An import error makes a DAG stale too, and that is worth telling.
        query = query.where(or_(*is_ours), or_(~DagModel.is_stale, DagModel.has_import_errors.is_(True)))
        return [
            Dag._make(
                [
                    *row,
                    *(found[row[0]] for found in lists.values()),
                    row[0] in watched,
                    *watched.get(row[0], (False, None)),
                ]
            )
            for row in db.execute(narrowed(query, DagModel.dag_id).order_by(DagModel.dag_id))
        ]


def _state_model() -> Any:
    try:
        from airflow.models.asset_state_store import AssetStateStoreModel
    except ImportError:
        return None
    return AssetStateStoreModel


def states(dag_ids: Collection[str], key: str) -> dict[str, str]:
    """As JSON, from each DAG's own asset."""
    model = _state_model()
    found: dict[str, str] = {}
    names = {
        dag_asset_uri(dag_id) if model else compat.state_variable(dag_asset_uri(dag_id), key): dag_id
        for dag_id in dag_ids
    }
    with session() as db:
        for chunk in _in_chunks(names):
            if model:
                query = select(_Asset.uri, model.value).join(model, model.asset_id == _Asset.id).where(model.key == key)
                found |= {names[uri]: value for uri, value in db.execute(query.where(_Asset.uri.in_(chunk)))}
            else:
                found |= {
                    names[row.key]: str(row.val) for row in db.scalars(select(Variable).where(Variable.key.in_(chunk)))
                }
    return found


def put_state(dag_id: str, key: str, value: str) -> None:
    with session() as db:
        if (model := _state_model()) is None:
            Variable.set(compat.state_variable(dag_asset_uri(dag_id), key), value, session=db)
        elif asset_id := db.scalar(select(_Asset.id).where(_Asset.uri == dag_asset_uri(dag_id))):
            db.merge(model(asset_id=asset_id, key=key, value=value))


def _runs(db: Session, *conditions: Any, limit: int | None = None) -> list[Run]:
    is_report = (
        (XComModel.dag_run_id == DagRun.id)
        & XComModel.task_id.in_((TASK_ID, "report"))
        & (XComModel.key == "return_value")
    )
    columns = (
        DagRun.dag_id,
        DagRun.run_id,
        DagRun.state,
        DagRun.run_type,
        DagRun.queued_at,
        DagRun.start_date,
        DagRun.end_date,
    )
    is_other = (
        (TaskInstance.dag_id == DagRun.dag_id)
        & (TaskInstance.run_id == DagRun.run_id)
        & (TaskInstance.task_id != TASK_ID)
    )
    other_failure = case(
        (DagRun.state == "failed", exists().where(is_other, TaskInstance.state == "failed")), else_=False
    )
    query = select(*columns, XComModel.value, other_failure, DagRun.run_after).outerjoin(
        XComModel, is_report & (XComModel.map_index == -1)
    )
    rows = db.execute(query.where(*conditions).order_by(DagRun.id.desc()).limit(limit))
    return [
        Run._make([*run, report if isinstance(report, dict) and "outcome" in report else {}, bool(other), run_after])
        for *run, report, other, run_after in rows
    ]


def notable_runs(dag_ids: Collection[str]) -> list[Run]:
    """Each DAG's active runs, its last finished one and its last successful one, and the same of its backfills."""
    found = []
    with session() as db:
        for chunk in _in_chunks(dag_ids):
            latest = select(func.max(DagRun.id)).where(DagRun.dag_id.in_(chunk))
            latest = latest.group_by(DagRun.dag_id, DagRun.state, DagRun.backfill_id.is_(None))
            found += [run for ids in _in_chunks(db.scalars(latest).all()) for run in _runs(db, DagRun.id.in_(ids))]
    return found


def history(dag_id: str, *, limit: int, since: datetime | None = None, run_id: str | None = None) -> list[Run]:
    """Newest first."""
    narrower = [*([DagRun.run_after >= since] if since else []), *([DagRun.run_id == run_id] if run_id else [])]
    with session() as db:
        return _runs(db, DagRun.dag_id == dag_id, *narrower, limit=limit)


def task_states(dag_id: str, run_id: str) -> dict[str, str | None]:
    query = select(TaskInstance.task_id, TaskInstance.state).where(
        TaskInstance.dag_id == dag_id, TaskInstance.run_id == run_id
    )
    with session() as db:
        return {task_id: state for task_id, state in db.execute(query)}  # noqa: C416 (a result is no mapping)


def has_started(dag_id: str, run_id: str, task_id: str) -> bool:
    """Whether a process ever ran the task. Marking one as failed gives it a start date, too."""
    is_it = (TaskInstance.dag_id == dag_id, TaskInstance.run_id == run_id, TaskInstance.task_id == task_id)
    with session() as db:
        return db.scalar(select(TaskInstance.pid).where(*is_it)) is not None


def services() -> Services:
    configuration, now = compat.configuration(), datetime.now(timezone.utc)

    def alive(db: Session, job_type: str, section: str) -> set[int]:
        patience = timedelta(seconds=configuration.getfloat(section, f"{section}_health_check_threshold"))
        return set(
            db.scalars(
                select(Job.id).where(
                    Job.job_type == job_type, Job.state == "running", Job.latest_heartbeat > now - patience
                )
            )
        )

    with session() as db:
        triggerers = alive(db, "TriggererJob", "triggerer")
        capacity = configuration.getint("triggerer", "capacity") * len(triggerers)
        return Services(
            bool(alive(db, "SchedulerJob", "scheduler")),
            triggerers,
            db.scalar(select(func.count(Trigger.id))) or 0,
            capacity,
        )


def serialized_tasks(dag_id: str) -> list[dict[str, Any]]:
    with session() as db:
        stored = SerializedDagModel.get(dag_id, session=db)
        data = stored.data if stored else None
    return [task["__var"] for task in data["dag"]["tasks"]] if data else []


def _audit(db: Session, action: str, dag_id: str, user: str) -> None:
    db.add(Log(event=f"refresh_{action}", owner=user, dag_id=dag_id, extra=json.dumps({"action": action})))


def start_run(dag_id: str, conf: dict[str, Any], user: str, via: str) -> str:
    from airflow.api.common.trigger_dag import trigger_dag
    from airflow.utils.types import DagRunTriggeredByType

    with session() as db:
        how = {"triggered_by": DagRunTriggeredByType(via), "triggering_user_name": user, "replace_microseconds": False}
        run = trigger_dag(dag_id, conf=conf, session=db, **how)  # type: ignore[arg-type]
        if run is None:
            raise RefreshError(f"Airflow created no run of {dag_id}.")
        _audit(db, "run", dag_id, user)
        return str(run.run_id)


def runs_to_stop(dag_id: str) -> list[str]:
    """The DAG's active runs. A backfill goes on, but for its running ones if nothing else is active."""
    query = select(DagRun.run_id, DagRun.state, DagRun.backfill_id)
    with session() as db:
        active = db.execute(query.where(DagRun.dag_id == dag_id, DagRun.state.in_(ACTIVE))).all()
    return [run_id for run_id, _, backfill in active if backfill is None] or [
        run_id for run_id, state, _ in active if state == "running"
    ]


def count_failed(dag_id: str) -> int:
    with session() as db:
        return db.scalar(select(func.count()).where(DagRun.dag_id == dag_id, DagRun.state == "failed")) or 0


def fail_runs(dag_id: str, run_ids: Collection[str], user: str) -> list[str]:
    """As "Mark as failed" does, to those that are still active. Their tasks are told at their next heartbeat."""
    from airflow.api.common.mark_tasks import set_dag_run_state_to_failed
    from airflow.models.dagbag import DBDagBag

    with session() as db:
        chosen = (DagRun.dag_id == dag_id, DagRun.run_id.in_(run_ids), DagRun.state.in_(ACTIVE))
        runs = db.scalars(select(DagRun).where(*chosen)).all()
        for run in runs:
            if dag := DBDagBag().get_dag_for_run(run, session=db):
                set_dag_run_state_to_failed(dag=dag, run_id=run.run_id, commit=True, session=db)
        _audit(db, "stop", dag_id, user)
        return [run.run_id for run in runs]


def set_paused(dag_id: str, paused: bool, user: str) -> None:
    with session() as db:
        if dag := db.get(DagModel, dag_id):
            dag.is_paused = paused
            _audit(db, "pause" if paused else "resume", dag_id, user)
