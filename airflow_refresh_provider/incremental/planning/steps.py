"""From a resolved query to stages. Each step takes one construct off the outside, and plans what is left."""

from __future__ import annotations

from collections.abc import Sequence

from sqlglot import exp

from airflow_refresh_provider.errors import QueryError
from airflow_refresh_provider.incremental.planning.grouping import (
    aggregates_in,
    grouping_keys,
    ignores_order,
    over_groups,
)
from airflow_refresh_provider.incremental.planning.inputs import Inputs, cast, column, select_from
from airflow_refresh_provider.incremental.planning.projection import Projection, join_of, output_or_itself, with_outputs
from airflow_refresh_provider.incremental.rules.partitions import Partitions
from airflow_refresh_provider.incremental.rules.stage import NotMaintainable, Stage
from airflow_refresh_provider.incremental.rules.top import Top
from airflow_refresh_provider.incremental.rules.union_all import UnionAll
from airflow_refresh_provider.sql.trees import own_nodes


def stage_of(query: exp.Expr, inputs: Inputs) -> Stage:
    """Return the stage for a resolved query. The stage's first columns are the query's."""
    query = query.unnest()
    if not isinstance(query, exp.Select):
        return _set_operation(query, inputs)
    distinct = query.args.get("distinct")
    if query.args.get("limit") or query.args.get("offset"):
        return _limit(query, inputs)
    if distinct and distinct.args.get("on"):
        return _distinct_on(query, inputs)
    if query.args.get("order"):
        stage = stage_of(_without(query, "order"), inputs)
        stage.is_ordered = True
        return stage
    if distinct:
        return _distinct(stage_of(_without(query, "distinct"), inputs), len(query.expressions), inputs)
    calls = aggregates_in(query, inputs)
    if calls or query.args.get("group") or query.args.get("having"):
        query = over_groups(query, calls, inputs)
    if query.args.get("qualify") or any(isinstance(node, exp.Window) for node in own_nodes(query)):
        return _windows(query, inputs)
    return join_of(query, inputs)


def _without(select: exp.Select, *clauses: str) -> exp.Select:
    select = select.copy()
    for clause in clauses:
        select.set(clause, None)
    return select


def _first_columns(alias: str, width: int) -> list[exp.Expr]:
    return [column(alias, f"c{place}") for place in range(width)]


def _distinct(stage: Stage, width: int, inputs: Inputs) -> Stage:
    alias = inputs.add(stage)
    group = exp.Group(expressions=_first_columns(alias, width))
    return stage_of(select_from(alias, _first_columns(alias, width), group=group), inputs)


def _sorted_by_outputs(select: exp.Select, rows: exp.Select, alias: str) -> exp.Order | None:
    """A SELECT's ORDER BY, over the input ``alias`` that ``rows`` will be. Those gain the outputs that it needs."""
    if (order := select.args.get("order")) is None:
        return None
    sorted_by: exp.Order = order.copy()
    for term in sorted_by.expressions:
        if (value := output_or_itself(select, term.this)) not in rows.expressions:
            if isinstance(distinct := rows.args.get("distinct"), exp.Distinct) and not distinct.args.get("on"):
                raise NotMaintainable("DISTINCT that is sorted by something else")
            rows.append("expressions", value.copy())
        term.set("this", column(alias, f"c{rows.expressions.index(value)}"))
    return sorted_by


def _whole_number(clause: exp.Expr | None) -> int | None:
    """Return the number of a LIMIT, FETCH or OFFSET: 0 for no clause, and None unless it is a plain count."""
    if clause is None:
        return 0
    options = clause.args.get("limit_options")
    number = clause.args.get("count") or clause.expression or exp.Literal.number(1)
    is_plain = not (options and (options.args.get("percent") or options.args.get("with_ties")))
    return int(number.name) if is_plain and number.is_int else None


def _limit(select: exp.Select, inputs: Inputs) -> Stage:
    limit, offset = select.args.get("limit"), select.args.get("offset")
    if any(clause and clause.find(exp.Query) for clause in (limit, offset)):
        raise NotMaintainable("a subquery in LIMIT")
    rows, alias = _without(select, "limit", "offset"), inputs.new_alias()
    order = _sorted_by_outputs(select, rows, alias)
    inputs.add(
        source := stage_of(rows if order and rows.args.get("distinct") else _without(rows, "order"), inputs), alias
    )
    if source.is_ordered and order is None:
        raise NotMaintainable("a LIMIT that relies on a subquery's ORDER BY")

    def first(**clauses: exp.Expr | None) -> exp.Select:
        copies = {name: clause.copy() for name, clause in {"order": order, **clauses}.items() if clause}
        return select_from(alias, _first_columns(alias, len(rows.expressions)), **copies)

    count, skipped = _whole_number(limit) if limit else None, _whole_number(offset)
    if count is not None and skipped is not None:
        most = exp.Limit(expression=exp.Literal.number(count + skipped))
        inputs.add(source := Top(inputs.bench, first(limit=most), {alias: source}, count + skipped), alias)
        if not skipped:
            return source
    stage = Partitions(inputs.bench, first(limit=limit, offset=offset), {alias: source}, [], "LIMIT and OFFSET")
    stage.is_ordered = True
    return stage


def _by_keys(stage: Stage, keys: int, width: int, inputs: Inputs, *, has_condition: bool = False) -> Stage:
    """The user's columns from a stage that gives its keys first, and perhaps a condition last."""
    alias = inputs.add(stage)
    where = exp.Where(this=column(alias, f"c{keys + width}")) if has_condition else None
    if keys or where:
        return join_of(select_from(alias, _first_columns(alias, keys + width)[keys:], where=where), inputs)
    return stage


