"""Taking GROUP BY and aggregates out of a SELECT, into stages that give one row for each group."""

from __future__ import annotations

import re
from collections.abc import Sequence

from sqlglot import exp

from airflow_refresh_provider.errors import QueryError
from airflow_refresh_provider.incremental.planning.inputs import Inputs, column, own_aliases, select_from
from airflow_refresh_provider.incremental.planning.projection import Projection, output_or_itself, with_outputs
from airflow_refresh_provider.incremental.planning.totals import Totals
from airflow_refresh_provider.incremental.rules.partitions import Partitions
from airflow_refresh_provider.incremental.rules.stage import NotMaintainable
from airflow_refresh_provider.sql.trees import function_name

_SETS = (exp.Rollup, exp.Cube, exp.GroupingSets, exp.Tuple)
_WRAPPERS = (exp.Filter, exp.WithinGroup, exp.IgnoreNulls, exp.RespectNulls)
_IGNORES_ORDER = re.compile(
    r"(count|sum|avg|min|max|median|every|corr|grouping)$|approx_|bit|bool_|covar_|logical_|percentile_|quantile|regr_|stddev|var"
)


def grouping_keys(node: exp.Expr) -> list[exp.Expr]:
    """The expressions in a GROUP BY clause, through any grouping sets."""
    if isinstance(node, (exp.Group, exp.Paren, *_SETS)):
        return [key for part in node.iter_expressions() for key in grouping_keys(part)]
    return [node]


def _name_of(call: exp.Expr) -> str:
    return next(map(function_name, call.find_all(exp.Func, bfs=False)))


def is_call_of(node: exp.Expr, name: str) -> bool:
    return isinstance(node, exp.Func) and function_name(node) == name


def ignores_order(call: exp.Expr) -> bool:
    return bool(_IGNORES_ORDER.match(_name_of(call)))


def _after_grouping(select: exp.Select) -> list[exp.Expr]:
    return [*select.expressions, *filter(None, map(select.args.get, ("having", "qualify")))]


def _whole_call(call: exp.Expr) -> exp.Expr | None:
    """Return a call with its FILTER or WITHIN GROUP, or None if it is a window's function."""
    while isinstance(call.parent, _WRAPPERS) and call.arg_key == "this":
        call = call.parent
    return None if isinstance(call.parent, exp.Window) and call.arg_key == "this" else call


def aggregates_in(select: exp.Select, inputs: Inputs) -> list[exp.Expr]:
    """The calls that aggregate this SELECT's rows, which may stand in one of its subqueries."""

    def is_ours(call: exp.Expr) -> bool:
        inner = call.find_ancestor(exp.Select)
        aliases = {it.table for it in call.find_all(exp.Column)}
        return inner is select or bool(inner and aliases and not aliases & own_aliases(inner))

    functions = [node for part in _after_grouping(select) for node in part.find_all(exp.AggFunc, exp.Anonymous)]
    calls = [(node, call) for node in functions if (call := _whole_call(node)) and is_ours(call)]
    found = [call for node, call in calls if isinstance(node, exp.AggFunc) or call is not node]
    unknown = [call for _, call in reversed(calls) if not _overlaps(call, found) and not call.find(exp.Window)]
    if unknown and _aggregate(select, unknown, inputs):
        for call in unknown:  # The innermost first.
            if not _overlaps(call, found) and _aggregate(select, [call], inputs):
                found.append(call)
    return found


def _overlaps(call: exp.Expr, others: Sequence[exp.Expr]) -> bool:
    return any(_is_in(call, other) or _is_in(other, call) for other in others)


def _is_in(node: exp.Expr | None, outer: exp.Expr) -> bool:
    while node is not None and node is not outer:
        node = node.parent
    return node is outer


def _aggregate(select: exp.Select, calls: Sequence[exp.Expr], inputs: Inputs) -> bool:
    """Only the engine knows all of its aggregates. They give a row for no rows, and can't stand beside plain columns."""
    if not any(call.find(exp.Column, exp.Star) for call in calls):
        return False
    probe = inputs.over_stand_ins(with_outputs(select, calls).where(exp.false(), append=False))
    try:
        inputs.bench.describe(probe)
    except QueryError:
        return len(calls) > 1
    return bool(inputs.bench.fetch(f"SELECT 1 FROM ({probe}) AS _probe"))


