"""A pipeline's query as SQL for its engine, over all rows or over the new ones."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import sqlglot
from sqlglot import exp

from airflow_refresh_provider.engines.base import Session
from airflow_refresh_provider.incremental.analysis import Growing, fixed_branches
from airflow_refresh_provider.model.pipeline import Query, Reference
from airflow_refresh_provider.sql.tokens import quote_name


def whole_relation(session: Session, reference: Reference, dialect: str) -> str:
    if reference.source.kind == "unknown":
        return reference.source.location
    return quote_name(*session.relation(reference.source, stream=reference.stream), dialect=dialect)


def over_all_rows(session: Session, query: Query, dialect: str) -> str:
    return session.translate(query.render(lambda reference: whole_relation(session, reference, dialect)), dialect)


class Batch:
    """The query with some references reading only what was appended since their version."""

    def __init__(
        self, session: Session, query: Query, dialect: str, grows: Callable[[Reference], bool], since: Mapping[str, str]
    ) -> None:
        self._dialect = session.dialect
        self._growing_names: set[str] = set()

        def relation(reference: Reference) -> str:
            if not grows(reference):
                return whole_relation(session, reference, dialect)
            source = reference.source
            known = source.key in since
            parts = session.new_rows(source, since[source.key]) if known else session.relation(source, stream=True)
            self._growing_names.add(parts[-1])
            return quote_name(*parts, dialect=dialect)

        self._sql = session.translate(query.render(relation), dialect)

    def parse(self) -> tuple[exp.Expr, Growing]:
        return sqlglot.parse_one(self._sql, read=self._dialect), lambda table: table.name in self._growing_names

    def added_rows(self) -> str:
        """SQL for the rows that the new rows add to the result. Raises ``NotBatchable``."""
        tree, growing = self.parse()
        return tree.sql(self._dialect) if silence_fixed_branches(tree, growing) else self._sql

    def grouped_rows(self) -> exp.Expr:
        """The grouped query over the new rows alone."""
        tree, growing = self.parse()
        silence_fixed_branches(tree, growing, may_group=True)
        return tree

    def without_new_rows(self) -> str:
        """The same over no new rows at all, which gives no rows unless something aggregates."""
        tree, growing = self.parse()
        silence_fixed_branches(tree, growing)
        for table in [table for table in tree.find_all(exp.Table) if growing(table)]:
            bare = exp.Table(this=table.this.copy(), db=table.args.get("db"), catalog=table.args.get("catalog"))
            table.replace(exp.Subquery(this=exp.select("*").from_(bare).where("1 = 0"), alias=table.args.get("alias")))
        return tree.sql(self._dialect)


def silence_fixed_branches(tree: exp.Expr, growing: Growing, *, may_group: bool = False) -> bool:
    """Make a union's other branches give no rows. They stay, since they have a say in its names and types."""
    branches = fixed_branches(tree, growing, may_group=may_group)
    for branch in branches:
        branch.replace(_emptied(branch.copy()))
    return bool(branches)


def _emptied(query: exp.Expr) -> exp.Expr:
    # Not wrapped in a subquery, where PostgreSQL would settle a bare NULL's type as text.
    if isinstance(query, exp.Query):
        return exp.Subquery(this=query.unnest().limit(0))  # type: ignore[attr-defined]
    return exp.select("*").from_(exp.Subquery(this=query, alias="_fixed")).where("1 = 0")
