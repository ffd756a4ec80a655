"""Filters, projections, joins and subqueries: run the SELECT over new slices and over old ones, and subtract.

    SELECT c.name, o.total FROM customers c LEFT JOIN orders o ON o.customer = c.id

Ann's only order is deleted. That makes her row of ``customers`` a seed, and her orders the slice of ``orders``. The new
slices give (Ann, NULL) and the old ones (Ann, 20), so the first is inserted and the second deleted. Outer joins and
subqueries need no rule of their own, and only rows that existed at the same time ever meet.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping

from sqlglot import exp

from airflow_refresh_provider.incremental.changes import Changes, counted, difference, net_changes, signed
from airflow_refresh_provider.incremental.rules.links import Links
from airflow_refresh_provider.incremental.rules.slices import Slice, Slicer
from airflow_refresh_provider.incremental.rules.stage import SelectStage, Stage, StageContext
from airflow_refresh_provider.incremental.workbench import Workbench

_CANNOT_FAIL = (exp.Column, exp.Identifier, exp.Literal, exp.Paren, exp.EQ, exp.LT, exp.LTE, exp.Between, exp.DataType)


class Join(SelectStage):
    is_only_added_up = False
    """Whether its one reader just adds up its changes, exactly. They then needn't be netted, counted or kept."""

    def __init__(self, bench: Workbench, select: exp.Select, inputs: Mapping[str, Stage]) -> None:
        super().__init__(bench, select, inputs)
        self.links = Links(select, inputs)
        self.title = (
            "join by the keys of the changed rows" if len(inputs) > 1 else "filter" * bool(select.args.get("where"))
        )
        self.is_ordered = any(stage.is_ordered for stage in inputs.values())

    def needs_of(self, alias: str) -> tuple[Collection[str], str]:
        """Also give simple conditions such as ``rank = 1``, so that a stored input needn't keep the other rows."""
        simple = [it.copy() for it in self.links.conditions[alias] if all(map(_cannot_fail, it.walk()))]
        for column in (column for condition in simple for column in condition.find_all(exp.Column)):
            column.set("table", None)
        return super().needs_of(alias)[0], " AND ".join(map(self.text_of, simple))

    def changes(self, run: StageContext) -> Changes | None:
        changed = {alias: found for alias, stage in self.inputs.items() if (found := run.changes(stage))}
        if len(changed) > 1 or not changed.keys() <= set(self.links.required):
            slicer = Slicer(run, self, self.links)
            if not slicer.is_one_input_s_changes:
                return self._subtract(run, slicer.slices())
            changed = {alias: slicer.changes[alias] for alias in slicer.seeds}
        # The changes of a single required input are its slices, and carry their signs through.
        [(alias, changes)] = changed.items()
        sql = self.sql_over({**run.inputs_of(self), alias: changes.table}, f"{alias}._sign")
        if self.is_only_added_up:
            return changes._replace(table=f"({sql})")
        if changes.inserted and changes.deleted:
            return net_changes(run.bench, self.types, sql)
        return counted(run.bench, run.bench.keep(sql))

    def _subtract(self, run: StageContext, slices: Mapping[str, Slice]) -> Changes | None:
        if not slices:
            return None
        new = self.sql_over({**run.inputs_of(self), **{alias: it.new for alias, it in slices.items()}})
        old = self.sql_over({**run.inputs_of(self), **{alias: it.old for alias, it in slices.items()}})
        if self.is_only_added_up:
            return Changes(f"({signed(self.types, new, 1)} UNION ALL {signed(self.types, old, -1)})", 1, 1)
        return difference(run.bench, self.types, new, old)

    def reads_whole(self, alias: str) -> str | None:
        while link := self.links.parents.get(alias):
            alias = link.other
        return None if alias in self.links.required else "a subquery or an outer join that no equality ties to a key"

    def lookups(self) -> Iterator[tuple[Stage, list[str]]]:
        for alias, links in self.links.neighbours.items():
            yield from (self.lookup_by(alias, link.own) for link in links.values())
        for alias, parent in self.links.parents.items():
            if parent and not parent.is_loose:
                yield from (self.lookup_by(alias, parent.own), self.lookup_by(parent.other, parent.theirs))


def _cannot_fail(node: exp.Expr) -> bool:
    return isinstance(node, _CANNOT_FAIL) or (isinstance(node, exp.Cast) and isinstance(node.this, exp.Literal))
