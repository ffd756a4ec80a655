"""Whether a streaming table's query aggregates its stream, and whether totals can be kept for that.

    SELECT day, sum(total) FROM STREAM orders JOIN shops USING (shop) GROUP BY day HAVING count(*) > 10

What lies under the aggregate must work batch by batch, like any stream's query. What lies above it may read only the totals.
This goes by the text, so that a definition is refused when it is parsed. ``StreamView`` checks again with the engine's help.
"""

from __future__ import annotations

from collections.abc import Iterator

from msgspec.structs import replace
from sqlglot import exp

from airflow_refresh_provider.errors import InvalidValue
from airflow_refresh_provider.incremental.appends.analysis import (
    Growing,
    NotBatchable,
    fixed_branches,
    outline,
    refuse_stream,
)
from airflow_refresh_provider.incremental.planning.grouping import is_call_of
from airflow_refresh_provider.model.pipeline import Query
from airflow_refresh_provider.sql.trees import function_name, own_nodes, reads

OTHER_ROWS = "joining or uniting other rows with an aggregate"
_HAS_TOTALS = (exp.Count, exp.CountIf, exp.Sum, exp.Avg, exp.Min, exp.Max, exp.Grouping, exp.GroupingId)
_AFTER_GROUPING = ("distinct", "group", "having", "qualify", "windows", "order", "limit", "offset")
_TOTALS = "_refresh_totals"


def checked_stream(query: Query, dialect: str, *, may_aggregate: bool) -> Query:
    """Return a query with ``aggregates_stream`` set. Raises ``InvalidValue`` if it can't feed a streaming table."""
    if not query.streams:
        return query
    tree, growing = outline(query, dialect, lambda reference: reference.stream)
    try:
        aggregates = may_aggregate and _check_aggregates(tree, growing)
        if not aggregates:
            fixed_branches(tree, growing)
    except NotBatchable as obstacle:
        raise InvalidValue(refuse_stream(str(obstacle))) from None
    if aggregates and (both := set(query.streams) & set(query.read_whole)):
        raise InvalidValue(refuse_stream(f"a lookup of {min(it.name for it in both)} under an aggregate"))
    return replace(query, aggregates_stream=aggregates)


def _check_aggregates(tree: exp.Expr, growing: Growing) -> bool:
    """Return whether the stream is aggregated. Each such part of the tree is checked, and gives way to a stand-in."""
    root = exp.Subquery(this=tree)
    for query in [it for it in _innermost_first(tree) if _groups_rows(it)]:
        if query.root() is root and reads(query, growing):
            if reads(query, _is_totals):
                raise NotBatchable(OTHER_ROWS)
            _take_grouping_away(query)
            fixed_branches(query, growing)
            stand_in = exp.select("*").from_(_TOTALS)
            query.replace(stand_in)
    if not reads(root, _is_totals):
        return False
    if reads(root, lambda table: not _is_totals(table)):
        raise NotBatchable(OTHER_ROWS)
    return True


def _is_totals(table: exp.Table) -> bool:
    return table.name == _TOTALS


def _innermost_first(tree: exp.Expr) -> Iterator[exp.Expr]:
    """Yield each node after those that it contains, and after the CTEs that it may read."""
    stack = [(tree, False)]
    while stack:
        node, is_ready = stack.pop()
        if is_ready:
            yield node
        else:
            parts = sorted(node.iter_expressions(), key=lambda it: not isinstance(it, exp.With))
            stack += [(node, True), *((part, False) for part in reversed(parts))]


def _aggregates_of(select: exp.Expr) -> list[exp.AggFunc]:
    """Return the calls that aggregate a SELECT's rows, and so not the function of a window."""

    def is_of_a_window(call: exp.Expr) -> bool:
        while isinstance(call.parent, exp.Filter | exp.IgnoreNulls | exp.RespectNulls):
            call = call.parent
        return isinstance(call.parent, exp.Window) and call.arg_key == "this"

    return [node for node in own_nodes(select) if isinstance(node, exp.AggFunc) and not is_of_a_window(node)]


def _groups_rows(node: exp.Expr) -> bool:
    if isinstance(node, exp.Select):
        return any(map(node.args.get, ("distinct", "group", "having"))) or bool(_aggregates_of(node))
    return isinstance(node, exp.Union) and bool(node.args.get("distinct"))


def _take_grouping_away(query: exp.Expr) -> None:
    """Leave a query for the rows that are aggregated. Raises ``NotBatchable`` for an aggregate that has no totals."""
    calls = _aggregates_of(query) if isinstance(query, exp.Select) else []
    for call in calls:
        if not isinstance(call, _HAS_TOTALS) and not isinstance(call.this, exp.Distinct):
            raise NotBatchable(f"the aggregate {function_name(call)}()")
    if any(is_call_of(node, "session_window") for node in own_nodes(query)):
        raise NotBatchable("session_window()")
    later: tuple[str, ...] = ("distinct", "order", "limit", "offset")
    if calls or query.args.get("group") or query.args.get("having"):
        later = _AFTER_GROUPING
        # A subquery stays, since it may read the stream too.
        subqueries = (it for it in own_nodes(query) if it is not query and _is_in_an_expression(it))
        query.set("expressions", [exp.Literal.number(1), *(it.copy() for it in subqueries)])
    elif isinstance(distinct := query.args.get("distinct"), exp.Distinct) and distinct.args.get("on"):
        raise NotBatchable("DISTINCT ON")
    for clause in later:
        query.set(clause, None)


def _is_in_an_expression(node: exp.Expr) -> bool:
    return isinstance(node, exp.Query) and not isinstance(node.parent, exp.From | exp.Join | exp.Lateral)
