"""A target in the lakehouse, and the checkpoint that is committed with its rows.

Commit metadata vanishes with log cleanup, and an overwrite ignores table properties. So a checkpoint is an
immutable file, ``_refresh/<id>.json``, and the commit names that id as its app transaction.
"""

from __future__ import annotations

import json
import random
import time
from collections.abc import Callable, Iterator
from typing import Any, Literal

import msgspec
import pyarrow as pa
from deltalake import CommitProperties, DeltaTable, PostCommitHookProperties, Transaction, write_deltalake
from deltalake.exceptions import DeltaError

from airflow_refresh_provider.engines.cancellation import Cancellation
from airflow_refresh_provider.engines.environment import Environment
from airflow_refresh_provider.engines.lakehouse.log import SIDE_FOLDER, WIDENED, Commit, DeltaLog
from airflow_refresh_provider.engines.lakehouse.snapshot import Snapshot, storage_options
from airflow_refresh_provider.engines.protocols import Target
from airflow_refresh_provider.errors import Conflict, QueryError, RefreshError, SourceMissing
from airflow_refresh_provider.model.pipeline import Pipeline
from airflow_refresh_provider.model.source import Source
from airflow_refresh_provider.stored import Stored

APP_ID = "airflow-refresh"
_FILE_BYTES = 64 * 1024 * 1024


class Record(Stored):
    version: int
    """Of the commit that names this record."""
    rows: int
    checkpoint: dict[str, Any]
    attachments: dict[str, str] = {}
    """Files beside it, by purpose: partial aggregates, and the lists of ingested files."""


class StoredTarget:
    """A target as it stands."""

    def __init__(self, target: Source, environment: Environment) -> None:
        self.log = DeltaLog(target, environment)
        try:
            self.snapshot: Snapshot | None = Snapshot(target, environment)
        except SourceMissing:
            self.snapshot = None
        self.last_id = self.snapshot.table.transaction_version(APP_ID) if self.snapshot else None
        self.record = self._read_record()

    def _read_record(self) -> Record | None:
        if self.last_id is None:
            return None
        try:
            return Record.from_json(self.log.folder.read(f"{SIDE_FOLDER}/{self.last_id}.json"))
        except (FileNotFoundError, msgspec.DecodeError):
            return None

    def describe(self) -> Target:
        if self.snapshot is None:
            names = self.log.folder.names()
            # A first load that was killed leaves our folder; other files are somebody's data.
            return Target(exists=bool(names) and SIDE_FOLDER not in names)
        if self.record is None:
            return Target(True, ours=self.last_id is not None, edited=True)
        commits = self.log.commits(self.record.version, self.snapshot.table.version())
        edited = (
            self.snapshot.row_count() != self.record.rows if commits is None else any(c.changes_data for c in commits)
        )
        target = Target(True, True, json.dumps(self.record.checkpoint), edited)
        if edited and commits and all(map(_is_correction, commits)):
            return target._replace(corrected_rows=self.count_rows)
        return target

    def count_rows(self) -> int:
        counted = self.snapshot.row_count() if self.snapshot else 0
        return (self.record.rows if self.record else 0) if counted is None else counted


def _is_correction(commit: Commit) -> bool:
    """A restore or an overwrite may take out rows that nobody meant to lose."""
    if commit.operation == "RESTORE" or commit.alters:
        return False
    return not commit.removes_rows or commit.operation in ("DELETE", "UPDATE", "MERGE")


