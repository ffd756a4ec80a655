"""A session on a Spark Connect server, which is opened by the first statement."""

from __future__ import annotations

import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any
from urllib.parse import quote

from airflow_refresh_provider.engines.cancellation import Cancellation
from airflow_refresh_provider.engines.environment import Connection
from airflow_refresh_provider.errors import InvalidValue, MissingExtra, QueryError, RefreshError, SourceError

# The first two make a query mean what it does on the worker.
_SETTINGS = {
    "spark.sql.session.timeZone": "UTC",
    "spark.sql.ansi.enabled": "true",
    "spark.sql.parquet.outputTimestampType": "TIMESTAMP_MICROS",
    "spark.sql.files.ignoreMissingFiles": "false",
    "spark.sql.files.ignoreCorruptFiles": "false",
}
_NOISE = re.compile(r"\n+JVM stacktrace:.*|;( line \d+ pos \d+;)?\n.*|\n== SQL.*", re.DOTALL)
_LOST = re.compile(r"StatusCode.UNAVAILABLE|RETRIES_EXCEEDED|INVALID_HANDLE|UNAUTHENTICATED|PERMISSION_DENIED")


def url_of(connection: Connection) -> str:
    """Return the URL that the hook of Airflow's Spark provider would make, so that it needn't be installed."""
    if connection.conn_type.replace("-", "_") != "spark_connect" or not connection.host:
        raise InvalidValue(
            f"The compute '{connection.conn_id}' must be a connection of the type spark_connect, with a host. "
            "Add it with --conn-uri spark-connect://HOST:15002."
        )
    given = {"user_id": connection.login, "token": connection.password, "use_ssl": connection.extra.get("use_ssl")}
    parameters = "".join(f";{key}={quote(str(value))}" for key, value in given.items() if value)
    return f"sc://{connection.host.removeprefix('sc://').rstrip('/')}{f':{connection.port}' if connection.port else ''}/{parameters}"


class Client:
    def __init__(self, connection: Connection, cancellation: Cancellation) -> None:
        self.conn_id, self._url, self._cancellation = connection.conn_id, url_of(connection), cancellation
        self._session: Any = None
        self._is_set_up = False

    @contextmanager
    def running(self) -> Iterator[Any]:
        """Give the ``SparkSession``, and turn its errors into ours."""
        self._cancellation.check()
        try:
            if not self._is_set_up:
                self._session = self._session or self._open()
                for setting, value in _SETTINGS.items():
                    self._session.conf.set(setting, value)
                self._is_set_up = True
            yield self._session
        except RefreshError:
            raise
        except Exception as error:
            if _LOST.search(message := _NOISE.sub("", str(error))):
                cause = found[1] if (found := re.search(r'details = "(.*)"', str(error))) else message
                raise SourceError(
                    f"Lost or can't reach the Spark server '{self.conn_id}': {cause}. Check it and the connection."
                ) from None
            if not self._is_set_up:
                raise SourceError(
                    f"The Spark server '{self.conn_id}' refuses a session: {message.rstrip('.')}. "
                    "No query was sent, so look at the server's setup and log."
                ) from None
            raise QueryError(message) from None

    def _open(self) -> Any:
        # In a program with no file, pyspark takes itself to be under its own tests, and exits.
        vars(sys.modules["__main__"]).setdefault("__file__", "-c")
        try:
            with warnings.catch_warnings():  # It warns of the version of pandas.
                warnings.simplefilter("ignore", FutureWarning)
                from pyspark.sql.connect.client.retries import DefaultPolicy
                from pyspark.sql.connect.session import SparkSession

                session = SparkSession(self._url)
        except ImportError:
            raise MissingExtra("Spark", "spark") from None
        session.client.set_retry_policies([DefaultPolicy(max_retries=4)])  # By default it would try for ten minutes.
        return session

    def interrupt(self) -> None:
        if self._session:
            self._session.interruptAll()

    def close(self) -> None:
        if self._session:
            with suppress(Exception):  # A server that is gone has ended the session too.
                self._session.client.set_retry_policies([])
                self._session.client.release_session()
            self._session.client.close()
            # The garbage collector would close it again. In pyspark 4.1 that can deadlock the session then in use.
            self._session.client.close = lambda: None
