"""The URLs of object stores, in which Airflow writes a connection as ``s3://conn_id@bucket/key``."""

from __future__ import annotations

import re

S3, GCS, AZURE = ("s3", "s3a", "s3n"), ("gs", "gcs"), ("abfs", "abfss", "az")
# In Azure's own form, abfss://container@account.dfs.core.windows.net/path, the "@" follows no connection.
_CONTAINER = re.compile(r"(?:abfss?|az)://(?:[^/@]*@)?([^/@]+)@([^/@]+\.(?:dfs|blob)\.[^/@]+)(.*)", re.DOTALL)


def azure_host(url: str) -> str | None:
    found = _CONTAINER.fullmatch(url)
    return found[2] if found else None


def connection_in(url: str) -> str | None:
    names = url.partition("://")[2].partition("/")[0].split("@")
    return names[0] or None if len(names) > (2 if azure_host(url) else 1) else None


def with_connection(url: str, conn_id: str) -> str:
    """Return the URL with this connection in it, unless it names a connection already."""
    return url if connection_in(url) else url.replace("://", f"://{conn_id}@", 1)


def without_connection(url: str) -> str:
    """Return the URL as other tools know it, without Airflow's connection."""
    conn_id = connection_in(url)
    return url.replace(f"://{conn_id}@", "://", 1) if conn_id else url


def path_in_store(url: str) -> str:
    """Return a URL's path in its store, which starts with the bucket or the container."""
    found = _CONTAINER.fullmatch(url)
    return found[1] + found[3] if found else without_connection(url).partition("://")[2]
