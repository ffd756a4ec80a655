"""What a probe or an engine is built from: settings, a connection and credentials, with nothing of Airflow in them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol, runtime_checkable

from airflow_refresh_provider.errors import SourceError
from airflow_refresh_provider.model.source import Catalog


@dataclass(frozen=True)
class Connection:
    """An Airflow connection, without Airflow."""

    conn_id: str
    conn_type: str
    host: str | None = None
    port: int | None = None
    schema: str | None = None
    login: str | None = None
    password: str | None = field(default=None, repr=False)
    extra: Mapping[str, Any] = field(default_factory=dict, repr=False)
    connect: Callable[[], Any] | None = field(default=None, compare=False)
    """Opens a DB-API connection through the connection's hook."""
    sign_in: Callable[[], Connection] | None = field(default=None, compare=False)
    """For a connection with short-lived passwords, as under IAM: gives it with a new one."""
    open_api: Callable[[], Any] | None = field(default=None, compare=False)
    """For BigQuery, makes its client. For Databricks, a function that calls its REST API."""


class Stores(Protocol):
    """Credentials for object stores."""

    def filesystem(self, url: str) -> tuple[Any, str]:
        """An fsspec filesystem, and the URL's path in it."""

    def delta_options(self, url: str) -> dict[str, str]:
        """The ``storage_options`` that deltalake needs for this URL."""


class EventQueue(NamedTuple):
    """An SQS queue that gets a bucket's notifications, and boto3's client for it."""

    client: Any
    url: str


@runtime_checkable
class HasFileEvents(Protocol):
    """``Stores`` that know the queues of file events."""

    def event_queue(self, url: str) -> EventQueue | None: ...


@dataclass(frozen=True)
class Environment:
    """What a probe or an engine is built from. The ``[refresh]`` settings describe the fields."""

    lakehouse: str = ""
    connection: Connection | None = None
    stores: Stores | None = None
    threads: int | None = None
    share_of_cores: float = 1
    """What the embedded engine takes where ``threads`` is None."""
    memory_limit: str = ""
    slots: int = 1
    """How many tasks the worker may run at once."""
    is_frugal: bool = False
    """Whether an earlier attempt has run out of memory."""
    file_settle_time: float = 2
    exact_check_interval: float = 300
    retention: float = 7 * 86_400
    max_captured_size: str = "10GB"
    secret_key: Callable[[], str] = str
    connections: Callable[[str], Connection] | None = None
    """Finds those of foreign catalogs and computes, by ``conn_id``."""
    database: str = ""
    """For a foreign catalog, the database to use in place of the connection's own."""

    def behind(self, catalog: Catalog) -> Environment:
        """That of a foreign catalog's own system."""
        return replace(self, connection=self.connection_of(catalog.conn_id), database=catalog.database)

    def connection_of(self, conn_id: str) -> Connection:
        if self.connections is None:
            raise SourceError(f"The connection '{conn_id}' isn't known here.")
        return self.connections(conn_id)

    def spelled_once(self, catalog: Catalog) -> Catalog:
        """The same for catalogs that differ only in whether they name the connection's own database."""
        connection = self.behind(catalog).connection
        own = connection and (connection.extra.get("dbname") or connection.schema or connection.login)
        return Catalog(catalog.conn_id) if catalog.database == own else catalog
