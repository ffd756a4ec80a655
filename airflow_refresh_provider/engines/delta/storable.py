"""The types and partitions that a Delta table can have."""

from __future__ import annotations

import re

from airflow_refresh_provider.errors import InvalidValue, QueryError, did_you_mean
from airflow_refresh_provider.model.pipeline import Pipeline
from airflow_refresh_provider.sql.fields import Field

_STORED_AS = {
    "HUGEINT": "BIGINT",
    "UHUGEINT": "DECIMAL(38,0)",
    "UBIGINT": "DECIMAL(20,0)",
    "UINTEGER": "BIGINT",
    "USMALLINT": "INTEGER",
    "UTINYINT": "SMALLINT",
    "TIMESTAMP_S": "TIMESTAMP",
    "TIMESTAMP_MS": "TIMESTAMP",
    "TIMESTAMP_NS": "TIMESTAMP",
    "UUID": "VARCHAR",
    "JSON": "VARCHAR",
    '"NULL"': "VARCHAR",
}
_TYPE_WORD = r'(?<![\w"])({})(?=$|[\[,)])'


def stored_type(field: Field) -> str:
    if unfit := re.search(_TYPE_WORD.format("INTERVAL|TIME|TIME WITH TIME ZONE|BIT|VARIANT"), field.type):
        raise QueryError(
            f"Delta has no {unfit[1]} type for the column '{field.name}'. Cast it to a string or a number."
        )
    type_ = re.sub(_TYPE_WORD.format("|".join(_STORED_AS)), lambda found: _STORED_AS[found[1]], field.type)
    return "VARCHAR" if type_.startswith("ENUM") else type_


def partition_columns(pipeline: Pipeline, fields: list[Field]) -> list[str]:
    names = {field.name.lower(): field.name for field in fields}
    for column in pipeline.partitioned_by:
        if column.lower() not in names:
            raise InvalidValue(
                f"PARTITIONED BY names '{column}', which the query doesn't give.{did_you_mean(column, names)}"
            )
    for field in fields:
        is_partition = field.name.lower() in map(str.lower, pipeline.partitioned_by)
        if is_partition and re.search(r"^BLOB|\]$|^(STRUCT|MAP)", field.type):
            raise InvalidValue(f"Delta can't partition by '{field.name}', which is {field.type}. Cast it to a string.")
    if names.keys() == {column.lower() for column in pipeline.partitioned_by}:
        raise InvalidValue("PARTITIONED BY names every column, and Delta needs one for its files. Leave one out.")
    return [names[column.lower()] for column in pipeline.partitioned_by]


def check_storable(pipeline: Pipeline, fields: list[Field]) -> None:
    for field in fields:
        stored_type(field)
    partition_columns(pipeline, fields)
