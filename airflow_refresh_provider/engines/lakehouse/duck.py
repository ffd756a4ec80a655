"""An in-memory DuckDB for the length of one refresh."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa

from airflow_refresh_provider.engines.cancellation import Cancellation
from airflow_refresh_provider.engines.environment import Environment
from airflow_refresh_provider.engines.lakehouse.scratch import scratch_folder
from airflow_refresh_provider.errors import QueryError
from airflow_refresh_provider.sql.fields import Field
from airflow_refresh_provider.sql.quoting import quote_name, quote_string

DIALECT = "duckdb"
BATCH_ROWS = 65_536


def name(identifier: str) -> str:
    return quote_name(identifier, dialect=DIALECT)


def literal(text: str | None) -> str:
    return "NULL" if text is None else quote_string(text, DIALECT)


def parquet_scan(paths: list[str], *options: str) -> str:
    # DuckDB reads each path as a pattern. It also trusts a file's minimum and maximum, which leave out NaN.
    listed = ", ".join(literal(re.sub(r"[*?\[]", r"[\g<0>]", path)) for path in paths)
    usual = ("union_by_name = true", "hive_partitioning = false", "can_have_nan = true")
    return f"read_parquet([{listed}], {', '.join((*usual, *options))})"


class Duck:
    def __init__(self, connection: duckdb.DuckDBPyConnection, scratch: Path, cancellation: Cancellation) -> None:
        self.scratch = scratch
        self.cancellation = cancellation
        self.file_views: set[str] = set()
        """The views over files, which have a column of metadata that ``*`` must leave out."""
        self.row_counts: dict[str, Callable[[], int | None]] = {}
        """By view, what counts its rows from a table's log."""
        self._connection = connection
        self._numbers = count()

    def new_name(self) -> str:
        return f"_refresh_{next(self._numbers)}"

    @contextmanager
    def _running(self) -> Iterator[None]:
        self.cancellation.check()
        try:
            yield
        except duckdb.OutOfMemoryException as error:
            raise QueryError(f"{str(error).splitlines()[0]} Raise [refresh] memory_limit.") from None
        except duckdb.Error as error:
            raise QueryError(re.sub(r"\s*LINE \d+:.*", "", str(error), flags=re.DOTALL)) from None

    def fetch(self, sql: str) -> list[tuple[Any, ...]]:
        with self._running():
            return self._connection.execute(sql).fetchall()

    def arrow(self, sql: str) -> pa.Table:
        with self._running():
            return self._connection.sql(sql).to_arrow_table()

    def batches(self, sql: str) -> pa.RecordBatchReader:
        with self._running():
            return self._connection.sql(sql).to_arrow_reader(BATCH_ROWS)

    def fields(self, sql: str) -> list[Field]:
        with self._running():
            relation = self._connection.sql(sql)
            return [Field(column, str(type_)) for column, type_ in zip(relation.columns, relation.types, strict=True)]

    def view(self, sql: str) -> str:
        self.fetch(f"CREATE VIEW {(view := self.new_name())} AS {sql}")
        return view

    def table(self, sql: str) -> str:
        self.fetch(f"CREATE TABLE {(table := self.new_name())} AS {sql}")
        return table

    def insert(self, table: str, rows: pa.Table) -> None:
        self.fetch(f"INSERT INTO {table} BY NAME FROM {(view := self.register(rows))}")
        self._connection.unregister(view)

    def register(self, data: object) -> str:
        self._connection.register(view := self.new_name(), data)
        return view


@contextmanager
def open_duck(environment: Environment, cancellation: Cancellation) -> Iterator[Duck]:
    with scratch_folder() as scratch:
        config: dict[str, Any] = {
            "memory_limit": environment.memory_limit,
            "temp_directory": f"{scratch}/spill",
            "autoinstall_known_extensions": False,
            "preserve_insertion_order": False,
            "python_enable_replacements": False,
        }
        if environment.threads:
            config["threads"] = environment.threads
        with duckdb.connect(config=config) as connection, cancellation.interrupting(connection.interrupt):
            connection.execute(
                "SET TimeZone = 'UTC'; SET ieee_floating_point_ops = false; SET enable_progress_bar = false"
            )
            # It would answer max() from a file's statistics, which can_have_nan has set to NaN.
            connection.execute("SET disabled_optimizers = 'statistics_propagation'")
            yield Duck(connection, scratch, cancellation)
