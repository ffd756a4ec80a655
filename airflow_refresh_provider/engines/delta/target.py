"""A target in the lakehouse, and the checkpoint that is committed with its rows.

Commit metadata vanishes with log cleanup, and an overwrite ignores table properties. So a checkpoint is an
immutable file, ``_refresh/<id>.json``, and the commit names that id as its app transaction.
"""

from __future__ import annotations

import json
import random
import re
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import msgspec
import pyarrow as pa
from deltalake import CommitProperties, DeltaTable, PostCommitHookProperties, Schema, Transaction, write_deltalake
from deltalake.exceptions import DeltaError
from deltalake.transaction import AddAction, RemoveAction, create_table_with_add_actions

from airflow_refresh_provider.engines.delta import own_commits
from airflow_refresh_provider.engines.delta.data_files import file_bytes, write_files, write_partitions
from airflow_refresh_provider.engines.delta.declared import Declared, comment_to_keep, with_attachments
from airflow_refresh_provider.engines.delta.log import SIDE_FOLDER, Commit, DeltaLog
from airflow_refresh_provider.engines.delta.snapshot import Snapshot, storage_options
from airflow_refresh_provider.engines.duckdb.duck import Duck
from airflow_refresh_provider.engines.environment import Environment
from airflow_refresh_provider.engines.protocols import Target
from airflow_refresh_provider.errors import Conflict, QueryError, RefreshError, SourceMissing
from airflow_refresh_provider.model.pipeline import Pipeline
from airflow_refresh_provider.model.source import Catalog, Source
from airflow_refresh_provider.stored import Stored

APP_ID = "airflow-refresh"
NO_HOOKS = PostCommitHookProperties(create_checkpoint=False, cleanup_expired_logs=False)
_PLAIN_FEATURES = {"timestampNtz", "invariants", "appendOnly"}
_RULES = re.compile(r"delta\.(constraints\.|appendOnly)")


class NewRows(NamedTuple):
    sql: str
    """Empty for none, in the columns that the table has."""
    mode: Literal["append", "overwrite"]
    partition_by: list[str]
    is_large: bool = False
    removed: Sequence[RemoveAction] = ()
    """Files that an append takes the place of."""
    written: Sequence[AddAction] | None = None
    """The rows' files, if they lie in the table's folder already. ``sql`` then gives only their columns."""


