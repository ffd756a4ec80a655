"""The assets that plain DAGs schedule on, with a warning for a name that is nearly a target's."""

from __future__ import annotations

import warnings
from typing import TYPE_CHECKING

from msgspec import Struct

from airflow_refresh_provider import settings
from airflow_refresh_provider.assets import name_in, source_asset, source_uri
from airflow_refresh_provider.definitions.cache import Cache
from airflow_refresh_provider.errors import did_you_mean
from airflow_refresh_provider.model.naming import named_source
from airflow_refresh_provider.model.source import Source

if TYPE_CHECKING:
    from airflow.sdk import Asset

    from airflow_refresh_provider.definitions.project import Project


class _Names(Struct):
    """The tables of one loader."""

    targets: list[str]
    sources: list[str]
    published: dict[str, tuple[str, str]] = {}
    """By a published view's name, the name and the connection of its table's asset."""


def table_asset(name: str, conn_id: str | None = None) -> Asset:
    """The asset of a source or a target. A DAG scheduled on a target's runs after each refresh that delivers data.

    With ``conn_id``, give the name as ``airflow refresh check`` prints it.
    """
    source = Source("table", name.replace('"', "")) if conn_id else named_source(name, None)
    loaders = _known_names(conn_id).read_all(_Names)
    for there, its_conn_id in filter(None, (loader.published.get(source.name) for loader in loaders)):
        remedy = f"Write table_asset({there!r}, conn_id={its_conn_id!r})."
        warnings.warn(f"{source.name} is published, so this asset never gets an event. {remedy}", stacklevel=2)
    targets = [target for loader in loaders for target in loader.targets]
    if source.name not in targets and not any(source.name in loader.sources for loader in loaders):
        by_table = {target.rpartition(".")[2].lower(): target for target in targets}
        if hint := did_you_mean(by_table.get(source.name.rpartition(".")[2].lower(), source.name), targets):
            cause = f"No pipeline that has been loaded writes {source.name}, so its asset may never get an event."
            warnings.warn(f"{cause}{hint}", stacklevel=2)
    return source_asset(source, conn_id)


def remember_names(loader: str, project: Project, conn_id: str | None) -> None:
    """Leave a loader's names for ``table_asset``, which is called in other files and may not ask a database."""
    sources = {name for pipeline in project.pipelines.values() for name in pipeline.source_names}
    published = {
        name: (name_in(source_uri(it.target, conn_id)), it.target.catalog.conn_id)
        for name, it in project.pipelines.items()
        if it.target.catalog
    }
    names = _Names(sorted({*project.pipelines, *project.broken}), sorted(sources), published)
    known = _known_names(conn_id)
    if known.read(loader, _Names) != names:
        known.write(loader, names)


def _known_names(conn_id: str | None) -> Cache:
    return Cache(settings.cache_folder(), "names", conn_id)
