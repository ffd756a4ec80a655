"""``UNION ALL``: the changes of its branches, together.

    SELECT id FROM open_orders UNION ALL SELECT id FROM closed_orders

An order that moves from one table to the other is deleted once and inserted once, so nothing changes.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping

from airflow_refresh_provider.incremental.changes import Changes, net_changes, signed
from airflow_refresh_provider.incremental.rules.stage import Stage, StageContext
from airflow_refresh_provider.incremental.workbench import Types


class UnionAll(Stage):
    """The rows of all inputs, which must have the union's types already."""

    title = "put the branches' changes together"

    def __init__(self, inputs: Mapping[str, Stage], types: Types) -> None:
        super().__init__(inputs, types)
        self.is_ordered = any(stage.is_ordered for stage in inputs.values())

    def needs_of(self, alias: str) -> tuple[Collection[str], str]:
        return self.types, ""

    def sql_over(self, rows: Mapping[str, str]) -> str:
        return " UNION ALL ".join(f"SELECT {', '.join(self.types)} FROM {rows[it]} AS {it}" for it in self.inputs)

    def changes(self, run: StageContext) -> Changes | None:
        parts = []
        for stage in self.inputs.values():
            if changes := run.changes(stage):
                parts.append(signed(self.types, f"SELECT * FROM {changes.table} AS _branch", "_sign"))
            else:  # It still has a say in the collations.
                parts.append(signed(self.types, f"SELECT * FROM {run.rows(stage)} AS _branch WHERE FALSE", 1))
        return net_changes(run.bench, self.types, *parts)
