"""Writing a target inside the user's warehouse.

With transactions, the rows and the checkpoint are replaced in one. Without, ``CREATE OR REPLACE TABLE`` swaps the
rows and the checkpoint follows: a failure in between costs one more recompute.
"""

from __future__ import annotations

from collections import Counter

from airflow_refresh_provider.engines.generic.compute import WarehouseCompute
from airflow_refresh_provider.engines.generic.seal import CLAIMED, MOST_COMPARED, existing_target, seal_of
from airflow_refresh_provider.engines.protocols import Counts, MakeCheckpoint, Replace, Target, Write
from airflow_refresh_provider.engines.seals import with_seal
from airflow_refresh_provider.errors import Conflict, QueryError
from airflow_refresh_provider.model.naming import table_parts
from airflow_refresh_provider.model.pipeline import Pipeline
from airflow_refresh_provider.sql.fields import Field
from airflow_refresh_provider.stored import digest

_LONG_TEXT = {
    "mysql": "MEDIUMTEXT",
    "redshift": "VARCHAR(65535)",
    "databricks": "STRING",
    "spark": "STRING",
    "bigquery": "STRING",
}
CHECKPOINTS = "_airflow_refresh"


class WarehouseWriter:
    def __init__(self, compute: WarehouseCompute, pipeline: Pipeline) -> None:
        self._compute, self._client = compute, compute.client
        self._parts = table_parts(pipeline.target, compute.dialect)
        self._target = self._client.name(*self._parts)
        self._checkpoints = self._client.name(*self._parts[:-1], CHECKPOINTS)
        self._mine = f"WHERE target_key = '{digest(self._parts[-1])}'"
        self._create_checkpoints()
        rows = compute.fetch(f"SELECT revision, state FROM {self._checkpoints} {self._mine}")
        self._revision, self._stored = rows[0] if rows else (None, None)
        self._columns = self._read_columns()

    def inspect(self) -> Target:
        return Target() if self._columns is None else existing_target(self._client, self._target, self._stored)

    def commit(self, write: Write | None, checkpoint: MakeCheckpoint) -> None:
        """Any write is a ``Replace``, since the engine's capabilities allow no other."""
        counts = self._count(write) if write else None
        rows = write.sql if write and counts else None
        if rows and (self._columns is None or not self._client.has_transactions or self._has_other_columns(rows)):
            self._store(CLAIMED)
            self._end()
            self._create(rows)
        else:
            self._begin()
            # First, so that of two racing refreshes the second waits here and then finds the revision gone.
            self._store(self._stored or CLAIMED)
            if rows:
                self._compute.fetch(f"DELETE FROM {self._target}")
                self._compute.fetch(f"INSERT INTO {self._target} {rows}")
        self._store(with_seal(checkpoint(counts), seal_of(self._client, self._target)))
        self._end()

    def _create_checkpoints(self) -> None:
        text = _LONG_TEXT.get(self._client.dialect, "VARCHAR")
        key = (
            "VARCHAR(16) PRIMARY KEY" if self._client.has_transactions else "VARCHAR(16)" if text != "STRING" else text
        )
        self._compute.fetch(
            f"CREATE TABLE IF NOT EXISTS {self._checkpoints} (target_key {key}, target_name {text}, revision VARCHAR(16), state {text})"
        )
        self._end()

    def _read_columns(self) -> list[Field] | None:
        try:
            return self._compute.describe(f"SELECT * FROM {self._target}")
        except QueryError:
            # If it is there after all, the plain CREATE TABLE that follows fails and harms nothing.
            self._client.rollback()
            return None

    def _count(self, write: Write) -> Counts | None:
        """How the write would change the target. None if not at all."""
        if self._columns is None:
            return Counts(write.rows, 0)
        [(old_rows,)] = self._compute.fetch(f"SELECT count(*) FROM {self._target}")
        compares = isinstance(write, Replace) and write.compare and old_rows <= MOST_COMPARED
        if not compares or self._compute.describe(write.sql) != self._columns:
            return Counts(write.rows, old_rows)
        # Collations make 'a' equal 'A' on some systems, so the rows are compared here.
        new, old = (
            Counter(map(repr, self._compute.fetch(sql))) for sql in (write.sql, f"SELECT * FROM {self._target}")
        )
        return None if new == old else Counts((new - old).total(), (old - new).total())

    def _has_other_columns(self, sql: str) -> bool:
        """Types count where the system would round a value to fit the old column."""
        if self._compute.describe(sql) != self._columns:
            return True
        if self._client.dialect not in ("mysql", "snowflake", "duckdb"):
            return False
        shape = self._compute.stage(f"SELECT * FROM ({sql}) AS _query WHERE 1 = 0")
        new, old = (
            [
                row[:2]
                for row in self._compute.fetch(f"DESCRIBE {'TABLE ' * (self._client.dialect == 'snowflake')}{table}")
            ]
            for table in (shape, self._target)
        )
        return new != old

    def _create(self, sql: str) -> None:
        if self._columns is None:
            try:
                self._compute.fetch(f"CREATE TABLE {self._target} AS {sql}")
            except QueryError as error:
                self._client.rollback()
                self._compute.fetch(f"DELETE FROM {self._checkpoints} {self._mine} AND revision = '{self._revision}'")
                self._end()
                raise error from None
        elif self._client.dialect == "mysql":
            new, old = (
                self._client.name(*self._parts[:-1], f"_refresh_{role}_{digest(self._parts)}")
                for role in ("new", "old")
            )
            for statement in (
                f"DROP TABLE IF EXISTS {new}, {old}",
                f"CREATE TABLE {new} AS {sql}",
                f"RENAME TABLE {self._target} TO {old}, {new} TO {self._target}",
                f"DROP TABLE {old}",
            ):
                self._compute.fetch(statement)
        elif self._client.dialect in ("sqlite", "redshift", "postgres"):
            self._begin()
            self._compute.fetch(f"DROP TABLE {self._target}")
            self._compute.fetch(f"CREATE TABLE {self._target} AS {sql}")
        else:
            self._compute.fetch(f"CREATE OR REPLACE TABLE {self._target} AS {sql}")

    def _store(self, state: str) -> None:
        revision, literal = digest(self._revision, state), self._client.literal
        if self._revision is None:
            values = f"'{digest(self._parts[-1])}', {literal(self._parts[-1])}, '{revision}', {literal(state)}"
            try:
                self._compute.fetch(f"INSERT INTO {self._checkpoints} VALUES ({values})")
            except QueryError:
                self._client.rollback()
                if not self._compute.fetch(f"SELECT 1 FROM {self._checkpoints} {self._mine}"):
                    raise
                raise Conflict(f"Another refresh of {self._target} began first.") from None
        else:
            change = (
                f"SET revision = '{revision}', state = {literal(state)} {self._mine} AND revision = '{self._revision}'"
            )
            if self._client.run(f"UPDATE {self._checkpoints} {change}")[2] == 0:
                raise Conflict(f"Another refresh of {self._target} committed first.")
        self._revision = revision

    def _begin(self) -> None:
        """Hooks differ in whether they leave autocommit on."""
        if self._client.has_transactions:
            self._end()
            self._compute.fetch("BEGIN")

    def _end(self) -> None:
        self._compute.cancellation.check()
        try:
            self._client.connection.commit()
        except Exception:
            if self._client.has_transactions:  # Drivers without them may refuse.
                raise
