"""Targets of ours that no definition writes any more."""

from __future__ import annotations

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from airflow_refresh_provider.assets import name_in, source_uri
from airflow_refresh_provider.definitions.parsed import Problem
from airflow_refresh_provider.definitions.project import Project
from airflow_refresh_provider.engines.protocols import Keeper
from airflow_refresh_provider.engines.publishing.publication import Publication
from airflow_refresh_provider.errors import RefreshError, did_you_mean
from airflow_refresh_provider.model.naming import table
from airflow_refresh_provider.model.source import Source


def find_orphans(project: Project, keeper: Keeper, conn_id: str | None) -> dict[Source, list[str]]:
    """Each orphan, and the pipelines that still read it. What another of Airflow's DAG files writes is none."""
    pipelines = project.pipelines.values()
    tables = {
        it for pipeline in pipelines for it in (pipeline.target, *pipeline.sources) if it.kind in ("table", "delta")
    }
    qualified = {}
    for source in tables:
        with suppress(RefreshError):  # Such as a table of another database, which its own pipeline reports.
            qualified[source] = keeper.qualify(source)
    defined = {qualified.get(pipeline.target) for pipeline in pipelines}
    candidates = [target for target in keeper.targets(list(qualified)) if target not in defined]
    if candidates:
        spoken_for = _written_elsewhere(project, conn_id)
        spoken_for |= {source_uri(target, conn_id) for target in defined if target and target.catalog}
        spoken_for |= {source_uri(Source("table", name), conn_id) for name in project.broken}
        candidates = [
            target
            for target in candidates
            if not uris_of(target, conn_id) & spoken_for
            and not _is_among(target, filter(None, defined), keeper)
            and not _is_the_lakehouses(target, conn_id, keeper)
            and not (target.catalog and target.name.lower() in project.broken)
        ]
    return {
        orphan: [pipeline.name for pipeline in pipelines if orphan in map(qualified.get, pipeline.sources)]
        for orphan in candidates
    }


def _is_among(target: Source, others: Iterable[Source], keeper: Keeper) -> bool:
    """Whether a target is among the others under another spelling, as without a warehouse's default schema."""
    if target.catalog:
        return any(
            _is_reached_otherwise(target, it, keeper) for it in others if it.catalog and it.parts == target.parts
        )
    alike = [other for other in others if other.parts[-1] == target.parts[-1] and len(other.parts) != len(target.parts)]
    alike = [other for other in alike if not other.catalog]
    return any(keeper.inspect(other).checkpoint == keeper.inspect(target).checkpoint for other in alike)


def _is_reached_otherwise(published: Source, other: Source, keeper: Keeper) -> bool:
    """Whether two published tables are one, as when their catalog has gone over to a pooler's connection."""
    try:
        checkpoint = keeper.inspect(other).checkpoint
        return checkpoint is not None and checkpoint == keeper.inspect(published).checkpoint
    except RefreshError:
        return False


def _is_the_lakehouses(target: Source, conn_id: str | None, keeper: Keeper) -> bool:
    """Whether a table on a connection is a published view's, of which only the lakehouse's definitions can tell."""
    return conn_id is not None and Publication.in_checkpoint(keeper.inspect(target).checkpoint) is not None


def orphan_warnings(project: Project, keeper: Keeper, conn_id: str | None) -> list[Problem]:
    return [
        Problem(
            project.pipelines[reader].place,
            f"It reads {orphan.name}, which was a pipeline's target and which no definition here refreshes. "
            "If that pipeline was renamed, use its new name.",
        )
        for orphan, readers in find_orphans(project, keeper, conn_id).items()
        for reader in readers
    ]


def unwritten_asset_warnings(project: Project, conn_id: str | None) -> list[Problem]:
    """Warn of each DAG that waits for a ``table_asset`` which neither a deployed task nor these definitions write."""
    from airflow_refresh_provider.compat import metadata

    written = {source_uri(pipeline.target, conn_id) for pipeline in project.pipelines.values()}
    try:
        waiting = [
            (dag_id, file, name_in(uri)) for dag_id, file, uri in metadata.waiting_for_nothing() if uri not in written
        ]
    except metadata.DatabaseUnavailable:
        return []
    remedy = " To run when something else writes it, use schedule_on and TableUpdate."
    return [
        Problem.at(
            file,
            f"{dag_id} is scheduled on the asset of {name}, which no pipeline writes.{did_you_mean(name, project.pipelines) or remedy}",
        )
        for dag_id, file, name in waiting
    ]


def uris_of(target: Source, conn_id: str | None) -> set[str]:
    """On a connection, a definition may leave out its target's schema."""
    return {source_uri(spelling, conn_id) for spelling in (target, table(target.parts[-1:]))}


def _written_elsewhere(project: Project, conn_id: str | None) -> set[str]:
    from airflow_refresh_provider.compat import metadata
    from airflow_refresh_provider.status.inventory import published_by

    try:
        writers = metadata.writers()
    except metadata.DatabaseUnavailable:
        return set()
    # These definitions may lie in another checkout, so their loader is known by its targets, or else by its files' names.
    here = {source_uri(pipeline.target, conn_id) for pipeline in project.pipelines.values()}
    loaders = {writer.file for writer in writers if writer.uri in here}
    if not loaders:
        names = set(map(os.path.basename, project.contents))
        samples = {writer.file: writer.dag_id for writer in writers}
        definitions = {file: published_by(dag_id) for file, dag_id in samples.items()}
        loaders = {file for file, it in definitions.items() if it and os.path.basename(it.pipeline.place.file) in names}
    files = set(map(os.path.abspath, project.contents))
    is_deployed_copy = any(
        Path(file).is_relative_to(Path(loader).parent) for file in files for loader in loaders if loader
    )

    def is_in_another_file(dag_id: str) -> bool:
        """As when only a part of the loader's folder is looked at."""
        definition = published_by(dag_id) if is_deployed_copy else None
        return definition is not None and (file := definition.pipeline.place.file) not in files and os.path.exists(file)

    others = (writer for writer in writers if writer.uri not in here)
    return {writer.uri for writer in others if writer.file not in loaders or is_in_another_file(writer.dag_id)}
