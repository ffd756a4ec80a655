"""Writing a staged result, its state and its checkpoint to a Delta table, in one commit."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Literal

from airflow_refresh_provider.engines.delta import data_files
from airflow_refresh_provider.engines.delta.log import CHANGES
from airflow_refresh_provider.engines.delta.publishing import MERGED_STATE, Publisher
from airflow_refresh_provider.engines.delta.states import DeltaStates
from airflow_refresh_provider.engines.delta.storable import check_storable, stored_type
from airflow_refresh_provider.engines.delta.table_changes import SIGN
from airflow_refresh_provider.engines.delta.target import NewRows
from airflow_refresh_provider.engines.delta.target_patch import NULL_PARTITION, files_without
from airflow_refresh_provider.engines.delta.widening import keeps_values, may_widen, widened
from airflow_refresh_provider.engines.duckdb.duck import literal, name
from airflow_refresh_provider.engines.duckdb.workbench import DuckIdioms
from airflow_refresh_provider.engines.protocols import Append, Counts, MakeCheckpoint, Patch, Replace, Target, Write
from airflow_refresh_provider.engines.renamed_states import KindOfStates
from airflow_refresh_provider.errors import OutOfStep, QueryError
from airflow_refresh_provider.incremental.changes import without
from airflow_refresh_provider.incremental.workbench import States
from airflow_refresh_provider.sql.fields import Field


@dataclass
class DeltaWriter(Publisher):
    states: DeltaStates

    @property
    def cache(self) -> States:
        return KindOfStates(self.states, are_durable=False)

    def durable(self, flow: str) -> States:
        return KindOfStates(self.states, are_durable=True)

    def discard_durable(self) -> None:
        """The ``Replace`` that follows does."""

    def stored_columns(self, fields: list[Field]) -> list[Field]:
        self.check_types()
        check_storable(self.pipeline, fields)
        return [field._replace(type=stored_type(field)) for field in fields]

    def inspect(self) -> Target:
        return self._found._replace(fields=self._stored_fields, as_stored=self._storable, can_widen=self._can_widen)

    def _can_widen(self, stored: Field, wider: Field) -> bool:
        if (snapshot := self.target.snapshot) is None or not may_widen(self.pipeline, stored, wider):
            return False
        return keeps_values(self.duck, snapshot.all_rows(self.duck), stored, wider)

    def _widen(self, fields: Sequence[Field]) -> None:
        if not fields or (snapshot := self.target.snapshot) is None:
            return
        duck, stored = self.duck, {field.name: field for field in self._stored_fields()}
        changes = ", ".join(f"{widened(stored[it.name], it)} AS {name(it.name)}" for it in fields)
        sql = f"FROM {duck.table(f'SELECT * REPLACE ({changes}) FROM {snapshot.all_rows(duck)}')}"
        is_large = data_files.is_large(duck, sql, self.target.count_rows())
        rows = NewRows(sql, "overwrite", snapshot.metadata.partition_columns, is_large)
        self._commit_widened(rows, list(stored.values()), fields)

    def _prepare_columns(self, write: Append, *, is_large: bool) -> None:
        """In a commit of its own, which changes no value, so that streams downstream can pass it by."""
        self._widen(write.widened)
        snapshot = self.target.snapshot
        if (
            snapshot and is_large and len(self.duck.fields(write.sql)) > len(snapshot.schema)
        ):  # Adding files adds no columns.
            no_rows = NewRows(f"FROM ({write.sql}) LIMIT 0", "append", snapshot.metadata.partition_columns)
            self.target = self.target.prepare(self.duck, no_rows)

    def commit(self, write: Write | None, checkpoint: MakeCheckpoint) -> None:
        counts, is_large, marks = None, False, None
        if write:
            write = write._replace(sql=self._storable(write.sql))
            self._check_partitions(write.sql)
            self._check_not_null(write.sql)
            counts, is_large = self._count(write), data_files.is_large(self.duck, write.sql, write.rows)
        if counts and (not isinstance(write, Append) or write.widened):
            self.target.allow_removals()
        if isinstance(write, Append):
            self._prepare_columns(write, is_large=is_large)
        target = self.target
        if isinstance(write, Replace):
            self._check_dropped_columns(partial(self.duck.fields, write.sql))
            self.target.attachments.pop(MERGED_STATE, None)
            self.states.drop_others()
        total = self._rows_before()
        if isinstance(write, Patch):
            write = write._replace(deleted_sql=self._storable(write.deleted_sql))
            rows, marks = self._patched(write), {CHANGES: target.leave_changes(self._changes_file(write))}
            total += write.rows - write.deleted_rows
        elif write and counts:
            mode: Literal["append", "overwrite"] = "append" if isinstance(write, Append) else "overwrite"
            rows = NewRows(write.sql, mode, self._partition_columns(write.sql), is_large)
            total = write.rows + (total if mode == "append" else 0)
        else:
            rows = self._no_rows()
        self._publish(rows, total, checkpoint(counts), marks)

    def _patched(self, write: Patch) -> NewRows:
        snapshot, partitions = self.target.snapshot, self._partition_columns(write.sql)
        if snapshot is None or self.duck.fields(write.sql) != self._stored_fields():
            raise OutOfStep("its columns aren't those that the query gives")
        # Only deltalake's own writer honours a table's features, and that replaces all files.
        if not (self.target.is_plain and snapshot.has_places):
            fields = self._stored_fields()
            types = {f"c{place}": field.type for place, field in enumerate(fields)}
            sides = (
                f"FROM ({sql}) AS _ ({', '.join(types)})"
                for sql in (f"FROM {snapshot.all_rows(self.duck)}", write.deleted_sql)
            )
            return NewRows(f"{write.sql} UNION ALL {without(DuckIdioms(), types, *sides)}", "overwrite", partitions)
        try:
            removed, kept = files_without(self.duck, snapshot, write.deleted_sql)
        except (FileNotFoundError, QueryError) as error:
            raise OutOfStep(f"its own files can't be read ({error})") from None
        return NewRows(f"{kept} UNION ALL {write.sql}", "append", partitions, removed=removed)

    def _changes_file(self, write: Patch) -> bytes:
        file = self.duck.scratch / f"{self.duck.new_name()}.parquet"
        rows = f"SELECT *, 1 AS {SIGN} FROM ({write.sql}) UNION ALL SELECT *, -1 FROM ({write.deleted_sql})"
        self.duck.fetch(f"COPY ({rows}) TO {literal(str(file))} (FORMAT parquet)")
        return file.read_bytes()

    def _storable(self, sql: str) -> str:
        """The query, with each column cast to a type that Delta has."""
        columns = (f"CAST({name(it.name)} AS {stored_type(it)}) AS {name(it.name)}" for it in self.duck.fields(sql))
        return f"SELECT {', '.join(columns)} FROM ({sql})"

    def _partition_columns(self, sql: str) -> list[str]:
        return self._partitions_for(lambda: self.duck.fields(sql))

    def _check_partitions(self, sql: str) -> None:
        if not (partitions := self._partition_columns(sql)):
            return
        for field in self.duck.fields(sql):
            is_text = field.name in partitions and field.type == "VARCHAR"
            lost = (
                f"SELECT {name(field.name)} FROM ({sql}) WHERE {name(field.name)} IN ('', '{NULL_PARTITION}') LIMIT 1"
            )
            self._refuse_as_null(field.name, self.duck.fetch(lost) if is_text else [])

    def _check_not_null(self, sql: str) -> None:
        stored = self.target.snapshot.schema if self.target.snapshot else ()
        if not (required := {field.name.lower() for field in stored if not field.nullable}):
            return
        for column in (field.name for field in self.duck.fields(sql) if field.name.lower() in required):
            if self.duck.fetch(f"SELECT 1 FROM ({sql}) WHERE {name(column)} IS NULL LIMIT 1"):
                raise QueryError(
                    f"The column '{column}' of {self.pipeline.name} is NOT NULL, and the query gives it a NULL. Nothing was "
                    "changed. Leave such rows out, or drop the NOT NULL from the table."
                )

    def _count(self, write: Write) -> Counts | None:
        """How the write would change the target. None if not at all."""
        snapshot, partitions = self.target.snapshot, self._partition_columns(write.sql)
        if snapshot is None:
            return Counts(write.rows, 0)
        if isinstance(write, Patch):
            return Counts(write.rows, write.deleted_rows)
        if isinstance(write, Append):
            self._check_layout(partitions)
            return Counts(write.rows, 0)
        if write.compare and (fields := self.duck.fields(write.sql)) == self._stored_fields():
            with suppress(QueryError):  # Old files that can't be read are no reason not to replace them.
                counts = self._difference(write.sql, snapshot.all_rows(self.duck), fields)
                return counts if any(counts) or not self.target.has_layout(partitions) else None
        return Counts(write.rows, snapshot.row_count() or 0)

    def _difference(self, new: str, old: str, fields: list[Field]) -> Counts:
        """By each row's hash, which takes little memory. Only the values themselves can show that none differs."""
        columns = ", ".join(name(field.name) for field in fields)
        for row in (f"hash({columns})", f"row({columns})"):
            both = f"SELECT {row} AS row, 1 AS sign FROM ({new}) UNION ALL SELECT {row}, -1 FROM {old}"
            net = f"SELECT sum(sign) AS n FROM ({both}) GROUP BY row HAVING n <> 0"
            [counts] = self.duck.fetch(
                f"SELECT coalesce(sum(greatest(n, 0)), 0), coalesce(sum(greatest(-n, 0)), 0) FROM ({net})"
            )
            if any(counts):
                break
        return Counts(*counts)
