"""A DB-API connection, and what the connection's options tell us about it."""

from __future__ import annotations

from contextlib import closing, suppress
from typing import Any

from airflow_refresh_provider.engines.environment import Connection, Environment
from airflow_refresh_provider.errors import InvalidValue, QueryError, SourceError
from airflow_refresh_provider.model.naming import table_parts
from airflow_refresh_provider.model.source import Source
from airflow_refresh_provider.sql.names import check_dialect
from airflow_refresh_provider.sql.quoting import quote_name, quote_string
from airflow_refresh_provider.stored import digest

_DIALECTS = {"gcpbigquery": "bigquery", "mssql": "tsql", "spark_sql": "spark"}
_TRANSACTIONAL = ("sqlite", "mysql", "duckdb", "snowflake", "redshift", "postgres")


def _dialect_of(connection: Connection) -> str:
    given = connection.extra.get("refresh_dialect") or _DIALECTS.get(connection.conn_type, connection.conn_type)
    try:
        return check_dialect(connection.conn_id, given)
    except InvalidValue as error:
        raise InvalidValue(
            f"Set refresh_dialect for '{connection.conn_id}' in [refresh] connections. {error}"
        ) from None


def has_transactions(connection: Connection) -> bool:
    return bool(connection.extra.get("refresh_transactions", _dialect_of(connection) in _TRANSACTIONAL))


def digest_of_rows(rows: list[tuple[Any, ...]]) -> str:
    return digest(sorted(repr([bytes(v) if isinstance(v, memoryview) else v for v in row]) for row in rows))


class Client:
    def __init__(self, environment: Environment) -> None:
        given = environment.connection
        if given is None or given.connect is None:
            raise InvalidValue("A warehouse needs a conn_id whose type has a SQL hook.")
        self.conn_id, self.extra, self._connect = given.conn_id, given.extra, given.connect
        self.dialect, self.has_transactions = _dialect_of(given), has_transactions(given)
        try:
            self.connection = self._connect()
        except Exception as error:
            remedy = "Check the server and the connection, and that its provider is installed."
            raise SourceError(f"Can't connect to '{given.conn_id}': {error}. {remedy}") from None
        self._cursor: Any = None
        self._session_id = self.fetch("SELECT connection_id()")[0][0] if self.dialect == "mysql" else None

    def name(self, *parts: str) -> str:
        return quote_name(*parts, dialect=self.dialect)

    def literal(self, text: str) -> str:
        return quote_string(text, self.dialect)

    def run(self, sql: str) -> tuple[list[str], list[tuple[Any, ...]], int]:
        """Column names, rows and the count of rows touched. No parameters, since every driver marks them differently."""
        try:
            with closing(self.connection.cursor()) as self._cursor:
                self._cursor.execute(sql)
                names = [column[0] for column in self._cursor.description or ()]
                return names, [tuple(row) for row in self._cursor.fetchall()] if names else [], self._cursor.rowcount
        except Exception as error:
            raise QueryError(f"{type(error).__name__}: {error}") from None

    def fetch(self, sql: str) -> list[tuple[Any, ...]]:
        return self.run(sql)[1]

    def rollback(self) -> None:
        with suppress(Exception):  # Drivers without transactions refuse.
            self.connection.rollback()

    def cancel(self) -> None:
        if self._session_id is not None:
            with closing(self._connect()) as other, closing(other.cursor()) as cursor:
                cursor.execute(f"KILL QUERY {int(self._session_id)}")
            return
        for owner, method in ((self.connection, "interrupt"), (self.connection, "cancel"), (self._cursor, "cancel")):
            if hasattr(owner, method):
                getattr(owner, method)()
                return

    def close(self) -> None:
        self.rollback()
        with suppress(Exception):
            self.connection.close()

    def version(self, source: Source) -> str | None:
        """None if the user gave no version query for this table."""
        parts = table_parts(source, self.dialect)
        by_table = self.extra.get("refresh_version_queries") or {}
        query = by_table.get(source.name) or by_table.get(".".join(parts)) or self.extra.get("refresh_version_query")
        if not query:
            return None
        for placeholder, text in {"{table}": self.name(*parts), "{name}": self.literal(".".join(parts))}.items():
            query = query.replace(placeholder, text)
        try:
            rows = self.fetch(query)
        except QueryError as error:
            raise SourceError(f"The version query of {source.name} failed: {error}") from None
        if all(value is None for row in rows for value in row):
            raise SourceError(
                f"The version query of {source.name} gave no value, so no change would ever show. Add count(*) to it."
            )
        return digest_of_rows(rows)
