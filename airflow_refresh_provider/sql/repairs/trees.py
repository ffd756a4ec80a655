"""Repairs to a query's tree: the precedence of operators, and the syntax that was disguised as calls."""

from __future__ import annotations

from sqlglot import exp

from airflow_refresh_provider.sql.repairs import tokens
from airflow_refresh_provider.sql.repairs.intervals import show_digits
from airflow_refresh_provider.sql.repairs.refusals import misreads

Kinds = tuple[type[exp.Expr], ...]
COMPARISONS: Kinds = (exp.EQ, exp.NEQ, exp.LT, exp.LTE, exp.GT, exp.GTE, exp.NullSafeEQ)
_TESTS: Kinds = (exp.Is, exp.NullSafeEQ, exp.NullSafeNEQ)
_PRODUCTS: Kinds = (exp.Mul, exp.Div, exp.IntDiv)
_SETS = {"ROLLUP ": exp.Rollup, "CUBE ": exp.Cube, "GROUPING SETS ": exp.GroupingSets}
_LONGEST_CHAIN = 64
"""Shorter unions keep their shape, from which their stored states have their names."""
_WRITTEN_BACK = (*tokens.SPARK, "duckdb", "postgres")
"""The dialects whose trees we take apart, and not only search."""


def repaired_tree(tree: exp.Expr, dialect: str) -> exp.Expr:
    holder = exp.Paren(this=tree)
    for call in list(tree.find_all(exp.Anonymous)):
        _undisguise(call)
    for node in reversed(list(holder.walk())):
        if isinstance(node, exp.Mod):
            _bind_as_a_product(node)
        elif isinstance(node, exp.Interval):
            show_digits(node)
        elif isinstance(node, exp.Intersect) and dialect in _WRITTEN_BACK:
            _bind_before_unions(node)
        elif isinstance(node, exp.Array) and dialect == "duckdb":
            _keep_brackets(node)
    if misreads("2 * MOD(a, 4)", "postgres", "2 * (a % 4)"):
        for remainder in list(holder.find_all(exp.Mod)):
            _keep_together(remainder)
    for union in [it for it in holder.find_all(exp.Union) if not _continues(it.parent, it)]:
        _balance(union)
    if dialect in _WRITTEN_BACK and misreads("a = b IS NULL", dialect, "(a = b) IS NULL"):
        bind_comparisons_before(_TESTS, holder)
    repaired: exp.Expr = holder.this.pop()
    return repaired


def _undisguise(call: exp.Anonymous) -> None:
    sets = _SETS.get(call.name.upper())
    if sets and isinstance(call.parent, exp.Group | exp.GroupingSets):
        call.replace(sets(expressions=call.expressions))
    elif call.name == tokens.WHOLE:
        call.replace(call.expressions[0])
    elif sets or call.name == tokens.DATE_PART:
        if call.name == tokens.DATE_PART and call.expressions and call.expressions[0].is_string:
            call.expressions[0].set("this", call.expressions[0].name.lower())
        call.set("this", call.name.strip())


def _sink(node: exp.Expr, own_side: str, bottom: exp.Expr, bottom_side: str) -> None:
    """Let an operand take its operator's place, and move the operator down to the nearest operand of ``bottom``.

    Sinking the ``%`` of ``(a - b) % c`` through its left side, to the right side of ``a - b``, gives ``a - (b % c)``.
    """
    node.replace(node.args[own_side])
    node.set(own_side, bottom.args[bottom_side])
    bottom.set(bottom_side, node)


def _bind_as_a_product(remainder: exp.Mod) -> None:
    """An older sqlglot gives ``%`` the precedence of ``+``."""
    if isinstance(remainder.this, exp.Add | exp.Sub):
        _sink(remainder, "this", remainder.this, "expression")
    if isinstance(first := remainder.expression, _PRODUCTS):
        while isinstance(first.this, _PRODUCTS):
            first = first.this
        _sink(remainder, "expression", first, "this")


def _keep_together(remainder: exp.Mod) -> None:
    """An older sqlglot writes ``2 * mod(a, 4)`` as ``2 * a % 4``."""
    if isinstance(remainder.parent, (*_PRODUCTS, exp.Mod)) and remainder.arg_key == "expression":
        remainder.replace(parentheses := exp.Paren())
        parentheses.set("this", remainder)


def _bind_before_unions(intersect: exp.Intersect) -> None:
    """Read ``a UNION b INTERSECT c`` as ``a UNION (b INTERSECT c)``. WITH, ORDER BY and LIMIT stay with the whole."""
    if not isinstance(union := intersect.this, exp.Union | exp.Except):
        return
    for clause in {*intersect.args} - {"this", "expression", "distinct", "by_name", "side", "kind", "on"}:
        union.set(clause, intersect.args.pop(clause))
    _sink(intersect, "this", union, "expression")
    if intersect.this.meta.get("is_regrouped"):  # A chain of them needs one pair of parentheses.
        intersect.set("this", intersect.this.this)
    union.set("expression", regrouped := exp.Subquery(this=intersect))
    regrouped.meta["is_regrouped"] = True


def _continues(outer: exp.Expr | None, inner: exp.Expr) -> bool:
    """Whether two nodes are links of one chain of UNION, or of UNION ALL."""
    if not isinstance(outer, exp.Union) or not isinstance(inner, exp.Union) or outer.this is not inner:
        return False
    inner_parts = {name for name, part in inner.args.items() if part} - {"this", "expression", "distinct"}
    return (
        not inner_parts and not outer.args.get("by_name") and outer.args.get("distinct") == inner.args.get("distinct")
    )


def _balance(union: exp.Union) -> None:
    """Regroup a long chain of unions as a balanced tree, which has the same text, and which recursion can walk."""
    link, branches = union, [union.expression]
    while _continues(link, link.this):
        link = link.this
        branches.append(link.expression)
    if len(branches) < _LONGEST_CHAIN:
        return
    branches = [link.this, *reversed(branches)]
    while len(branches) > 2:
        pairs = zip(branches[::2], branches[1::2], strict=False)
        joined = [exp.Union(this=left, expression=right, distinct=union.args.get("distinct")) for left, right in pairs]
        branches = [*joined, *branches[2 * len(joined) :]]
    union.set("this", branches[0])
    union.set("expression", branches[1])


def bind_comparisons_before(tests: Kinds, holder: exp.Expr) -> None:
    """Read ``a = b IS NULL`` as ``(a = b) IS NULL``, and likewise the other ``tests``, anywhere below ``holder``."""

    def is_test(node: exp.Expr) -> bool:
        return isinstance(node, tests) or (isinstance(node, exp.Not) and isinstance(node.this, tests))

    for comparison in reversed(list(holder.find_all(*COMPARISONS))):
        if is_test(first := comparison.expression):
            while is_test(first.this):
                first = first.this
            _sink(comparison, "expression", first, "this")
            first.set("this", exp.Paren(this=comparison))


def _keep_brackets(array: exp.Array) -> None:
    """An older sqlglot writes ``[f((SELECT 1)), 2]`` as ``ARRAY(f((SELECT 1)))``."""
    items = array.expressions
    has_query = items and not isinstance(items[0], exp.Select | exp.SetOperation) and items[0].find(exp.Query)
    if has_query and misreads("[-(SELECT 1), 2]", "duckdb"):
        array.replace(exp.Bracket(this=exp.Var(this=""), expressions=items, offset=1))
