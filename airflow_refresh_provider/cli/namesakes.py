"""Telling two targets of one name apart, as when a Delta table's catalog has become a foreign one, or the other way."""

from __future__ import annotations

import re

from airflow_refresh_provider.definitions.project import Project
from airflow_refresh_provider.engines.registry import open_keeper
from airflow_refresh_provider.errors import InvalidValue
from airflow_refresh_provider.model.source import Source
from airflow_refresh_provider.runtime import connections

_WITH_STORE = re.compile(r"[\w.-]+:.+")


def with_store(target: Source) -> str:
    """Return ``delta:NAME`` for a Delta table, and ``CONN_ID:NAME`` for a published view."""
    return f"{target.catalog.conn_id if target.catalog else 'delta'}:{target.name}"


def name_in_plan(orphan: Source, project: Project) -> str:
    """An orphan under a pipeline's name would take that pipeline's row, and invite dropping the wrong table."""
    return with_store(orphan) if orphan.name.lower() in map(str.lower, project.pipelines) else orphan.name


def has_store(name: str) -> bool:
    return bool(_WITH_STORE.fullmatch(name))


def find_by_store(name: str, targets: list[Source]) -> Source:
    """Return the target for which ``with_store`` gives this name, unless its table is someone else's."""
    for target in (it for it in targets if with_store(it) == name):
        with open_keeper(connections.environment(None)) as keeper:
            found = keeper.inspect(target)
        if found.ours or not found.exists:
            return target
    raise InvalidValue(f"No table that a pipeline made is named '{name}'. `airflow refresh plan` lists the orphans.")


def ambiguity(name: str, matches: list[Source]) -> InvalidValue:
    names = [it.name.lower() for it in matches]
    choices = [with_store(it) if names.count(it.name.lower()) > 1 else it.name for it in matches[:5]]
    return InvalidValue(f"'{name}' could be {' or '.join(choices)}. Give the full name.")
