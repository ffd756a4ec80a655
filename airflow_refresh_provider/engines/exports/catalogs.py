"""Reaching the system behind a foreign catalog, and a target's claims there: the changes that it keeps for the target."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from airflow_refresh_provider.engines.delta.log import location_of
from airflow_refresh_provider.engines.delta.places import private_path
from airflow_refresh_provider.engines.environment import Environment
from airflow_refresh_provider.engines.registry import system_for
from airflow_refresh_provider.errors import InvalidValue, RefreshError
from airflow_refresh_provider.model.source import Catalog, Source
from airflow_refresh_provider.model.urls import without_connection

if TYPE_CHECKING:
    from airflow_refresh_provider.engines.exports.protocols import Exporter


def open_exporter(environment: Environment, catalog: Catalog) -> Exporter:
    behind = environment.behind(catalog)
    if make_exporter := system_for(behind).exporter:
        return make_exporter(behind)
    raise InvalidValue(
        f"The connection '{catalog.conn_id}' can't stand behind a foreign catalog, which takes a SQL database."
    )


def claimant(target: Source, catalog: Catalog, environment: Environment) -> str:
    """Name a target by its folder, so that a copy of the lakehouse never acknowledges changes for the original."""
    is_published, root = target.catalog is not None, environment.lakehouse.rstrip("/")
    folder = f"{root}/{private_path(target)}" if is_published else location_of(target, environment)
    return f"{without_connection(folder)} through {catalog.conn_id}"


def rename_claims(target: Source, new: Source, catalogs: Iterable[Catalog], environment: Environment) -> None:
    for catalog in catalogs:
        old_name, new_name = (claimant(it, catalog, environment) for it in (target, new))
        open_exporter(environment, catalog).move_claims(old_name, new_name)


def give_up_claims(target: Source, catalogs: Iterable[Catalog], environment: Environment) -> list[str]:
    """Returns a warning for each catalog that can't be told."""
    warnings = []
    for catalog in catalogs:
        ours = claimant(target, catalog, environment)
        try:
            open_exporter(environment, catalog).move_claims(ours, None)
        except RefreshError as error:
            warnings.append(
                f"'{catalog.conn_id}' may still keep changes for {target.name}: {error} "
                "To end that, see `airflow refresh track --forget`."
            )
    return warnings
