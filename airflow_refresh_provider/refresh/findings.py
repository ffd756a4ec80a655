"""What a survey of the sources tells the decision. Facts that cost time are functions, asked only where they matter."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from airflow_refresh_provider.engines.protocols import Dependencies, Obstacle, Since
from airflow_refresh_provider.errors import NoFilesYet
from airflow_refresh_provider.incremental.view import View
from airflow_refresh_provider.model.pipeline import Flow
from airflow_refresh_provider.model.source import Source
from airflow_refresh_provider.refresh.checkpoint import Positions
from airflow_refresh_provider.refresh.decision import SourceChanges
from airflow_refresh_provider.timing.grains import Expiry

NO_STAGES = Obstacle("its system can't tell which rows were deleted")


class FlowFindings(NamedTuple):
    """Of one flow that reads what is new in its streams."""

    flow: Flow
    changes: SourceChanges
    since: Mapping[Source, Since]
    departed: Positions = {}
    """The positions of sources that have left its query, which stay, or their rows would come twice when they return."""
    waits_for: NoFilesYet | None = None
    has_new_columns: Callable[[], bool] = bool
    """Whether its change events bring a column that the kept ones lack."""


class Doubt(NamedTuple):
    """A source or a flow is new, and may bring rows that were read before. Only the user can say."""

    cause: str
    if_same: str
    """When to answer 'same', and what that does. It has ``{}`` in place of the answer."""
    if_new: str


class StreamingTableFindings(NamedTuple):
    """Of all flows of a streaming table, but for those that have run ``ONCE``."""

    flows: Sequence[FlowFindings]
    positions: Mapping[str, Positions] = {}
    """By flow, after they have followed their sources. A flow that has none is new."""
    warnings: Sequence[str] = ()
    doubts: Sequence[Doubt] = ()


class ViewFindings(NamedTuple):
    """Of the one flow of a view, a snapshot or a ``REPLACE WHERE``, which follows every change of its sources."""

    flow: Flow
    changes: SourceChanges
    dependencies: Dependencies = Dependencies()
    stages: Callable[[], View | Obstacle] = lambda: NO_STAGES
    cached: Callable[[], Collection[str]] = set
    """The names of the states that its cache holds."""
    server: Callable[[], str] = str
    has_new_version: bool | None = None
    """None unless it is a snapshot ``WITH VERSION`` that was read before."""
    now: float = 0
    """The time that the query would read, or one before it."""
    expiry: Expiry | None = None
    """When time alone may change a result that is computed now."""
    recheck: Expiry | None = None
    """When to refresh again, if the result depends on something that no watcher sees."""
    backfills: StreamingTableFindings = StreamingTableFindings(())
    """Of the flows that run ``ONCE`` beside a ``REPLACE WHERE``."""

    @property
    def flows(self) -> Sequence[ViewFindings | FlowFindings]:
        return [*self.backfills.flows, self]


Findings = ViewFindings | StreamingTableFindings
