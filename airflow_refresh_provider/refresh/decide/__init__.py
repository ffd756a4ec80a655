"""The one place that says what a refresh will do. It reads no rows and no clock, and changes nothing.

All that it knows is in its arguments. The costly facts among them are functions, which it calls only where they matter.
"""

from __future__ import annotations

from airflow_refresh_provider.refresh.decide.refusals import check_target
from airflow_refresh_provider.refresh.decide.streams import decide_streams
from airflow_refresh_provider.refresh.decide.views import decide_view
from airflow_refresh_provider.refresh.decision import Decision
from airflow_refresh_provider.refresh.findings import Findings, ViewFindings
from airflow_refresh_provider.refresh.situation import Situation


def decide(situation: Situation, findings: Findings) -> Decision:
    """Raises a ``RefreshError`` if the refresh must be refused."""
    check_target(situation)
    if isinstance(findings, ViewFindings):
        return decide_view(situation, findings)
    return decide_streams(situation, findings)
