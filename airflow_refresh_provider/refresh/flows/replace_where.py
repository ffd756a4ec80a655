"""``REPLACE WHERE``: the table's rows that meet a condition are replaced by the query's rows that meet it.

Flows that run ``ONCE`` go first, and a later flow replaces their rows as it does stored ones. One statement asks each
condition of the new rows and the stored ones, so that a condition on the clock means the same for both.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from airflow_refresh_provider.incremental.changes import by_place, net_changes, signed
from airflow_refresh_provider.refresh.attempt import Attempt
from airflow_refresh_provider.refresh.decision import Decision
from airflow_refresh_provider.refresh.fitting import fit_to_columns
from airflow_refresh_provider.refresh.flows.append import fit_to_target, shaped_rows
from airflow_refresh_provider.refresh.flows.target_rows import stored_rows
from airflow_refresh_provider.refresh.flows.uniting import united
from airflow_refresh_provider.refresh.flows.work import Work, patching_by, replacing


def carry_out(attempt: Attempt, decision: Decision) -> Work:
    situation, pipeline, compute, bench = attempt.situation, attempt.pipeline, attempt.compute, attempt.bench
    parts = shaped_rows(attempt, decision.steps)
    batch = united(compute, pipeline.name, parts, situation.target.as_stored)
    fitted, widened = fit_to_target(attempt, batch.sql)
    fields = compute.describe(fitted)
    queries = [fit_to_columns(compute, pipeline.name, situation.target.as_stored(it.sql), fields)[0] for it in parts]
    written = [step.flow.where.condition if step.flow.where else None for step in decision.steps]
    conditions = [it and f"({compute.translate(it, pipeline.dialect, {'': fields})})" for it in written]
    new = " UNION ALL ".join(_rows_that_stay(queries, conditions))
    if situation.starts_over:
        table = bench.keep(new)
        [(total,)] = bench.fetch(f"SELECT count(*) FROM {table}")
        return Work(replacing(situation, f"SELECT * FROM {table}", total), batch.violations)
    stored = stored_rows(attempt, fields, pipeline.main_flow.where.columns if pipeline.main_flow.where else ())
    old = f"SELECT * FROM ({stored}) AS _old WHERE {' OR '.join(filter(None, conditions))}"
    types, (new, old) = by_place(fields, new, old)
    changes = net_changes(bench, types, signed(types, new, 1), signed(types, old, -1))
    return Work(patching_by(bench, changes, fields, widened), batch.violations)


def _rows_that_stay(queries: Sequence[str], conditions: Sequence[str | None]) -> Iterator[str]:
    """Yield a query for each flow's rows that meet its condition, and that of no later flow."""
    for place, (sql, own) in enumerate(zip(queries, conditions, strict=True)):
        later = (f"{condition} IS NOT TRUE" for condition in conditions[place + 1 :] if condition)
        yield f"SELECT * FROM ({sql}) AS _new WHERE {' AND '.join([own or 'TRUE', *later])}"
