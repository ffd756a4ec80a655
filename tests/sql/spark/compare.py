"""Running a query as the lakehouse does, and comparing its answer with Spark's."""

import math
from contextlib import contextmanager

from airflow_refresh_provider.definitions.query import read_query
from airflow_refresh_provider.engines.cancellation import Cancellation
from airflow_refresh_provider.engines.duckdb.compute import DuckCompute
from airflow_refresh_provider.engines.duckdb.duck import open_duck
from airflow_refresh_provider.engines.environment import Environment
from airflow_refresh_provider.errors import RefreshError
from airflow_refresh_provider.model.naming import Naming
from airflow_refresh_provider.refresh.shaping import bind
from airflow_refresh_provider.sql.cursor import Cursor
from airflow_refresh_provider.sql.parsing import parse_to_rewrite
from airflow_refresh_provider.sql.spark.types import from_duckdb
from tests.sql.spark.cases import plain


@contextmanager
def asking():
    """Gives a function from a query to its answer, which has the keys of Spark's, and ``error`` or ``warnings``."""
    with open_duck(Environment(lakehouse="/nowhere", threads=1), Cancellation(None)) as duck:

        def ask(sql, *, rewritten=False):
            compute = DuckCompute(duck, warnings := [])
            try:
                sql = bind(compute, read_query(Cursor(sql, "databricks"), Naming()), "databricks", None)
                if rewritten:  # As an incremental refresh does.
                    sql = parse_to_rewrite(sql, "duckdb").sql("duckdb")
                fields, rows = compute.describe(sql), compute.fetch(sql)
            except RefreshError as error:
                return {"error": str(error)}
            types = [str(from_duckdb(field.type)) for field in fields]
            return {
                "names": [field.name for field in fields],
                "types": types,
                "rows": plain(rows),
                "warnings": warnings,
            }

        yield ask


def _is_same(ours, sparks):
    if isinstance(ours, dict) and isinstance(sparks, dict):
        return list(ours) == list(sparks) and _is_same(list(ours.values()), list(sparks.values()))
    if isinstance(ours, list) and isinstance(sparks, list):
        return len(ours) == len(sparks) and all(map(_is_same, ours, sparks))
    if isinstance(ours, float) and isinstance(sparks, float):
        return math.isclose(ours, sparks, rel_tol=1e-13, abs_tol=1e-15)
    return type(ours) is type(sparks) and ours == sparks


def same_rows(ours, sparks):
    """In any order."""
    left = list(sparks)
    for row in ours:
        if (match := next((index for index, other in enumerate(left) if _is_same(row, other)), None)) is None:
            return False
        del left[match]
    return not left
