"""A refresh that runs inside the user's warehouse, whose sources are known by the user's version query."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial

from airflow_refresh_provider.engines.cancellation import Cancellation
from airflow_refresh_provider.engines.environment import Environment
from airflow_refresh_provider.engines.generic.client import Client, has_transactions
from airflow_refresh_provider.engines.generic.compute import WarehouseCompute
from airflow_refresh_provider.engines.generic.writer import MOST_COMPARED, WarehouseWriter
from airflow_refresh_provider.engines.protocols import (
    Capabilities,
    Change,
    Name,
    Obstacle,
    Since,
    Transaction,
    Workspace,
)
from airflow_refresh_provider.model.naming import table_parts
from airflow_refresh_provider.model.pipeline import Pipeline
from airflow_refresh_provider.model.source import Source

_NO_NEW_ROWS = Obstacle("is in a warehouse where new rows can't be told apart safely")


class Warehouse:
    def __init__(self, environment: Environment) -> None:
        self._environment = environment
        # Without temporary tables, comparing would run the query once more.
        can_stage = environment.connection is not None and has_transactions(environment.connection)
        self.capabilities = Capabilities(compares_up_to=MOST_COMPARED if can_stage else -1)

    @contextmanager
    def transaction(self, pipeline: Pipeline, cancellation: Cancellation) -> Iterator[Transaction]:
        with self._connect(cancellation) as client:
            compute = WarehouseCompute(client, cancellation, table_parts(pipeline.target, client.dialect)[:-1])
            yield Transaction(
                _workspace(compute), partial(_VersionReader, client), WarehouseWriter(compute, pipeline), []
            )

    @contextmanager
    def workspace(self, cancellation: Cancellation) -> Iterator[Workspace]:
        with self._connect(cancellation) as client:
            yield _workspace(WarehouseCompute(client, cancellation))

    @contextmanager
    def _connect(self, cancellation: Cancellation) -> Iterator[Client]:
        with closing(Client(self._environment)) as client, cancellation.interrupting(client.cancel):
            yield client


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
