"""A refresh that runs inside the user's warehouse. No row passes through Airflow.

With transactions, the rows and the checkpoint are replaced in one. Without, ``CREATE OR REPLACE TABLE`` swaps the
rows and the checkpoint follows: a failure in between costs one more recompute.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from itertools import count
from typing import Any

from airflow_refresh_provider.engines.base import Change, Environment, Field, Session, Target
from airflow_refresh_provider.engines.cancellation import Cancellation
from airflow_refresh_provider.engines.generic.client import Client
from airflow_refresh_provider.errors import Conflict, InvalidValue, QueryError
from airflow_refresh_provider.model.naming import table_parts
from airflow_refresh_provider.model.pipeline import Pipeline
from airflow_refresh_provider.model.source import Source
from airflow_refresh_provider.sql.translation import translate
from airflow_refresh_provider.stored import digest

_TRANSACTIONAL = ("sqlite", "mysql", "duckdb", "snowflake", "redshift", "postgres")
_LONG_TEXT = {
    "mysql": "MEDIUMTEXT",
    "redshift": "VARCHAR(65535)",
    "databricks": "STRING",
    "spark": "STRING",
    "bigquery": "STRING",
}
_NO_NEW_ROWS = "is in a warehouse where new rows can't be told apart safely. Use a materialized view"
_CLAIMED = "claimed"
"""Stands in for a checkpoint while a table is made, which commits at once on most systems."""


class Warehouse:
    def __init__(self, environment: Environment) -> None:
        self._environment = environment

    @contextmanager
    def session(self, pipeline: Pipeline | None, cancellation: Cancellation) -> Iterator[Session]:
        with closing(Client(self._environment)) as client, cancellation.interrupting(client.cancel):
            yield _Session(client, pipeline, cancellation)

    @contextmanager
    def reader(self, cancellation: Cancellation) -> Iterator[Session]:
        with self.session(None, cancellation) as session:
            yield session


class _Session:
    def __init__(self, client: Client, pipeline: Pipeline | None, cancellation: Cancellation) -> None:
        self.dialect = client.dialect
        self.warnings: list[str] = []
        self._client, self._cancellation = client, cancellation
        self._numbers = count()
        self._in_transaction = bool(client.extra.get("refresh_transactions", client.dialect in _TRANSACTIONAL))
        self._rows: str | None = None
        if pipeline:
            self._parts = table_parts(pipeline.target, client.dialect)
            self._target = client.name(*self._parts)
            self._checkpoints = client.name(*self._parts[:-1], "_airflow_refresh")
            self._mine = f"WHERE target_key = '{digest(self._parts[-1])}'"

    def target(self) -> Target:
        text = _LONG_TEXT.get(self.dialect, "VARCHAR")
        key = "VARCHAR(16) PRIMARY KEY" if self._in_transaction else "VARCHAR(16)" if text != "STRING" else text
        self.fetch(
            f"CREATE TABLE IF NOT EXISTS {self._checkpoints} (target_key {key}, target_name {text}, revision VARCHAR(16), state {text})"
        )
        self._end()
        rows = self.fetch(f"SELECT revision, state FROM {self._checkpoints} {self._mine}")
        self._revision, state = rows[0] if rows else (None, None)
        try:
            self._columns: list[Field] | None = self.fields(f"SELECT * FROM {self._target}")
        except QueryError:
            # If it is there after all, the plain CREATE TABLE that follows fails and harms nothing.
            self._client.rollback()
            self._columns = None
            return Target()
        return Target(True, state is not None, None if state == _CLAIMED else state)

    def target_fields(self) -> list[Field]:
        return self._columns or []

    def change(self, source: Source, since: str | None, *, stream: bool) -> Change:
        if stream or (version := self._client.version(source)) is None:
            return Change("unknown", None, "has no version query", _NO_NEW_ROWS)
        return Change("none" if version == since else "lost", version, "changed", _NO_NEW_ROWS)

    def relation(self, source: Source, *, stream: bool) -> tuple[str, ...]:
        return table_parts(source, self.dialect)

    def new_rows(self, source: Source, since: str) -> tuple[str, ...]:
        raise InvalidValue(f"{source.name} {_NO_NEW_ROWS}.")

    def translate(self, sql: str, dialect: str) -> str:
        return translate(sql, dialect, self.dialect)

    def fields(self, sql: str) -> list[Field]:
        """Without types, which drivers don't report alike."""
        return [Field(name, "") for name in self._client.run(f"SELECT * FROM ({sql}) AS _query WHERE 1 = 0")[0]]

    def fetch(self, sql: str) -> list[tuple[Any, ...]]:
        self._cancellation.check()
        return self._client.fetch(sql)

    def stage(self, sql: str) -> str:
        if not self._in_transaction:  # These systems have no temporary tables either.
            return f"({sql}) AS _staged"
        table = self._client.name(
            *(self._parts[:-1] if self.dialect in ("mysql", "snowflake") else ()), f"_refresh_{next(self._numbers)}"
        )
        self.fetch(f"CREATE TEMPORARY TABLE {table} AS {sql}")
        return table

    def replace(self, sql: str, rows: int, *, compare: bool) -> bool:
        if compare and self._in_transaction and self._holds(sql, rows):
            return False
        self._rows = sql
        return True

    def _holds(self, sql: str, rows: int) -> bool:
        if self.fields(sql) != self._columns or self.fetch(f"SELECT count(*) FROM {self._target}") != [(rows,)]:
            return False
        # Collations make 'a' equal 'A' on some systems, so compare here. Large results are simply written.
        is_small = rows <= 10_000
        return is_small and sorted(map(repr, self.fetch(sql))) == sorted(
            map(repr, self.fetch(f"SELECT * FROM {self._target}"))
        )

    def append(self, sql: str, rows: int) -> None:
        raise InvalidValue(f"{self._target} {_NO_NEW_ROWS}.")

    def state(self) -> str | None:
        return None

    def keep_state(self, staged: str | None) -> None:
        """Never called with rows, since no source here has new rows of its own."""

    def commit(self, checkpoint: str) -> None:
        if self._rows and (self._columns is None or not self._in_transaction or self._has_other_columns(self._rows)):
            self._store(_CLAIMED)
            self._end()
            self._create(self._rows)
            self._store(checkpoint)
        else:
            self._begin()
            # First, so that of two racing refreshes the second waits here and then finds the revision gone.
            self._store(checkpoint)
            if self._rows:
                self.fetch(f"DELETE FROM {self._target}")
                self.fetch(f"INSERT INTO {self._target} {self._rows}")
        self._end()

    def _has_other_columns(self, sql: str) -> bool:
        """Types count where the system would round a value to fit the old column."""
        if self.fields(sql) != self._columns:
            return True
        if self.dialect not in ("mysql", "snowflake", "duckdb"):
            return False
        shape = self.stage(f"SELECT * FROM ({sql}) AS _query WHERE 1 = 0")
        new, old = (
            [row[:2] for row in self.fetch(f"DESCRIBE {'TABLE ' * (self.dialect == 'snowflake')}{table}")]
            for table in (shape, self._target)
        )
        return new != old

    def _create(self, sql: str) -> None:
        if self._columns is None:
            try:
                self.fetch(f"CREATE TABLE {self._target} AS {sql}")
            except QueryError as error:
                self._client.rollback()
                self.fetch(f"DELETE FROM {self._checkpoints} {self._mine} AND revision = '{self._revision}'")
                self._end()
                raise error from None
        elif self.dialect == "mysql":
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
                self.fetch(statement)
        elif self.dialect in ("sqlite", "redshift", "postgres"):
            self._begin()
            self.fetch(f"DROP TABLE {self._target}")
            self.fetch(f"CREATE TABLE {self._target} AS {sql}")
        else:
            self.fetch(f"CREATE OR REPLACE TABLE {self._target} AS {sql}")

    def _store(self, state: str) -> None:
        revision, literal = digest(self._revision, state), self._client.literal
        if self._revision is None:
            values = f"'{digest(self._parts[-1])}', {literal(self._parts[-1])}, '{revision}', {literal(state)}"
            try:
                self.fetch(f"INSERT INTO {self._checkpoints} VALUES ({values})")
            except QueryError:
                self._client.rollback()
                if not self.fetch(f"SELECT 1 FROM {self._checkpoints} {self._mine}"):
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
        if self._in_transaction:
            self._end()
            self.fetch("BEGIN")

    def _end(self) -> None:
        self._cancellation.check()
        with suppress(*() if self._in_transaction else (Exception,)):  # Drivers without transactions may refuse.
            self._client.connection.commit()
