"""Deciding for a streaming table whose flows append new rows, or apply them as changes."""

from __future__ import annotations

from airflow_refresh_provider.engines.protocols import Change, Obstacle
from airflow_refresh_provider.errors import (
    FULL_REFRESH,
    Redefined,
    SourceError,
    StreamBroken,
    moved_source_line,
    skip_remedy,
)
from airflow_refresh_provider.model.source import Source
from airflow_refresh_provider.refresh.decision import NOTHING_NEW, Decision, Step, Why, describe_changes, positions_of
from airflow_refresh_provider.refresh.findings import FlowFindings, StreamingTableFindings
from airflow_refresh_provider.refresh.positions import RAN_ONCE, skip_entry
from airflow_refresh_provider.refresh.situation import Situation


def decide_streams(situation: Situation, findings: StreamingTableFindings) -> Decision:
    check_no_doubts(findings)
    positions, steps, reasons, arrivals = dict(findings.positions), [], [], []
    for found in findings.flows:
        flow, stored = found.flow, findings.positions.get(found.flow.name)
        if stored and RAN_ONCE in stored:
            raise Redefined(
                f"The flow at {flow.place} has run ONCE, and as a stream it would bring the same rows again. "
                f"Put ONCE back. Or, if they should come again, give it another name. Or: {FULL_REFRESH.lower()}."
            )
        _check_streams(found)
        if found.waits_for:
            continue
        if stored is None:
            steps.append(Step(flow, "all rows", found.changes))
            arrivals.append(f"the flow {flow.name or f'at {flow.place}'} is new")
        elif describe_changes(found.changes):
            steps.append(Step(flow, "new rows", found.changes))
            new = [source for source, since in found.since.items() if since.first is None]
            arrivals += [f"{source.name} is new to it" for source in new]
            reasons.append(describe_changes({it: change for it, change in found.changes.items() if it not in new}))
        positions[flow.name] = (
            {RAN_ONCE: flow.query.fingerprint} if flow.once else found.departed | positions_of(found.changes)
        )
    if situation.starts_over and not steps:
        raise next(found.waits_for for found in findings.flows if found.waits_for)

    if why := _why_rewrite(situation, findings, steps):
        decision = Decision("recompute", why, positions, steps)
    elif steps:
        reason = "; ".join(filter(None, [situation.move, ", ".join(filter(None, dict.fromkeys(arrivals + reasons)))]))
        decision = Decision("incremental", Why("definition" if arrivals else "sources", reason), positions, steps)
    else:
        decision = Decision("none", NOTHING_NEW, positions)
    return _with_skipped(situation, findings, decision._replace(warnings=findings.warnings))


def check_no_doubts(findings: StreamingTableFindings) -> None:
    for doubt in findings.doubts:
        same, new = (f"the table property {moved_source_line(answer)}" for answer in ("same", "new"))
        raise SourceError(f"{doubt.cause} {doubt.if_same.format(same)} {doubt.if_new.format(new)}")


def _why_rewrite(situation: Situation, findings: StreamingTableFindings, steps: list[Step]) -> Why | None:
    """Rows that were appended stay as they are. Those of changes can be made again from the events that are kept."""
    if situation.starts_over:
        return situation.why_rewrite
    if not situation.pipeline.cdc:
        return None
    if situation.is_edited:
        return Why("target", "someone else changed the target, so it is held against its events")
    if situation.why_rewrite or not steps:
        return situation.why_rewrite
    if situation.setback:
        return Why("sources", str(situation.setback))
    working = {step.flow.name for step in steps}
    has_new_columns = any(found.has_new_columns() for found in findings.flows if found.flow.name in working)
    return Why("sources", "its events have other columns") if has_new_columns else None


def _check_streams(found: FlowFindings) -> None:
    for source, change in found.changes.items():
        if isinstance(change.new_rows, Obstacle):
            raise SourceError(f"{source.name} can't be streamed: it {change.new_rows.why}.")
    strict = {it.source for it in found.flow.query.references if it.stream and not it.skip_change_commits}
    for source, change in found.changes.items():
        since = found.since[source]
        if change.kind == "rewritten" and source in strict and not change.is_erasure:
            raise StreamBroken(
                f"{source.name} {change.reason}, and a streaming table only takes appended rows. {FULL_REFRESH}, "
                "or pass over all such changes with STREAM(...) WITH (SKIPCHANGECOMMITS)."
                f"{_way_past(source, change, 'just these')}"
            )
        if change.kind == "lost" and since.shared and not since.own and not source.files:
            raise SourceError(
                f"{source.name} began as a copy of another source of this query, and the two have parted. To read it "
                f"from its start, with any rows that they share, add the table property {moved_source_line('new')}."
            )
        if change.kind in ("lost", "unknown") and since.first is not None:
            way_past = _way_past(source, change, "all that it holds so far")
            raise StreamBroken(
                f"{source.name} {change.reason}, so its new rows can't be told apart. {FULL_REFRESH}.{way_past}"
            )


def _way_past(source: Source, change: Change, what: str) -> str:
    entries = ", ".join(skip_entry(source, mark) for mark in change.blocking)
    return f" {skip_remedy(entries, what)}" if entries else ""


def _with_skipped(situation: Situation, findings: StreamingTableFindings, decision: Decision) -> Decision:
    known = situation.checkpoint.skipped if situation.checkpoint else ()
    changes = [item for found in findings.flows for item in found.changes.items()]
    entries = (skip_entry(source, mark) for source, change in changes for mark in change.skipped)
    skipped = tuple(entry for entry in dict.fromkeys(entries) if entry not in known)
    left_out = [*skipped, *dict.fromkeys(filter(None, (_left_out(source, change) for source, change in changes)))]
    if not left_out:
        return decision
    return decision._replace(
        why=decision.why._replace(text=f"{decision.why.text}; passed over {', '.join(left_out)}"),
        skipped=skipped,
        passes_over=True,
        warnings=[*decision.warnings, *[f"Passed over {', '.join(skipped)}, as 'refresh.skip' says."] * bool(skipped)],
    )


def _left_out(source: Source, change: Change) -> str:
    if change.kind != "rewritten" or change.is_erasure:
        return change.passed_over
    return f"{change.passed_over or f'the updates and deletes of {source.name}'}, as SKIPCHANGECOMMITS says"