def _distinct_on(select: exp.Select, inputs: Inputs) -> Stage:
    keys = [output_or_itself(select, key).copy() for key in grouping_keys(select.args["distinct"].args["on"])]
    rows, alias = _without(select, "distinct", "order"), inputs.new_alias()
    if _gives_sets(rows, inputs):  # The engine would make those rows after it has picked one.
        raise NotMaintainable("DISTINCT ON with a function that gives several rows")
    _drop_numbers(rows)
    rows.set("expressions", [*keys, *rows.expressions])
    order = _sorted_by_outputs(select, rows, alias)
    inputs.add(source := stage_of(rows, inputs), alias)
    if source.is_ordered:
        raise NotMaintainable("a DISTINCT ON that may rely on a subquery's ORDER BY")
    on = exp.Distinct(on=exp.Tuple(expressions=[column(alias, f"c{keys.index(key)}") for key in keys]))
    first = select_from(alias, _first_columns(alias, len(keys) + len(select.expressions)), distinct=on, order=order)
    stage = Partitions(inputs.bench, first, {alias: source}, [f"c{n}" for n in range(len(keys))], "DISTINCT ON")
    stage.is_ordered = order is not None
    return _by_keys(stage, len(keys), len(select.expressions), inputs)


def _gives_sets(select: exp.Select, inputs: Inputs) -> bool:
    """Whether an output calls a function that gives several rows. The engine refuses those inside a CASE."""
    if not any(output.find(exp.Anonymous, exp.Unnest, exp.Explode) for output in select.expressions):
        return False
    probe = select.select(*(exp.case().when(exp.true(), it.copy()) for it in select.expressions))
    try:
        inputs.describe(probe)
    except QueryError:
        return True
    return False


def _drop_numbers(select: exp.Select) -> None:
    """Spell out the outputs that GROUP BY names by number, before the outputs move."""
    for key in grouping_keys(select.args.get("group") or exp.Group()):
        if not (value := output_or_itself(select, key)).is_int:
            key.replace(value.copy())


def _windows(select: exp.Select, inputs: Inputs) -> Stage:
    windows = [node for node in own_nodes(select) if isinstance(node, exp.Window)]
    partitions: list[Sequence[exp.Expr]] = [window.args.get("partition_by") or [] for window in windows] or [[]]
    shared = [key for key in partitions[0] if all(key in it for it in partitions)]
    if all(partitions) and not shared:
        return _windows(_over_first_windows(select, partitions[0][0], inputs), inputs)
    rows = Projection(select, inputs)
    keys = list(dict.fromkeys(map(rows.column_for, shared)))
    qualify = select.args.get("qualify")
    outputs = [rows.over_columns(it) for it in (*select.expressions, *([qualify.this] if qualify else []))]
    source = rows.finish()
    if source.is_ordered and not all(
        it.args.get("order") or (ignores_order(it.this) and not it.args.get("spec")) for it in windows
    ):
        raise NotMaintainable("a window function that may rely on a subquery's ORDER BY")
    windowed, names = select_from(rows.alias, [*keys, *outputs]), [key.name for key in keys]
    stage = Partitions(inputs.bench, windowed, {rows.alias: source}, names, "a window function")
    return _by_keys(stage, len(keys), len(select.expressions), inputs, has_condition=qualify is not None)


def _over_first_windows(select: exp.Select, key: exp.Expr, inputs: Inputs) -> exp.Select:
    """The same result, over a stage that has computed the windows that are partitioned by this key."""
    rows = Projection(select, inputs)
    for node in own_nodes(select):
        if isinstance(node, exp.Window) and key in node.args["partition_by"]:
            rows.column_for(node)
    outputs = [rows.over_columns(output) for output in select.expressions]
    qualify = select.args.get("qualify") and rows.over_columns(select.args["qualify"])
    inputs.add(_windows(with_outputs(select, rows.outputs), inputs), rows.alias)
    return select_from(rows.alias, outputs, qualify=qualify)


def _set_operation(query: exp.Expr, inputs: Inputs) -> Stage:
    sides = [query.this.unnest(), query.expression.unnest()]
    types = {f"c{place}": field.type for place, field in enumerate(inputs.describe(query))}
    branches = {inputs.add(stage): stage for stage in (_in_types(side, types, inputs) for side in sides)}
    if isinstance(query, exp.Union):
        stage = UnionAll(branches, types)
        return _distinct(stage, len(types), inputs) if query.args.get("distinct") else stage
    left, right = (select_from(alias, _first_columns(alias, len(types))) for alias in branches)
    alias = exp.TableAlias(this=exp.Identifier(this="_both"))
    both = exp.Subquery(this=type(query)(this=left, expression=right, distinct=query.args.get("distinct")), alias=alias)
    select = exp.Select(expressions=_first_columns("_both", len(types)), from_=exp.From(this=both))
    return Partitions(inputs.bench, select, branches, list(types), query.key.upper())


def _in_types(query: exp.Expr, types: dict[str, str], inputs: Inputs) -> Stage:
    stage = stage_of(query, inputs)
    if all(stage.all_types[name] == type_ for name, type_ in types.items()):
        return stage
    alias = inputs.add(stage)
    return join_of(select_from(alias, [cast(column(alias, name), type_) for name, type_ in types.items()]), inputs)
