"""Spark's name for a column that has no alias."""

from __future__ import annotations

from sqlglot import exp

from airflow_refresh_provider.sql.spark.syntax import call_name

OPERATORS: dict[type[exp.Expr], str] = {
    exp.Add: "+",
    exp.Sub: "-",
    exp.Mul: "*",
    exp.Div: "/",
    exp.Mod: "%",
    exp.IntDiv: "div",
    exp.EQ: "=",
    exp.GT: ">",
    exp.GTE: ">=",
    exp.LT: "<",
    exp.LTE: "<=",
    exp.NullSafeEQ: "<=>",
    exp.And: "AND",
    exp.Or: "OR",
    exp.BitwiseAnd: "&",
    exp.BitwiseOr: "|",
    exp.BitwiseXor: "^",
}
_DEFAULT_ARGUMENTS = {
    ("round", 1): "0",
    ("bround", 1): "0",
    ("substring", 2): "2147483647",
    ("substr", 2): "2147483647",
    ("split", 2): "-1",
    ("regexp_extract", 2): "1",
    ("regexp_extract_all", 2): "1",
    ("regexp_replace", 3): "1",
    ("sort_array", 1): "true",
    ("months_between", 2): "true",
    ("locate", 2): "1",
    ("lpad", 2): " ",
    ("rpad", 2): " ",
    ("replace", 2): "",
    ("from_unixtime", 1): "yyyy-MM-dd HH:mm:ss",
    ("unix_timestamp", 1): "yyyy-MM-dd HH:mm:ss",
}
_CAPITALIZED = {"ceil", "floor", "exp", "sqrt", "cbrt", "log", "log10", "log2", "power", "sin", "cos", "tan", "pi", "e"}


def column_name(node: exp.Expr) -> str:
    """A column, a field or a path gives its last name, also through casts. Anything else is spelled out."""
    inner = node.unnest() if isinstance(node, exp.Paren) else node
    while isinstance(inner, exp.Cast) and not isinstance(inner.this, exp.Literal):
        inner = inner.this
    if isinstance(inner, exp.Column) or (isinstance(inner, exp.Dot) and not inner.find(exp.Anonymous, exp.Bracket)):
        return inner.name
    if isinstance(inner, exp.JSONExtract) and (keys := list(inner.expression.find_all(exp.JSONPathKey))):
        return str(keys[-1].name)
    return "scalarsubquery()" if isinstance(node, exp.Subquery) else _spelled(node)


def _listed(nodes: list[exp.Expr]) -> str:
    return ", ".join(map(_spelled, nodes))


def _spelled(node: exp.Expr) -> str:
    if type(node) in OPERATORS:
        return f"({_spelled(node.this)} {OPERATORS[type(node)]} {_spelled(node.expression)})"
    if isinstance(node, exp.Anonymous):
        return _spelled_call(node)
    if isinstance(node, exp.Column | exp.Literal | exp.Identifier | exp.RawString):
        return node.name
    if isinstance(node, exp.Paren | exp.Alias):
        return _spelled(node.this)
    if isinstance(node, exp.Boolean):
        return str(node.this).lower()
    if isinstance(node, exp.Cast):
        return f"{'TRY_' * isinstance(node, exp.TryCast)}CAST({_spelled(node.this)} AS {node.to.sql('databricks')})"
    if isinstance(node, exp.Neg):
        return f"-{node.this.name}" if node.this.is_number else f"(- {_spelled(node.this)})"
    if isinstance(node, exp.NEQ):
        return f"(NOT ({_spelled(node.this)} = {_spelled(node.expression)}))"
    if isinstance(node, exp.Not) and isinstance(node.this, exp.Is):
        return _spelled(node.this).replace(" IS NULL)", " IS NOT NULL)")
    if isinstance(node, exp.Not):
        return f"(NOT {_spelled(node.this)})"
    if isinstance(node, exp.Is):
        return f"({_spelled(node.this)} IS {'NOT ' * bool(node.args.get('negate'))}{_spelled(node.expression)})"
    if isinstance(node, exp.In) and node.expressions:
        return f"({_spelled(node.this)} IN ({_listed(node.expressions)}))"
    if isinstance(node, exp.Like):
        return f"{_spelled(node.this)} LIKE {_spelled(node.expression)}"
    if isinstance(node, exp.Bracket):
        return f"{_spelled(node.this)}[{_listed(node.expressions)}]"
    if isinstance(node, exp.Dot):
        return f"{_spelled(node.this)}.{node.name}"
    if isinstance(node, exp.Distinct):
        return f"DISTINCT {_listed(node.expressions)}"
    if isinstance(node, exp.Case):
        return _spelled_case(node)
    return node.sql("databricks", normalize_functions="lower").replace(" (", "(" if node.find(exp.Anonymous) else " (")


def _spelled_call(node: exp.Anonymous) -> str:
    name, arguments = call_name(node), [_spelled(argument) for argument in node.expressions]
    if name == "if":
        return f"(IF({', '.join(arguments)}))"
    if (name, arguments) == ("count", ["*"]):
        return "count(1)"
    if (default := _DEFAULT_ARGUMENTS.get((name, len(arguments)))) is not None:
        arguments.append(default)
    return f"{name.upper() if name in _CAPITALIZED else name}({', '.join(arguments)})"


def _spelled_case(node: exp.Case) -> str:
    pieces = ["CASE"]
    for branch in node.args["ifs"]:
        condition = f"({_spelled(node.this)} = {_spelled(branch.this)})" if node.this else _spelled(branch.this)
        pieces.append(f"WHEN {condition} THEN {_spelled(branch.args['true'])}")
    if default := node.args.get("default"):
        pieces.append(f"ELSE {_spelled(default)}")
    return " ".join([*pieces, "END"])
