"""Deciding for a streaming table that aggregates its streams. Its rows can always be made again from its totals."""

from __future__ import annotations

from airflow_refresh_provider.refresh.decide.streams import decide_streams
from airflow_refresh_provider.refresh.decision import Decision, Step, Why
from airflow_refresh_provider.refresh.findings import StreamingTableFindings
from airflow_refresh_provider.refresh.situation import Situation


def decide_totals(situation: Situation, findings: StreamingTableFindings) -> Decision:
    decision = decide_streams(situation, findings)
    if decision.method != "recompute" and (why := situation.why_rewrite or _why_rewrite(situation, decision)):
        text = f"{why.text}; {decision.why.text}" if decision.passes_over else why.text
        decision = decision._replace(method="recompute", why=why._replace(text=text))
    if decision.method == "none":
        return decision
    # A flow with no new rows still has totals in the table, and a say in its columns' types.
    working = {step.flow.name: step for step in decision.steps}
    steps = [
        working.get(found.flow.name) or Step(found.flow, "new rows", found.changes)
        for found in findings.flows
        if not found.waits_for
    ]
    return decision._replace(steps=steps)


def _why_rewrite(situation: Situation, decision: Decision) -> Why | None:
    """Why the rows of the groups that got nothing new may differ too."""
    if not decision.steps:
        return None
    if situation.setback:
        return Why("sources", str(situation.setback))
    if any(step.reads == "all rows" for step in decision.steps):
        return decision.why
    drift = sum((flow.query.drift for flow in situation.pipeline.all_flows), situation.pipeline.drift_of_rules)
    return Why("sources", f"{decision.why.text}, and the query uses {drift.cause}") if drift.cause else None
