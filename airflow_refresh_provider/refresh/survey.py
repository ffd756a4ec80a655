"""Looking at a pipeline's sources, for the decision. A refresh and a preview look in the same way."""

from __future__ import annotations

import time
from collections.abc import Sequence
from functools import cache, partial

from airflow_refresh_provider.engines.abilities import RunsOnServer
from airflow_refresh_provider.engines.protocols import Change, Dependencies, Name, Obstacle, Since
from airflow_refresh_provider.errors import NoFilesYet
from airflow_refresh_provider.model.pipeline import Flow, Reference
from airflow_refresh_provider.refresh.attempt import Attempt
from airflow_refresh_provider.refresh.decide.refusals import check_target
from airflow_refresh_provider.refresh.decision import SourceChanges
from airflow_refresh_provider.refresh.findings import Findings, FlowFindings, StreamingTableFindings, ViewFindings
from airflow_refresh_provider.refresh.flows.event_shaping import EventColumns
from airflow_refresh_provider.refresh.flows.snapshot_version import ask_for_version
from airflow_refresh_provider.refresh.flows.uniting import by_name, judged_columns, with_nulls_for
from airflow_refresh_provider.refresh.inherited_keys import check_inherited_keys
from airflow_refresh_provider.refresh.positions import RAN_ONCE, PositionFinder, marks_to_skip
from airflow_refresh_provider.refresh.recheck import recheck_of
from airflow_refresh_provider.refresh.shaping import RowRules, with_its_rules
from airflow_refresh_provider.timing.grains import Expiry, expiry_of

_FUNCTION = Change("unknown", None, "has no known version", Obstacle("is a function"))


def survey(attempt: Attempt) -> Findings:
    check_target(attempt.situation)  # A refresh that will be refused anyway reads no source.
    check_inherited_keys(attempt)
    return (
        survey_view(attempt)
        if attempt.pipeline.follows_all_changes
        else _survey_streams(attempt, attempt.pipeline.all_flows)
    )


def survey_view(attempt: Attempt) -> ViewFindings:
    """A view goes by names alone: if another table takes a name, the result changes, whatever that table was before."""
    situation, pipeline, compute = attempt.situation, attempt.pipeline, attempt.compute
    flow, rules, examine = pipeline.main_flow, RowRules.of_query(pipeline), attempt.transaction.dependencies
    sources, dependencies = attempt.sources_of(flow), Dependencies()
    has_new_version = ask_for_version(attempt, flow.version) if flow.version else None
    # Rows that an earlier release stored aren't fresh if their query is now refused, so that is tried too.
    if examine or situation.target.is_outdated:
        sql = with_its_rules(compute, rules, by_name(compute, rules, flow, sources.query()))
        dependencies = examine(sql) if examine else dependencies
    stored = situation.checkpoint.positions if situation.checkpoint and not situation.why_rewrite else {}
    changes = {}
    for source in pipeline.sources_of(flow.query):
        if source in sources.readers:
            position = stored.get(source.portable_key)
            changes[source] = sources.readers[source].compare(Since() if position is None else Since((position,)))
        elif not pipeline.options.sources:  # Naming a function's tables there vouches for its version.
            changes[source] = _FUNCTION
    attempt.journal.compared(changes)
    now = dependencies.session.now or time.time()
    expiry = _expiry(attempt, dependencies, now)
    backfills = [it for it in pipeline.all_flows if it.once]
    return ViewFindings(
        flow,
        changes,
        dependencies,
        stages=lambda: sources.stages,
        cached=cache(attempt.patcher.cache.names) if situation.can_patch else set,
        server=cache(compute.server_version) if isinstance(compute, RunsOnServer) else str,
        has_new_version=has_new_version,
        now=now,
        expiry=expiry,
        recheck=recheck_of(pipeline, changes, dependencies, expiry, now),
        backfills=_survey_streams(attempt, backfills) if flow.where else StreamingTableFindings(()),
    )


def _expiry(attempt: Attempt, dependencies: Dependencies, now: float) -> Expiry | None:
    drift = attempt.pipeline.drift
    if attempt.pipeline.dialect != attempt.compute.dialect:  # A translation may keep to UTC, whatever the session does.
        drift += drift.in_zone("UTC")
    return expiry_of((drift + dependencies.drift).grains, now, dependencies.session.zone)


def _survey_streams(attempt: Attempt, flows: Sequence[Flow]) -> StreamingTableFindings:
    finder = PositionFinder(attempt.situation, lambda flow: attempt.sources_of(flow).readers)
    to_run = [flow for flow in flows if not (flow.once and flow.name in finder.positions)]
    found = [_survey_stream(attempt, flow, finder) for flow in to_run]
    return StreamingTableFindings(found, finder.positions, finder.warnings, finder.doubts)


def _survey_stream(attempt: Attempt, flow: Flow, finder: PositionFinder) -> FlowFindings:
    if RAN_ONCE in finder.positions.get(flow.name, ()):
        return FlowFindings(flow, {}, {})
    situation, readers = attempt.situation, attempt.sources_of(flow).readers
    since, departed = finder.match(flow)
    changes = {
        source: reader.compare(since[source]._replace(skip=marks_to_skip(situation, source), flow=flow.name))
        for source, reader in readers.items()
    }
    attempt.journal.compared(changes)
    awaited = None if flow.name in finder.positions else _first_file_awaited(attempt, flow)
    return FlowFindings(flow, changes, since, departed, awaited, partial(_has_new_columns, attempt, flow, changes))


def _has_new_columns(attempt: Attempt, flow: Flow, changes: SourceChanges) -> bool:
    compute, sources, continued = attempt.compute, attempt.sources_of(flow), attempt.situation.continued
    may_have = any(source.files or change.kind in ("altered", "rewritten") for source, change in changes.items())
    if not (may_have and continued and continued.events):
        return False

    def rows(reference: Reference) -> Name:
        change = changes.get(reference.source) if reference.stream and reference.source.files else None
        return change.new_rows() if change and callable(change.new_rows) else sources.all_rows(reference)

    sql = sources.query(rows)
    sql = with_nulls_for(compute, sql, judged_columns(attempt.pipeline, compute.describe(sql)))
    columns = EventColumns(compute, attempt.pipeline, flow, sql)
    given = compute.describe(columns.kept_of(with_its_rules(compute, columns.rules, columns.sql)))
    return bool({it.name.lower() for it in given} - {it.name.lower() for it in continued.events.fields})


def _first_file_awaited(attempt: Attempt, flow: Flow) -> NoFilesYet | None:
    """A flow that has never run may wait for the first file of its only source, and hold up no other flow."""
    checkpoint, sources = attempt.situation.checkpoint, attempt.pipeline.sources_of(flow.query)
    if len(sources) != 1 or not sources[0].files or (checkpoint and flow.name in checkpoint.positions_by_flow):
        return None
    try:
        attempt.sources_of(flow).all_rows(flow.query.references[0])
    except NoFilesYet as error:
        return error
    return None
