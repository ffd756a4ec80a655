"""Finding the pipeline that a ``RefreshOperator`` means."""

from __future__ import annotations

from typing import NamedTuple

from airflow_refresh_provider.catalog import Catalog, calling_file
from airflow_refresh_provider.definitions.clauses import read_refresh
from airflow_refresh_provider.definitions.cursor import Cursor
from airflow_refresh_provider.definitions.loading import Context
from airflow_refresh_provider.definitions.model import Pipeline
from airflow_refresh_provider.definitions.project import assemble
from airflow_refresh_provider.errors import InvalidValue


class Found(NamedTuple):
    pipeline: Pipeline | None
    full: bool = False
    problem: str | None = None


def find_pipeline(catalog: Catalog, context: Context, sql: str | None, name: str | None) -> Found:
    full = False
    if sql and (cursor := Cursor(sql, context.dialect)).at("REFRESH"):
        statement = read_refresh(cursor)
        name, full, sql = ".".join(part for part, _ in statement.name), statement.full, None
    project = assemble([context.parse(f"{calling_file()} (sql)", sql)], context.dialect) if sql else catalog.load()
    try:
        if name:
            return Found(project.find(name), full)
        if len(project.pipelines) != 1 or project.errors:
            where = "sql" if sql else catalog.path
            raise InvalidValue(
                f"{where} must define one pipeline and has {len(project.pipelines)} good ones. Pass name=."
            )
        return Found(next(iter(project.pipelines.values())), full)
    except InvalidValue as error:
        return Found(None, problem="\n".join([*map(str, project.errors), str(error)]))
