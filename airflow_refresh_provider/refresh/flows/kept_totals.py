"""The durable state that has one aggregate's totals, with a row for each group."""

from __future__ import annotations

from airflow_refresh_provider.engines.abilities import SET_ASIDE
from airflow_refresh_provider.errors import NeedsOldRows
from airflow_refresh_provider.incremental.changes import Changes
from airflow_refresh_provider.incremental.rules.partials import Partials
from airflow_refresh_provider.incremental.rules.stage import stand_in
from airflow_refresh_provider.incremental.stream_view import batch_rows
from airflow_refresh_provider.incremental.workbench import States, no_rows, typed
from airflow_refresh_provider.refresh.attempt import Attempt
from airflow_refresh_provider.refresh.checkpoint import KeptColumn, KeptTotals
from airflow_refresh_provider.refresh.fitting import misfit_of
from airflow_refresh_provider.refresh.flows.totals_layout import Layout
from airflow_refresh_provider.sql.converting import converted, family_of
from airflow_refresh_provider.sql.fields import Field
from airflow_refresh_provider.sql.spark.types import type_in


def states_of(attempt: Attempt, totals: KeptTotals) -> States:
    return attempt.patcher.durable(SET_ASIDE if totals.is_private else "")


def erase_state(attempt: Attempt, totals: KeptTotals) -> None:
    states_of(attempt, totals).create(totals.state, no_rows([Field("c0", "INT")], attempt.compute.dialect), [])


class TotalsStore:
    def __init__(self, attempt: Attempt, stage: Partials, layout: Layout) -> None:
        self._attempt, self._stage, self.layout = attempt, stage, layout
        self._states, self._name = states_of(attempt, layout.wanted), layout.wanted.state

    @property
    def is_as_kept(self) -> bool:
        """Whether the state has just the wanted columns, under their names and in their types."""
        wanted, kept, origins = self.layout
        if kept is None or (kept.is_private, kept.dialect) != (wanted.is_private, wanted.dialect):
            return False
        places = {name: (old.name, old.is_flag) for name, old in origins.items()}
        are_in_place = all(places.get(it.name) == (it.name, it.is_flag) for it in wanted.columns)
        return are_in_place and list(kept.types.items()) == list(wanted.types.items())

    def rows(self) -> str:
        return self._states.read(self._name, self._stage.types)

    def start(self) -> None:
        """Make the state from the first batch."""
        self._create(f"SELECT * FROM {batch_rows(self._stage, is_first=True)} AS _totals")

    def patch(self, changes: Changes) -> None:
        types = self._stage.types
        self._states.patch(self._name, types, self._stage.keys, *changes.inserts_and_deletes(types))

    def rearrange(self, kept: KeptTotals) -> None:
        """Make the state again from the kept totals, in the wanted columns. Groups that now have the same keys are merged."""
        stage, wanted, types = self._stage, self.layout.wanted, self._types_here(kept)
        old = f"SELECT * FROM {states_of(self._attempt, kept).read(kept.state, types)} AS _kept"
        values = (f"{self._value_of(column, old, types)} AS {column.name}" for column in wanted.columns)
        # An aggregate with no GROUP BY has a row even if there are no groups to merge.
        nothing = f"(SELECT * FROM {stand_in(stage.source.all_types)} AS _none WHERE FALSE)"
        merged = stage.added_up(
            f"SELECT {', '.join(values)} FROM ({old}) AS _old", stage.sql_over(dict.fromkeys(stage.inputs, nothing))
        )
        self._create(f"SELECT * FROM {self._attempt.bench.keep(merged)}")
        if kept.is_private != wanted.is_private:
            erase_state(self._attempt, kept)

    def _create(self, sql: str) -> None:
        self._states.create(self._name, sql, self._stage.keys)

    def _types_here(self, kept: KeptTotals) -> dict[str, str]:
        """Return the kept columns' types in the compute's dialect, which differs after a move to or from Spark."""
        compute = self._attempt.compute
        if kept.dialect == compute.dialect:
            return kept.types
        # Parquet has DuckDB's HUGEINT as a decimal.
        stored = {name: "DECIMAL(38,0)" if type_ == "HUGEINT" else type_ for name, type_ in kept.types.items()}
        fields = (Field(name, type_in(compute.dialect, type_, kept.dialect)) for name, type_ in stored.items())
        return dict(compute.describe(no_rows(fields, compute.dialect)))

    def _value_of(self, column: KeptColumn, old: str, types: dict[str, str]) -> str:
        """Return SQL for a column's kept values in its present type. Raises ``NeedsOldRows`` if that would change one."""
        if (origin := self.layout.origins.get(column.name)) is None:
            return typed("NULL", column.type)
        compute, kept = self._attempt.compute, Field(origin.name, types[origin.name])
        if kept.type == column.type:
            return kept.name
        if not compute.fetch(f"SELECT 1 FROM ({old}) AS _old WHERE {kept.name} IS NOT NULL LIMIT 1"):
            return typed("NULL", column.type)
        # The least of some numbers need not be the least of them as text.
        sorts_otherwise = family_of(kept.type, compute.dialect) != family_of(column.type, compute.dialect)
        is_extreme = column.function in ("min", "max")
        if (is_extreme and sorts_otherwise) or misfit_of(
            compute, old, kept, kept._replace(type=column.type)
        ) is not None:
            raise NeedsOldRows(
                f"the {column.function} that it keeps of {', '.join(column.reads)} is {kept.type}, and is now to be {column.type}"
            )
        return converted(kept.name, kept.type, column.type, compute.dialect)
