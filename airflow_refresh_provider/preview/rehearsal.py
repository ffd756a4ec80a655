"""Trying a pipeline's queries without running them, to find its columns or the error that its refresh would meet."""

from __future__ import annotations

from airflow_refresh_provider.engines.abilities import ChecksColumns
from airflow_refresh_provider.engines.protocols import Name
from airflow_refresh_provider.errors import NoFilesYet
from airflow_refresh_provider.incremental.rules.stage import stand_in
from airflow_refresh_provider.model.cdc import Action
from airflow_refresh_provider.model.pipeline import Flow, Reference
from airflow_refresh_provider.refresh.attempt import Attempt
from airflow_refresh_provider.refresh.decision import SourceChanges
from airflow_refresh_provider.refresh.findings import Findings, ViewFindings
from airflow_refresh_provider.refresh.flows.event_shaping import EventColumns, as_declared, as_events, events_of
from airflow_refresh_provider.refresh.flows.uniting import by_name, common_fields, judged_columns, with_nulls_for
from airflow_refresh_provider.refresh.shaping import RowRules, bind, check_names, with_its_rules
from airflow_refresh_provider.sql.fields import Field


def rehearse(attempt: Attempt, findings: Findings) -> list[Field]:
    """Return the target's columns, in the types that a first load would give them."""
    compute, pipeline = attempt.compute, attempt.pipeline
    flows = [findings] if isinstance(findings, ViewFindings) else findings.flows
    queries, waiting = [], None
    for found in flows:
        try:
            queries.append((found.flow, _query_of(attempt, found.flow, found.changes)))
        except NoFilesYet as error:
            waiting = error
    if waiting and not queries:
        raise waiting
    if not queries:  # All of its flows have run ONCE.
        return attempt.situation.target.fields()
    judged = judged_columns(pipeline, (field for _, sql in queries for field in compute.describe(sql)))
    described = [_described(attempt, flow, with_nulls_for(compute, sql, judged)) for flow, sql in queries]
    fields = common_fields(compute, described) if pipeline.flows else described[0]
    if pipeline.cdc:
        events = events_of(pipeline, attempt.bench, fields)
        rows = events.rows(f"SELECT * FROM {stand_in(events.types)} AS _events")
        fields = compute.describe(as_declared(compute, pipeline, rows))
    if isinstance(writer := attempt.transaction.writer, ChecksColumns):
        return writer.stored_columns(fields)
    return fields


def _query_of(attempt: Attempt, flow: Flow, changes: SourceChanges) -> str:
    sources = attempt.sources_of(flow)

    def rows(reference: Reference) -> Name:
        """A stream's old files are never read again, and may be many, or broken."""
        change = changes.get(reference.source) if reference.stream and reference.source.files else None
        return change.new_rows() if change and callable(change.new_rows) else sources.all_rows(reference)

    sql = sources.query(rows)
    if flow.kind != "snapshot":
        return sql
    dialect, workspace = attempt.pipeline.dialect, attempt.transaction.workspace
    given = flow.version and bind(attempt.compute, flow.version, dialect, lambda it: workspace.rows(it.source))
    judged = with_its_rules(attempt.compute, RowRules.of_query(attempt.pipeline), sql)
    return as_events(flow.changes, judged, f"({given})" if given else "now()", Action.UPSERT)


def _described(attempt: Attempt, flow: Flow, sql: str) -> list[Field]:
    compute, rules = attempt.compute, RowRules.of(attempt.pipeline)
    if flow.cdc:
        columns = EventColumns(compute, attempt.pipeline, flow, sql)
        return compute.describe(columns.kept_of(with_its_rules(compute, columns.rules, columns.sql)))
    check_names(fields := compute.describe(with_its_rules(compute, rules, by_name(compute, rules, flow, sql))))
    return fields
