"""The one place that says what a refresh will do. It reads no rows and no clock, and changes nothing.

All that it knows is in its arguments. The costly facts among them are functions, which it calls only where they matter.
"""

from __future__ import annotations

from airflow_refresh_provider.refresh.decide.refusals import check_target
from airflow_refresh_provider.refresh.decide.replace_where import decide_replace_where
from airflow_refresh_provider.refresh.decide.streams import decide_streams
from airflow_refresh_provider.refresh.decide.totals import decide_totals
from airflow_refresh_provider.refresh.decide.views import decide_view
from airflow_refresh_provider.refresh.decision import Decision
from airflow_refresh_provider.refresh.findings import Findings, ViewFindings
from airflow_refresh_provider.refresh.situation import Situation


def decide(situation: Situation, findings: Findings) -> Decision:
    """Raises a ``RefreshError`` if the refresh must be refused."""
    check_target(situation)
    if isinstance(findings, ViewFindings):
        decide_for = decide_replace_where if findings.flow.where else decide_view
        return _with_waits(decide_for(situation, findings), findings)
    if situation.pipeline.flow_kind == "totals":
        return _with_waits(decide_totals(situation, findings), findings)
    return _with_waits(decide_streams(situation, findings), findings)


def _with_waits(decision: Decision, findings: Findings) -> Decision:
    """Add to the reason what is left for later because it isn't ready."""
    changes = (item for found in findings.flows for item in found.changes.items())
    if not (waits := dict.fromkeys(f"{source.name} waits: {it.waiting}" for source, it in changes if it.waiting)):
        return decision
    return decision._replace(why=decision.why._replace(text="; ".join([decision.why.text, *waits])), passes_over=True)
