"""Stopping a streaming table of an earlier release, which took a CHAR(n) for plain text, before it gets other keys."""

from __future__ import annotations

from contextlib import suppress

from airflow_refresh_provider.engines.abilities import KeepsCharColumns
from airflow_refresh_provider.errors import CannotBeTried, LossNotAllowed, SourceError
from airflow_refresh_provider.model.cdc import Action
from airflow_refresh_provider.refresh.attempt import Attempt
from airflow_refresh_provider.refresh.flows.event_store import EventStore
from airflow_refresh_provider.sql.char_columns import CharColumns
from airflow_refresh_provider.sql.lexicon import SPARK_DIALECTS


def chars_read_by(attempt: Attempt) -> CharColumns | None:
    """Return what a pipeline's queries make of their sources' CHAR(n) columns, or None if those have none."""
    if not isinstance(compute := attempt.compute, KeepsCharColumns):
        return None
    chars, flows = compute.char_columns, attempt.pipeline.all_flows
    for flow in flows:
        for source in (it.source for it in flow.query.references if not it.source.files):
            with suppress(SourceError):  # The source of a flow that ran once may be gone.
                attempt.transaction.workspace.rows(source)
    if not any((*chars.by_table.values(), *chars.trimmed.values())):
        return None
    for flow in (it for it in flows if not it.query.version_function):
        with suppress(SourceError):
            attempt.sources_of(flow).query()
    return chars


def check_inherited_keys(attempt: Attempt) -> None:
    """Any column of a table that only appends may be the key of a history downstream, which couldn't tell."""
    pipeline = attempt.pipeline
    if not _is_in_doubt(attempt) or not (chars := chars_read_by(attempt)):
        return
    keys = {key.lower() for key in pipeline.cdc.keys} if pipeline.cdc else set()
    if computed := chars.computed & keys if keys or pipeline.dialect in SPARK_DIALECTS else chars.computed:
        raise _question(attempt, f"computes '{min(computed)}' from a CHAR(n), whose blanks may now count otherwise")
    for key in sorted(keys & chars.selected.keys()):
        with suppress(CannotBeTried):
            store = EventStore(attempt, None)
            is_short = f"length({store.events.columns([key])[0]}) < {chars.selected[key]}"
            if found := store.events.example(f"SELECT * FROM ({store.kept()}) AS _kept WHERE {is_short}"):
                raise _question(attempt, f"has the key {found[0]}, which its source's CHAR(n) now gives with blanks")


def check_arriving_keys(attempt: Attempt, store: EventStore) -> None:
    """Raise if a snapshot's key goes as one comes that differs only in blanks, as when a view upstream computes it otherwise."""
    if not _is_in_doubt(attempt):
        return
    events, old, new = store.events, f"({store.kept()}) AS _old", f"({store.arriving}) AS _new"
    unblanked = [f"replace(CAST({{0}}.{key} AS VARCHAR(2000)), ' ', '')" for key in events.keys]
    is_alike = " AND ".join(f"{it.format('_old')} = {it.format('_new')}" for it in unblanked)
    is_same = events.same_key("_old", "_new")
    is_upsert = f"_new.{events.does(Action.UPSERT)}"
    gone = f"(SELECT * FROM {old} WHERE NOT EXISTS (SELECT 1 FROM {new} WHERE {is_same} AND {is_upsert})) AS _old"
    come = f"(SELECT * FROM {new} WHERE NOT EXISTS (SELECT 1 FROM {old} WHERE {is_same})) AS _new"
    if found := events.example(f"SELECT _old.* FROM {gone} JOIN {come} ON {is_alike}"):
        raise _question(attempt, f"has the key {found[0]}, which now arrives with other blanks")


def _is_in_doubt(attempt: Attempt) -> bool:
    situation, pipeline = attempt.situation, attempt.pipeline
    goes_on = situation.target.is_inherited and pipeline.kind == "streaming_table" and not situation.starts_over
    return goes_on and not pipeline.options.edited_values


def _question(attempt: Attempt, finding: str) -> LossNotAllowed:
    return LossNotAllowed(
        f"An earlier release built {attempt.pipeline.name}, which {finding}. A history could take that for another key, so "
        "nothing was changed. Write the value so that it comes out as stored, as with rtrim(c, ' ') or rpad(c, n, ' '). "
        "To go on with the query as it stands, set the table property 'refresh.edited_values' to 'changes' for one refresh."
    )
