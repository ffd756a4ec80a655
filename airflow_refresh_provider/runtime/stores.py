"""An object store's filesystem, and the options that give deltalake the same identity there."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

from airflow_refresh_provider.engines.environment import Connection, EventQueue
from airflow_refresh_provider.errors import SourceError
from airflow_refresh_provider.model.urls import AZURE, GCS, S3, azure_host

_AZURE_SCOPE = "https://storage.azure.com/.default"
_BEYOND_DELTALAKE = ("impersonation_chain", "key_secret_name", "credential_config_file", "idp_issuer_url")


def open_filesystem(url: str, connection: Connection | None) -> Any:
    """Open a new filesystem each time, so that it has the connection's present keys."""
    from airflow.sdk.io import get_fs

    scheme = urlsplit(url).scheme
    if scheme not in AZURE:
        return get_fs(scheme, connection.conn_id if connection else None)
    account = _azure_account(url, connection)
    if connection is None:
        import fsspec

        return fsspec.filesystem("abfs", **account)
    filesystem = get_fs("abfs", connection.conn_id, dict(account))
    if azure_host(url) and (its_own := filesystem.service_client.account_name) != account["account_name"]:
        raise SourceError(
            f"The connection '{connection.conn_id}' is for the account {its_own}, and {url} is in another."
        )
    return filesystem


def _azure_account(url: str, connection: Connection | None) -> dict[str, str]:
    """Airflow's filesystem looks for the account only in a connection's extra."""
    host = azure_host(url)
    if not host and connection and not connection.extra.get("account_name"):
        host = (connection.host or connection.login or "").removeprefix("https://").strip("/")
    name, dot, domain = (host or "").partition(".")
    account = {"account_name": name} if name else {}
    if dot and not domain.endswith(".core.windows.net"):
        account["account_host"] = f"{name}.{domain.replace('dfs.', 'blob.', 1)}"
    return account


def delta_options(url: str, connection: Connection | None, filesystem: Any) -> dict[str, str]:
    """With no connection, deltalake finds the credentials of S3 and GCS as those clouds' own tools do."""
    scheme, given = urlsplit(url).scheme, connection.extra.get("delta_storage_options", {}) if connection else {}
    options: Mapping[str, Any] = given
    if connection and scheme in S3:
        options = _s3_options(connection) | given
    elif connection and scheme in GCS and not given:
        options = _gcs_options(connection)
    elif scheme in AZURE and not given:
        options = _azure_options(filesystem)
    return {key: str(value) for key, value in options.items() if value}


def _s3_options(connection: Connection) -> dict[str, Any]:
    """The hook assumes the connection's role, if it has one."""
    from airflow.providers.amazon.aws.hooks.s3 import S3Hook

    hook = S3Hook(aws_conn_id=connection.conn_id)
    session, endpoint = hook.get_session(), hook.conn_config.get_service_endpoint_url("s3")
    options = {
        "aws_region": session.region_name,
        "aws_endpoint_url": endpoint,
        "aws_allow_http": _allows_http(endpoint),
    }
    if (credentials := session.get_credentials()) is None:
        return {**options, "aws_skip_signature": "true"}
    keys = credentials.get_frozen_credentials()
    return {
        **options,
        "aws_access_key_id": keys.access_key,
        "aws_secret_access_key": keys.secret_key,
        "aws_session_token": keys.token,
    }


def event_queue(url: str, connection: Connection, queue: str) -> EventQueue:
    if urlsplit(url).scheme not in S3:
        raise SourceError(
            f"The option file_events of '{connection.conn_id}' is for S3, and {url} isn't there. Remove it."
        )
    from airflow.providers.amazon.aws.hooks.sqs import SqsHook

    return EventQueue(SqsHook(aws_conn_id=connection.conn_id).get_conn(), queue)


def _gcs_options(connection: Connection) -> dict[str, Any]:
    extra = {key.removeprefix("extra__google_cloud_platform__"): value for key, value in connection.extra.items()}
    if used := next((key for key in _BEYOND_DELTALAKE if extra.get(key)), None):
        raise SourceError(
            f"deltalake can't sign in to GCS through the {used} of '{connection.conn_id}', and would act as someone else. "
            "Use a connection with a service account's key, or one with no credentials for the machine's own identity."
        )
    key, endpoint = extra.get("keyfile_dict"), extra.get("gcs.endpoint")
    return {
        "google_service_account_key": json.dumps(key) if isinstance(key, dict) else key,
        "google_service_account": extra.get("key_path"),
        "google_skip_signature": "true" if extra.get("is_anonymous") else None,
        "google_base_url": endpoint,
        "allow_http": _allows_http(endpoint),
    }


def _azure_options(filesystem: Any) -> dict[str, Any]:
    client = filesystem.service_client
    endpoint, _, signature = client.url.partition("?")
    options = {
        "azure_storage_account_name": client.account_name,
        "azure_storage_endpoint": endpoint.rstrip("/"),
        "allow_http": _allows_http(endpoint),
    }
    if key := getattr(client.credential, "account_key", None):
        return {**options, "azure_storage_account_key": key}
    if signature:
        return {**options, "azure_storage_sas_key": signature}
    if credential := filesystem.sync_credential or filesystem.credential:
        return {**options, "azure_storage_token": credential.get_token(_AZURE_SCOPE).token}
    return {**options, "azure_skip_signature": "true"}


def _allows_http(endpoint: str | None) -> str | None:
    return "true" if str(endpoint).startswith("http:") else None
