"""From a query's tree to DuckDB's SQL: CTEs, set operations and the clauses of a SELECT."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import count

from sqlglot import exp

from airflow_refresh_provider.sql.spark import sources, types
from airflow_refresh_provider.sql.spark.casts import unified
from airflow_refresh_provider.sql.spark.expressions import Expressions
from airflow_refresh_provider.sql.spark.relations import TypedQuery, converted, renamed, select, subquery
from airflow_refresh_provider.sql.spark.scopes import Scope, SqlColumn
from airflow_refresh_provider.sql.spark.selects import SelectTranslator, ending
from airflow_refresh_provider.sql.spark.syntax import only_has
from airflow_refresh_provider.sql.spark.types import Invalid, Type, Unchecked
from airflow_refresh_provider.sql.spark.values import SqlValue, joined

_ENDINGS = ("with_", "order", "limit", "offset", "sort", "cluster", "distribute")


@dataclass(frozen=True)
class Queries:
    table: Callable[[str, str], list[SqlColumn]]
    """A table's columns, given its name and the alias that it has in the translation."""
    unchecked_call: Callable[[str, str, list[SqlValue]], SqlValue]
    ctes: Mapping[str, TypedQuery] = field(default_factory=dict)
    """Each has its name in the translation as its ``sql``."""
    numbers: Iterator[int] = field(default_factory=count)

    def alias(self) -> str:
        return f"_t{next(self.numbers)}"

    def expressions(self, scope: Scope) -> Expressions:
        return Expressions(scope, self._subquery, self.unchecked_call)

    def query(self, node: exp.Expr, outer: Scope | None = None) -> TypedQuery:
        if not (clause := node.args.get("with_")):
            return self._body(node, outer)
        queries, definitions = self, []
        for cte in clause.expressions:
            name = self.alias()
            result = queries._cte(cte, name, outer, is_recursive=bool(clause.args.get("recursive")))
            queries = queries._knowing(cte, name, result)
            definitions.append(f"{name} AS ({result.sql})")
        body = queries._body(node, outer)
        if body.sql.startswith("WITH"):
            rows = subquery(body, self.alias())
            body = select(rows.columns, rows.clause)
        recursive = "RECURSIVE " * bool(clause.args.get("recursive"))
        return body._replace(sql=f"WITH {recursive}{', '.join(definitions)} {body.sql}")

    def _knowing(self, cte: exp.CTE, name: str, result: TypedQuery) -> Queries:
        columns = renamed(subquery(result, name).columns, cte.alias_column_names)
        known = TypedQuery(name, [column.name for column in columns], result.types)
        return replace(self, ctes={**self.ctes, cte.alias.lower(): known})

    def _cte(self, cte: exp.CTE, name: str, outer: Scope | None, *, is_recursive: bool) -> TypedQuery:
        node = cte.this
        reads_itself = any(table.name.lower() == cte.alias.lower() for table in node.find_all(exp.Table))
        if not is_recursive or not reads_itself or not isinstance(node, exp.Union):
            return self.query(node, outer)
        only_has(node, "this", "expression")
        start = self.query(node.this, outer)
        step = converted(self._knowing(cte, name, start).query(node.expression, outer), start.types, self.alias())
        return start._replace(sql=f"({start.sql}) UNION ALL ({step.sql})")

    def _body(self, node: exp.Expr, outer: Scope | None) -> TypedQuery:
        if isinstance(node, exp.Select):
            return SelectTranslator(self, node, sources.from_clause(self, node, outer), outer).result()
        if isinstance(node, exp.SetOperation):
            only_has(node, "this", "expression", "distinct", *_ENDINGS)
            result = self._set_operation(node, outer)
        elif isinstance(node, exp.Values):
            result = self.values(node, outer)
        elif isinstance(node, exp.Subquery):
            only_has(node, "this", *_ENDINGS)
            result = self.query(node.this, outer)
        else:
            raise Unchecked(f"{node.key.upper()} as a query")
        if not any(node.args.get(clause) for clause in ("order", "limit", "offset")):
            return result
        rows = subquery(result, self.alias())
        return select(rows.columns, rows.clause + ending(node, rows.columns, self.expressions(Scope(rows.columns))))

    def _set_operation(self, node: exp.SetOperation, outer: Scope | None) -> TypedQuery:
        sides = [self.query(side, outer) for side in (node.this, node.expression)]
        wanted = _common_types(node.key.upper(), sides[0].types, sides[1].types)
        left, right = (converted(side, wanted, self.alias()) for side in sides)
        operator = node.key.upper() + " ALL" * (not node.args.get("distinct"))
        # A long union stays flat, since each level of parentheses costs parsers a level of recursion.
        is_flat = type(node.this) is type(node) and left is sides[0] and left.sql.startswith("(")
        return left._replace(sql=f"{left.sql if is_flat else f'({left.sql})'} {operator} ({right.sql})")

    def values(self, node: exp.Values, outer: Scope | None) -> TypedQuery:
        expressions = self.expressions(Scope((), outer))
        rows = [expressions.arguments(row.expressions) for row in node.expressions]
        if len(set(map(len, rows))) > 1:
            raise Invalid("The rows of VALUES have different numbers of columns. Make them agree.")
        columns = [unified(column) for column in zip(*rows, strict=True)]
        listed = ", ".join(f"({joined(row)})" for row in zip(*columns, strict=True))
        names = [it.alias or f"col{n}" for n, it in enumerate(node.expressions[0].expressions, start=1)]
        source = subquery(TypedQuery(f"VALUES {listed}", names, [column[0].type for column in columns]), self.alias())
        return select(source.columns, source.clause)

    def _subquery(self, node: exp.Expr, outer: Scope, beside: Sequence[Type]) -> tuple[str, list[Type]]:
        result = self.query(node, outer)
        if beside:
            result = converted(result, _common_types("IN", beside, result.types), self.alias())
        return result.sql, result.types


def _common_types(operator: str, left: Sequence[Type], right: Sequence[Type]) -> list[Type]:
    if len(left) != len(right):
        raise Invalid(f"The sides of {operator} have {len(left)} and {len(right)} columns. Make them agree.")
    return [types.common_type(pair) for pair in zip(left, right, strict=True)]
