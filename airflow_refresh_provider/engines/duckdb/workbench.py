"""What maintaining a view needs of DuckDB."""

from __future__ import annotations

import re
from collections.abc import Mapping

from airflow_refresh_provider.engines.duckdb.compute import DuckCompute
from airflow_refresh_provider.engines.duckdb.duck import DIALECT, Duck, name
from airflow_refresh_provider.incremental.workbench import Workbench

_HAS_SPELLINGS = re.compile(r"\b(FLOAT|DOUBLE|INTERVAL)\b")


class DuckIdioms:
    merges_using_columns = names_expressions = folds_names = False

    def spelling(self, column: str, type_: str) -> str | None:
        return f"CAST({column} AS VARCHAR)" if _HAS_SPELLINGS.search(type_) else None

    def spelled(self, column: str, type_: str) -> str:
        """Inside an array, a struct or a map, ``first`` would turn -0.0 into 0.0."""
        return f"list({column})[1]" if type_.endswith(("]", ")")) else f"first({column})"

    def repeat(self, times: str) -> str:
        return f"unnest(range({times}))"

    def struct(self, fields: Mapping[str, str]) -> str:
        return f"struct_pack({', '.join(f'{name(field)} := {value}' for field, value in fields.items())})"


def workbench(duck: Duck, compute: DuckCompute) -> Workbench:
    return Workbench(DIALECT, DuckIdioms(), compute.describe, compute.fetch, duck.table)
