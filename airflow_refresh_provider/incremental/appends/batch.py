"""A query over new rows, rewritten so that it gives only what they add to its result."""

from __future__ import annotations

from collections.abc import Collection
from functools import cached_property

from sqlglot import exp

from airflow_refresh_provider.incremental.appends.analysis import Growing, NotBatchable, fixed_branches
from airflow_refresh_provider.sql.parsing import parse_to_rewrite
from airflow_refresh_provider.sql.repairs.refusals import Misread


class Batch:
    """``sql`` reads new rows under the table names in ``growing``. The methods raise ``NotBatchable``."""

    def __init__(self, sql: str, dialect: str, growing: Collection[str]) -> None:
        self._sql, self._dialect = sql, dialect
        self._is_growing: Growing = lambda table: table.name in growing

    @cached_property
    def _tree(self) -> exp.Expr:
        try:
            return parse_to_rewrite(self._sql, self._dialect)
        except Misread as syntax:
            raise NotBatchable(str(syntax)) from None

    def added_rows(self) -> str:
        """SQL for the rows that the new rows add to the result."""
        tree = self._tree.copy()
        return tree.sql(self._dialect) if _silence_fixed_branches(tree, self._is_growing) else self._sql

    def calls_unknown_function(self) -> bool:
        return self._tree.find(exp.Anonymous) is not None

    def over_no_rows(self) -> str:
        """SQL for ``added_rows`` as if no rows were new. It gives no rows, unless something in it aggregates."""
        tree = self._tree.copy()
        _silence_fixed_branches(tree, self._is_growing)
        for table in [table for table in tree.find_all(exp.Table) if self._is_growing(table)]:
            bare = exp.Table(this=table.this.copy(), db=table.args.get("db"), catalog=table.args.get("catalog"))
            table.replace(exp.Subquery(this=exp.select("*").from_(bare).where("1 = 0"), alias=table.args.get("alias")))
        return tree.sql(self._dialect)


def _silence_fixed_branches(tree: exp.Expr, growing: Growing) -> bool:
    """Make a union's other branches give no rows. They stay, since they have a say in its names and types."""
    branches = fixed_branches(tree, growing)
    for branch in branches:
        branch.replace(_emptied(branch.copy()))
    return bool(branches)


def _emptied(query: exp.Expr) -> exp.Expr:
    # Not wrapped in a subquery, where PostgreSQL would settle a bare NULL's type as text.
    if isinstance(query, exp.Query):
        return exp.Subquery(this=query.unnest().limit(0))  # type: ignore[attr-defined]
    return exp.select("*").from_(exp.Subquery(this=query, alias="_fixed")).where("1 = 0")
