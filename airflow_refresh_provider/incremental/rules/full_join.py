"""``FULL JOIN`` of two inputs: cut both to the keys that changed in either.

    SELECT * FROM planned p FULL JOIN actual a ON a.day = p.day

A row of ``actual`` arrives for Monday. The old slices for Monday give (plan, NULL), and the new ones (plan, actual).
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from sqlglot import exp

from airflow_refresh_provider.incremental.changes import Changes
from airflow_refresh_provider.incremental.rules.join import Join
from airflow_refresh_provider.incremental.rules.links import Link, conjuncts, links_of
from airflow_refresh_provider.incremental.rules.slices import ALL_ROWS, Slicer
from airflow_refresh_provider.incremental.rules.stage import NotMaintainable, Stage, StageContext
from airflow_refresh_provider.incremental.workbench import Workbench


class FullJoin(Join):
    def __init__(self, bench: Workbench, select: exp.Select, inputs: Mapping[str, Stage]) -> None:
        super().__init__(bench, select, inputs)
        [join] = select.args["joins"]
        left, right = select.args["from_"].this.alias, join.this.alias
        if inputs.keys() != {left, right}:
            raise NotMaintainable("a FULL JOIN with a subquery in its condition")
        # Rows that match nothing stay in the result, so no condition rules one out, and neither side asks for the other.
        self.links.conditions, self.links.parents = {left: [], right: []}, {}
        self.links.required = [left, right]
        exact = [it for it in links_of(left, conjuncts(join.args.get("on")), [right]) if not it.is_loose]
        self._keys = {left: exact[0].own, right: exact[0].theirs} if exact else {}

    def changes(self, run: StageContext) -> Changes | None:
        slicer, slices = Slicer(run, self, self.links), {}
        for alias in self.inputs:
            conditions = [
                slicer.matching(Link(other, self._keys[alias], self._keys[other]), seeds) if self._keys else ALL_ROWS
                for other, seeds in slicer.seeds.items()
            ]
            slices[alias] = slicer.cut(alias, conditions)
        return self._subtract(run, slices)

    def reads_whole(self, alias: str) -> str | None:
        return None if self._keys else "a FULL JOIN with no equality"

    def lookups(self) -> Iterator[tuple[Stage, list[str]]]:
        return (self.lookup_by(alias, keys) for alias, keys in self._keys.items())
