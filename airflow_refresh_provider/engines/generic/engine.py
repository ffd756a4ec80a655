"""A refresh that runs inside the user's warehouse, whose sources are known by the user's version query."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial

from sqlglot import exp

from airflow_refresh_provider.engines.cancellation import Cancellation
from airflow_refresh_provider.engines.environment import Environment
from airflow_refresh_provider.engines.generic.client import Client, has_transactions
from airflow_refresh_provider.engines.generic.compute import WarehouseCompute
from airflow_refresh_provider.engines.generic.seal import MOST_COMPARED
from airflow_refresh_provider.engines.generic.writer import WarehouseWriter
from airflow_refresh_provider.engines.protocols import (
    Capabilities,
    Change,
    Dependencies,
    Name,
    Obstacle,
    Since,
    Transaction,
    Workspace,
)
from airflow_refresh_provider.errors import InvalidValue
from airflow_refresh_provider.model.naming import table_parts
from airflow_refresh_provider.model.pipeline import Pipeline
from airflow_refresh_provider.model.source import Source
from airflow_refresh_provider.sql.parsing import parse_sql
from airflow_refresh_provider.stored import digest

_NO_NEW_ROWS = Obstacle("is in a warehouse where new rows can't be told apart safely")
_OWN_FUNCTIONS = {
    "sqlite": "SELECT name FROM pragma_function_list WHERE NOT builtin",
    "mysql": "SELECT routine_name FROM information_schema.routines",
    "duckdb": "SELECT function_name FROM duckdb_functions() WHERE NOT internal",
}
_SETTINGS = {
    "mysql": "SELECT @@time_zone, @@sql_mode, @@collation_connection, @@lc_time_names, @@div_precision_increment, "
    "@@group_concat_max_len, @@default_week_format",
    "duckdb": "SELECT current_setting('TimeZone'), current_setting('default_collation'), current_setting('integer_division')",
}


class Warehouse:
    def __init__(self, environment: Environment) -> None:
        self._environment = environment
        # Without temporary tables, comparing would run the query once more.
        can_stage = environment.connection is not None and has_transactions(environment.connection)
        self.capabilities = Capabilities(notices_edits=True, compares_up_to=MOST_COMPARED if can_stage else -1)

    @contextmanager
    def transaction(self, pipeline: Pipeline, cancellation: Cancellation) -> Iterator[Transaction]:
        with self._connect(cancellation) as client:
            compute = WarehouseCompute(client, cancellation, table_parts(pipeline.target, client.dialect)[:-1])
            yield Transaction(
                _workspace(compute),
                partial(_VersionReader, client),
                WarehouseWriter(compute, pipeline),
                [],
                partial(_dependencies, client, pipeline),
            )

    @contextmanager
    def workspace(self, cancellation: Cancellation) -> Iterator[Workspace]:
        with self._connect(cancellation) as client:
            yield _workspace(WarehouseCompute(client, cancellation))

    @contextmanager
    def _connect(self, cancellation: Cancellation) -> Iterator[Client]:
        with closing(Client(self._environment)) as client, cancellation.interrupting(client.cancel):
            yield client


def _dependencies(client: Client, pipeline: Pipeline, sql: str) -> Dependencies:
    """A function that isn't known as a built-in one may have been replaced, or read tables."""
    settings = digest(client.fetch(_SETTINGS[client.dialect])) if client.dialect in _SETTINGS else ""
    if pipeline.options.sources:
        return Dependencies(settings)
    try:
        calls = parse_sql(sql, client.dialect).find_all(exp.Anonymous, exp.AnonymousAggFunc)
    except InvalidValue:
        return Dependencies(settings, "SQL that can't be examined")
    unknown = {call.name.lower() for call in calls}
    if unknown and client.dialect in _OWN_FUNCTIONS:
        unknown &= {name.lower() for (name,) in client.fetch(_OWN_FUNCTIONS[client.dialect])}
    return Dependencies(settings, f"{min(unknown)}(), which has no known version" if unknown else None)


def _workspace(compute: WarehouseCompute) -> Workspace:
    return Workspace(compute, partial(table_parts, dialect=compute.dialect))


@dataclass
class _VersionReader:
    client: Client
    source: Source

    def recognizes(self, position: str) -> bool:
        return False

    def compare(self, since: Since) -> Change:
        if (version := self.client.version(self.source)) is None:
            return Change("unknown", None, "has no version query", _NO_NEW_ROWS)
        return Change("none" if version == since.first else "lost", version, "changed", _NO_NEW_ROWS)

    def rows(self) -> Name:
        return table_parts(self.source, self.client.dialect)
