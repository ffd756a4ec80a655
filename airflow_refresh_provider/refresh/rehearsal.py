"""Trying a project's queries without running them, each over the columns that its upstream definitions would give."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from airflow_refresh_provider.definitions.project import Project
from airflow_refresh_provider.engines.cancellation import Cancellation
from airflow_refresh_provider.engines.protocols import Compute, Engine, Name
from airflow_refresh_provider.errors import NoFilesYet, SourceMissing
from airflow_refresh_provider.model.pipeline import Pipeline, Reference
from airflow_refresh_provider.refresh.shaping import check_names, whole_definition
from airflow_refresh_provider.sql.fields import Field
from airflow_refresh_provider.sql.quoting import quote_name

_PLACEHOLDER = re.compile(r"""["`\[]?(_refresh_planned_\d+)["`\]]?""")


class NotYet(NoFilesYet):
    """A query can't be tried, since the columns of a pipeline upstream aren't known."""


def rehearse(project: Project, engine: Engine, timeout: float) -> dict[str, list[Field] | Exception]:
    """Each pipeline's columns, or what its refresh would raise."""
    results: dict[str, list[Field] | Exception] = {}
    for name, pipeline in project.pipelines.items():
        parents = {key: results[parent] for parent, key in project.parent_keys[name].items()}
        try:
            results[name] = _columns(pipeline, parents, engine, Cancellation(timeout))
        except Exception as error:
            results[name] = error
    return results


def _columns(
    pipeline: Pipeline, parents: Mapping[str, list[Field] | Exception], engine: Engine, cancellation: Cancellation
) -> list[Field]:
    with cancellation.timing(), engine.workspace(cancellation) as workspace:
        compute = _WithPlannedTables(workspace.compute)

        def rows(reference: Reference) -> Name:
            planned = parents.get(reference.source.name)
            if isinstance(planned, list):
                return compute.stand_in_for(planned)
            try:  # A parent that can't be tried may have been built before.
                return workspace.rows(reference.source)
            except SourceMissing:
                if planned is None:
                    raise
                raise NotYet(f"the columns of {reference.source.name} aren't known.") from None

        fields = compute.describe(whole_definition(compute, pipeline, rows))
        check_names(fields)
        return fields


class _WithPlannedTables:
    """A compute that describes queries over tables that don't exist yet, and so writes nothing."""

    def __init__(self, compute: Compute) -> None:
        self._compute, self._subqueries = compute, dict[str, str]()
        self.dialect = compute.dialect

    def translate(self, sql: str, dialect: str) -> str:
        return self._compute.translate(sql, dialect)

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
        return (placeholder,)

    def describe(self, sql: str) -> list[Field]:
        return self._compute.describe(_PLACEHOLDER.sub(lambda found: self._subqueries.get(found[1], found[0]), sql))
