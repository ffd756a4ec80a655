"""Any other connection that has a ``common.sql`` hook. The user supplies the query that gives a table's version."""

from __future__ import annotations

from airflow_refresh_provider.engines.environment import Environment
from airflow_refresh_provider.engines.generic.probe import QueryProbe
from airflow_refresh_provider.engines.protocols import Engine, Keeper, System


def _engine(environment: Environment) -> Engine:
    from airflow_refresh_provider.engines.generic.engine import Warehouse

    return Warehouse(environment)


def _keeper(environment: Environment) -> Keeper:
    from airflow_refresh_provider.engines.generic.keeper import WarehouseKeeper

    return WarehouseKeeper(environment)


SYSTEM = System(QueryProbe, _engine, _keeper)
