"""From Airflow's connections and settings to what probes and engines are built from."""

from __future__ import annotations

from typing import Any
from urllib.parse import urlsplit

from airflow_refresh_provider import compat, settings
from airflow_refresh_provider.engines.environment import Connection, Environment
from airflow_refresh_provider.errors import RefreshError, SourceError
from airflow_refresh_provider.timing.durations import parse_duration


def environment(conn_id: str | None, *, threads: int | None = None) -> Environment:
    return Environment(
        lakehouse=settings.lakehouse(),
        connection=_connection(conn_id) if conn_id else None,
        stores=_AirflowStores(),
        threads=threads,
        memory_limit=settings.text("memory_limit"),
        file_settle_time=settings.seconds("file_settle_time"),
        exact_check_interval=settings.seconds("exact_check_interval"),
        retention=settings.seconds("retention"),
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


def _connection(conn_id: str) -> Connection:
    from airflow.sdk import BaseHook

    try:
        found = BaseHook.get_connection(conn_id)
    except compat.exception("AirflowNotFoundException"):
        raise SourceError(f"The connection '{conn_id}' isn't defined. Add it with `airflow connections add`.") from None
    return Connection(
        conn_id,
        found.conn_type or "",
        found.host,
        found.port,
        found.schema,
        found.login,
        found.password,
        found.extra_dejson,
        connect=lambda: found.get_hook().get_conn(),
    )


class _AirflowStores:
    def filesystem(self, url: str) -> tuple[Any, str]:
        from airflow.sdk import ObjectStoragePath

        try:
            path = ObjectStoragePath(url)
            return path.fs, path.path
        except (ValueError, ImportError) as error:
            remedy = "Install the provider for this store, such as 'apache-airflow-providers-amazon[s3fs]'."
            raise SourceError(f"Can't open {url}: {error}. {remedy}") from None

    def delta_options(self, url: str) -> dict[str, str]:
        """With no connection in the URL, deltalake finds credentials as the cloud's own tools do."""
        address = urlsplit(url)
        if not address.username:
            return {}
        connection = _connection(address.username)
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
