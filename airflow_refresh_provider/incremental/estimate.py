"""What maintaining a view would cost, as a share of what recomputing it does. The weights come from the benchmarks."""

from __future__ import annotations

from collections.abc import Mapping

from airflow_refresh_provider.incremental.rules.join import Join
from airflow_refresh_provider.incremental.rules.partials import Partials
from airflow_refresh_provider.incremental.rules.partitions import Partitions
from airflow_refresh_provider.incremental.rules.stage import Stage
from airflow_refresh_provider.incremental.rules.table import Table
from airflow_refresh_provider.incremental.view import View
from airflow_refresh_provider.model.source import Source

_READING = 6
"""A changed row takes this many times as long to read and net as one takes in a recompute."""
_LOOKING_UP = 25
"""And this many times for each stage that looks up the rows that go with it."""


def changed_share(changed: float, total: float) -> float:
    return changed / max(total, changed, 1)


def relative_cost(view: View, sizes: Mapping[Source, tuple[float, float]], state_rows: Mapping[str, int]) -> float:
    """``sizes`` has each changed source's changed rows and all of its rows."""
    affected, cost = view.affected_by(sizes), 0.0
    largest = max(max(size) for size in sizes.values())
    for stage in affected:
        below = [sizes[it.source] for it in stage.below if isinstance(it, Table) and it.source in sizes]
        share = max(changed_share(*size) for size in below)
        if isinstance(stage, Table):
            cost += _READING * below[0][0] / largest
        elif view.whole_read(stage, affected):
            cost += 2
        elif isinstance(stage, Join) and len(stage.inputs) > 1:
            cost += _LOOKING_UP * share
        elif _regroups(stage) and any(map(view.reads_sources, stage.inputs.values())):
            changed_groups = sum(changed for changed, _ in below) / max(state_rows.get(stage.name, 1), 1)
            cost += 2 * min(changed_groups, 1) + _LOOKING_UP * share
    return cost


def _regroups(stage: Stage) -> bool:
    return isinstance(stage, Partitions) or (isinstance(stage, Partials) and stage.has_inexact_sums)
