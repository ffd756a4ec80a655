"""What maintaining a view needs of Spark, and deleting given rows from files that have no key."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence

from airflow_refresh_provider.engines.spark.compute import DIALECT, FILE_NAME, SparkCompute, name
from airflow_refresh_provider.errors import QueryError
from airflow_refresh_provider.incremental.changes import without
from airflow_refresh_provider.incremental.workbench import Workbench
from airflow_refresh_provider.sql.fields import Field
from airflow_refresh_provider.sql.quoting import quote_string

_HAS_SPELLINGS = re.compile(r"\b(FLOAT|DOUBLE|MAP|VARIANT)\b")
WITH_FILE_NAME = {FILE_NAME: "_metadata.file_name"}


class SparkIdioms:
    merges_using_columns = True
    names_expressions = folds_names = False

    def spelling(self, column: str, type_: str) -> str | None:
        if type_ in ("FLOAT", "DOUBLE"):
            return f"CAST({column} AS STRING)"
        # JSON has only milliseconds, and plain text doesn't quote strings.
        both = f"concat(to_json(named_struct('v', {column})), CAST({column} AS STRING))"
        return both if _HAS_SPELLINGS.search(type_) else None

    def spelled(self, column: str, type_: str) -> str:
        return f"first({column})"

    def repeat(self, times: str) -> str:
        return f"explode(array_repeat(1, {times}))"

    def struct(self, fields: Mapping[str, str]) -> str:
        return (
            f"named_struct({', '.join(f'{quote_string(field, DIALECT)}, {value}' for field, value in fields.items())})"
        )


def workbench(compute: SparkCompute) -> Workbench:
    return Workbench(DIALECT, SparkIdioms(), compute.describe, compute.fetch, compute.stage)


def by_place(fields: Sequence[Field], *queries: str) -> tuple[dict[str, str], list[str]]:
    """The types of some columns under plain names, and queries with those."""
    types = {f"c{place}": field.type for place, field in enumerate(fields)}
    return types, [f"SELECT * FROM ({sql}) AS _rows ({', '.join(types)})" for sql in queries]


def rows_without(fields: Sequence[Field], stored: str, unwanted: str) -> str:
    types, sides = by_place(fields, stored, unwanted)
    named = ", ".join(f"{column} AS {name(field.name)}" for column, field in zip(types, fields, strict=True))
    return f"SELECT {named} FROM ({without(SparkIdioms(), types, *sides)}) AS _kept"


def holders(
    compute: SparkCompute, paths: Sequence[str], fields: Sequence[Field], unwanted: str, read: Callable[[], str]
) -> list[str]:
    """Those of the files that have any of a query's rows. ``read`` gives their rows ``WITH_FILE_NAME``."""
    if len(paths) < 2:
        return list(paths)
    try:
        compute.describe(stored := read())
    except QueryError:  # Not every server can tell a row's file, and writing them all again is right too.
        return list(paths)
    same = (
        " <=> ".join(
            SparkIdioms().spelling(column, it.type) or column
            for column in (f"{side}.{name(it.name)}" for side in ("_stored", "_gone"))
        )
        for it in fields
    )
    found = compute.fetch(
        f"SELECT DISTINCT {FILE_NAME} FROM ({stored}) AS _stored LEFT SEMI JOIN ({unwanted}) AS _gone ON {' AND '.join(same)}"
    )
    names = {file for (file,) in found}
    return [path for path in paths if path.rpartition("/")[2] in names]
