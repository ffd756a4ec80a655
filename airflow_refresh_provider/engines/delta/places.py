"""The folders that belong to a target, beside its own. ``side_files`` says what lies in each."""

from __future__ import annotations

from airflow_refresh_provider.engines.delta.log import SIDE_FOLDER, location_of
from airflow_refresh_provider.engines.environment import Environment
from airflow_refresh_provider.engines.folders import Folder, open_folder
from airflow_refresh_provider.model.naming import parts_of
from airflow_refresh_provider.model.source import Source

PRIVATE_FOLDERS = "_refresh_private"
"""The folder at the lakehouse's root that has a private folder for each target."""
PUBLISHED_FOLDERS = f"{PRIVATE_FOLDERS}/_published"
"""The folder with those of the published views, which lie apart since a Delta table may once have had the same name."""


def side_folder(target: Source, environment: Environment) -> Folder:
    return open_folder(f"{location_of(target, environment)}/{SIDE_FOLDER}", environment.stores)


def private_path(target: Source) -> str:
    """Return the path of a target's private folder in the lakehouse."""
    if target.catalog:
        return "/".join((PUBLISHED_FOLDERS, *parts_of(target.name.lower())))
    return "/".join((PRIVATE_FOLDERS, *target.parts))


def private_folder(target: Source, environment: Environment) -> Folder:
    return open_folder(f"{environment.lakehouse.rstrip('/')}/{private_path(target)}", environment.stores)
