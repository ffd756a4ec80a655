"""Questions about sqlglot's trees."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cache

from sqlglot import exp
from sqlglot.errors import SqlglotError

QUOTES_KEEP_CASE = "quotes_keep_case"
"""A key in a tree's ``meta``."""


def function_name(call: exp.Func) -> str:
    return (call.name if isinstance(call, exp.Anonymous) else call.sql_name()).lower()


def cte_of(table: exp.Table) -> exp.CTE | None:
    """The CTE that this name means where it stands, if any."""
    if table.db or not isinstance(table.this, exp.Identifier):
        return None
    keeps_case = table.root().meta.get(QUOTES_KEEP_CASE)

    def folded(identifier: exp.Identifier) -> str:
        return identifier.name if keeps_case and identifier.quoted else identifier.name.lower()

    inside: exp.Expr = table
    via: exp.Expr | None = None
    while (node := inside.parent) is not None:
        if isinstance(clause := node.args.get("with_"), exp.With):
            visible = clause.expressions
            if inside is clause and via is not None and not clause.recursive:
                visible = visible[: via.index]
            for cte in visible:
                if isinstance(cte, exp.CTE) and folded(cte.args["alias"].this) == folded(table.this):
                    return cte
        via, inside = inside, node
    return None


def from_items(select: exp.Expr) -> list[exp.Expr]:
    first = select.args.get("from_")
    return [*([first.this] if first else []), *(join.this for join in select.args.get("joins") or ())]


def own_nodes(select: exp.Expr) -> Iterator[exp.Expr]:
    """The nodes of one SELECT, and not those of the queries inside it."""
    return select.walk(prune=lambda node: node is not select and isinstance(node, exp.Query | exp.With))


def first_tables(node: exp.Expr, followed: tuple[exp.CTE, ...] = ()) -> Iterator[exp.Table]:
    """The first table in FROM, through subqueries and CTEs; one for each branch of a union."""
    if isinstance(node, exp.SetOperation):
        yield from first_tables(node.this, followed)
        yield from first_tables(node.expression, followed)
    elif isinstance(node, exp.Subquery):
        yield from first_tables(node.this, followed)
    elif isinstance(node, exp.Select):
        for item in from_items(node)[:1]:
            yield from first_tables(item, followed)
    elif isinstance(node, exp.Table):
        if (cte := cte_of(node)) is None:
            yield node
        elif not any(cte is other for other in followed):
            yield from first_tables(cte.this, (*followed, cte))


def reads(node: exp.Expr, wanted: Callable[[exp.Table], bool]) -> bool:
    """Whether a wanted table is read under ``node``, directly or through a CTE."""
    return any(map(wanted, tables_read(node)))


def tables_read(node: exp.Expr) -> Iterator[exp.Table]:
    """Yield the tables under ``node``, and those of the CTEs that it reads."""
    queue, followed = [node], set()
    while queue:
        for found in queue.pop().walk(prune=lambda child: isinstance(child, exp.With | exp.Hint)):
            if not isinstance(found, exp.Table):
                continue
            if (cte := cte_of(found)) is None:
                yield found
            elif id(cte) not in followed:
                followed.add(id(cte))
                queue.append(cte.this)


@cache
def parse_type(text: str, dialect: str) -> exp.DataType:
    """An engine's type as sqlglot's. One that sqlglot doesn't know is UNKNOWN."""
    try:
        return exp.DataType.build(text, dialect=dialect)
    except SqlglotError:
        return exp.DataType(this=exp.DType.UNKNOWN)
