"""Parquet files as rows. They carry their types, so only declared ones need checking."""

from __future__ import annotations

import shutil
from collections.abc import Mapping

import pyarrow as pa

from airflow_refresh_provider.engines.files.listing import FileSet
from airflow_refresh_provider.engines.folders import FileInfo, on_disk
from airflow_refresh_provider.engines.lakehouse.duck import Duck, literal, name, parquet_scan
from airflow_refresh_provider.engines.lakehouse.ingest.batches import RESCUE_REMEDY, BadFile
from airflow_refresh_provider.engines.lakehouse.ingest.text_rows import RESCUED
from airflow_refresh_provider.errors import QueryError
from airflow_refresh_provider.sql.fields import Field
from airflow_refresh_provider.sql.spark.types import Type

_PATH = "_refresh_path"


def parquet_rows(
    duck: Duck,
    files: FileSet,
    entries: list[FileInfo],
    about: pa.Table,
    types: dict[str, str],
    declared: Mapping[str, Type],
) -> str:
    """A view like that of ``TextRows.load``. ``types`` gains what the files bring, unless there is a schema."""
    paths = [_local_copy(duck, files, entry) for entry in entries]
    scan = parquet_scan(paths, f"filename = '{_PATH}'")
    given = {field.name.lower(): field for field in _fields(duck, files, entries, paths)}
    spellings = {column.lower(): column for column in types}
    if files.options.schema is None:
        types |= {spellings.get(key, it.name): it.type for key, it in given.items() if key not in declared}
    numbers = duck.register(
        about.append_column("copy", pa.array(paths)).append_column("number", pa.arange(0, len(paths)))
    )
    source = f"{scan} AS data JOIN {numbers} AS files ON files.copy = data.{_PATH}"
    outputs, misfits = [], {}
    for index, (column, type_) in enumerate(types.items()):
        field = given.pop(column.lower(), None)
        value = f"data.{name(field.name)}" if field else "NULL"
        if field and column.lower() in declared:
            damaged = f" OR NOT regexp_full_match(CAST({value} AS VARCHAR), '[+-]?\\d+(\\.0*)?')"
            is_whole = declared[column.lower()].is_integral
            misfits[field] = f"{value} IS NOT NULL AND (TRY_CAST({value} AS {type_}) IS NULL{damaged * is_whole})"
            value = f"CASE WHEN NOT ({misfits[field]}) THEN TRY_CAST({value} AS {type_}) END"
        outputs.append(f"CAST({value} AS {type_}) AS c{index}")
    if files.options.rescued_column:
        misfits |= {field: f"data.{name(field.name)} IS NOT NULL" for field in given.values()}
    else:
        for field, unfit in misfits.items():
            query = f"SELECT files.number, CAST(data.{name(field.name)} AS VARCHAR) FROM {source} WHERE {unfit} LIMIT 1"
            for index, found in duck.fetch(query):
                type_ = str(declared[field.name.lower()]).upper()
                what = f"has '{found[:80]}' in the column '{field.name}', which is {type_}"
                raise BadFile(entries[index], f"{files.url(entries[index])} {what}. Change that type. {RESCUE_REMEDY}")
        misfits = {}
    pairs = "".join(
        f"{literal(it.name)}, CASE WHEN {unfit} THEN data.{name(it.name)} END, " for it, unfit in misfits.items()
    )
    any_unfit = " OR ".join(f"({unfit})" for unfit in misfits.values()) or "FALSE"
    rescued = f"CASE WHEN {any_unfit} THEN json_merge_patch('{{}}', json_object({pairs}'_file_path', files.url)) END"
    return duck.view(f"SELECT {', '.join(outputs)}, files.*, CAST({rescued} AS VARCHAR) AS {RESCUED} FROM {source}")


def _fields(duck: Duck, files: FileSet, entries: list[FileInfo], paths: list[str]) -> list[Field]:
    try:
        return duck.fields(f"FROM {parquet_scan(paths)}")
    except QueryError as error:
        for entry, path in zip(entries, paths, strict=True):
            if path in str(error):
                raise BadFile(entry, f"Can't read {files.url(entry)}: {error}. Mend or remove the file.") from None
        raise


def _local_copy(duck: Duck, files: FileSet, entry: FileInfo) -> str:
    if files.folder.filesystem is None and on_disk(entry.path) == entry.path:
        return files.url(entry)
    duck.cancellation.check()
    copy = duck.scratch / f"{duck.new_name()}.parquet"
    with files.folder.open(entry.path) as source, open(copy, "wb") as sink:
        shutil.copyfileobj(source, sink)
    return str(copy)
