"""What the names in a query mean, at one place in it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from sqlglot import exp

from airflow_refresh_provider.incremental.rules.stage import NotMaintainable, Stage


def name_of_clause(argument: str) -> str:
    """What users call an argument of sqlglot's."""
    return {"pivots": "PIVOT", "sample": "TABLESAMPLE", "locks": "FOR UPDATE"}.get(
        argument, argument.upper().replace("_", " ")
    )


class Named(NamedTuple):
    name: str
    """Folded as its dialect folds it. Empty where the engine makes one up."""
    value: exp.Expr


class NamedStage(NamedTuple):
    stage: Stage
    columns: Mapping[str, str]
    """The user's name for each column of the stage that the user sees."""


@dataclass(frozen=True)
class NameScope:
    columns: Sequence[Named] = ()
    """As ``*`` gives them."""
    tables: Mapping[str, Sequence[Named]] = field(default_factory=dict)
    """By alias. A function's one value, which its alias alone can name, is also under ``alias()``, with no name."""
    outer: NameScope | None = None
    ctes: Mapping[str, Callable[[], NamedStage]] = field(default_factory=dict)
    withs: tuple[exp.With, ...] = ()
    """The clauses that define those, outermost first."""

    @property
    def closed(self) -> NameScope:
        """With the CTEs, and no columns."""
        return NameScope(ctes=self.ctes, withs=self.withs)

    def inside(self, columns: Sequence[Named], tables: Mapping[str, Sequence[Named]]) -> NameScope:
        return replace(self, columns=columns, tables=tables, outer=self)

    def find(self, table: str | None, name: str) -> exp.Expr | None:
        """A column, from the innermost FROM that has it."""
        if table is None or table in self.tables:
            found = [it.value for it in (self.columns if table is None else self.tables[table]) if it.name == name]
            if len(found) > 1:
                raise NotMaintainable(f"two columns named {name}")
            if found or table is not None:
                return found[0].copy() if found else None
        return self.outer.find(table, name) if self.outer else None
