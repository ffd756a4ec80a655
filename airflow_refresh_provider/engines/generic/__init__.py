"""Any other connection that has a ``common.sql`` hook. The user supplies the query that gives a table's version."""

from __future__ import annotations

from airflow_refresh_provider.engines.base import Engine, Environment, System
from airflow_refresh_provider.engines.generic.probe import QueryProbe


def _engine(environment: Environment) -> Engine:
    from airflow_refresh_provider.engines.generic.session import Warehouse

    return Warehouse(environment)


SYSTEM = System(QueryProbe, _engine)
