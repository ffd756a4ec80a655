"""Committing the files that Spark has written, with the checkpoint, as one Delta commit."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from deltalake import CommitProperties, DeltaTable, TableFeatures
from deltalake.exceptions import DeltaError
from deltalake.transaction import AddAction, RemoveAction

from airflow_refresh_provider.engines.delta.log import CHANGES
from airflow_refresh_provider.engines.delta.publishing import MERGED_STATE, Publisher
from airflow_refresh_provider.engines.delta.storable import check_storable
from airflow_refresh_provider.engines.delta.table_changes import SIGN
from airflow_refresh_provider.engines.delta.target import NO_HOOKS, NewRows
from airflow_refresh_provider.engines.delta.target_patch import NULL_PARTITION, may_hold, removal
from airflow_refresh_provider.engines.delta.widening import may_widen
from airflow_refresh_provider.engines.protocols import Append, Counts, MakeCheckpoint, Patch, Replace, Target, Write
from airflow_refresh_provider.engines.renamed_states import KindOfStates
from airflow_refresh_provider.engines.spark.compute import DIALECT, FILE_NAME, SparkCompute, name
from airflow_refresh_provider.engines.spark.new_files import moved_in, write_in_partitions
from airflow_refresh_provider.engines.spark.states import SparkStates
from airflow_refresh_provider.engines.spark.tables import TableFiles, as_duckdb_s, as_spark_s, like
from airflow_refresh_provider.engines.spark.workbench import (
    WITH_FILE_NAME,
    SparkIdioms,
    by_place,
    holders,
    rows_without,
)
from airflow_refresh_provider.errors import Conflict, InvalidValue, OutOfStep, QueryError
from airflow_refresh_provider.incremental.changes import netted, signed
from airflow_refresh_provider.incremental.workbench import States
from airflow_refresh_provider.sql.converting import converted, is_changed_by
from airflow_refresh_provider.sql.fields import Field

_ONCE = CommitProperties(max_commit_retries=0)
_STAGED_WHOLE = re.compile(r"SELECT \* FROM (\w+)( WHERE 1 = 1)?")
_UNSTORABLE = re.compile(r"(?:^|[<,:] ?)(INTERVAL|TIME(?=\()|UDT|GEOMETRY|GEOGRAPHY)")


def stored_field(field: Field) -> Field:
    if unfit := _UNSTORABLE.search(field.type):
        raise QueryError(
            f"Delta has no {unfit[1]} type for the column '{field.name}'. Cast it to a string or a number."
        )
    return field._replace(type=re.sub(r"\b(VOID|VARIANT)(?=$|[,>])", "STRING", field.type))


@dataclass
class SparkWriter(Publisher):
    compute: SparkCompute
    states: SparkStates

    @property
    def cache(self) -> States:
        return KindOfStates(self.states, are_durable=False)

    def durable(self, flow: str) -> States:
        return KindOfStates(self.states, are_durable=True)

    def discard_durable(self) -> None:
        """The ``Replace`` that follows does."""

    def stored_columns(self, fields: list[Field]) -> list[Field]:
        self.check_types()
        check_storable(self.pipeline, as_duckdb_s(stored := list(map(stored_field, fields))))
        return stored

    def inspect(self) -> Target:
        if not self.target.is_plain:
            raise InvalidValue(
                f"{self.pipeline.name} has had constraints, a change data feed or another Delta feature that files from Spark "
                "could break. Refresh it without 'refresh.compute', or drop it first."
            )
        return self._found._replace(
            fields=lambda: as_spark_s(self._stored_fields()),
            as_stored=self._storable,
            can_widen=self._can_widen,
        )

    def commit(self, write: Write | None, checkpoint: MakeCheckpoint) -> None:
        counts, marks, total = None, None, self._rows_before()
        if write:
            counts = self._count(write := write._replace(sql=self._storable(write.sql)))
        if counts and (not isinstance(write, Append) or write.widened):
            self.target.allow_removals()
        if isinstance(write, Append) and write.widened:
            self._widen(write.widened)
        if isinstance(write, Replace):
            self._check_dropped_columns(partial(self.compute.describe, write.sql))
            self.target.attachments.pop(MERGED_STATE, None)
            self.states.drop_others()
        if write is None or counts is None:
            rows = self._no_rows()
        elif isinstance(write, Patch):
            write = write._replace(deleted_sql=self._storable(write.deleted_sql))
            rows, marks, total = (
                self._patched(write),
                self._left_changes(write),
                total + write.rows - write.deleted_rows,
            )
        else:
            rows, total = self._written(write.sql, write.rows), write.rows + total * isinstance(write, Append)
            self._prepare_for(rows := rows._replace(mode="append" if isinstance(write, Append) else "overwrite"))
        self._publish(rows, total, checkpoint(counts), marks)

    def _can_widen(self, stored: Field, wider: Field) -> bool:
        if (snapshot := self.target.snapshot) is None or not may_widen(self.pipeline, *as_duckdb_s([stored, wider])):
            return False
        if wider.type == "STRING":
            return True
        value, rows = name(stored.name), TableFiles(self.compute, self.duck, snapshot).all_rows()
        is_changed = (
            f"{value} IS NOT NULL"
            if stored.type == "STRING"
            else is_changed_by(value, stored.type, wider.type, DIALECT)
        )
        try:
            return not self.compute.fetch(f"SELECT 1 FROM {rows} WHERE {is_changed} LIMIT 1")
        except QueryError:
            return False

    def _widen(self, fields: Sequence[Field]) -> None:
        if (snapshot := self.target.snapshot) is None:
            return
        table, wider = TableFiles(self.compute, self.duck, snapshot), dict(fields)
        outputs = (
            f"{converted(name(it.name), it.type, wider.get(it.name, it.type), DIALECT)} AS {name(it.name)}"
            for it in table.fields
        )
        rows = self._written(f"SELECT {', '.join(outputs)} FROM {table.all_rows()}", self.target.count_rows())
        self._prepare_for(rows := rows._replace(mode="overwrite"))
        self._commit_widened(rows, table.fields, fields)

    def _compact(self, table: DeltaTable, size: int) -> None:
        if (snapshot := self.target.reopened().snapshot) is None:
            return
        by_partition = defaultdict(list)
        for file in snapshot.files.to_pylist():
            if file["size_bytes"] < size / 2:
                by_partition[str(file.get("partition"))].append(file)
        small = [file for files in by_partition.values() if len(files) > 1 for file in files]
        sql = TableFiles(self.compute, self.duck, snapshot).rows_in(small)
        file_count = math.ceil(sum(file["size_bytes"] for file in small) / size)
        rows = self._written(sql, sum(file["num_records"] for file in small), file_count)
        added = (replace(it, data_change=False) for it in rows.written or ())
        actions: list[AddAction | RemoveAction] = [*added, *(removal(it, changes_data=False) for it in small)]
        snapshot.table.create_write_transaction(
            actions,
            "append",
            snapshot.schema,
            rows.partition_by,
            commit_properties=_ONCE,
            post_commithook_properties=NO_HOOKS,
        )
        table.update_incremental()

    def _storable(self, sql: str) -> str:
        fields = self.compute.describe(sql)
        if (stored := list(map(stored_field, fields))) == fields:
            return sql
        outputs = (
            f"{f'to_json({name(it.name)})' if it.type == 'VARIANT' else f'CAST({name(it.name)} AS {kept.type})'} AS {name(it.name)}"
            for it, kept in zip(fields, stored, strict=True)
        )
        return f"SELECT {', '.join(outputs)} FROM ({sql}) AS _result"

    def _partition_columns(self, sql: str) -> list[str]:
        return self._partitions_for(lambda: as_duckdb_s(self.compute.describe(sql)))

    def _count(self, write: Write) -> Counts | None:
        """How the write would change the target. None if not at all."""
        snapshot, partitions = self.target.snapshot, self._partition_columns(write.sql)
        if snapshot is None or not isinstance(write, Replace):
            self._check_layout(partitions)
            return Counts(write.rows, write.deleted_rows if isinstance(write, Patch) else 0)
        table = TableFiles(self.compute, self.duck, snapshot)
        if not write.compare or self.compute.describe(write.sql) != table.fields:
            return Counts(write.rows, snapshot.row_count() or 0)
        types, (new, old) = by_place(table.fields, write.sql, f"SELECT * FROM {table.all_rows()}")
        net = netted(SparkIdioms(), types, signed(types, new, 1), signed(types, old, -1))
        [counts] = self.compute.fetch(
            f"SELECT count_if(_sign = 1) AS gained, count_if(_sign = -1) AS lost FROM ({net}) AS _net"
        )
        return Counts(*counts) if any(counts) or not self.target.has_layout(partitions) else None

    def _written(self, sql: str, expected: int, file_count: int | None = None) -> NewRows:
        """Has Spark write the rows, unless they are staged as they are, and moves the files into the table."""
        compute, fields, partitions = self.compute, self.compute.describe(sql), self._partition_columns(sql)
        if partitions:
            for column in (it.name for it in fields if it.name in partitions and it.type == "STRING"):
                self._check_partition_values(sql, column)
            files = write_in_partitions(compute, sql, partitions)
        elif (staged := _STAGED_WHOLE.fullmatch(sql)) and staged[1] in compute.staged:
            files = compute.staged[staged[1]]
        else:
            files = compute.write(sql, file_count=file_count)
        added = moved_in(self.target.log.folder, files, partitions, expected)
        return NewRows(like(fields), "append", partitions, written=added)

    def _check_partition_values(self, sql: str, column: str) -> None:
        is_like_null = f"{name(column)} IN ('', '{NULL_PARTITION}')"
        found = self.compute.fetch(f"SELECT {name(column)} FROM ({sql}) AS _rows WHERE {is_like_null} LIMIT 1")
        self._refuse_as_null(column, found)

    def _prepare_for(self, rows: NewRows) -> None:
        """Committing files adds no column to a table, and no feature."""
        if (snapshot := self.target.snapshot) is None:
            return
        schema = self.duck.arrow(rows.sql).schema
        if rows.mode == "append" and len(schema) > len(snapshot.schema):
            self.target = self.target.prepare(self.duck, rows._replace(written=None))
        elif self.target.lacks_feature_for(schema):
            try:
                snapshot.table.alter.add_feature(TableFeatures.TimestampWithoutTimezone, True, commit_properties=_ONCE)
            except DeltaError as error:
                raise Conflict(
                    f"Couldn't give {self.pipeline.name} the feature that TIMESTAMP_NTZ needs: {error}"
                ) from None

    def _patched(self, write: Patch) -> NewRows:
        compute, snapshot = self.compute, self.target.snapshot
        if (
            snapshot is None
            or compute.describe(write.sql) != (table := TableFiles(compute, self.duck, snapshot)).fields
        ):
            raise OutOfStep("its columns aren't those that the query gives")
        files = {it["path"]: it for it in may_hold(snapshot, write.deleted_sql, compute.fetch, name)}
        read = partial(table.rows_in, files.values(), [Field(FILE_NAME, "STRING")], WITH_FILE_NAME)
        removed = [files[path] for path in holders(compute, list(files), table.fields, write.deleted_sql, read)]
        sql = f"{rows_without(table.fields, table.rows_in(removed), write.deleted_sql)} UNION ALL {write.sql}"
        expected = sum(file["num_records"] for file in removed) + write.rows - write.deleted_rows
        return self._written(sql, expected)._replace(removed=list(map(removal, removed)))

    def _left_changes(self, write: Patch) -> dict[str, str] | None:
        """For views downstream, which can also tell them from the files."""
        sides = (
            f"SELECT *, {sign} AS {SIGN} FROM ({sql}) AS _rows"
            for sign, sql in ((1, write.sql), (-1, write.deleted_sql))
        )
        file, *more = self.compute.write(" UNION ALL ".join(sides), file_count=1)
        if more:
            return None
        self.target.log.folder.move(file, path := self.target.side_path("changes.parquet"))
        return {CHANGES: path}
