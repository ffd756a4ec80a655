"""Deciding for ``REPLACE WHERE``, which has work whenever a view of its query would, and then reads all rows."""

from __future__ import annotations

from airflow_refresh_provider.refresh.decide.streams import check_no_doubts
from airflow_refresh_provider.refresh.decide.views import decision_for, why_outdated
from airflow_refresh_provider.refresh.decision import NOTHING_NEW, Decision, Step, Why, describe_changes
from airflow_refresh_provider.refresh.findings import ViewFindings
from airflow_refresh_provider.refresh.outcome import Method
from airflow_refresh_provider.refresh.positions import RAN_ONCE
from airflow_refresh_provider.refresh.situation import Situation


def decide_replace_where(situation: Situation, found: ViewFindings) -> Decision:
    check_no_doubts(found.backfills)
    backfills = [it.flow for it in found.backfills.flows if not it.waits_for]
    positions = {flow: own for flow, own in found.backfills.positions.items() if RAN_ONCE in own}
    positions |= {flow.name: {RAN_ONCE: flow.query.fingerprint} for flow in backfills}
    why = Why("definition", f"the flow {backfills[0].name} is new") if backfills else None
    if why := situation.why_rewrite or why or _why_replace(situation, found):
        steps = [*(Step(flow, "all rows", {}) for flow in backfills), Step(found.flow, "all rows", found.changes)]
        method: Method = "recompute" if situation.starts_over else "incremental"
        decision = decision_for(method, why, found, steps, found.server())._replace(followed=())
    else:
        decision = decision_for("none", NOTHING_NEW, found, [], found.server())
    return decision._replace(positions={**positions, **decision.positions}, warnings=found.backfills.warnings)


def _why_replace(situation: Situation, found: ViewFindings) -> Why | None:
    if situation.is_corrected:
        return Why("target", "someone else changed the target")
    if situation.checkpoint and (outdated := why_outdated(situation.pipeline, situation.checkpoint, found)):
        return outdated
    return Why("sources", changes) if (changes := describe_changes(found.changes)) else None
