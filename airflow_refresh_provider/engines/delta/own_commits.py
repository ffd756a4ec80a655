"""The two commits that deltalake can't make without harm, which are written to the log directly."""

from __future__ import annotations

import json
import uuid
from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import quote, unquote

import pyarrow as pa
from deltalake import DeltaTable, Schema, Transaction
from deltalake.transaction import AddAction

from airflow_refresh_provider.engines.delta.data_files import DataFile, now_in_milliseconds
from airflow_refresh_provider.engines.delta.log import DeltaLog
from airflow_refresh_provider.errors import Conflict, QueryError

_Json = dict[str, Any]
_UNESCAPED = "/=+,()!$&':;@"
"""Beside letters, digits and ``_.-~``, what deltalake leaves as it is in a path."""
_FEATURES_THAT_ALLOW_COPIES = {
    *("appendOnly", "invariants", "checkConstraints", "changeDataFeed", "generatedColumns"),
    *("timestampNtz", "deletionVectors", "variantType", "v2Checkpoint", "vacuumProtocolCheck"),
}


def as_deltalake_logs(path: str) -> str:
    """Return a file's path in the table's folder, as deltalake spells it in the log."""
    return quote(path, safe=_UNESCAPED)


def respell_paths(table: DeltaTable, log: DeltaLog) -> None:
    """Replace each file that deltalake couldn't remove by a copy that it can. No row changes.

    Spark logs ``city=Zürich/1.parquet``, and deltalake would log its removal as ``city=Z%C3%BCrich/1.parquet``. Readers
    compare the spellings, so the file would stay beside the one that replaces it.
    """
    listed = pa.table(table.get_add_actions())
    odd = [place for place, path in enumerate(listed["path"].to_pylist()) if path != as_deltalake_logs(unquote(path))]
    if not odd:
        return
    if unknown := set(table.protocol().writer_features or ()) - _FEATURES_THAT_ALLOW_COPIES:
        raise QueryError(
            f"{log.name} uses Delta features that can't be written here: {', '.join(sorted(unknown))}. Drop them from the table."
        )
    actions = []
    for file in map(DataFile.listed, listed.take(odd).to_pylist()):
        folder, slash, _ = (path := unquote(file.path)).rpartition("/")
        log.folder.copy(path, copy := f"{folder}{slash}part-{uuid.uuid4()}.parquet")
        removal = file.removal(changes_data=False)
        addition = {
            key: value for key, value in removal.items() if key not in ("deletionTimestamp", "extendedFileMetadata")
        }
        addition |= {"path": as_deltalake_logs(copy), "modificationTime": now_in_milliseconds()}
        if file.rows is not None:
            addition["stats"] = json.dumps({"numRecords": file.rows})
        actions += [{"remove": removal}, {"add": addition}]
    _commit(table, log, {"operation": "OPTIMIZE"}, actions)


def repartition(
    table: DeltaTable,
    log: DeltaLog,
    files: Sequence[AddAction],
    schema: pa.Schema,
    partition_by: list[str],
    transactions: Sequence[Transaction],
    marks: Mapping[str, str],
) -> None:
    """Overwrite a plain table with files in other partitions. deltalake would make it anew, with no name or properties."""
    stored = table.metadata()
    if stored.configuration.get("delta.appendOnly", "").lower() == "true":
        raise QueryError(
            f"Can't replace the rows of {log.name}, since it has 'delta.appendOnly'. Remove that property."
        )
    metadata = {
        "id": stored.id,
        "name": stored.name,
        "description": stored.description,
        "format": {"provider": "parquet", "options": {}},
        "schemaString": Schema.from_arrow(schema).to_json(),
        "partitionColumns": partition_by,
        "configuration": stored.configuration,
        "createdTime": stored.created_time,
    }
    additions = (
        {
            "path": as_deltalake_logs(file.path),
            "partitionValues": dict(file.partition_values),
            "size": file.size,
            "modificationTime": file.modification_time,
            "dataChange": True,
            "stats": file.stats,
        }
        for file in files
    )
    old_files = map(DataFile.listed, pa.table(table.get_add_actions()).to_pylist())
    actions = [
        {"metaData": metadata},
        *({"txn": {"appId": it.app_id, "version": it.version}} for it in transactions),
        *({"remove": file.removal(changes_data=True)} for file in old_files),
        *({"add": addition} for addition in additions),
    ]
    _commit(table, log, {"operation": "WRITE", "operationParameters": {"mode": "Overwrite"}, **marks}, actions)


def _commit(table: DeltaTable, log: DeltaLog, info: _Json, actions: list[_Json]) -> None:
    """Commit the version after the one that ``table`` has, which it then moves to."""
    version = table.version() + 1
    lines = map(json.dumps, [{"commitInfo": {"timestamp": now_in_milliseconds(), **info}}, *actions])
    lost_race = Conflict(f"Another writer committed to {log.name} first.")
    if log.has_reached(version):
        raise lost_race
    try:
        log.folder.create(f"_delta_log/{version:020}.json", "\n".join(lines).encode())
    except FileExistsError:
        raise lost_race from None
    table.load_as_version(version)
