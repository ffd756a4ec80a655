"""Spark's functions, by family. Importing a family defines its functions."""

from airflow_refresh_provider.sql.spark.functions import (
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

FAMILIES = (
    *(aggregates, arrays, conditions, dates, encodings, formats, generators, hashes),
    *(json_paths, json_values, lambdas, maps, numbers, regexes, strings),
)

__all__ = ["AGGREGATES", "GENERATORS", "Aggregate", "Lambda", "call", "generate", "names"]
