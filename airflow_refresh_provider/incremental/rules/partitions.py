"""Any step that never mixes rows of different keys: keep its rows, and compute those of the changed keys again.

    SELECT * FROM events QUALIFY row_number() OVER (PARTITION BY device ORDER BY at DESC) = 1

The latest event of device 7 is deleted. The query runs over that device's events alone, and what it gives replaces the
stored row. The same serves any aggregate, ``DISTINCT ON``, ``INTERSECT`` and ``EXCEPT``. With no keys, it runs whole.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence

from sqlglot import exp

from airflow_refresh_provider.incremental.changes import Changes, difference
from airflow_refresh_provider.incremental.keys import with_keys_of
from airflow_refresh_provider.incremental.rules.stage import SelectStage, Stage, StageContext
from airflow_refresh_provider.incremental.workbench import Workbench


class Partitions(SelectStage):
    """``keys`` are columns that it and all of its inputs have under the same names."""

    is_stored = True

    def __init__(
        self, bench: Workbench, select: exp.Select, inputs: Mapping[str, Stage], keys: Sequence[str], construct: str
    ) -> None:
        super().__init__(bench, select, inputs)
        self.keys, self.construct = keys, construct
        self.title = f"compute {construct} again{' for each changed key' * bool(keys)}"
        self._wanted: set[str] = set()

    def require(self, columns: Collection[str], condition: str = "") -> None:
        self._wanted.add(condition)
        super().require(columns, condition)

    def sql_over(self, rows: Mapping[str, str], *more_outputs: str) -> str:
        sql = super().sql_over(rows, *more_outputs)
        if "" in self._wanted:
            return sql
        return f"SELECT * FROM ({sql}) AS _all WHERE {' OR '.join(sorted(self._wanted))}"

    def changes(self, run: StageContext) -> Changes | None:
        changed = filter(None, map(run.changes, self.inputs.values()))
        keys = " UNION ALL ".join(f"SELECT {', '.join(self.keys)} FROM {it.table} AS _changes" for it in changed)
        affected = with_keys_of(run.bench, {key: self.types[key] for key in self.keys}, keys)
        slices = {it: f"(SELECT * FROM {rows} AS _all WHERE {affected})" for it, rows in run.inputs_of(self).items()}
        old = f"SELECT * FROM {run.rows(self)} AS _old WHERE {affected}"
        return difference(run.bench, self.types, self.sql_over(slices), old)

    def reads_whole(self, alias: str) -> str | None:
        return None if self.keys else f"{self.construct} over all rows"

    def lookups(self) -> Iterator[tuple[Stage, list[str]]]:
        return ((stage, list(self.keys)) for stage in self.inputs.values())
