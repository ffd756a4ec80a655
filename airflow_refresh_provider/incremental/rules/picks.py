"""A join whose subqueries could answer differently if asked again: keep its rows, and replace them by key.

    SELECT c.name, (SELECT o.id FROM orders o WHERE o.customer = c.id ORDER BY o.day DESC LIMIT 1) FROM customers c

Two of Ann's orders share their day, so the old slice can't tell which one the target has. The rows are stored with
``c.id`` beside them, and Ann's are computed again. Sums of floats and unordered lists go the same way.
"""

from __future__ import annotations

from collections.abc import Mapping

from sqlglot import exp

from airflow_refresh_provider.incremental.changes import Changes, difference
from airflow_refresh_provider.incremental.keys import with_keys_of
from airflow_refresh_provider.incremental.rules.join import Join
from airflow_refresh_provider.incremental.rules.links import Links
from airflow_refresh_provider.incremental.rules.slices import ALL_ROWS, Slicer
from airflow_refresh_provider.incremental.rules.stage import Stage, StageContext
from airflow_refresh_provider.incremental.workbench import Workbench


class Picks(Join):
    is_stored = True

    def __init__(self, bench: Workbench, select: exp.Select, inputs: Mapping[str, Stage]) -> None:
        links = Links(select, inputs)
        anchors = (link for link in links.parents.values() if link and link.other in links.required)
        self._anchor = next(anchors, None)
        values = self._anchor.theirs if self._anchor else []
        self.keys = [f"c{len(select.expressions) + place}" for place in range(len(values))]
        super().__init__(bench, select.select(*(value.copy() for value in values)), inputs)
        self.title = "compute the rows of each changed key again, with their subqueries"

    def changes(self, run: StageContext) -> Changes | None:
        slicer, affected = Slicer(run, self, self.links), ALL_ROWS
        if self._anchor and not slicer.affects_all:
            alias = self._anchor.other
            if (rows := slicer.slices(also=alias).get(alias)) is None:
                return None
            values = ", ".join(f"{self.text_of(self.outputs[key])} AS {key}" for key in self.keys)
            keys = {key: self.types[key] for key in self.keys}
            affected = with_keys_of(run.bench, keys, f"SELECT {values} FROM {rows.either} AS {alias}")
        new = f"SELECT * FROM ({self.sql_over(run.inputs_of(self))}) AS _new WHERE {affected}"
        return difference(run.bench, self.types, new, f"SELECT * FROM {run.rows(self)} AS _old WHERE {affected}")

    def reads_whole(self, alias: str) -> str | None:
        return super().reads_whole(alias) if self._anchor else "a subquery that no equality ties to a key"
