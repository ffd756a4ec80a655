"""The embedded lakehouse: Delta Lake tables, queried by an in-memory DuckDB."""

from __future__ import annotations

from importlib.util import find_spec

from airflow_refresh_provider.engines.delta.keeper import LakehouseKeeper
from airflow_refresh_provider.engines.delta.probe import DeltaProbe
from airflow_refresh_provider.engines.environment import Environment
from airflow_refresh_provider.engines.protocols import Engine, System
from airflow_refresh_provider.errors import MissingExtra


def require_extra() -> None:
    if not all(map(find_spec, ("deltalake", "duckdb", "numpy", "pyarrow", "xxhash"))):
        raise MissingExtra("The embedded lakehouse", "lakehouse")


def _engine(environment: Environment) -> Engine:
    require_extra()
    from airflow_refresh_provider.engines.lakehouse.engine import Lakehouse

    return Lakehouse(environment)


SYSTEM = System(DeltaProbe, _engine, LakehouseKeeper)
