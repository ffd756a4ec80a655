"""Where a stage's column has its values from, if it only passes them on.

    SELECT o.customer_id AS buyer, count(DISTINCT CASE WHEN paid THEN coupon END) FROM STREAM orders AS o GROUP BY 1

The output ``buyer`` is a copy of a key of the totals, and that of ``orders.customer_id``. The other key has some of the
values of ``orders.coupon``, and NULL for the rest.
"""

from __future__ import annotations

from collections.abc import Collection

from sqlglot import exp

from airflow_refresh_provider.incremental.rules.partials import Partials
from airflow_refresh_provider.incremental.rules.stage import SelectStage, Stage
from airflow_refresh_provider.incremental.rules.union_all import UnionAll
from airflow_refresh_provider.sql.parsing import parse_to_rewrite

StageColumn = tuple[Stage, str]


def copied_from(stage: Stage, column: str, dialect: str, last: Collection[Stage] = ()) -> set[StageColumn]:
    """Follow a column down to a table, to one of the ``last`` stages, or to the stage that computes it."""
    value: exp.Expr | None = None
    if isinstance(stage, UnionAll):
        return {end for it in stage.inputs.values() for end in copied_from(it, column, dialect, last)}
    if isinstance(stage, SelectStage):
        value = stage.outputs[column]
    elif isinstance(stage, Partials) and stage not in last:
        value = parse_to_rewrite(stage.groups.get(column) or stage.parts[column].sql, dialect)
    if value and (found := _passed_on(value)) and found.table in stage.inputs:
        return copied_from(stage.inputs[found.table], found.name, dialect, last)
    return {(stage, column)}


def _passed_on(value: exp.Expr) -> exp.Column | None:
    """Return the column of whose values an expression gives one, or NULL."""
    if isinstance(value, exp.Column):
        return value
    if isinstance(value, exp.Paren | exp.Filter | exp.Min | exp.Max | exp.Nullif):
        return _passed_on(value.this)
    if isinstance(value, exp.Case):
        results = [*(it.args["true"] for it in value.args["ifs"]), value.args.get("default")]
    elif isinstance(value, exp.If):
        results = [value.args["true"], value.args.get("false")]
    else:
        return None
    columns = {_passed_on(it) for it in results if it and not _is_null(it)}
    return columns.pop() if len(columns) == 1 else None


def _is_null(value: exp.Expr) -> bool:
    return _is_null(value.this) if isinstance(value, exp.Paren | exp.Cast) else isinstance(value, exp.Null)
