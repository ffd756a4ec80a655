"""How each kind of flow forgets the rows that ``erase`` names. A view has nothing to forget, since it is refreshed.

A kind has a function in ``_BY_KIND``. That takes the rows out of its durable states, and returns what to do to the target.
The commit, the cache, the old versions and all files that a state no longer uses are not its concern.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from airflow_refresh_provider.engines.protocols import Patch
from airflow_refresh_provider.errors import InvalidValue
from airflow_refresh_provider.incremental.workbench import typed
from airflow_refresh_provider.model.pipeline import FlowKind
from airflow_refresh_provider.refresh.attempt import Attempt
from airflow_refresh_provider.refresh.erasure.condition import Condition
from airflow_refresh_provider.refresh.flows.event_store import EventStore
from airflow_refresh_provider.refresh.flows.totals_forgetting import ErasableTotals
from airflow_refresh_provider.refresh.flows.uniting import quoted


class Forgotten(NamedTuple):
    write: Patch | None
    """None if no row of the target is to change."""
    changes_state: bool = False
    rows_of_totals: int = 0
    """How many rows a stream's totals have lost, which its target needn't show."""


def forget(attempt: Attempt, condition: Condition, stored_rows: str) -> Forgotten:
    """``stored_rows`` is a query for the target's rows. Raises ``LacksColumn``."""
    if (forget_in_kind := _BY_KIND.get(attempt.pipeline.flow_kind)) is None:
        raise InvalidValue("Its kind of flow can't forget single rows. Erase them from its sources, and rebuild it.")
    return forget_in_kind(attempt, condition, stored_rows)


def forget_rows(attempt: Attempt, condition: Condition, stored_rows: str) -> Forgotten:
    """The target loses the rows that match. This is all that a flow without durable state needs."""
    condition.check(attempt.situation.target.fields())
    return Forgotten(_deleting(attempt, condition.staged_matches(attempt, stored_rows)))


def forget_keys(attempt: Attempt, condition: Condition, stored_rows: str) -> Forgotten:
    """A table of changes loses every version and event of each key for which any row or event matches."""
    condition.check(attempt.situation.target.fields())
    store, bench, [flow, *_] = EventStore(attempt, None), attempt.bench, attempt.pipeline.flows
    if store.has_other_columns:
        raise InvalidValue("Its definition has other columns than its events. Refresh it first.")
    events, kept = store.events, store.kept()
    names = {field.name.lower(): quoted(attempt.compute, [field.name]) for field in bench.describe(stored_rows)}
    key = {it: names[name.lower()] for it, name in zip(events.keys, flow.changes.keys, strict=True)}
    # A delete has only its key, and an event may have had values that a later one overwrote.
    candidates = [
        stored_rows,
        events.with_their_names(events.as_rows(kept), events.types),
        events.with_their_names(kept, events.keys),
    ]
    outputs = ", ".join(f"{typed(name, events.types[it])} AS {it}" for it, name in key.items())
    matches = (condition.staged_matches(attempt, it) for it in candidates if condition.can_judge(bench.describe(it)))
    all_keys = " UNION ALL ".join(f"SELECT {outputs} FROM {it} AS _matches" for it in matches)
    keys = bench.keep(f"SELECT DISTINCT * FROM ({all_keys}) AS _keys")
    if not bench.fetch(f"SELECT 1 FROM {keys} AS _keys LIMIT 1"):
        # The cache of a snapshot follows its sources only when the version rises, so it must go all the same.
        return Forgotten(None, changes_state=flow.version is not None)
    store.forget(keys)
    same = " AND ".join(f"_keys.{it} = {typed(f'_rows.{name}', events.types[it])}" for it, name in key.items())
    rows = f"SELECT * FROM ({stored_rows}) AS _rows WHERE EXISTS (SELECT 1 FROM {keys} AS _keys WHERE {same})"
    return Forgotten(_deleting(attempt, bench.keep(rows)), changes_state=True)


def forget_totals(attempt: Attempt, condition: Condition, stored_rows: str) -> Forgotten:
    """A stream's totals lose the groups and the distinct values that match."""
    totals = ErasableTotals(attempt, condition)
    if not (deleted := totals.delete_matches()):
        return Forgotten(None)
    return Forgotten(totals.patch_of(stored_rows), changes_state=True, rows_of_totals=deleted)


def _deleting(attempt: Attempt, staged: str) -> Patch | None:
    [(count,)] = attempt.bench.fetch(f"SELECT count(*) FROM {staged} AS _rows")
    return Patch(f"SELECT * FROM {staged} WHERE 1 = 0", 0, f"SELECT * FROM {staged}", count) if count else None


_BY_KIND: dict[FlowKind, Callable[[Attempt, Condition, str], Forgotten]] = {
    "append": forget_rows,
    "replace_using": forget_rows,
    "replace_where": forget_rows,
    "changes": forget_keys,
    "snapshot": forget_keys,
    "totals": forget_totals,
}
