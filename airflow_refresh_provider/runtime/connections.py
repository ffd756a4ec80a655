"""From Airflow's connections and settings to what probes and engines are built from."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any
from urllib.parse import urlsplit

import msgspec

from airflow_refresh_provider import compat, performance, settings
from airflow_refresh_provider.engines.environment import Connection, Environment, EventQueue
from airflow_refresh_provider.errors import InvalidValue, RefreshError, SourceError, did_you_mean
from airflow_refresh_provider.model.urls import AZURE, azure_host, connection_in, path_in_store
from airflow_refresh_provider.runtime import stores
from airflow_refresh_provider.runtime.hooks import OUR_PREFIX, open_api, sql_hook
from airflow_refresh_provider.timing.durations import parse_duration

_OPTIONS = (
    "poll_interval",
    "dialect",
    "functions_query",
    "staging_schema",
    "transactions",
    "version_query",
    "version_queries",
    "wake_compute",
    "urls",
    "file_events",
    "delta_storage_options",
)


def environment(conn_id: str | None, *, optimized: bool = False, known: Connections | None = None) -> Environment:
    known = known or Connections()
    return Environment(
        lakehouse=settings.lakehouse(),
        connection=known.get(conn_id) if conn_id else None,
        stores=known,
        **performance.cores(optimized),
        slots=performance.slots(),
        memory_limit=settings.text("memory_limit"),
        file_settle_time=settings.seconds("file_settle_time"),
        exact_check_interval=settings.seconds("exact_check_interval"),
        retention=settings.seconds("retention"),
        max_captured_size=settings.text("max_captured_size"),
        secret_key=settings.secret_key,
        connections=known.get,
    )


def poll_interval(environment: Environment) -> float | None:
    """The connection's own setting, else the deployment's, else None for the probe's default."""
    own = environment.connection.extra.get("refresh_poll_interval") if environment.connection else None
    if own is not None:
        return parse_duration(str(own))
    return settings.seconds("poll_interval") if settings.text("poll_interval") else None


def describe_error(error: BaseException) -> str:
    """Fit to store and show: our own errors explain themselves, others need their type, and neither keeps a secret."""
    return compat.redact(str(error) if isinstance(error, RefreshError) else f"{type(error).__name__}: {error}")


def options_in_extra(conn_id: str) -> list[str]:
    """Our keys in a connection's extra, where the hooks of some databases refuse them."""
    return [key for key in _find(conn_id).extra_dejson if key.startswith(OUR_PREFIX)]


def _find(conn_id: str) -> Any:
    from airflow.sdk import BaseHook

    try:
        return BaseHook.get_connection(conn_id)
    except compat.exception("AirflowNotFoundException"):
        raise SourceError(f"The connection '{conn_id}' isn't defined. Add it with `airflow connections add`.") from None


def _all_options() -> dict[str, dict[str, Any]]:
    try:
        return msgspec.json.decode(settings.text("connections") or "{}", type=dict[str, dict[str, Any]])
    except msgspec.MsgspecError as error:
        example = '{"warehouse": {"poll_interval": 5}}'
        raise InvalidValue(f"Bad setting [refresh] connections: {error}. Write it as {example}.") from None


def _conn_id_for(url: str) -> str | None:
    """Return the connection that a URL names, or else the one whose option ``urls`` has the nearest folder above."""
    if named := connection_in(url):
        return named
    above = []
    for conn_id, options in _all_options().items():
        folders = options.get("urls") or []
        for folder in [folders] if isinstance(folders, str) else folders:
            if f"{url}/".startswith(f"{folder.rstrip('/')}/"):
                above.append((len(folder), conn_id))
    return max(above)[1] if above else None


def _options(conn_id: str) -> dict[str, Any]:
    """Return a connection's options from ``[refresh] connections``, under the keys that an extra would have."""
    options = {}
    for key, value in _all_options().get(conn_id, {}).items():
        if (option := key.removeprefix(OUR_PREFIX)) not in _OPTIONS:
            raise InvalidValue(
                f"Bad setting [refresh] connections: there is no option '{key}'.{did_you_mean(option, _OPTIONS)}"
            )
        options[option if option == "delta_storage_options" else OUR_PREFIX + option] = value
    return options


def _read(conn_id: str) -> Connection:
    found = _find(conn_id)
    where = (found.host, found.port, found.schema, found.login, found.password)
    given = Connection(conn_id, found.conn_type or "", *where, found.extra_dejson | _options(conn_id))
    signs_in = given.conn_type == "postgres" and given.extra.get("iam")
    return replace(
        given,
        connect=lambda: sql_hook(found).get_conn(),
        sign_in=partial(_sign_in, given, found) if signs_in else None,
        open_api=partial(open_api, found),
    )


def _sign_in(given: Connection, found: Any) -> Connection:
    try:
        login, password, port = found.get_hook().get_iam_token(found)
    except Exception as error:
        remedy = "It takes apache-airflow-providers-postgres, and the provider of your cloud."
        raise SourceError(f"IAM sign-in to '{given.conn_id}' failed: {describe_error(error)}. {remedy}") from None
    return replace(given, login=login, password=password, port=port)


class Connections:
    """The connections and object stores that one probe or refresh uses, each as it was when first asked for."""

    def __init__(self) -> None:
        self._connections: dict[str, Connection] = {}
        self._filesystems: dict[tuple[str, str | None, str | None], Any] = {}

    def get(self, conn_id: str) -> Connection:
        if conn_id not in self._connections:
            self._connections[conn_id] = _read(conn_id)
        return self._connections[conn_id]

    def were_edited(self) -> bool:
        return any(_read(conn_id) != connection for conn_id, connection in list(self._connections.items()))

    def filesystem(self, url: str) -> tuple[Any, str]:
        from airflow.sdk import ObjectStoragePath

        scheme, connection = urlsplit(url).scheme, self._connection_for(url)
        try:
            if connection is None and scheme not in AZURE:  # It may be one that the user has attached.
                return (path := ObjectStoragePath(url)).fs, path.path
            if (
                store := (scheme, connection.conn_id if connection else None, azure_host(url))
            ) not in self._filesystems:
                self._filesystems[store] = stores.open_filesystem(url, connection)
            return self._filesystems[store], path_in_store(url)
        except (ValueError, ImportError) as error:
            remedy = "Install the provider for this store, such as 'apache-airflow-providers-amazon[s3fs]'."
            raise SourceError(f"Can't open {url}: {error}. {remedy}") from None

    def delta_options(self, url: str) -> dict[str, str]:
        return stores.delta_options(url, self._connection_for(url), self.filesystem(url)[0])

    def event_queue(self, url: str) -> EventQueue | None:
        connection = self._connection_for(url)
        queue = connection.extra.get(f"{OUR_PREFIX}file_events") if connection else None
        return stores.event_queue(url, connection, str(queue)) if connection and queue else None

    def _connection_for(self, url: str) -> Connection | None:
        conn_id = _conn_id_for(url)
        return self.get(conn_id) if conn_id else None
