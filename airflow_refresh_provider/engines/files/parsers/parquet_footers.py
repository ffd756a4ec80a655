"""Whether Parquet files can be left for Spark to read, as far as their footers show."""

from __future__ import annotations

import json
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from airflow_refresh_provider.engines.duckdb.duck import Duck, parquet_scan
from airflow_refresh_provider.engines.files.listing import FileSet
from airflow_refresh_provider.engines.folders import FileInfo
from airflow_refresh_provider.sql.fields import Field
from airflow_refresh_provider.sql.spark.types import MOST_DIGITS, VOID, Type, from_duckdb


class Footers(NamedTuple):
    fields: list[Field]
    """The columns of each distinct schema in turn, so a name may come several times."""
    rows: int


def plain_footers(duck: Duck, files: FileSet, entries: list[FileInfo]) -> Footers | None:
    """Return the files' columns and number of rows, or None unless DuckDB and Spark would read the same values."""
    layouts: dict[pa.Schema, pq.FileMetaData] = {}
    rows = 0
    for entry in entries:
        duck.cancellation.check()
        try:
            with files.folder.open(entry.path) as file:
                footer = pq.read_metadata(file)
        except (OSError, pa.ArrowException):  # Reading its rows will name the file.
            return None
        columns = map(footer.row_group(0).column, range(footer.num_columns)) if footer.num_row_groups else ()
        if any(column.compression == "BROTLI" for column in columns):  # Spark lacks it.
            return None
        layouts.setdefault(footer.schema.to_arrow_schema().remove_metadata(), footer)
        rows += footer.num_rows
    fields = []
    for layout, footer in layouts.items():
        if not (_has_distinct_names(pa.struct(layout)) and all(map(_is_plain, footer.schema))):
            return None
        footer.write_metadata_file(copy := str(duck.scratch / f"{duck.new_name()}.parquet"))
        fields += parquet_fields(duck, copy, layout)
    return Footers(fields, rows)


def parquet_fields(duck: Duck, path: str, layout: pa.Schema) -> list[Field]:
    """Return a file's columns in DuckDB's types. DuckDB 1 takes a column of the type NULL for one of integers."""
    fields = duck.fields(f"FROM {parquet_scan([path])}")
    for place, (field, stored) in enumerate(zip(fields, layout.types, strict=True)):
        if (type_ := _with_nulls(from_duckdb(field.type), stored)) != from_duckdb(field.type):
            fields[place] = Field(field.name, type_.sql)
    return fields


def _with_nulls(type_: Type, stored: pa.DataType) -> Type:
    if pa.types.is_null(stored):
        return VOID if type_ == VOID else Type('"NULL"')  # As DuckDB 2 spells it.
    parts = [stored.field(index).type for index in range(stored.num_fields)]
    parts = [stored.key_type, stored.item_type] if pa.types.is_map(stored) else parts
    return (
        type_._replace(parts=tuple(map(_with_nulls, type_.parts, parts))) if len(parts) == len(type_.parts) else type_
    )


def _is_plain(column: pq.ColumnSchema) -> bool:
    logical = json.loads(column.logical_type.to_json())
    match column.logical_type.type:
        case "NONE":
            return bool(column.physical_type != "FIXED_LEN_BYTE_ARRAY")
        case "INT":
            return bool(logical["isSigned"])
        case "TIMESTAMP":
            return bool(logical["timeUnit"] != "nanoseconds")
        case "DECIMAL":
            return bool(column.precision <= MOST_DIGITS)
        case kind:
            return kind in ("STRING", "DATE")


def _has_distinct_names(type_: pa.DataType) -> bool:
    """Whether no field's name is empty or differs from another only in case. DuckDB would rename such a field."""
    fields = [type_.field(index) for index in range(type_.num_fields)]
    is_distinct = len({field.name.lower() for field in fields} - {""}) == len(fields)
    return is_distinct and all(_has_distinct_names(field.type) for field in fields)
