"""Expectations on a whole table, which judge the target as a write would leave it, before anything is written.

They look only at the write, so they serve every kind of flow, and have no say in how a view is maintained.
"""

from __future__ import annotations

from sqlglot import exp

from airflow_refresh_provider.engines.abilities import ReadsTarget
from airflow_refresh_provider.engines.protocols import Patch, Replace, Write
from airflow_refresh_provider.engines.verdicts import verdicts
from airflow_refresh_provider.errors import BrokenExpectation, InvalidValue, OutOfStep
from airflow_refresh_provider.incremental.changes import signed
from airflow_refresh_provider.model.pipeline import Pipeline
from airflow_refresh_provider.refresh.attempt import Attempt
from airflow_refresh_provider.refresh.flows.target_rows import in_columns
from airflow_refresh_provider.sql.fields import Field
from airflow_refresh_provider.sql.parsing import parse_sql
from airflow_refresh_provider.sql.quoting import quote_name


def judge_table(attempt: Attempt, write: Write | None) -> dict[str, int]:
    """Return 1 for each expectation that the target would break, and 0 for the others. Raises if one fails the refresh."""
    pipeline, compute = attempt.pipeline, attempt.compute
    if not (rules := pipeline.table_expectations):
        return {}
    [(rows, *broken)] = compute.fetch(verdicts(compute, rules, pipeline.dialect, _rows_after(attempt, write)))
    for rule, is_broken in zip(rules, broken, strict=True):
        if is_broken and rule.action == "fail":
            raise BrokenExpectation(
                rule.name,
                f"{pipeline.name} would have {rows:,} row{'s' * (rows != 1)} and break the expectation '{rule.name}' "
                f"({rule.condition}), so nothing was written. Complete or mend the data, and the next refresh takes all of it.",
            )
    return {rule.name: int(is_broken) for rule, is_broken in zip(rules, broken, strict=True)}


def try_table_expectations(attempt: Attempt, rows: str) -> None:
    """Raise if the expectations can't be asked of a query's rows, without running it."""
    if rules := attempt.pipeline.table_expectations:
        attempt.compute.describe(verdicts(attempt.compute, rules, attempt.pipeline.dialect, rows))


def _rows_after(attempt: Attempt, write: Write | None) -> str:
    """Return a query for the target's rows once it has taken a write, with at least the columns that are judged."""
    compute, target = attempt.compute, attempt.situation.target
    if isinstance(write, Replace):
        return target.as_stored(write.sql)
    if write is None:
        return _stored_rows(attempt)
    new = target.as_stored(write.sql)
    fields = _judged(attempt.pipeline, compute.describe(new))
    names = [quote_name(field.name, dialect=compute.dialect) for field in fields]
    parts = [
        signed(in_columns(target.fields(), fields, compute.dialect), _stored_rows(attempt), 1),
        signed(names, new, 1),
    ]
    if not isinstance(write, Patch):
        return f"SELECT {', '.join(names)} FROM ({' UNION ALL '.join(parts)}) AS _all"
    parts.append(signed(names, target.as_stored(write.deleted_sql), -1))
    # Among equal rows the deleted ones come first, so a running sum passes 0 for just the rows that stay. Grouping them
    # instead would have Spark build an array as long as the largest group, which can be the whole table.
    equal = (attempt.bench.idioms.spelling(name, it.type) or name for name, it in zip(names, fields, strict=True))
    window = f"PARTITION BY {', '.join(equal)} ORDER BY _sign ROWS BETWEEN UNBOUNDED PRECEDING AND CURRENT ROW"
    summed = f"SELECT *, sum(_sign) OVER ({window}) AS _surplus FROM ({' UNION ALL '.join(parts)}) AS _all"
    return f"SELECT {', '.join(names)} FROM ({summed}) AS _summed WHERE _surplus > 0"


def _judged(pipeline: Pipeline, fields: list[Field]) -> list[Field]:
    """Return the columns that the expectations read, so that no other is scanned. Counting rows takes any one."""
    trees = [parse_sql(rule.condition, pipeline.dialect) for rule in pipeline.table_expectations]
    if any(not isinstance(star.parent, exp.Count) for tree in trees for star in tree.find_all(exp.Star)):
        return fields
    named = {name.name.lower() for tree in trees for name in tree.find_all(exp.Identifier)}
    return [field for field in fields if field.name.lower() in named] or fields[:1]


def _stored_rows(attempt: Attempt) -> str:
    if isinstance(writer := attempt.transaction.writer, ReadsTarget):
        return writer.stored_rows()
    why = "its system can't read a target's rows, which an expectation with an aggregate must"
    if attempt.pipeline.kind == "materialized_view":
        raise OutOfStep(why)
    raise InvalidValue(f"{attempt.pipeline.name} can't take new rows: {why}. Move that expectation to a view.")
