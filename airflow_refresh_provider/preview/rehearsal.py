"""Trying a pipeline's queries without running them, to find its columns or the error that its refresh would meet."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from functools import partial

from airflow_refresh_provider.engines.abilities import ChecksColumns
from airflow_refresh_provider.errors import CannotBeTried, NeedsOldRows, NoFilesYet, Redefined
from airflow_refresh_provider.incremental.rules.stage import stand_in
from airflow_refresh_provider.incremental.workbench import no_rows
from airflow_refresh_provider.model.cdc import Action
from airflow_refresh_provider.model.pipeline import Flow
from airflow_refresh_provider.refresh.attempt import Attempt
from airflow_refresh_provider.refresh.decision import SourceChanges
from airflow_refresh_provider.refresh.findings import Findings
from airflow_refresh_provider.refresh.flows.event_shaping import (
    EventColumns,
    as_declared,
    as_events,
    events_of,
    order_clash,
)
from airflow_refresh_provider.refresh.flows.event_store import OTHER_SEQUENCE, EventStore
from airflow_refresh_provider.refresh.flows.kept_columns import KeptColumns
from airflow_refresh_provider.refresh.flows.kept_totals import states_of
from airflow_refresh_provider.refresh.flows.replace_using import check_columns
from airflow_refresh_provider.refresh.flows.totals_layout import lay_out, planned_totals
from airflow_refresh_provider.refresh.flows.uniting import by_name, common_fields, judged_columns, with_nulls_for
from airflow_refresh_provider.refresh.outcome import Method
from airflow_refresh_provider.refresh.shaping import RowRules, check_names, with_its_rules
from airflow_refresh_provider.refresh.survey import survey
from airflow_refresh_provider.refresh.table_expectations import try_table_expectations
from airflow_refresh_provider.sql.fields import Field


def survey_ahead(attempt: Attempt) -> Findings:
    """Survey as the refresh's last attempt would. If its totals won't do, the attempt becomes one that starts over."""
    findings = survey(attempt)
    try:
        for layout in lay_out(attempt, flows).values() if (flows := planned_totals(attempt, findings)) else ():
            if layout.kept:
                with suppress(CannotBeTried):
                    states_of(attempt, layout.kept).read(layout.kept.state, layout.kept.types)  # Raises if it is lost.
    except NeedsOldRows as setback:
        attempt.situation = replace(attempt.situation, setback=setback)
        return survey(attempt)
    return findings


def rehearse(attempt: Attempt, findings: Findings, method: Method | None) -> list[Field]:
    """Return the columns that the target has once it takes rows. ``method`` is None if the refresh is refused."""
    situation, fields = attempt.situation, _given_columns(attempt, findings)
    if attempt.pipeline.cdc:
        fields = _made_from_events(attempt, fields, has_work=method not in (None, "none"))
    keeps_columns = attempt.pipeline.kind == "streaming_table" and not (
        attempt.pipeline.has_durable_state or situation.starts_over
    )
    if keeps_columns:
        fields = _with_new(situation.target.fields(), fields)
    if attempt.pipeline.kind == "streaming_table":
        try_table_expectations(attempt, no_rows(fields, attempt.compute.dialect))
    if isinstance(writer := attempt.transaction.writer, ChecksColumns):
        return writer.stored_columns(fields, is_append=keeps_columns and method == "incremental")
    return fields


def _given_columns(attempt: Attempt, findings: Findings) -> list[Field]:
    compute, queries, waiting = attempt.compute, [], None
    for found in findings.flows:
        try:
            queries.append((found.flow, _query_of(attempt, found.flow, found.changes)))
        except NoFilesYet as error:
            waiting = error
    if waiting and not queries:
        raise waiting
    judged = judged_columns(attempt.pipeline, (field for _, sql in queries for field in compute.describe(sql)))
    described = [_described(attempt, flow, with_nulls_for(compute, sql, judged)) for flow, sql in queries]
    return described[0] if len(described) == 1 else common_fields(compute, described)


def _made_from_events(attempt: Attempt, given: list[Field], *, has_work: bool) -> list[Field]:
    compute, pipeline, kept = attempt.compute, attempt.pipeline, KeptColumns(attempt).staying
    if has_work and kept:
        with suppress(CannotBeTried):
            EventStore(attempt, None).kept()  # Raises if they are lost, or if an edit by hand can't be kept.
        for column in pipeline.flows[0].changes.sequence_columns if given else ():
            if clash := order_clash(dict(kept)[column], dict(given)[column], compute.dialect):
                raise Redefined(f"{clash} {OTHER_SEQUENCE}")
    events = events_of(pipeline, attempt.bench, _with_new(kept, given))
    rows = events.rows(f"SELECT * FROM {stand_in(events.types)} AS _events")
    return compute.describe(as_declared(compute, pipeline, rows))


def _with_new(stored: list[Field], given: list[Field]) -> list[Field]:
    """A streaming table loses no column when its flows no longer give it."""
    names = {field.name.lower() for field in stored}
    return [*stored, *(field for field in given if field.name.lower() not in names)]


def _query_of(attempt: Attempt, flow: Flow, changes: SourceChanges) -> str:
    sources = attempt.sources_of(flow)
    sql = sources.query(partial(sources.rows_to_describe, changes))
    if flow.kind != "snapshot":
        return sql
    given = attempt.given_version
    judged = with_its_rules(attempt.compute, RowRules.of_query(attempt.pipeline), sql)
    return as_events(flow.changes, judged, f"({given})" if given else "now()", Action.UPSERT)


def _described(attempt: Attempt, flow: Flow, sql: str) -> list[Field]:
    compute, rules = attempt.compute, RowRules.of(attempt.pipeline, flow)
    if flow.cdc:
        columns = EventColumns(compute, attempt.pipeline, flow, sql)
        fields = compute.describe(columns.kept_of(with_its_rules(compute, columns.rules, columns.sql)))
        KeptColumns(attempt).take_in(flow.name, [field.name for field in fields])
        return fields
    check_names(fields := compute.describe(rows := with_its_rules(compute, rules, by_name(compute, rules, flow, sql))))
    if using := attempt.pipeline.main_flow.using:
        check_columns(using, flow, fields)
    if flow.is_view:
        try_table_expectations(attempt, rows)
    return fields
