"""The stages of a streaming table's query that aggregates its stream.

    SELECT day, avg(total) FROM STREAM orders WHERE paid GROUP BY day HAVING count(*) > 10

The stages are a view's, and fall in three layers. Those under the aggregate run over each batch, and keep nothing. The
aggregate's ``Partials`` has each day's count and sum, as durable state. The stages above it are a view of those totals,
so their states are a cache, which is built again from the totals and never from the sources.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property

from sqlglot import exp

from airflow_refresh_provider.incremental.appends.aggregates import OTHER_ROWS
from airflow_refresh_provider.incremental.changes import Changes
from airflow_refresh_provider.incremental.maintenance import Maintenance
from airflow_refresh_provider.incremental.rules.join import Join
from airflow_refresh_provider.incremental.rules.opaque import Opaque
from airflow_refresh_provider.incremental.rules.partials import Partials
from airflow_refresh_provider.incremental.rules.partitions import Partitions
from airflow_refresh_provider.incremental.rules.stage import NotMaintainable, Stage
from airflow_refresh_provider.incremental.rules.table import Table
from airflow_refresh_provider.incremental.rules.union_all import UnionAll
from airflow_refresh_provider.incremental.view import View
from airflow_refresh_provider.incremental.workbench import States, Workbench
from airflow_refresh_provider.model.source import Source


def streams_under(stage: Stage) -> set[Source]:
    return {it.source for it in stage.below if isinstance(it, Table) and it.is_stream}


class StreamView(View):
    """Raises ``NotMaintainable`` if the result can't be had from totals alone."""

    def __init__(
        self,
        bench: Workbench,
        sql: str,
        sources: Mapping[tuple[str, ...], Source],
        *,
        keeps_type_sizes: bool,
        streams: Collection[Source],
        secrets: Sequence[tuple[str, str]],
    ) -> None:
        super().__init__(bench, sql, sources, keeps_type_sizes=keeps_type_sizes, streams=streams, secrets=secrets)
        self.totals = [it for it in self.stages if isinstance(it, Partials) and it.is_durable]
        for stage in self.stages:
            is_over_new_rows = streams_under(stage) and not any(it in stage.below for it in self.totals)
            if isinstance(stage, Opaque) and streams_under(stage):
                raise NotMaintainable(stage.construct)
            if is_over_new_rows and not isinstance(stage, Table | Join | UnionAll):
                raise NotMaintainable(stage.construct if isinstance(stage, Partitions) else "LIMIT")
        if not self.totals or any(isinstance(stage, Table) for stage in self.above):
            raise NotMaintainable(OTHER_ROWS)

    @cached_property
    def above(self) -> list[Stage]:
        """The stages that make the result from the totals, each after its inputs."""
        reached = {self.result}
        for stage in reversed(self.stages):
            if stage in reached and stage not in self.totals:
                reached.update(stage.inputs.values())
        return [stage for stage in self.stages if stage in reached and stage not in self.totals]

    @cached_property
    def states(self) -> set[str]:
        return {stage.name for stage in self.above if stage.is_stored}

    def shows_all_of(self, totals: Partials) -> bool:
        """Whether the result has all groups of some totals, with each key and value as it is kept."""
        shown = {_copied_from(self.result, column) for column in self.columns}
        values = [*totals.groups, *(name for name, part in totals.parts.items() if not part.is_flag)]
        copies_all_rows = all(
            type(stage) is Join and len(stage.inputs) == 1 and not any(map(stage.clauses.args.get, ("where", "joins")))
            for stage in self.above
        )
        return copies_all_rows and all((totals, column) in shown for column in values)


def _copied_from(stage: Stage, column: str) -> tuple[Stage, str]:
    """Like ``Stage.origin``, but also through the cast with which a translation gives a sum its type."""
    stage, column = stage.origin(column)
    output = stage.outputs[column].unnest() if isinstance(stage, Join) else None
    value = output.this.unnest() if isinstance(output, exp.Cast) else None
    if isinstance(value, exp.Column) and isinstance(totals := stage.inputs.get(value.table), Partials):
        is_a_sum = value.name in totals.parts and totals.parts[value.name].function == "sum"
        return (totals, value.name) if is_a_sum else (stage, column)
    return stage, column


def batch_rows(stage: Stage, *, is_first: bool) -> str:
    """Return what to write in FROM for the rows that a batch gives a stage under the aggregate.

    A union's branch that reads no stream counts only in the first batch.
    """
    inputs = {}
    for alias, below in stage.inputs.items():
        inputs[alias] = batch_rows(below, is_first=is_first)
        if not is_first and isinstance(stage, UnionAll) and streams_under(stage) and not streams_under(below):
            inputs[alias] = f"(SELECT * FROM {inputs[alias]} AS _counted WHERE FALSE)"
    return f"({stage.sql_over(inputs)})"


class StreamMaintenance(Maintenance):
    """Runs the stages above a stream's totals. ``read_totals`` gives what to write in FROM for those as they are now."""

    def __init__(self, bench: Workbench, cache: States, view: StreamView, read_totals: Callable[[Stage], str]) -> None:
        super().__init__(bench, cache)
        self._view, self._read_totals = view, read_totals

    def stages_of(self, result: Stage) -> Sequence[Stage]:
        return self._view.above

    def rows(self, stage: Stage) -> str:
        return self._read_totals(stage) if stage in self._view.totals else super().rows(stage)

    def take_batch(self, totals: Partials) -> Changes | None:
        """Return how the new rows change some totals. The caller stores that before it calls ``advance``."""
        new_rows = f"(SELECT *, 1 AS _sign FROM {batch_rows(totals.source, is_first=False)} AS _batch)"
        self._changes[totals.source] = Changes(new_rows, inserted=1, deleted=0)
        self._changes[totals] = totals.changes(self)
        return self._changes[totals]
