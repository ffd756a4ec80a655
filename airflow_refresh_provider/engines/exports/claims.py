"""A lakehouse target's claims on the changes that foreign systems keep for it."""

from __future__ import annotations

from collections.abc import Iterable

from airflow_refresh_provider.engines.delta.log import DeltaLog
from airflow_refresh_provider.engines.environment import Environment
from airflow_refresh_provider.engines.registry import open_exporter
from airflow_refresh_provider.errors import RefreshError
from airflow_refresh_provider.model.source import Catalog, Source
from airflow_refresh_provider.model.urls import without_connection


def claimant(target: Source, catalog: Catalog, environment: Environment) -> str:
    """By its folder, so that a copy of the lakehouse never acknowledges changes for the original."""
    return f"{without_connection(DeltaLog(target, environment).location)} through {catalog.conn_id}"


def release(target: Source, catalogs: Iterable[Catalog], environment: Environment) -> list[str]:
    """Gives a warning for each catalog that can't be told."""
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
