"""What writers of a Delta target share, wherever its rows are computed."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from deltalake import DeltaTable
from msgspec.structs import replace

from airflow_refresh_provider.engines.delta import upkeep
from airflow_refresh_provider.engines.delta.declared import tags_in
from airflow_refresh_provider.engines.delta.log import WIDENED
from airflow_refresh_provider.engines.delta.states import PREFIX
from airflow_refresh_provider.engines.delta.storable import partition_columns
from airflow_refresh_provider.engines.delta.target import NO_HOOKS, DeltaTarget, NewRows
from airflow_refresh_provider.engines.duckdb.duck import Duck, name
from airflow_refresh_provider.engines.protocols import Target
from airflow_refresh_provider.errors import InvalidValue, QueryError, Redefined
from airflow_refresh_provider.incremental.workbench import Workbench
from airflow_refresh_provider.model.pipeline import Pipeline
from airflow_refresh_provider.model.source import Source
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
    bench: Workbench
    follow_only: Callable[[Collection[Source]], None]
    check_types: Callable[[], None]
    has_committed: bool = field(default=False, init=False)

    @cached_property
    def _found(self) -> Target:
        return self.target.describe()

    def _stored_fields(self) -> list[Field]:
        snapshot = self.target.snapshot
        return self.duck.fields(f"FROM {self.duck.register(snapshot.schema.empty_table())}") if snapshot else []

    def _commit_widened(self, rows: NewRows, stored: Sequence[Field], wider: Sequence[Field]) -> None:
        self.target, types = self.target.prepare(self.duck, rows, {WIDENED: "true"}), dict(stored)
        self.warnings += [f"The column '{it.name}' has widened from {types[it.name]} to {it.type}." for it in wider]

    def _compact(self, table: DeltaTable, size: int) -> None:
        """Joins small files into ones of about that size."""
        table.optimize.compact(target_size=size, post_commithook_properties=NO_HOOKS)

    def _rows_before(self) -> int:
        return self.target.record.rows if self.target.record and not self._found.edited else self.target.count_rows()

    def _partitions_for(self, fields: Callable[[], list[Field]]) -> list[str]:
        """The partition columns for new rows, whose columns are only read if there are any."""
        if not (users := self.target.users_partitions):
            return partition_columns(self.pipeline, fields()) if self.pipeline.partitioned_by else []
        try:
            return partition_columns(replace(self.pipeline, partitioned_by=tuple(users)), fields())
        except InvalidValue as error:
            raise InvalidValue(
                f"Someone has partitioned {self.pipeline.name} by {', '.join(users)}, which stays unless the definition "
                f"has a PARTITIONED BY of its own. {error}"
            ) from None

    def _check_dropped_columns(self, fields: Callable[[], list[Field]]) -> None:
        """Before an overwrite, which drops each column that its rows lack. A comment may go with its column."""
        if (snapshot := self.target.snapshot) is None:
            return
        users_columns = self.target.users_columns() if self._found.edited else []
        tags = {it.name: found for it in snapshot.table.schema().fields if (found := tags_in(it.metadata))}
        kept = {it.name.lower() for it in fields()} if users_columns or tags else set()
        if column := next((it for it in tags if it.lower() not in kept), None):
            raise InvalidValue(
                f"The query doesn't give the column '{column}' of {self.pipeline.name}, which has the tag '{tags[column][0]}'. "
                "Nothing was changed. Put the column back in the query, or remove the tag or set it to ''."
            )
        for column in (it for it in users_columns if it.lower() not in kept):
            if self.duck.fetch(
                f"SELECT 1 FROM {snapshot.all_rows(self.duck)} WHERE {name(column)} IS NOT NULL LIMIT 1"
            ):
                raise InvalidValue(
                    f"Someone has added the column '{column}' to {self.pipeline.name}, and its values would be lost, since "
                    "the query doesn't give it. Nothing was changed. Keep them in a table of their own, and set it to NULL."
                )

    def _check_layout(self, partitions: list[str]) -> None:
        """Before an append."""
        if self.target.snapshot and self.target.snapshot.metadata.partition_columns != partitions:
            raise Redefined(f"PARTITIONED BY of {self.pipeline.name} changed. Run a full refresh to lay it out anew.")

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
            upkeep.describe_table(table, target, self.pipeline)
            upkeep.remove_old_states(target)
            appended = rows.mode == "append" and not rows.removed
            upkeep.keep_up(table, target, self.pipeline, self.retention, self._compact, appended=appended)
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
