"""Trying a project's queries without running them, each over the columns that its upstream definitions would give."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

from airflow_refresh_provider.definitions.project import Project
from airflow_refresh_provider.engines.cancellation import Cancellation
from airflow_refresh_provider.engines.protocols import Compute, Engine, KnownColumns, Name, Workspace
from airflow_refresh_provider.errors import NoFilesYet, SourceError, SourceMissing
from airflow_refresh_provider.incremental.rules.stage import stand_in
from airflow_refresh_provider.model.cdc import Action
from airflow_refresh_provider.model.pipeline import Flow, Pipeline, Reference
from airflow_refresh_provider.refresh.event_shaping import EventColumns, as_declared, as_events, events_of
from airflow_refresh_provider.refresh.flow_shaping import by_name, common_fields, judged_columns, with_nulls_for
from airflow_refresh_provider.refresh.shaping import bind, check_names, whole_definition, with_its_rules
from airflow_refresh_provider.refresh.stages import stages_of
from airflow_refresh_provider.refresh.views import check_policy
from airflow_refresh_provider.sql.fields import Field
from airflow_refresh_provider.sql.quoting import quote_name
from airflow_refresh_provider.sql.spark.types import type_in

_PLACEHOLDER = re.compile(r"""(?:\bONLY\s+)?["`\[]?(_refresh_planned_\d+)["`\]]?""", re.IGNORECASE)
# PostgreSQL samples only real tables, and a sample has the same columns.
_SAMPLE = re.compile(r"\bTABLESAMPLE\s+\w+\s*\([^()]*\)(\s*REPEATABLE\s*\([^()]*\))?", re.IGNORECASE)


class NotYet(NoFilesYet):
    """A query can't be tried, since the columns of a pipeline upstream aren't known."""


def rehearse(
    project: Project, engine: Engine, timeout: float, as_built: Collection[str] = ()
) -> dict[str, list[Field] | Exception]:
    """Each pipeline's columns, or what its refresh would raise. The targets of ``as_built`` are read as they stand."""
    results: dict[str, list[Field] | Exception] = {}
    for name, pipeline in project.pipelines.items():
        parents = {key: results[parent] for parent, key in project.parent_keys[name].items() if parent not in as_built}
        planned = {key: fields for key, fields in parents.items() if isinstance(fields, list)}
        try:
            results[name] = _columns(pipeline, planned, engine, Cancellation(timeout))
        except Exception as error:
            unknown = parents.keys() - planned.keys()
            results[name] = NotYet(f"the columns of {min(unknown)} aren't known.") if unknown else error
    return results


def _columns(
    pipeline: Pipeline, planned: Mapping[str, list[Field]], engine: Engine, cancellation: Cancellation
) -> list[Field]:
    with cancellation.timing(), engine.workspace(cancellation) as any_workspace:
        workspace = any_workspace.of(pipeline) if any_workspace.of else any_workspace
        compute, usual = _WithPlannedTables(workspace.compute), any_workspace.compute.dialect

        def rows(reference: Reference) -> Name:
            fields = planned.get(reference.source.name)
            return (
                compute.stand_in_for(_typed_for(compute.dialect, fields, usual))
                if fields
                else workspace.rows(reference.source)
            )

        if pipeline.flows:
            fields = _of_flows(pipeline, compute, workspace, rows)
        else:
            check_names(fields := compute.describe(whole_definition(compute, pipeline, rows)))
        if workspace.check_storable:
            workspace.check_storable(pipeline, fields)
        if pipeline.must_be_maintainable:
            bench = workspace.bench and workspace.bench._replace(describe=compute.describe)
            view = stages_of(pipeline, workspace._replace(compute=compute, bench=bench), engine.capabilities, rows)
            check_policy(pipeline, view, engine.capabilities, dict.fromkeys(pipeline.sources), None)
        return _typed_for(usual, fields, compute.dialect)


def _typed_for(dialect: str, fields: list[Field], written_in: str) -> list[Field]:
    return [field._replace(type=type_in(dialect, field.type, written_in)) for field in fields]


def _of_flows(
    pipeline: Pipeline, compute: Compute, workspace: Workspace, rows: Callable[[Reference], Name]
) -> list[Field]:
    if workspace.bench is None:
        raise SourceError("Its flows can't run: its system can't tell new rows apart safely. Use a materialized view.")
    queries, missing = [], None
    for flow in pipeline.flows:
        try:
            queries.append((flow, _rows_of(pipeline, flow, compute, rows)))
        except (SourceMissing, NoFilesYet) as error:  # The source of a backfill may be gone by now.
            if isinstance(missing := error, SourceMissing) and not flow.once:
                raise
    if missing and not queries:
        raise missing
    judged = judged_columns(pipeline, (field for _, sql in queries for field in compute.describe(sql)))
    fields = common_fields(
        compute, (_of_flow(pipeline, flow, compute, with_nulls_for(compute, sql, judged)) for flow, sql in queries)
    )
    if (cdc := pipeline.cdc) is None:
        return fields
    events = events_of(pipeline, cdc, workspace.bench, fields)
    return compute.describe(
        as_declared(compute, pipeline, cdc, events.rows(f"SELECT * FROM {stand_in(events.types)} AS _events"))
    )


def _rows_of(pipeline: Pipeline, flow: Flow, compute: Compute, rows: Callable[[Reference], Name]) -> str:
    sql, *version = (bind(compute, query, pipeline.dialect, rows) for query in flow.queries)
    if flow.cdc and flow.cdc.from_snapshot:
        return as_events(flow.cdc, sql, f"({version[0]})" if version else "now()", Action.UPSERT)
    return sql


def _of_flow(pipeline: Pipeline, flow: Flow, compute: Compute, sql: str) -> list[Field]:
    if flow.cdc is None:
        check_names(
            fields := compute.describe(with_its_rules(compute, pipeline, by_name(compute, pipeline, flow, sql)))
        )
        return fields
    columns = EventColumns(compute, pipeline, flow, flow.cdc, sql)
    return compute.describe(columns.of(with_its_rules(compute, columns.pipeline, columns.sql)))


class _WithPlannedTables:
    """A compute that describes queries over tables that don't exist yet, and so writes nothing."""

    def __init__(self, compute: Compute) -> None:
        self._compute, self._subqueries = compute, dict[str, str]()
        self._planned: dict[str, list[Field]] = {}
        self.dialect = compute.dialect

    def translate(self, sql: str, dialect: str, known: KnownColumns | None = None) -> str:
        return self._compute.translate(sql, dialect, {**self._planned, **(known or {})})

    def fetch(self, sql: str) -> list[tuple[Any, ...]]:
        return self._compute.fetch(sql)

    def stage(self, sql: str) -> str:
        return self._compute.stage(sql)

    def stand_in_for(self, fields: list[Field]) -> Name:
        columns = (
            f"{f'CAST(NULL AS {type_})' if type_ else 'NULL'} AS {quote_name(name, dialect=self.dialect)}"
            for name, type_ in fields
        )
        placeholder = f"_refresh_planned_{len(self._subqueries)}"
        self._subqueries[placeholder] = f"(SELECT {', '.join(columns)})"
        self._planned[placeholder] = fields
        return (placeholder,)

    def describe(self, sql: str) -> list[Field]:
        if self._subqueries:
            sql = _SAMPLE.sub("", sql)
        return self._compute.describe(_PLACEHOLDER.sub(lambda found: self._subqueries.get(found[1], found[0]), sql))
