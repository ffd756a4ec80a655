"""Spark's functions, by family. Importing a family defines its functions."""

from airflow_refresh_provider.sql.spark.functions import (  # noqa: F401
    aggregates,
    arrays,
    conditions,
    dates,
    encodings,
    formats,
    generators,
    hashes,
    json_paths,
    json_values,
    lambdas,
    maps,
    numbers,
    regexes,
    strings,
)
from airflow_refresh_provider.sql.spark.functions.registry import (
    AGGREGATES,
    GENERATORS,
    Aggregate,
    Lambda,
    call,
    generate,
    names,
)

__all__ = ["AGGREGATES", "GENERATORS", "Aggregate", "Lambda", "call", "generate", "names"]
