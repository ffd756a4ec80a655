"""``REPLACE USING``: a stream brings whole sets of rows for a key, and the set with the highest sequence stays.

The table's own rows show each key's sequence, so the flow keeps no state. With the key ``day`` and the sequence ``n``:

    Stored              Arriving            Afterwards
    (Mon, 1, a)         (Mon, 2, b)         (Mon, 2, b)                  A higher sequence replaces.
    (Tue, 2, c)         (Tue, 1, d)         (Tue, 2, c)                  A lower one is too late.
    (Wed, 1, e)         (Wed, 1, f)         (Wed, 1, e), (Wed, 1, f)     An equal one adds to the set.
"""

from __future__ import annotations

from airflow_refresh_provider.engines.protocols import Compute
from airflow_refresh_provider.errors import InvalidValue, SourceError, did_you_mean
from airflow_refresh_provider.incremental.changes import by_place, counted, signed
from airflow_refresh_provider.incremental.keys import with_keys_of
from airflow_refresh_provider.incremental.ordering import sort_keys
from airflow_refresh_provider.incremental.workbench import no_rows
from airflow_refresh_provider.model.pipeline import Flow
from airflow_refresh_provider.model.replacing import ReplaceUsing
from airflow_refresh_provider.refresh.attempt import Attempt
from airflow_refresh_provider.refresh.decision import Decision
from airflow_refresh_provider.refresh.flows.append import fit_to_target, shaped_rows
from airflow_refresh_provider.refresh.flows.sequences import check_sure_order
from airflow_refresh_provider.refresh.flows.target_rows import stored_rows
from airflow_refresh_provider.refresh.flows.uniting import quoted, united
from airflow_refresh_provider.refresh.flows.work import Work, patching_by, replacing, under_names
from airflow_refresh_provider.sql.fields import Field


def carry_out(attempt: Attempt, decision: Decision) -> Work:
    situation, compute, bench = attempt.situation, attempt.compute, attempt.bench
    parts, using = shaped_rows(attempt, decision.steps), attempt.pipeline.main_flow.using
    assert using is not None
    for step, part in zip(decision.steps, parts, strict=True):
        _check_sequences(compute, using, step.flow, part.sql)
    batch = united(compute, attempt.pipeline.name, parts, situation.target.as_stored)
    if not batch.total and not situation.starts_over:
        return Work(None, batch.violations)
    new, widened = fit_to_target(attempt, batch.sql)
    fields = compute.describe(new)
    old = no_rows(fields, compute.dialect) if situation.starts_over else stored_rows(attempt, fields, using.keys)
    changes = counted(bench, bench.keep(_changes(attempt, using, fields, new, old)))
    if not situation.starts_over:
        return Work(patching_by(bench, changes, fields, widened), batch.violations)
    rows = changes.rows(under_names(bench, fields), 1) if changes else new
    return Work(replacing(situation, rows, changes.inserted if changes else 0), batch.violations)


def _changes(attempt: Attempt, using: ReplaceUsing, fields: list[Field], new: str, old: str) -> str:
    """Return a query for signed rows: the new ones that have their key's highest sequence, and the old ones that don't."""
    types, (new, old) = by_place(fields, new, old)
    places = {field.name.lower(): place for field, place in zip(fields, types, strict=True)}
    keys = {places[key.lower()]: types[places[key.lower()]] for key in using.keys if key.lower() in places}
    order = "TRUE"  # A flow that runs ONCE may have been alone, and have no sequence.
    if sequence := places.get(using.sequence.lower()):
        highest_first = (f"{it} DESC" for it in sort_keys(sequence, types[sequence], attempt.bench.dialect))
        order = ", ".join([f"{sequence} IS NULL", *highest_first])
    old = f"SELECT * FROM ({old}) AS _stored WHERE {with_keys_of(attempt.bench, keys, new)}"
    key = f"PARTITION BY {', '.join(keys)}"
    ranked = (
        f"SELECT *, rank() OVER ({key} ORDER BY {order}) AS _rank, max(_sign) OVER ({key}) AS _arrived "
        f"FROM ({signed(types, new, 1)} UNION ALL {signed(types, old, -1)}) AS _both"
    )
    is_a_change = "(_sign = 1 AND _rank = 1) OR (_sign = -1 AND _rank > 1 AND _arrived = 1)"
    return f"SELECT {', '.join(types)}, _sign FROM ({ranked}) AS _ranked WHERE {is_a_change}"


def check_columns(using: ReplaceUsing, flow: Flow, fields: list[Field]) -> None:
    """Raise unless a flow gives the keys and the sequence. A backfill may lack the sequence, and then ranks lowest."""
    names = [field.name.lower() for field in fields]
    for column in (*using.keys, *[using.sequence] * (not flow.once)):
        if column.lower() not in names:
            raise InvalidValue(
                f"REPLACE USING goes by the column '{column}', which the flow at {flow.place} doesn't give. "
                f"Add it to the query.{did_you_mean(column.lower(), names)}"
            )


def _check_sequences(compute: Compute, using: ReplaceUsing, flow: Flow, sql: str) -> None:
    check_columns(using, flow, fields := compute.describe(sql))
    for field in (it for it in fields if it.name.lower() == using.sequence.lower()):
        column = quoted(compute, [field.name])
        if not flow.once and compute.fetch(f"SELECT 1 FROM ({sql}) AS _new WHERE {column} IS NULL LIMIT 1"):
            raise SourceError(
                f"A new row has NULL in '{field.name}', so nothing shows which delivery it belongs to. Nothing was "
                "written. Give it a sequence in the query, or drop such rows with an expectation."
            )
        check_sure_order(compute, sql, column, field.type, "Convert it in the query, with CAST or to_timestamp.")