class DeltaTarget(StoredTarget):
    """A target that a refresh is about to write."""

    def __init__(self, pipeline: Pipeline, environment: Environment) -> None:
        super().__init__(pipeline.target, environment)
        self._pipeline, self._environment = pipeline, environment
        self._options = storage_options(self.log, environment)
        self.attachments = dict(self.record.attachments) if self.record else {}
        # Ids rise, as the protocol expects, and tell upkeep a file's age. Racing writers draw different ones.
        self._id = max(time.time_ns(), self.last_id or 0) + random.randrange(1, 1_000_000)

    def attachment(self, purpose: str) -> bytes | None:
        try:
            return self.log.folder.read(f"{SIDE_FOLDER}/{self.attachments[purpose]}")
        except (KeyError, FileNotFoundError):
            return None

    def attach(self, purpose: str, data: bytes) -> None:
        self.attachments[purpose] = f"{self._id}.{purpose}"
        self.log.folder.write(f"{SIDE_FOLDER}/{self.attachments[purpose]}", data)

    def commit(
        self,
        rows: pa.RecordBatchReader,
        mode: Literal["append", "overwrite"],
        total_rows: int,
        checkpoint: str,
        partition_by: list[str],
        cancellation: Cancellation,
        marks: dict[str, str] | None = None,
    ) -> DeltaTable:
        table = self.snapshot.table if self.snapshot else None
        version = table.version() + 1 if table else 0
        record = Record(version, total_rows, json.loads(checkpoint), self.attachments)
        self.log.folder.write(f"{SIDE_FOLDER}/{self._id}.json", record.to_json().encode())

        def batches() -> Iterator[pa.RecordBatch]:
            for batch in rows:
                cancellation.check()
                yield batch
            cancellation.check()

        schema = self._with_comments(rows.schema, keeps_stored=mode == "append")
        write: Callable[..., None] = write_deltalake  # Its overloads want the mode as a constant.
        try:
            write(
                table or self.log.folder.location,
                pa.RecordBatchReader.from_batches(schema, (batch.cast(schema) for batch in batches())),
                mode=mode if table else "error",
                schema_mode=self._schema_mode(mode, schema),
                partition_by=partition_by,
                description=self._pipeline.comment,
                storage_options=self._options,
                target_file_size=_FILE_BYTES,
                # With no retries, any commit since we read the checkpoint makes this one fail.
                commit_properties=CommitProperties(
                    app_transactions=[Transaction(APP_ID, self._id)], max_commit_retries=0, custom_metadata=marks
                ),
                post_commithook_properties=PostCommitHookProperties(
                    create_checkpoint=False, cleanup_expired_logs=False
                ),
            )
        except (DeltaError, ValueError, OSError) as error:
            raise self._explain(error, version) from None
        return table or DeltaTable(self.log.folder.location, storage_options=self._options)

    def rewrite(self, rows: pa.RecordBatchReader, cancellation: Cancellation) -> DeltaTarget:
        """Commit the same rows in wider types, and give the target as it is then."""
        if self.snapshot and self.record:
            checkpoint, partitions = json.dumps(self.record.checkpoint), self.snapshot.metadata.partition_columns
            self.commit(rows, "overwrite", self.count_rows(), checkpoint, partitions, cancellation, {WIDENED: "true"})
        after = DeltaTarget(self._pipeline, self._environment)
        if after.last_id != self._id or after.describe().edited:
            raise Conflict(f"Another writer committed to {self._pipeline.name} first.")
        return after

    def _schema_mode(self, mode: str, schema: pa.Schema) -> str | None:
        if self.snapshot is None:
            return None
        if mode == "overwrite":
            return "overwrite"
        return "merge" if schema.names != self.snapshot.schema.names else None

    def _explain(self, error: Exception, version: int) -> RefreshError:
        if self.log.identity(version) is not None:
            return Conflict(f"Another writer committed to {self._pipeline.name} first.")
        return QueryError(f"Can't write {self._pipeline.name} at {self.log.location}: {error}")

    def _with_comments(self, schema: pa.Schema, *, keeps_stored: bool) -> pa.Schema:
        """An append can't change a comment, which upkeep does afterwards."""
        comments = {column.name: column.comment for column in self._pipeline.columns}
        if keeps_stored and self.snapshot:
            comments |= {field.name: field.metadata.get("comment") for field in self.snapshot.table.schema().fields}
        return pa.schema(
            field.with_metadata({"comment": comments[field.name]}) if comments.get(field.name) else field
            for field in schema
        )

    def has_layout(self, partition_by: list[str]) -> bool:
        """Whether its partitions and column comments are the definition's."""
        if self.snapshot is None or self.snapshot.metadata.partition_columns != partition_by:
            return False
        stored = {field.name: field.metadata.get("comment") for field in self.snapshot.table.schema().fields}
        declared = {column.name: column.comment for column in self._pipeline.columns}
        return all(comment == declared.get(column) for column, comment in stored.items())