class Record(Stored):
    version: int
    """Of the commit that names this record."""
    rows: int
    checkpoint: dict[str, Any]
    attachments: dict[str, str] = {}
    """Files beside it, by purpose: partial aggregates, and the lists of ingested files."""
    catalogs: list[Catalog] = []
    """The foreign ones that may keep changes for it."""
    declared: Declared | None = None
    """None in a record of format 1 or 2."""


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
        self.catalogs = self.record.catalogs if self.record else []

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
        if commits and any(commit.alters for commit in commits) and self._has_columns_as_left():
            commits = [commit._replace(alters=False) for commit in commits]  # Such as a comment, or NOT NULL.
        edited = (
            self.snapshot.row_count() != self.record.rows if commits is None else any(c.changes_data for c in commits)
        )
        target = Target(True, True, json.dumps(self.record.checkpoint), edited)
        if edited and commits and all(map(_is_correction, commits)):
            return target._replace(corrected_rows=self.count_rows)
        return target

    def _has_columns_as_left(self) -> bool:
        if self.snapshot is None or self.record is None:
            return False
        return self.snapshot.columns_at(self.record.version) == self.snapshot.columns_at(self.snapshot.table.version())

    def users_columns(self) -> list[str]:
        """Those that someone has added since the last refresh. A restore only brings back our own."""
        if self.snapshot is None or self.record is None:
            return []
        commits = self.log.commits(self.record.version, self.snapshot.table.version()) or []
        is_altered = any(it.alters for it in commits) and not any(it.operation == "RESTORE" for it in commits)
        as_left = self.snapshot.columns_at(self.record.version) if is_altered else None
        return [column for column in self.snapshot.schema.names if column not in as_left[0]] if as_left else []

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
        self.declared_before = self._declared_before()

    def _declared_before(self) -> Declared:
        if self.record and self.record.declared:
            return self.record.declared
        # Earlier releases gave a target its definition's partitions at each refresh.
        is_as_left = self.snapshot and self.record and not self.describe().edited
        return Declared(partitioned_by=self._stored_partitions if is_as_left else [])

    @property
    def _stored_partitions(self) -> list[str]:
        return self.snapshot.metadata.partition_columns if self.snapshot else []

    @property
    def users_partitions(self) -> list[str]:
        """Those that someone else gave the table. They stay, unless the definition names its own."""
        is_users = not self._pipeline.partitioned_by and self._stored_partitions != self.declared_before.partitioned_by
        return self._stored_partitions if is_users else []

    def allow_removals(self) -> None:
        """Before its files are listed for a commit that removes some."""
        if self.snapshot:
            own_commits.respell_paths(self.snapshot.table, self.log)

    def attachment(self, purpose: str) -> bytes | None:
        try:
            return self.log.folder.read(f"{SIDE_FOLDER}/{self.attachments[purpose]}")
        except (KeyError, FileNotFoundError):
            return None

    def side_path(self, purpose: str) -> str:
        """For a file of this refresh."""
        return f"{SIDE_FOLDER}/{self._id}.{purpose}"

    def attach(self, purpose: str, data: bytes) -> None:
        self.log.folder.write(self.name_attachment(purpose), data)

    def name_attachment(self, purpose: str) -> str:
        """Returns the path where it must be by the commit."""
        self.attachments[purpose] = f"{self._id}.{purpose}"
        return self.side_path(purpose)

    def leave_changes(self, data: bytes) -> str:
        """Store the rows that the next commit inserts and deletes, for views downstream. Returns the file's path."""
        self.log.folder.write(path := self.side_path("changes.parquet"), data)
        return path

    def commit(
        self, duck: Duck, rows: NewRows, total_rows: int, checkpoint: str, marks: dict[str, str] | None = None
    ) -> DeltaTable:
        version = self.snapshot.table.version() + 1 if self.snapshot else 0
        declared = Declared.of(self._pipeline, [] if self.users_partitions else rows.partition_by)
        record = Record(version, total_rows, json.loads(checkpoint), self.attachments, self.catalogs, declared)
        self.log.folder.write(f"{SIDE_FOLDER}/{self._id}.json", record.to_json().encode())
        settings = {
            # With no retries, any commit since we read the checkpoint makes this one fail.
            "commit_properties": CommitProperties(
                custom_metadata=marks, max_commit_retries=0, app_transactions=[Transaction(APP_ID, self._id)]
            ),
            "post_commithook_properties": NO_HOOKS,
        }
        size = file_bytes(self._pipeline, total_rows)
        try:
            if (
                rows.removed
                or rows.written is not None
                or (rows.sql and rows.is_large and self._takes_files(rows, self._schema_of(duck, rows)))
            ):
                self._commit_files(duck, rows, size, settings, marks or {})
            else:
                self._write(duck, rows, {**settings, "target_file_size": size})
        except (DeltaError, ValueError, OSError) as error:
            raise self._explain(error, version) from None
        return (
            self.snapshot.table
            if self.snapshot
            else DeltaTable(self.log.folder.location, storage_options=self._options)
        )

    def prepare(self, duck: Duck, rows: NewRows, marks: dict[str, str] | None = None) -> DeltaTarget:
        """Commit a change of columns with the checkpoint that there is, and give the target as it is then."""
        self.commit(duck, rows, self.count_rows(), json.dumps(self.record.checkpoint if self.record else {}), marks)
        after = self.reopened()
        if after.last_id != self._id or after.describe().edited:
            raise self.lost_race()
        return after

    def reopened(self) -> DeltaTarget:
        return DeltaTarget(self._pipeline, self._environment)

    def _write(self, duck: Duck, rows: NewRows, settings: dict[str, Any]) -> None:
        given = (
            duck.batches(rows.sql) if rows.sql or not self.snapshot else self.snapshot.schema.empty_table().to_reader()
        )
        schema = self._with_attachments(given.schema, is_append=rows.mode == "append")

        def batches() -> Iterator[pa.RecordBatch]:
            for batch in given:
                duck.cancellation.check()
                yield batch.cast(schema)
            duck.cancellation.check()

        write: Callable[..., None] = write_deltalake  # Its overloads want the mode as a constant.
        write(
            self.snapshot.table if self.snapshot else self.log.folder.location,
            pa.RecordBatchReader.from_batches(schema, batches()),
            mode=rows.mode if self.snapshot else "error",
            schema_mode=self._schema_mode(rows.mode, schema),
            partition_by=rows.partition_by,
            description=None if self.snapshot else self._pipeline.comment,
            storage_options=self._options,
            **settings,
        )

    def _schema_of(self, duck: Duck, rows: NewRows) -> pa.Schema:
        if rows.removed and self.snapshot:
            return self.snapshot.schema
        return self._with_attachments(duck.arrow(f"FROM ({rows.sql}) LIMIT 0").schema, is_append=rows.mode == "append")

    def _takes_files(self, rows: NewRows, schema: pa.Schema) -> bool:
        """Only deltalake's writer lays out partitions, checks constraints, and adds the features that a type needs."""
        if self.snapshot is None:
            return not rows.partition_by
        is_partitioned = rows.partition_by or self.snapshot.metadata.partition_columns
        return self.is_plain and not (is_partitioned or self.lacks_feature_for(schema))

    def lacks_feature_for(self, schema: pa.Schema) -> bool:
        features = self.snapshot.table.protocol().writer_features or () if self.snapshot else ["timestampNtz"]
        return "timestamp_ntz" in Schema.from_arrow(schema).to_json() and "timestampNtz" not in features

    def lost_race(self) -> Conflict:
        return Conflict(f"Another writer committed to {self._pipeline.name} first.")

    def has_moved_on(self) -> bool:
        """Whether there is a commit that this refresh hasn't read or made."""
        return self.log.identity(self.snapshot.table.version() + 1 if self.snapshot else 0) is not None

    @property
    def is_plain(self) -> bool:
        """Whether nobody has given it constraints or features that a writer must know of."""
        if self.snapshot is None:
            return True
        protocol, stored = self.snapshot.table.protocol(), self.snapshot.table.schema().to_json()
        has_plain_features = protocol.min_writer_version == 7 and set(protocol.writer_features or ()) <= _PLAIN_FEATURES
        has_rules = '"nullable":false' in stored or "delta.invariants" in stored
        return (protocol.min_writer_version <= 2 or has_plain_features) and not has_rules

    def _commit_files(
        self, duck: Duck, rows: NewRows, size: int, settings: dict[str, Any], marks: dict[str, str]
    ) -> None:
        schema, folder = self._schema_of(duck, rows), self.log.folder
        if rows.written is not None:
            files = list(rows.written)
        elif rows.partition_by:
            files = list(
                write_partitions(
                    duck.batches(rows.sql), rows.partition_by, duck.scratch / duck.new_name(), folder, size
                )
            )
        else:
            files = list(write_files(duck, rows.sql, folder, size))
        if self.snapshot is None:
            if self.has_moved_on():  # This way of committing can't be pinned to a version.
                raise self.lost_race()
            settings = {**settings, "description": self._pipeline.comment, "storage_options": self._options}
            create_table_with_add_actions(
                folder.location, Schema.from_arrow(schema), files, partition_by=rows.partition_by or None, **settings
            )
        elif self._stored_partitions != rows.partition_by:  # A write transaction would keep the old partition columns.
            own_commits.repartition(
                self.snapshot.table, self.log, files, schema, rows.partition_by, (APP_ID, self._id), marks
            )
        else:
            self.snapshot.table.create_write_transaction(
                [*files, *rows.removed], rows.mode, schema, rows.partition_by, **settings
            )
            self.snapshot.table.update_incremental()

    def _schema_mode(self, mode: str, schema: pa.Schema) -> str | None:
        if self.snapshot is None:
            return None
        if mode == "overwrite":
            return "overwrite"
        return "merge" if schema.names != self.snapshot.schema.names else None

    def _explain(self, error: Exception, version: int) -> RefreshError:
        if self.log.identity(version) is not None:
            return self.lost_race()
        properties = self.snapshot.metadata.configuration if self.snapshot else {}
        rules = [f"'{key}' = '{value}'" for key, value in sorted(properties.items()) if _RULES.match(key)]
        remedy = f" If that is due to {' or '.join(rules)}, change the query or remove the property." if rules else ""
        return QueryError(f"Can't write {self._pipeline.name} at {self.log.location}: {error}{remedy}")

    def _with_attachments(self, schema: pa.Schema, *, is_append: bool) -> pa.Schema:
        """The new rows' columns with their comments, and with all else that the stored ones of their names have."""
        stored = {field.name.lower(): field for field in self.snapshot.schema} if self.snapshot else {}
        fields = []
        for field in schema:
            field = with_attachments(field, stored.get(field.name.lower(), field))
            metadata = {key.decode(): value.decode() for key, value in (field.metadata or {}).items()}
            comment = self.column_comment(field.name, metadata.get("comment"))
            # An append can't change a comment, which upkeep does afterwards.
            if comment != metadata.get("comment", "") and not (is_append and field.name.lower() in stored):
                field = field.with_metadata({**metadata, "comment": comment})
            fields.append(field)
        return pa.schema(fields)

    def column_comment(self, column: str, stored: str | None) -> str:
        """The comment that a column should have."""
        declared = next((it.comment for it in self._pipeline.columns if it.name == column), None)
        return comment_to_keep(stored, self.declared_before.column_comments.get(column), declared)

    def has_layout(self, partition_by: list[str]) -> bool:
        return self.snapshot is not None and self._stored_partitions == partition_by
