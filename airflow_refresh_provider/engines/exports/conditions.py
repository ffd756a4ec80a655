"""Simple conditions of a query's WHERE, which a foreign system can apply first. The query still applies them itself."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import datetime
from typing import NamedTuple

import pyarrow as pa
from sqlglot import exp

_OPERATORS: dict[type, str] = {exp.EQ: "=", exp.LT: "<", exp.LTE: "<=", exp.GT: ">", exp.GTE: ">="}
_NUMBER = re.compile(r"-?\d{1,18}(\.\d{1,9})?", re.ASCII)
_MOMENT = re.compile(r"\d{4}-\d\d-\d\d( \d\d:\d\d:\d\d)?", re.ASCII)


class ComparedValue(NamedTuple):
    kind: str
    """One of number, text and boolean, or moment for a constant that is cast to a date or a time."""
    text: str


class Condition(NamedTuple):
    """A comparison of a column with constants. It never holds for NULL, so it is safe on either side of an outer join."""

    column: str
    operator: str
    values: list[ComparedValue]
    """The condition holds if the comparison does for any of these."""


def select_over(relation: exp.Expr) -> exp.Select | None:
    """Return the SELECT that has a relation in its FROM, or joins it."""
    select = relation.parent.parent if isinstance(relation.parent, exp.From | exp.Join) else None
    return select if isinstance(select, exp.Select) else None


def conditions_on(table: exp.Table) -> list[Condition]:
    if (select := select_over(table)) is None or not (where := select.args.get("where")):
        return []
    is_only_tested = isinstance(table.parent, exp.Join) and table.parent.kind in ("SEMI", "ANTI")
    if is_only_tested or table.alias_column_names or select.find(exp.Pivot, exp.TableSample):
        return []
    joins = select.args.get("joins") or ()
    # A bare name is this table's if it has such a column, unless a join merges that with another's.
    bare = [] if any(join.args.get("using") or join.method for join in joins) else [""]
    return [
        Condition(column.name.lower(), operator, [it for it in map(_value, values) if it])
        for column, operator, values in _comparisons(where.this)
        if isinstance(column, exp.Column) and not column.db and column.table.lower() in (*bare, table.alias.lower())
        if values and all(map(_value, values))
    ]


def _comparisons(node: exp.Expr) -> Iterator[tuple[exp.Expr, str, list[exp.Expr]]]:
    node = node.unnest()
    if isinstance(node, exp.And):
        yield from (*_comparisons(node.this), *_comparisons(node.expression))
    elif type(node) in _OPERATORS:
        yield node.this, _OPERATORS[type(node)], [node.expression]
    elif isinstance(node, exp.In):
        yield node.this, "=", node.expressions
    elif isinstance(node, exp.Between) and not node.args.get("symmetric"):
        yield from ((node.this, ">=", [node.args["low"]]), (node.this, "<=", [node.args["high"]]))
    elif isinstance(node, exp.Column | exp.Not):
        is_negated = isinstance(node, exp.Not)
        yield node.this if is_negated else node, "=", [exp.Boolean(this=not is_negated)]


def _value(node: exp.Expr) -> ComparedValue | None:
    if isinstance(node, exp.Boolean):
        return ComparedValue("boolean", node.sql())
    if node.is_number:
        return ComparedValue("number", node.sql()) if _NUMBER.fullmatch(node.sql()) else None
    if isinstance(node, exp.Cast) and node.this.is_string and node.to.is_type(*exp.DataType.TEMPORAL_TYPES):
        has_no_more = not node.to.is_type(exp.DType.DATE) or " " not in node.this.name
        return ComparedValue("moment", node.this.name) if has_no_more else None
    # Another system may have no such character.
    return ComparedValue("text", node.name) if node.is_string and re.fullmatch(r"[ -\[\]-~]*", node.name) else None


def where_clause(
    rows: Sequence[Sequence[Condition]], columns: Mapping[str, tuple[str, pa.DataType]], literal: Callable[[str], str]
) -> str:
    """Write a WHERE for a foreign system. ``columns`` has each comparable column's expression and type, by name in lower case."""

    def written(condition: Condition) -> str | None:
        if condition.column not in columns:
            return None
        column, type_ = columns[condition.column]
        values = [_literal(type_, condition.operator, value, literal) for value in condition.values]
        if None in values:
            return None
        listed = ", ".join(map(str, values))
        return f"{column} IN ({listed})" if len(values) > 1 else f"{column} {condition.operator} {listed}"

    alternatives = [" AND ".join(filter(None, map(written, conditions))) for conditions in rows]
    return f" WHERE {' OR '.join(alternatives)}" if alternatives and all(alternatives) else ""


def _literal(type_: pa.DataType, operator: str, value: ComparedValue, literal: Callable[[str], str]) -> str | None:
    """Write a constant for a foreign system. None unless every system keeps at least the rows that the lakehouse would."""
    if value.kind == "number":
        return value.text if pa.types.is_integer(type_) or pa.types.is_decimal(type_) else None
    if value.kind == "boolean":
        return value.text if pa.types.is_boolean(type_) else None
    if pa.types.is_string(type_):  # Systems sort text in different orders.
        return literal(value.text) if value.kind == "text" and operator == "=" else None
    if not _is_a_moment(value.text):
        return None
    if pa.types.is_timestamp(type_):
        moment = datetime.fromisoformat(value.text)
        return f"TIMESTAMP WITH TIME ZONE '{moment}+00'" if type_.tz else f"TIMESTAMP '{moment}'"
    return f"DATE '{value.text}'" if pa.types.is_date(type_) and " " not in value.text else None


def _is_a_moment(text: str) -> bool:
    try:
        return bool(_MOMENT.fullmatch(text) and datetime.fromisoformat(text))
    except ValueError:
        return False
