"""Running queries in the user's warehouse."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import count
from typing import Any

from airflow_refresh_provider.engines.cancellation import Cancellation
from airflow_refresh_provider.engines.generic.client import Client
from airflow_refresh_provider.sql.fields import Field
from airflow_refresh_provider.sql.translation import translate


class WarehouseCompute:
    """``schema`` is the target's, for the systems that keep temporary tables in one."""

    def __init__(self, client: Client, cancellation: Cancellation, schema: Sequence[str] = ()) -> None:
        self.client, self.cancellation, self.dialect = client, cancellation, client.dialect
        self._schema = schema if client.dialect in ("mysql", "snowflake") else ()
        self._numbers = count()

    def translate(self, sql: str, dialect: str) -> str:
        return translate(sql, dialect, self.dialect)

    def describe(self, sql: str) -> list[Field]:
        """Without types, which drivers don't report alike."""
        return [Field(name, "") for name in self.client.run(f"SELECT * FROM ({sql}) AS _query WHERE 1 = 0")[0]]

    def fetch(self, sql: str) -> list[tuple[Any, ...]]:
        self.cancellation.check()
        return self.client.fetch(sql)

    def stage(self, sql: str) -> str:
        if not self.client.has_transactions:  # These systems have no temporary tables either.
            return f"({sql}) AS _staged"
        table = self.client.name(*self._schema, f"_refresh_{next(self._numbers)}")
        self.fetch(f"CREATE TEMPORARY TABLE {table} AS {sql}")
        return table
