"""Finding the pipeline that a ``RefreshOperator`` means."""

from __future__ import annotations

from typing import NamedTuple

from airflow_refresh_provider.definitions.clauses import read_refresh
from airflow_refresh_provider.definitions.loading import Parser
from airflow_refresh_provider.definitions.project import assemble
from airflow_refresh_provider.errors import InvalidValue
from airflow_refresh_provider.model.pipeline import Pipeline
from airflow_refresh_provider.runtime.definition_folder import DefinitionFolder, calling_file
from airflow_refresh_provider.sql.cursor import Cursor


class Lookup(NamedTuple):
    pipeline: Pipeline | None
    full: bool = False
    problem: str | None = None


def find_pipeline(folder: DefinitionFolder, parser: Parser, sql: str | None, name: str | None) -> Lookup:
    full = False
    if sql and (cursor := Cursor(sql, parser.dialect)).at("REFRESH"):
        statement = read_refresh(cursor)
        name, full, sql = ".".join(part for part, _ in statement.name), statement.full, None
    project = assemble([parser.parse(f"{calling_file()} (sql)", sql)], parser.dialect) if sql else folder.load()
    try:
        if name:
            return Lookup(project.find(name), full)
        if len(project.pipelines) != 1 or project.errors:
            where = "sql" if sql else folder.path
            raise InvalidValue(
                f"{where} must define one pipeline and has {len(project.pipelines)} good ones. Pass name=."
            )
        return Lookup(next(iter(project.pipelines.values())), full)
    except InvalidValue as error:
        return Lookup(None, problem="\n".join([*map(str, project.errors), str(error)]))
