"""Whether a view is quicker to maintain or to recompute, judged before any of its data is read."""

from __future__ import annotations

import time
from collections.abc import Mapping

from msgspec.structs import replace

from airflow_refresh_provider.incremental.estimate import changed_share, relative_cost
from airflow_refresh_provider.incremental.view import View
from airflow_refresh_provider.model.pipeline import Policy
from airflow_refresh_provider.model.source import Source
from airflow_refresh_provider.refresh.checkpoint import Costs
from airflow_refresh_provider.refresh.outcome import Method

SMALL_SOURCE = 100_000
"""Rows. Either way is quick below this, and times are mostly noise."""
_NOISE_SECONDS = 0.25
_FORGETTING = 0.9
"""Each recompute counts a slow incremental refresh for less, so that one bad day doesn't decide for ever."""


class Choice:
    """The choice of one refresh, which also times it for those to come."""

    def __init__(self, policy: Policy, costs: Costs) -> None:
        self._policy, self._costs, self._began = policy, costs, time.monotonic()
        self._share = 0.0
        self.why_incremental = ""
        self.spares_state = False
        """Whether so much changes that a large state isn't worth building, until less does."""

    def recomputes(self, view: View, sizes: Mapping[Source, tuple[float, float]]) -> str | None:
        """Why to recompute. ``sizes`` has each changed source's changed rows and all of its rows."""
        self._share = sum(changed_share(*size) for size in sizes.values())
        if self._policy != "auto" or all(max(size) < SMALL_SOURCE for size in sizes.values()):
            return None
        cost, basis = relative_cost(view, sizes, self._costs.state_rows), "is estimated"
        self.spares_state = cost > 1 and sum(self._costs.state_rows.values()) > SMALL_SOURCE
        if (measured := self._measured_cost()) > max(cost, 1):
            cost, basis = measured, "was measured"
        verdict = (
            f"{self._share:.2%} of the rows changed, and maintaining it {basis} at {cost:.0%} of a recompute's time"
        )
        self.why_incremental = verdict if cost <= 1 else ""
        return verdict if cost > 1 else None

    def _measured_cost(self) -> float:
        """Much of the time may be fixed, as for a scan, so fewer changes are taken to save only a little of it."""
        costs = self._costs
        if not costs.recompute_seconds or costs.incremental_seconds < costs.recompute_seconds + _NOISE_SECONDS:
            return 0
        growth: float = min(self._share / max(costs.incremental_share, 1e-9), 1) ** 0.25
        return costs.incremental_seconds / costs.recompute_seconds * growth

    def built(self, state_rows: dict[str, int]) -> None:
        self._costs = replace(self._costs, state_rows=state_rows)

    def costs_after(self, method: Method) -> Costs:
        costs, seconds = self._costs, round(time.monotonic() - self._began, 3)
        if method == "recompute":
            return replace(
                costs, recompute_seconds=seconds, incremental_seconds=round(costs.incremental_seconds * _FORGETTING, 3)
            )
        return replace(costs, incremental_seconds=seconds, incremental_share=self._share) if self._share else costs
