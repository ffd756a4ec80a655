"""Looking after targets in a warehouse, whose checkpoints are rows of a table in each schema."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from airflow_refresh_provider.engines.environment import Environment
from airflow_refresh_provider.engines.generic.client import Client
from airflow_refresh_provider.engines.generic.seal import existing_target
from airflow_refresh_provider.engines.generic.writer import CHECKPOINTS
from airflow_refresh_provider.engines.protocols import Target
from airflow_refresh_provider.errors import InvalidValue, QueryError, SourceError
from airflow_refresh_provider.model import naming
from airflow_refresh_provider.model.source import Source
from airflow_refresh_provider.stored import digest


class WarehouseKeeper:
    def __init__(self, environment: Environment) -> None:
        self._environment = environment

    @cached_property
    def _client(self) -> Client:
        return Client(self._environment)

    def qualify(self, table: Source) -> Source:
        return naming.table(naming.table_parts(table, self._client.dialect))

    def targets(self, near: Sequence[Source]) -> list[Source]:
        schemas = sorted({self.qualify(table).parts[:-1] for table in near})
        return [
            naming.table([*schema, target])
            for schema in schemas
            for (target,) in self._try(f"SELECT target_name FROM {self._client.name(*schema, CHECKPOINTS)}") or ()
        ]

    def missing(self, targets: Sequence[Source]) -> list[Source]:
        """Asking would wake the warehouse."""
        return []

    def inspect(self, target: Source) -> Target:
        table, checkpoints, mine = self._places(target)
        if self._try(f"SELECT 1 FROM {table} WHERE 1 = 0") is None:
            return Target()
        rows = self._try(f"SELECT state FROM {checkpoints} {mine}")
        return existing_target(self._client, table, rows[0][0] if rows else None)

    def stream_position(self, source: Source, positions: Sequence[str]) -> str | None:
        raise SourceError(f"{source.name} can't be streamed in a warehouse. Use a materialized view.")

    def rename(self, target: Source, new: Source) -> None:
        (*schema, new_name), client = self.qualify(new).parts, self._client
        if tuple(schema) != self.qualify(target).parts[:-1]:
            raise InvalidValue(
                "A warehouse's target can only be renamed within its schema. Drop it, and build the new one."
            )
        (table, checkpoints, mine), (new_table, _, stale) = self._places(target), self._places(new)
        # These read a bare name as one in the session's schema, and the others take no more than that.
        is_qualified = client.dialect in ("mysql", "snowflake", "databricks", "spark", "trino")
        self._commit(
            f"DELETE FROM {checkpoints} {stale}",
            f"ALTER TABLE {table} RENAME TO {new_table if is_qualified else client.name(new_name)}",
            f"UPDATE {checkpoints} SET target_key = '{digest(new_name)}', target_name = {client.literal(new_name)} {mine}",
        )

    def drop(self, target: Source) -> None:
        if self.inspect(target).edited:
            raise InvalidValue(
                f"Someone else changed {target.name} or made it again, so it may not be ours. If it should go, drop it "
                "yourself, and run this again to remove its checkpoint."
            )
        table, checkpoints, mine = self._places(target)
        self._commit(f"DROP TABLE IF EXISTS {table}", f"DELETE FROM {checkpoints} {mine}")

    def close(self) -> None:
        if "_client" in vars(self):
            self._client.close()

    def _places(self, target: Source) -> tuple[str, str, str]:
        """The table, its table of checkpoints, and the clause that picks its row there."""
        parts, name = self.qualify(target).parts, self._client.name
        return name(*parts), name(*parts[:-1], CHECKPOINTS), f"WHERE target_key = '{digest(parts[-1])}'"

    def _try(self, sql: str) -> list[tuple[Any, ...]] | None:
        """None if it fails, as for a table that isn't there."""
        with suppress(QueryError):
            return self._client.fetch(sql)
        self._client.rollback()
        return None

    def _commit(self, *statements: str) -> None:
        for statement in statements:
            self._client.fetch(statement)
        if self._client.has_transactions:
            self._client.connection.commit()