def over_groups(select: exp.Select, calls: Sequence[exp.Expr], inputs: Inputs) -> exp.Select:
    """The same result, as a SELECT that doesn't aggregate. ``calls`` are its aggregates."""
    rows = Projection(select, inputs)
    group = _group_clause(select, calls, rows)
    keys = list(rows.outputs)
    calls = list(dict.fromkeys(calls))
    lowered = [_over_columns(call, rows) for call in calls]
    source = rows.finish()

    # Grouping sets mix all keys but the ones that stand outside them.
    unmixed = list(dict.fromkeys(key.name for key in group.expressions if isinstance(key, exp.Column)))
    has_sets = group.find(*_SETS) is not None
    if has_sets and not all(map(rows.reads_rows, keys)):
        raise NotMaintainable("a constant in grouping sets")
    key_columns = [column(rows.alias, f"c{place}") for place in range(len(keys))]
    # A key such as current_date() is one value to a view, but a stream's earlier batches had others.
    keeps_calls = inputs.only_gains_rows(rows.alias)
    stored = [key for key in keys if rows.reads_rows(key) or (keeps_calls and key.find(exp.Func))]
    totals = Totals(inputs, rows.alias, [key.name for key in key_columns])
    if totals.takes(lowered):
        inputs.add(totals.stage(), rows.alias)
        outputs, construct = totals.rolled_up(), "grouping sets" if has_sets else "each group's totals"
    elif source.is_ordered and not all(call.find(exp.Order) or ignores_order(call) for call in lowered):
        raise NotMaintainable("an aggregate that relies on a subquery's ORDER BY")
    else:
        names = (_name_of(call) for call in lowered if not Totals.can_merge(call) and not Totals.is_distinct(call))
        outputs, construct = dict(enumerate(lowered)), f"{next(names, 'avg')}()"

    if totals.is_enough and not has_sets:
        alias, places = rows.alias, {name: column(rows.alias, str(name)) for name in outputs}
    else:
        grouped = select_from(rows.alias, [*key_columns, *outputs.values()], group=group if group.expressions else None)
        alias = inputs.add(Partitions(inputs.bench, grouped, inputs.read_by(grouped), unmixed, construct))
        places = {name: column(alias, f"c{len(keys) + place}") for place, name in enumerate(outputs)}
    values = {key: column(alias, f"c{place}") for place, key in enumerate(keys) if key in stored}
    replacements = {**values, **dict(zip(calls, totals.values(places) or places.values(), strict=False))}

    def over_group(node: exp.Expr) -> exp.Expr:
        is_foreign = node in calls and node.find_ancestor(exp.Select) and not rows.reads_rows(node)
        if node in replacements and not is_foreign and (node not in calls or _whole_call(node) is node):
            return replacements[node].copy()
        if isinstance(node, exp.Column) and rows.reads_rows(node):
            raise NotMaintainable("a column that is neither grouped nor aggregated")
        return node

    having, qualify = (it and it.transform(over_group) for it in map(select.args.get, ("having", "qualify")))
    where = having and exp.Where(this=having.this)
    return select_from(alias, [it.transform(over_group) for it in select.expressions], where=where, qualify=qualify)


def _group_clause(select: exp.Select, calls: Sequence[exp.Expr], rows: Projection) -> exp.Group:
    """Return the GROUP BY clause over the projection's columns, the first of which become the keys."""
    group = select.args["group"].copy() if select.args.get("group") else exp.Group()
    if group.args.get("all") and not group.expressions:
        plain = [
            it for it in select.expressions if rows.reads_rows(it) and not any(_overlaps(it, [call]) for call in calls)
        ]
        group = exp.Group(expressions=[it.copy() for it in plain])
    for key in grouping_keys(group):
        if is_call_of(key, "session_window"):  # A row's session depends on the other rows, so it is no key.
            raise NotMaintainable("session_window()")
        key.replace(rows.column_for(output_or_itself(select, key)))
    # PostgreSQL lets a primary key stand for its table's other columns, but a slice of the table has no such key.
    grouped = {found for key in rows.outputs for found in key.find_all(exp.Column)}
    for part in _after_grouping(select):
        for node in part.walk(prune=lambda it: any(it is call for call in calls)):
            if isinstance(node, exp.Column) and rows.reads_rows(node) and node not in grouped:
                group.append("expressions", rows.column_for(node))
    return group


def _over_columns(call: exp.Expr, rows: Projection) -> exp.Expr:
    """What DISTINCT applies to becomes a column, unless a FILTER spares some rows from being computed."""
    if not isinstance(call, exp.Filter) and isinstance(distinct := call.args.get("this"), exp.Distinct):
        for value in distinct.expressions:
            if not isinstance(value, exp.Tuple):  # A table can't hold a row of no type.
                rows.column_for(value)
    return rows.over_columns(call)
