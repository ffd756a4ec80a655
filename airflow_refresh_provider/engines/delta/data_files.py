"""Parquet files, as Delta's log lists them and as a compute is asked to read and write them."""

from __future__ import annotations

import json
import os
import re
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import datetime, timezone
from decimal import Decimal
from pathlib import Path
from typing import IO, Any, NamedTuple
from urllib.parse import unquote

import pyarrow as pa
from deltalake.transaction import AddAction, RemoveAction

from airflow_refresh_provider.engines.folders import Folder, is_remote
from airflow_refresh_provider.errors import OutOfStep, QueryError
from airflow_refresh_provider.model.pipeline import Pipeline
from airflow_refresh_provider.sql.fields import Field

NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
_MOST_FILE_BYTES, _LEAST_FILE_BYTES = 64 * 2**20, 3 * 2**20
_LEAST_BYTES_OF_BATCHES = 2**18
"""A batch that is replaced lies in one place, so smaller files spare more of its neighbours."""
_COLUMNS_WITH_STATISTICS = 32


class DataFile(NamedTuple):
    path: str
    """Escaped, as in the log. A shallow clone names another table's files, by their whole paths."""
    size: int = 0
    rows: int | None = None
    partition: Mapping[str, str | None] = {}
    """Its partition's values, as the log spells them. The names of its folders need not tell."""
    deletion_vector: Mapping[str, Any] | None = None

    @classmethod
    def logged(cls, action: Mapping[str, Any]) -> DataFile:
        """Return the file of an ``add``, ``remove`` or ``cdc`` action."""
        partition = _as_logged(action.get("partitionValues"))
        return cls(action["path"], action.get("size") or 0, None, partition, action.get("deletionVector"))

    @classmethod
    def listed(cls, row: Mapping[str, Any]) -> DataFile:
        """Return the file of a row of deltalake's ``get_add_actions``."""
        partition = _as_logged(row.get("partition"))
        return cls(row["path"], row["size_bytes"], row["num_records"], partition, row.get("deletion_vector"))

    def removal(self, *, changes_data: bool) -> dict[str, Any]:
        """Return the ``remove`` action that takes this file out of its table."""
        action = {
            "path": self.path,
            "partitionValues": self.partition,
            "size": self.size,
            "dataChange": changes_data,
            "deletionTimestamp": now_in_milliseconds(),
            "extendedFileMetadata": True,
        }
        if vector := self.deletion_vector:
            action["deletionVector"] = {key: value for key, value in vector.items() if value is not None}
        return action


class ChangedFile(NamedTuple):
    file: DataFile
    version: int
    """One in which the table has the file, with this deletion vector."""
    sign: int
    """1 if the file was added, and -1 if it was removed."""


class ParquetFiles(NamedTuple):
    """Files in one folder, and the columns to read them in, whose types are in the compute's dialect."""

    folder: Folder
    files: Sequence[DataFile]
    fields: list[Field]
    partition_columns: Sequence[str] = ()
    may_lack_columns: bool = False
    """Whether a column that no file has is NULL, as one is that a table gained later."""

    def only(self, files: Iterable[DataFile]) -> ParquetFiles:
        return self._replace(files=list(files))

    def location_of(self, file: DataFile) -> str:
        plain = re.sub(r"^file:(//)?", "", unquote(file.path))
        return plain if _is_absolute(file) else f"{self.folder.location}/{plain}"

    def check_present(self) -> None:
        for file in self.files:
            if not is_remote(location := self.location_of(file)):
                os.stat(location)
            elif not _is_absolute(file) and self.folder.entry(unquote(file.path)) is None:
                raise FileNotFoundError(location)

    def count_rows(self) -> int:
        return sum(rows_in_file(self.folder, unquote(it.path)) if it.rows is None else it.rows for it in self.files)


class FileLayout(NamedTuple):
    """How to lay out a table's new files. A compute may go by their size or by their number."""

    partition_by: list[str]
    file_bytes: int
    file_count: int | None = None


def file_bytes(pipeline: Pipeline, total_rows: int) -> int:
    """A view's files are small, since deleting one row means writing its file again, but there are only some hundreds."""
    if pipeline.kind == "streaming_table" and not (pipeline.has_durable_state or pipeline.replaces):
        return _MOST_FILE_BYTES
    least = _LEAST_BYTES_OF_BATCHES if pipeline.replaces else _LEAST_FILE_BYTES
    return min(max(total_rows // 8, least), _MOST_FILE_BYTES)


def remove_actions(files: Iterable[DataFile], *, changes_data: bool) -> list[RemoveAction]:
    """Return the files' removals in the form that deltalake commits."""
    now = now_in_milliseconds()
    return [RemoveAction(unquote(file.path), changes_data, now, file.size, dict(file.partition)) for file in files]


def rows_added_by(action: AddAction) -> int:
    return int(json.loads(action.stats)["numRecords"])


def check_row_count(written: int, expected: int) -> None:
    """This also catches rows that were to be deleted, and weren't stored as they are computed now."""
    if written != expected:
        raise OutOfStep(f"its new files have {written:,} rows where {expected:,} were expected")


def rows_in_file(folder: Folder, path: str) -> int:
    import pyarrow.parquet as pq  # Slow to import, and most refreshes are small.

    try:
        with folder.open(path) as file:
            return int(pq.read_metadata(file).num_rows)
    except (OSError, pa.ArrowException) as error:
        raise QueryError(f"Can't read {folder.location}/{path}: {error}") from None


def statistics(file: Path | IO[bytes]) -> str:
    """Return a file's statistics for the log, with bounds only for whole numbers, dates and times, which JSON holds exactly."""
    import pyarrow.parquet as pq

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


def now_in_milliseconds() -> int:
    return int(time.time() * 1000)


def _is_absolute(file: DataFile) -> bool:
    return bool(re.match(r"/|\w+:/", file.path))


def _as_logged(partition: Mapping[str, object] | None) -> dict[str, str | None]:
    return {column: _partition_text(value) for column, value in (partition or {}).items()}


def _partition_text(value: object) -> str | None:
    match value:
        case None | "":  # The protocol reads an empty value as NULL.
            return None
        case datetime(tzinfo=None):
            return value.isoformat(" ", "microseconds")
        case datetime():
            return value.astimezone(timezone.utc).isoformat("T", "microseconds").replace("+00:00", "Z")
        case bool():
            return json.dumps(value)
        case Decimal():
            return f"{value:f}"
    return str(value)
