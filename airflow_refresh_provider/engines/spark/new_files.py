"""Having Spark write rows, and moving its files to their places in a Delta table."""

from __future__ import annotations

import json
import os
import time
import uuid
from urllib.parse import quote, unquote

from deltalake.transaction import AddAction

from airflow_refresh_provider.engines.delta.data_files import statistics
from airflow_refresh_provider.engines.delta.target_patch import NULL_PARTITION
from airflow_refresh_provider.engines.folders import Folder
from airflow_refresh_provider.engines.spark.compute import SparkCompute, name
from airflow_refresh_provider.errors import OutOfStep


def write_in_partitions(compute: SparkCompute, sql: str, partitions: list[str]) -> list[str]:
    texts = {f"refresh_partition_{place}": f"CAST({name(it)} AS STRING)" for place, it in enumerate(partitions)}
    outputs = [
        *(name(it.name) for it in compute.describe(sql) if it.name not in partitions),
        *(f"{it} AS {key}" for key, it in texts.items()),
    ]
    return compute.write(f"SELECT {', '.join(outputs)} FROM ({sql}) AS _rows", list(texts))


def moved_in(folder: Folder, files: list[str], partitions: list[str], expected_rows: int) -> list[AddAction]:
    added = [action for file in files if (action := _moved_in(folder, file, partitions))]
    if (found := sum(map(_rows_of, added))) != expected_rows:
        raise OutOfStep(f"Spark's files have {found:,} rows where {expected_rows:,} were expected")
    return added


def _moved_in(folder: Folder, file: str, partitions: list[str]) -> AddAction | None:
    """None for a file with no rows."""
    texts = (unquote(it.partition("=")[2]) for it in file.split("/") if "=" in it)
    values = {
        column: None if text in ("", NULL_PARTITION) else text for column, text in zip(partitions, texts, strict=True)
    }
    folders = (
        f"{quote(column, safe='')}={quote(value or NULL_PARTITION, safe='')}/" for column, value in values.items()
    )
    with folder.open(file) as opened:
        found, size = statistics(opened), opened.seek(0, os.SEEK_END)
    action = AddAction(
        f"{''.join(folders)}part-{uuid.uuid4()}.parquet", size, values, int(time.time() * 1000), True, found
    )
    if not _rows_of(action):
        return None
    folder.move(file, action.path)
    return action


def _rows_of(action: AddAction) -> int:
    return int(json.loads(action.stats)["numRecords"])
