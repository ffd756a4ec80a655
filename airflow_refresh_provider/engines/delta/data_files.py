"""Writing a large result's Parquet files with DuckDB. deltalake's own writer would hold gigabytes of wide rows."""

from __future__ import annotations

import json
import time
import uuid
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO
from urllib.parse import unquote

import pyarrow as pa
from deltalake import write_deltalake
from deltalake.transaction import AddAction

from airflow_refresh_provider.engines.duckdb.duck import Duck, literal
from airflow_refresh_provider.engines.folders import Folder
from airflow_refresh_provider.model.pipeline import Pipeline

_MOST_FILE_BYTES, _LEAST_FILE_BYTES = 64 * 2**20, 3 * 2**20
_LARGE_BYTES = 32 * 2**20
_GROUP_BYTES = 24 * 2**20
_SAMPLED_ROWS = 1000
_COLUMNS_WITH_STATISTICS = 32


def file_bytes(pipeline: Pipeline, total_rows: int) -> int:
    """A view's files are small, since deleting one row means writing its file again, but there are only some hundreds."""
    return (
        _MOST_FILE_BYTES
        if pipeline.kind == "streaming_table" and not pipeline.cdc
        else min(max(total_rows // 8, _LEAST_FILE_BYTES), _MOST_FILE_BYTES)
    )


def is_large(duck: Duck, sql: str, rows: int) -> bool:
    """By an estimate from its first rows."""
    if rows < _SAMPLED_ROWS:
        return False
    return bool(duck.arrow(f"FROM ({sql}) LIMIT {_SAMPLED_ROWS}").nbytes * rows / _SAMPLED_ROWS > _LARGE_BYTES)


def write_files(duck: Duck, sql: str, folder: Folder, size: int) -> Iterator[AddAction]:
    """They are no part of the table until a commit names them."""
    scratch, sizes = (
        duck.scratch / duck.new_name(),
        f"ROW_GROUP_SIZE_BYTES {_GROUP_BYTES}, FILE_SIZE_BYTES {size}",
    )
    duck.fetch(f"COPY ({sql}) TO {literal(str(scratch))} (FORMAT parquet, {sizes})")
    for file in sorted(scratch.iterdir()):
        duck.cancellation.check()
        folder.write(name := f"part-{uuid.uuid4()}.snappy.parquet", file.read_bytes())
        yield AddAction(name, file.stat().st_size, {}, int(time.time() * 1000), True, statistics(file))
        file.unlink()


def write_partitions(
    rows: pa.RecordBatchReader, columns: list[str], scratch: Path, folder: Folder, size: int
) -> Iterator[AddAction]:
    """By way of a Delta table in the scratch folder, since deltalake knows how to spell each partition."""
    write_deltalake(scratch, rows, partition_by=columns, target_file_size=size)
    for line in (scratch / "_delta_log" / f"{0:020}.json").read_text().splitlines():
        if add := json.loads(line).get("add"):
            folder.write(path := unquote(add["path"]), (scratch / path).read_bytes())
            yield AddAction(path, add["size"], add["partitionValues"], add["modificationTime"], True, add["stats"])


def statistics(file: Path | IO[bytes]) -> str:
    """Bounds are given only for whole numbers, dates and times, which JSON holds exactly."""
    import pyarrow.parquet as pq  # Slow to import, and most refreshes are small.

    footer = pq.read_metadata(file)
    groups = [footer.row_group(index) for index in range(footer.num_row_groups)]
    nulls, lows, highs = {}, {}, {}
    for index in range(min(footer.num_columns, _COLUMNS_WITH_STATISTICS)):
        column, parts = footer.schema.column(index), [group.column(index).statistics for group in groups]
        if column.path != column.name or any(part is None for part in parts):
            continue
        nulls[column.name] = sum(part.null_count for part in parts)
        if column.logical_type.type in ("INT", "DATE", "TIMESTAMP") and all(part.has_min_max for part in parts):
            with suppress(OverflowError, ValueError):  # A year that Python lacks.
                lows[column.name], highs[column.name] = min(it.min for it in parts), max(it.max for it in parts)
    found = {"numRecords": footer.num_rows, "minValues": lows, "maxValues": highs, "nullCount": nulls}
    return json.dumps(found, default=lambda moment: moment.isoformat().replace("+00:00", "Z"))
