"""What a Delta target refuses before anything is written, since it would lose a value or what a user has added."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

from airflow_refresh_provider.engines.delta.computing import WritesDelta
from airflow_refresh_provider.engines.delta.data_files import NULL_PARTITION
from airflow_refresh_provider.engines.delta.declared import tags_in
from airflow_refresh_provider.engines.delta.target import DeltaTarget
from airflow_refresh_provider.errors import InvalidValue, QueryError, Redefined, did_you_mean
from airflow_refresh_provider.sql.fields import Field
from airflow_refresh_provider.sql.quoting import quote_name
from airflow_refresh_provider.sql.spark.types import type_in


def in_duckdb_types(fields: Iterable[Field], dialect: str) -> list[Field]:
    """The rules on types are written once, in DuckDB's spelling."""
    return [field._replace(type=type_in("duckdb", field.type, dialect)) for field in fields]


def partitions_for(target: DeltaTarget, fields: list[Field], dialect: str) -> list[str]:
    """Return the partition columns for rows with these columns."""
    if not (wanted := target.pipeline.partitioned_by or target.users_partitions):
        return []
    try:
        return _partition_columns(wanted, in_duckdb_types(fields, dialect))
    except InvalidValue as error:
        if not target.users_partitions:
            raise
        raise InvalidValue(
            f"Someone has partitioned {target.pipeline.name} by {', '.join(wanted)}, which stays unless the definition "
            f"has a PARTITIONED BY of its own. {error}"
        ) from None


def _partition_columns(wanted: Sequence[str], fields: list[Field]) -> list[str]:
    names = {field.name.lower(): field.name for field in fields}
    for column in wanted:
        if column.lower() not in names:
            raise InvalidValue(
                f"PARTITIONED BY names '{column}', which the query doesn't give.{did_you_mean(column, names)}"
            )
    for field in fields:
        if field.name.lower() in map(str.lower, wanted) and re.search(r"^BLOB|\]$|^(STRUCT|MAP)", field.type):
            raise InvalidValue(f"Delta can't partition by '{field.name}', which is {field.type}. Cast it to a string.")
    if names.keys() == {column.lower() for column in wanted}:
        raise InvalidValue("PARTITIONED BY names every column, and Delta needs one for its files. Leave one out.")
    return [names[column.lower()] for column in wanted]


def check_same_layout(target: DeltaTarget, partitions: list[str]) -> None:
    if partitions != target.stored_partitions:
        raise Redefined(f"PARTITIONED BY of {target.pipeline.name} changed. Run a full refresh to lay it out anew.")


def check_values(target: DeltaTarget, compute: WritesDelta, sql: str, partitions: list[str]) -> None:
    """Refuse new rows with a partition value that would be read back as NULL, or with a NULL that the table forbids."""
    stored = target.current.schema if target.current else ()
    required = {field.name.lower() for field in stored if not field.nullable}
    for field in compute.bench.describe(sql):
        column = quote_name(field.name, dialect=compute.dialect)
        first_where = f"SELECT {column} FROM ({sql}) AS _rows WHERE {column}"
        if field.name in partitions and field.type in ("VARCHAR", "STRING"):
            for (value,) in compute.bench.fetch(f"{first_where} IN ('', '{NULL_PARTITION}') LIMIT 1"):
                raise QueryError(
                    f"The partition column '{field.name}' has {value or 'an empty string'}, which Delta would read back as "
                    f"NULL. Write nullif({field.name}, '{value}'), or another value in its place."
                )
        if field.name.lower() in required and compute.bench.fetch(f"{first_where} IS NULL LIMIT 1"):
            raise QueryError(
                f"The column '{field.name}' of {target.pipeline.name} is NOT NULL, and the query gives it a NULL. Nothing was "
                "changed. Leave such rows out, or drop the NOT NULL from the table."
            )


def check_dropped_columns(target: DeltaTarget, compute: WritesDelta, sql: str, *, is_edited: bool) -> None:
    """An overwrite drops each column that its rows lack. A comment may go with its column, but no tag or value of a user's."""
    if (current := target.current) is None:
        return
    table, kept = target.pipeline.name, {field.name.lower() for field in compute.bench.describe(sql)}
    for field in current.table.schema().fields:
        if field.name.lower() not in kept and (tags := tags_in(field.metadata)):
            raise InvalidValue(
                f"The query doesn't give the column '{field.name}' of {table}, which has the tag '{tags[0]}'. "
                "Nothing was changed. Put the column back in the query, or remove the tag or set it to ''."
            )
    for column in target.users_columns() if is_edited else ():
        has_value = f"{quote_name(column, dialect=compute.dialect)} IS NOT NULL"
        if column.lower() in kept:
            continue
        if compute.bench.fetch(f"SELECT 1 FROM {compute.all_rows(current)} WHERE {has_value} LIMIT 1"):
            raise InvalidValue(
                f"Someone has added the column '{column}' to {table}, and its values would be lost, since "
                "the query doesn't give it. Nothing was changed. Keep them in a table of their own, and set it to NULL."
            )
