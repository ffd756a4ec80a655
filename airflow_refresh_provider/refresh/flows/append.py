"""Flows that append: each runs over the new rows of its streams, and its result is added to the target."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from sqlglot import exp

from airflow_refresh_provider.engines.protocols import Append, Compute
from airflow_refresh_provider.refresh.attempt import Attempt
from airflow_refresh_provider.refresh.decision import Decision, Step
from airflow_refresh_provider.refresh.fitting import fit_to_columns
from airflow_refresh_provider.refresh.flows.batches import streamed_rows
from airflow_refresh_provider.refresh.flows.uniting import by_name, quoted, united
from airflow_refresh_provider.refresh.flows.work import Work, replacing
from airflow_refresh_provider.refresh.shaping import RowRules, Shaped, shape
from airflow_refresh_provider.refresh.situation import Situation
from airflow_refresh_provider.sql.fields import Field
from airflow_refresh_provider.sql.trees import parse_type


def carry_out(attempt: Attempt, decision: Decision) -> Work:
    situation, parts = attempt.situation, shaped_rows(attempt, decision.steps)
    rows = united(attempt.compute, attempt.pipeline.name, parts, situation.target.as_stored)
    if decision.method == "recompute":
        return Work(replacing(situation, rows.sql, rows.total), rows.violations)
    return appending(attempt, rows)


def shaped_rows(attempt: Attempt, steps: Sequence[Step]) -> list[Shaped]:
    """Run each step's query, and hold its rows against the table's columns and expectations."""
    compute, continued, parts = attempt.compute, attempt.situation.continued, []
    for step, sql in zip(steps, streamed_rows(attempt, steps), strict=True):
        rules = RowRules.of(attempt.pipeline, step.flow)
        part = shape(compute, rules, by_name(compute, rules, step.flow, sql))
        parts.append(part._replace(sql=_as_first_stored(compute, part.sql, continued.stored_as if continued else {})))
    return parts


def appending(attempt: Attempt, rows: Shaped) -> Work:
    if rows.total == 0:
        return Work(None, rows.violations)
    fitted, widened = fit_to_target(attempt, rows.sql)
    return Work(Append(fitted, rows.total, widened), rows.violations)


def fit_to_target(attempt: Attempt, sql: str) -> tuple[str, list[Field]]:
    """Return new rows in the columns of the target that they go into, and the columns that must widen first."""
    situation, target = attempt.situation, attempt.situation.target
    if situation.starts_over:
        return target.as_stored(sql), []
    can_widen = target.can_widen
    if can_widen and not _may_widen(situation):
        can_widen = _never
    return fit_to_columns(attempt.compute, attempt.pipeline.name, target.as_stored(sql), target.fields(), can_widen)


def _may_widen(situation: Situation) -> bool:
    """A type that comes with the data may, and one that is declared. One that an edit of the query brings may be a slip."""
    pipeline = situation.pipeline
    is_unedited = situation.is_same_definition or situation.move is not None
    return is_unedited or any(column.type for column in pipeline.columns) or any(it.files for it in pipeline.streams)


def _never(stored: Field, wider: Field) -> bool:
    return False


def _as_first_stored(compute: Compute, sql: str, stored_as: Mapping[str, Field]) -> str:
    """Apply ``Checkpoint.stored_as`` to a query's columns."""
    if not stored_as:
        return sql
    outputs = []
    for field in compute.describe(sql):
        value, stored = quoted(compute, [field.name]), stored_as.get(field.name, Field(field.name, ""))
        if stored.type and parse_type(field.type, compute.dialect).is_type(*exp.DataType.NUMERIC_TYPES):
            value = f"CAST({value} AS {stored.type})"
        outputs.append(f"{value} AS {quoted(compute, [stored.name])}")
    return f"SELECT {', '.join(outputs)} FROM ({sql}) AS _new"
