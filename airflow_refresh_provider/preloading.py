"""A listener that spares each refresh half a second of imports, where tasks are forks of the scheduler."""

from __future__ import annotations

import sys
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from airflow.listeners import hookimpl

from airflow_refresh_provider import compat

# Python alone. DuckDB, Arrow and deltalake start threads, which a fork would lose.
_MODULES = (
    "airflow_refresh_provider.builders.pipelines",
    "airflow_refresh_provider.refresh.run",
    "airflow_refresh_provider.sql.spark.translator",
    "pydoc",  # For pyarrow.compute.
    "sqlglot.dialects.databricks",
    "sqlglot.dialects.duckdb",
    "sqlglot.dialects.postgres",
)


@hookimpl
def on_starting(component: Any) -> None:
    # The job that is starting doesn't know its own type yet.
    if sys.argv[1:2] == ["scheduler"] and "LocalExecutor" in compat.configuration().get("core", "executor"):
        for module in _MODULES:
            import_module(module)
        if find_spec("numpy") and find_spec("pyarrow"):  # Which imports it. Its own threads are made to survive a fork.
            import_module("numpy")
        import_module("airflow_refresh_provider.engines.registry").system_named("lakehouse")
