"""From Airflow's connections and settings to what probes and engines are built from."""

from __future__ import annotations

import json
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any
from urllib.parse import urlsplit

import msgspec

from airflow_refresh_provider import compat, settings
from airflow_refresh_provider.engines.environment import Connection, Environment
from airflow_refresh_provider.errors import InvalidValue, RefreshError, SourceError, did_you_mean
from airflow_refresh_provider.timing.durations import parse_duration

_PREFIX = "refresh_"
_OPTIONS = ("poll_interval", "dialect", "transactions", "version_query", "version_queries", "delta_storage_options")


def environment(conn_id: str | None, *, threads: int | None = None, known: Connections | None = None) -> Environment:
    known = known or Connections()
    return Environment(
        lakehouse=settings.lakehouse(),
        connection=known.get(conn_id) if conn_id else None,
        stores=known,
        threads=threads,
        memory_limit=settings.text("memory_limit"),
        file_settle_time=settings.seconds("file_settle_time"),
        exact_check_interval=settings.seconds("exact_check_interval"),
        retention=settings.seconds("retention"),
        max_captured_size=settings.text("max_captured_size"),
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
    return [key for key in _find(conn_id).extra_dejson if key.startswith(_PREFIX)]


def _find(conn_id: str) -> Any:
    from airflow.sdk import BaseHook

    try:
        return BaseHook.get_connection(conn_id)
    except compat.exception("AirflowNotFoundException"):
        raise SourceError(f"The connection '{conn_id}' isn't defined. Add it with `airflow connections add`.") from None


def _options(conn_id: str) -> dict[str, Any]:
    """From ``[refresh] connections``, under the keys that they would have in an extra."""
    try:
        by_connection = msgspec.json.decode(settings.text("connections") or "{}", type=dict[str, dict[str, Any]])
    except msgspec.MsgspecError as error:
        example = '{"warehouse": {"poll_interval": 5}}'
        raise InvalidValue(f"Bad setting [refresh] connections: {error}. Write it as {example}.") from None
    options = {}
    for key, value in by_connection.get(conn_id, {}).items():
        if (option := key.removeprefix(_PREFIX)) not in _OPTIONS:
            raise InvalidValue(
                f"Bad setting [refresh] connections: there is no option '{key}'.{did_you_mean(option, _OPTIONS)}"
            )
        options[option if option == "delta_storage_options" else _PREFIX + option] = value
    return options


def _read(conn_id: str) -> Connection:
    found = _find(conn_id)
    where = (found.host, found.port, found.schema, found.login, found.password)
    given = Connection(conn_id, found.conn_type or "", *where, found.extra_dejson | _options(conn_id))
    signs_in = given.conn_type == "postgres" and given.extra.get("iam")
    return replace(
        given, connect=lambda: _hook(found).get_conn(), sign_in=partial(_sign_in, given, found) if signs_in else None
    )


def _hook(found: Any) -> Any:
    """The connection's hook, which would pass our keys in the extra on to its driver."""
    hook = found.get_hook()
    theirs = {key: value for key, value in found.extra_dejson.items() if not key.startswith(_PREFIX)}
    if theirs != found.extra_dejson:
        without_ours = copy(found)
        without_ours.extra = json.dumps(theirs)
        look_up = hook.get_connection
        hook.get_connection = lambda conn_id: without_ours if conn_id == found.conn_id else look_up(conn_id)
    return hook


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
        self._filesystems: dict[tuple[str, str], Any] = {}

    def get(self, conn_id: str) -> Connection:
        if conn_id not in self._connections:
            self._connections[conn_id] = _read(conn_id)
        return self._connections[conn_id]

    def were_edited(self) -> bool:
        return any(_read(conn_id) != connection for conn_id, connection in list(self._connections.items()))

    def filesystem(self, url: str) -> tuple[Any, str]:
        from airflow.sdk import ObjectStoragePath

        try:
            path, conn_id = ObjectStoragePath(url), urlsplit(url).username
            if not conn_id:
                return path.fs, path.path
            if (store := (path.protocol, self.get(conn_id).conn_id)) not in self._filesystems:
                self._filesystems[store] = compat.new_filesystem(*store)
            return self._filesystems[store], path.path
        except (ValueError, ImportError) as error:
            remedy = "Install the provider for this store, such as 'apache-airflow-providers-amazon[s3fs]'."
            raise SourceError(f"Can't open {url}: {error}. {remedy}") from None

    def delta_options(self, url: str) -> dict[str, str]:
        """With no connection in the URL, deltalake finds credentials as the cloud's own tools do."""
        address = urlsplit(url)
        if not address.username:
            return {}
        connection = self.get(address.username)
        options = {}
        if address.scheme.startswith("s3"):
            extra = connection.extra
            options = {
                "aws_access_key_id": connection.login or extra.get("aws_access_key_id"),
                "aws_secret_access_key": connection.password or extra.get("aws_secret_access_key"),
                "aws_session_token": extra.get("aws_session_token"),
                "aws_region": extra.get("region_name"),
                "aws_endpoint_url": extra.get("endpoint_url"),
                "aws_allow_http": "true" if str(extra.get("endpoint_url")).startswith("http:") else None,
            }
        options |= connection.extra.get("delta_storage_options", {})
        return {key: str(value) for key, value in options.items() if value}
