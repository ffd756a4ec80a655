"""``check --connect``: would these triggers fire, and these refreshes run?"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, suppress

from airflow_refresh_provider import compat, settings
from airflow_refresh_provider.assets import dag_id_for
from airflow_refresh_provider.definitions.checks import is_watched
from airflow_refresh_provider.definitions.jobs.job import Job
from airflow_refresh_provider.definitions.parsed import Problem
from airflow_refresh_provider.definitions.project import Project
from airflow_refresh_provider.engines.registry import open_engine, open_probe
from airflow_refresh_provider.errors import SourceError
from airflow_refresh_provider.model.pipeline import Place
from airflow_refresh_provider.model.source import Source
from airflow_refresh_provider.model.triggers import DataTrigger
from airflow_refresh_provider.preview.forecast import Forecast, forecast
from airflow_refresh_provider.runtime import connections
from airflow_refresh_provider.watching.readings import Fault


def check_connections(project: Project, jobs: Sequence[Job], conn_id: str | None) -> None:
    """Adds to the project's errors and warnings."""
    watchers: dict[str, Place] = {}
    forecasts = _forecasts(project, conn_id)
    for pipeline in project.pipelines.values():
        found = forecasts[pipeline.name]
        faults = [compat.redact(found.why)] if found.action == "break" else []
        if found.untried:
            project.warnings.append(Problem(pipeline.place, f"Its query can't be tried yet: {found.untried}"))
        if is_watched(pipeline):
            watchers[dag_id_for(pipeline.name)] = pipeline.place
            made_here = project.parents[pipeline.name].values()
            faults += _probe([source for source in pipeline.watched_sources if source.name not in made_here], conn_id)
        project.errors += [Problem(pipeline.place, fault) for fault in dict.fromkeys(faults)]
    for job in jobs:
        for trigger in job.triggers:
            if isinstance(trigger, DataTrigger):
                watchers[dag_id_for(job.key)] = job.place
                project.errors += [Problem(job.place, fault) for fault in _probe(trigger.sources, trigger.conn_id)]
    if conn_id and project.pipelines:
        _check_extra(project, conn_id)
    if watchers:
        _check_triggerers(project, watchers)


def _check_extra(project: Project, conn_id: str) -> None:
    with suppress(SourceError):  # Each pipeline has reported a connection that is missing.
        if keys := connections.options_in_extra(conn_id):
            message = f"The extra of '{conn_id}' has {', '.join(keys)}, which its own hook may refuse."
            place = min(pipeline.place for pipeline in project.pipelines.values())
            project.warnings.append(Problem(place, f"{message} Move that to [refresh] connections."))


def _forecasts(project: Project, conn_id: str | None) -> Mapping[str, Forecast]:
    try:
        engine = open_engine(connections.environment(conn_id))
    except Exception as error:
        return dict.fromkeys(project.pipelines, Forecast("break", connections.describe_error(error)))
    return forecast(project, engine, settings.seconds("probe_timeout"))


def _probe(sources: Sequence[Source], conn_id: str | None) -> Iterator[str]:
    for source in sources:
        try:
            with closing(open_probe(connections.environment(conn_id), source)) as probe:
                if isinstance(reading := probe.read([source], exact=True)[source.key], Fault):
                    yield reading.message
        except Exception as error:
            yield connections.describe_error(error)


def _check_triggerers(project: Project, watchers: dict[str, Place]) -> None:
    from airflow_refresh_provider.compat import metadata

    place = min(watchers.values())
    try:
        services, running = (
            metadata.services(),
            {dag.dag_id for dag in metadata.managed_dags() if dag.has_trigger and dag.is_deployed},
        )
    except metadata.DatabaseUnavailable as error:
        project.warnings.append(Problem(place, f"The triggerer wasn't checked. {error}"))
        return
    needed = services.triggers + len(watchers.keys() - running)
    if not services.triggerers:
        project.errors.append(
            Problem(place, "No triggerer is running, so no data trigger can fire. Start `airflow triggerer`.")
        )
    elif needed > services.capacity:
        message = f"The triggerer would be full: {needed} triggers for a capacity of {services.capacity}."
        project.errors.append(Problem(place, f"{message} Raise [triggerer] capacity, or add a triggerer."))
