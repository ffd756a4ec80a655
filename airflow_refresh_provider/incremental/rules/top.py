"""``ORDER BY ... LIMIT n``: keep the first rows, and let inserted ones compete with them.

    SELECT id, total FROM orders ORDER BY total DESC LIMIT 10

A new order is ranked with the ten that are stored. Only if one of those is deleted is the input read for the next best.
"""

from __future__ import annotations

from collections.abc import Mapping

from sqlglot import exp

from airflow_refresh_provider.incremental.changes import Changes, difference, without
from airflow_refresh_provider.incremental.rules.stage import SelectStage, Stage, StageContext
from airflow_refresh_provider.incremental.workbench import Workbench


class Top(SelectStage):
    """The first rows of one input, whose columns keep their names."""

    is_stored = is_ordered = rereads = True

    def __init__(self, bench: Workbench, select: exp.Select, inputs: Mapping[str, Stage], limit: int) -> None:
        super().__init__(bench, select, inputs)
        self._limit, self.title = limit, f"rank the inserted rows with the first {limit:,}"
        self._required = {column.name for column in self._body.find_all(exp.Column)}

    def changes(self, run: StageContext) -> Changes | None:
        [(alias, source)] = self.inputs.items()
        if (changes := run.changes(source)) is None:
            return None
        stored = left = f"SELECT * FROM {run.rows(self)} AS _stored"
        if changes.deleted:
            left = f"SELECT * FROM {run.bench.keep(without(run.bench.idioms, self.types, stored, changes.rows(self.types, -1)))}"
        [(before, after)] = run.bench.fetch(
            f"SELECT (SELECT count(*) FROM ({stored}) AS _a), (SELECT count(*) FROM ({left}) AS _b)"
        )
        has_gap = after < before == self._limit
        rivals = run.rows(source) if has_gap else f"({left} UNION ALL {changes.rows(self.types, 1)})"
        return difference(run.bench, self.types, self.sql_over({alias: rivals}), stored)
