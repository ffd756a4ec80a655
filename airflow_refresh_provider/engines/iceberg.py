"""Watching Iceberg tables through their catalog. Only metadata is read."""

from __future__ import annotations

from collections.abc import Sequence
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from airflow_refresh_provider.engines.environment import Environment
from airflow_refresh_provider.engines.protocols import System
from airflow_refresh_provider.errors import InvalidValue, MissingExtra
from airflow_refresh_provider.model.source import Source
from airflow_refresh_provider.sql.names import split_name
from airflow_refresh_provider.stored import digest
from airflow_refresh_provider.watching.readings import Fault, Reading, Version

if TYPE_CHECKING:
    from pyiceberg.table import Table


class IcebergProbe:
    """The connection's extra holds pyiceberg's catalog properties. Its host is the ``uri``, its login the credential."""

    interval: float = 10

    def __init__(self, environment: Environment) -> None:
        if not find_spec("pyiceberg"):
            raise MissingExtra("Iceberg", "iceberg")
        from pyiceberg.catalog import load_catalog

        if (connection := environment.connection) is None:
            raise InvalidValue("Iceberg needs a conn_id.")
        properties: dict[str, Any] = {"uri": connection.host} if connection.host else {}
        if connection.login and connection.password:
            properties["credential"] = f"{connection.login}:{connection.password}"
        properties |= {
            key: value if isinstance(value, dict) else str(value)
            for key, value in connection.extra.items()
            if not key.startswith("refresh_")
        }
        self._catalog = load_catalog(properties.pop("catalog_name", connection.conn_id), **properties)

    def read(self, sources: Sequence[Source], *, exact: bool = False) -> dict[str, Reading]:
        from pyiceberg.exceptions import NoSuchNamespaceError, NoSuchTableError

        readings: dict[str, Reading] = {}
        for source in sources:
            try:
                identifier = tuple(part for part, _ in split_name(source.name, "spark"))
                readings[source.key] = _version(self._catalog.load_table(identifier))
            except (NoSuchTableError, NoSuchNamespaceError):
                readings[source.key] = Fault(f"{source.name} doesn't exist in the catalog. Create it, or fix the name.")
            except Exception as error:  # Each kind of catalog has errors of its own.
                readings[source.key] = Fault(f"Can't load {source.name}: {type(error).__name__}: {error}")
        return readings

    def close(self) -> None:
        self._catalog.close()


def _version(table: Table) -> Version:
    """Names the last snapshot that changed rows. A ``replace`` only moves them between files."""
    snapshot = table.current_snapshot()
    snapshot_id = snapshot.snapshot_id if snapshot else None
    while (
        snapshot and snapshot.summary and snapshot.summary.operation.value == "replace" and snapshot.parent_snapshot_id
    ):
        snapshot_id = snapshot.parent_snapshot_id
        snapshot = table.snapshot_by_id(snapshot_id)
    return Version(digest(str(table.metadata.table_uuid), snapshot_id, table.metadata.current_schema_id))


SYSTEM = System(IcebergProbe)
