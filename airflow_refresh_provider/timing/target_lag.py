"""How long a change may wait, so that it still reaches each consumer within its target lag."""

from __future__ import annotations

from collections.abc import Mapping
from math import inf

from msgspec import Struct

from airflow_refresh_provider.timing.durations import Seconds

_USABLE = 0.9
"""The share of a target lag that is planned for. The rest is for polls, and for what no measurement foresees."""
_SLOW_RUN = 1.5
"""A run may take this many times as long as the slowest of the last few."""


class Hop(Struct, frozen=True, omit_defaults=True):
    """A pipeline on the way to a target lag."""

    name: str
    target_lag: Seconds | None = None
    own_wait: Seconds = 0
    """Its cooldown and debounce, if it states them."""
    readers: tuple[str, ...] = ()


class LagPlan(Struct, frozen=True, omit_defaults=True):
    hops: tuple[Hop, ...] = ()
    """The paced pipeline, and then those that it leads to, upstream first. Empty if no consumer needs it."""
    is_prompt: bool = False
    """Whether a consumer wants each change soon, so that it also runs as a plain TRIGGER ON UPDATE would."""

    @property
    def tightest(self) -> Seconds | None:
        return min((hop.target_lag for hop in self.hops if hop.target_lag), default=None)

    def longest_wait(self, durations: Mapping[str, float]) -> float:
        """How old a change at the roots may be when the first hop's run is asked for."""
        with_margin, without = (self._wait(durations, factor) for factor in (_SLOW_RUN, 1))
        # The margin alone never makes it run more than twice in a target lag.
        return max(with_margin, min(without, (self.tightest or 0) / 2), 0)

    def due_at(self, origin: float, arrived: float, longest_wait: float) -> float:
        """Return when to run for a change made at the roots at ``origin``, which reached a source at ``arrived``."""
        due = origin + longest_wait
        # Upstream has done the waiting. No further batch would come in the little time that it has left.
        return arrived if origin < arrived and due - arrived < (self.tightest or 0) / 4 else due

    def _wait(self, durations: Mapping[str, float], factor: float) -> float:
        on_arrival: dict[str, float] = {}
        for hop in reversed(self.hops):
            own = hop.target_lag * _USABLE if hop.target_lag else inf
            wait = min([own, *(on_arrival[reader] for reader in hop.readers)]) - factor * durations.get(hop.name, 0)
            on_arrival[hop.name] = wait - hop.own_wait
        return wait
