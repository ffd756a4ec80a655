"""What writers of a Delta target share, wherever its rows are computed."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from airflow_refresh_provider.engines.lakehouse import data_files, upkeep
from airflow_refresh_provider.engines.lakehouse.duck import Duck, name
from airflow_refresh_provider.engines.lakehouse.log import WIDENED
from airflow_refresh_provider.engines.lakehouse.states import PREFIX
from airflow_refresh_provider.engines.lakehouse.target import DeltaTarget, NewRows
from airflow_refresh_provider.engines.lakehouse.widening import can_widen, widened
from airflow_refresh_provider.engines.protocols import Target
from airflow_refresh_provider.errors import InvalidValue, QueryError
from airflow_refresh_provider.model.pipeline import Pipeline
from airflow_refresh_provider.sql.fields import Field

MERGED_STATE = "state.arrow"


@dataclass
class Publisher:
    duck: Duck
    pipeline: Pipeline
    target: DeltaTarget
    ledgers: Callable[[], dict[str, bytes]]
    """The readers' lists of files, which are too large for the checkpoint and are stored beside it."""
    retention: float
    warnings: list[str]
    has_committed: bool = field(default=False, init=False)

    @cached_property
    def _found(self) -> Target:
        return self.target.describe()

    def _stored_fields(self) -> list[Field]:
        snapshot = self.target.snapshot
        return self.duck.fields(f"FROM {self.duck.register(snapshot.schema.empty_table())}") if snapshot else []

    def _can_widen(self, stored: Field, wider: Field) -> bool:
        snapshot = self.target.snapshot
        return snapshot is not None and can_widen(self.duck, self.pipeline, snapshot.all_rows(self.duck), stored, wider)

    def _widen(self, fields: Sequence[Field]) -> None:
        if not fields or (snapshot := self.target.snapshot) is None:
            return
        duck, stored = self.duck, {field.name: field for field in self._stored_fields()}
        changes = ", ".join(f"{widened(stored[it.name], it)} AS {name(it.name)}" for it in fields)
        sql = f"FROM {duck.table(f'SELECT * REPLACE ({changes}) FROM {snapshot.all_rows(duck)}')}"
        is_large = data_files.is_large(duck, sql, self.target.count_rows())
        rows = NewRows(sql, "overwrite", snapshot.metadata.partition_columns, is_large)
        self.target = self.target.prepare(duck, rows, {WIDENED: "true"})
        self.warnings += [
            f"The column '{it.name}' has widened from {stored[it.name].type} to {it.type}." for it in fields
        ]

    def _rows_before(self) -> int:
        return self.target.record.rows if self.target.record and not self._found.edited else self.target.count_rows()

    def _check_layout(self, partitions: list[str]) -> None:
        """Before an append."""
        if self.target.snapshot and self.target.snapshot.metadata.partition_columns != partitions:
            raise InvalidValue(
                f"PARTITIONED BY of {self.pipeline.name} changed. Run a full refresh to lay it out anew."
            )

    def _refuse_as_null(self, column: str, found: list[tuple[Any, ...]]) -> None:
        for (value,) in found:
            raise QueryError(
                f"The partition column '{column}' has {value or 'an empty string'}, which Delta would read back as NULL. "
                f"Write nullif({column}, '{value}'), or another value in its place."
            )

    def _no_rows(self) -> NewRows:
        """An empty append commits the checkpoint alone."""
        if self.target.snapshot is None:
            raise QueryError(f"Nothing was written to {self.pipeline.name}, so it can't take a checkpoint.")
        return NewRows("", "append", self.target.snapshot.metadata.partition_columns)

    def _publish(self, rows: NewRows, total: int, checkpoint: str, marks: dict[str, str] | None) -> None:
        target = self.target
        self._keep_ledgers(checkpoint)
        table = target.commit(self.duck, rows, total, checkpoint, marks)
        self.has_committed = True
        try:
            upkeep.describe_table(table, self.pipeline)
            upkeep.remove_old_states(target)
            upkeep.keep_up(
                table, target, self.pipeline, self.retention, appended=rows.mode == "append" and not rows.removed
            )
        except Exception as error:  # The refresh is committed, and the next round does the same work.
            self.warnings.append(f"Upkeep of {self.pipeline.name} failed: {error}")

    def _keep_ledgers(self, checkpoint: str) -> None:
        """A stored ledger stays for as long as a position names it."""
        ledgers = self.ledgers()
        for purpose in [
            it
            for it in self.target.attachments
            if it != MERGED_STATE and not it.startswith(PREFIX) and it not in checkpoint
        ]:
            del self.target.attachments[purpose]
        for purpose, data in ledgers.items():
            self.target.attach(purpose, data)
