"""What each clause of a query needs of the translation around it: tables, CTEs, new aliases and subqueries."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count

from sqlglot import exp

from airflow_refresh_provider.sql.spark import types
from airflow_refresh_provider.sql.spark.expressions import Expressions
from airflow_refresh_provider.sql.spark.relations import TypedQuery, converted
from airflow_refresh_provider.sql.spark.scopes import Scope, SqlColumn
from airflow_refresh_provider.sql.spark.types import Invalid, Type
from airflow_refresh_provider.sql.spark.values import SqlValue


@dataclass(frozen=True)
class QueryContext(ABC):
    table: Callable[[str, str], list[SqlColumn]]
    """A table's columns, given its name and the alias that it has in the translation."""
    unchecked_call: Callable[[str, str, list[SqlValue]], SqlValue]
    ctes: Mapping[str, TypedQuery] = field(default_factory=dict)
    """The CTEs in scope, by name. The ``sql`` of each is its name in the translation."""
    numbers: Iterator[int] = field(default_factory=count)

    def alias(self) -> str:
        return f"_t{next(self.numbers)}"

    def expressions(self, scope: Scope) -> Expressions:
        return Expressions(scope, self._subquery, self.unchecked_call)

    @abstractmethod
    def query(self, node: exp.Expr, outer: Scope | None = None) -> TypedQuery:
        """Translate a whole query, which may read the columns of ``outer``."""

    def _subquery(self, node: exp.Expr, outer: Scope, beside: Sequence[Type]) -> tuple[str, list[Type]]:
        result = self.query(node, outer)
        if beside:
            result = converted(result, common_types("IN", beside, result.types), self.alias())
        return result.sql, result.types


def common_types(operator: str, left: Sequence[Type], right: Sequence[Type]) -> list[Type]:
    """Return the type that each column of two queries has when an operator such as UNION puts them together."""
    if len(left) != len(right):
        raise Invalid(f"The sides of {operator} have {len(left)} and {len(right)} columns. Make them agree.")
    return [types.common_type(pair) for pair in zip(left, right, strict=True)]
