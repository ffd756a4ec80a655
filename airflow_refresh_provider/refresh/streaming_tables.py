"""Planning a streaming table's refresh: append what is new to its flows, or apply it as changes."""

from __future__ import annotations

from airflow_refresh_provider.errors import FULL_REFRESH, RefreshError, SourceError
from airflow_refresh_provider.model.pipeline import RESET_ALLOWED
from airflow_refresh_provider.refresh.checkpoint import Result
from airflow_refresh_provider.refresh.flow_shaping import by_name, united
from airflow_refresh_provider.refresh.flows import Feed, Intake
from airflow_refresh_provider.refresh.history import check_same_feed
from airflow_refresh_provider.refresh.plan import Plan, Refresh, Work
from airflow_refresh_provider.refresh.shaping import Shaped, shape
from airflow_refresh_provider.refresh.snapshots import plan_snapshot
from airflow_refresh_provider.refresh.strategies.append import append_shaped
from airflow_refresh_provider.refresh.strategies.apply_changes import plan_events
from airflow_refresh_provider.refresh.upgrading import as_the_stream_began


def plan_stream(refresh: Refresh) -> Plan:
    try:
        return _plan(refresh)
    except RefreshError as error:
        # The readers and strategies that name this remedy don't know what it costs.
        if refresh.previous and not refresh.full and "full refresh" in str(error):
            forbidden = "" if refresh.pipeline.allows_reset else f", and '{RESET_ALLOWED}' forbids it"
            error.args = (
                f"{error} A full refresh drops the {refresh.previous.rows:,} rows that it has streamed{forbidden}.",
            )
        raise


def _plan(refresh: Refresh) -> Plan:
    pipeline, capabilities = refresh.pipeline, refresh.capabilities
    if not capabilities.appends or (pipeline.cdc and not capabilities.patches):
        what = f"{pipeline.streams[0].name} can't be streamed" if pipeline.streams else "Its flows can't run"
        raise SourceError(f"{what}: its system can't tell new rows apart safely. Use a materialized view.")
    if refresh.previous and not refresh.starts_over:
        check_same_feed(pipeline, refresh.previous)
    if refresh.target.ours and refresh.target.edited and not refresh.full and not (pipeline.cdc and refresh.previous):
        raise SourceError(
            f"Someone else changed {pipeline.name}, as by a restore or an overwrite, so its "
            f"checkpoint no longer holds. {FULL_REFRESH}."
        )
    if pipeline.cdc:
        return (plan_snapshot if pipeline.cdc.from_snapshot else plan_events)(refresh, pipeline.cdc)
    intake = Intake(refresh)
    if not intake.feeds:
        return intake.plan("no_change", None)
    rows = united(refresh.compute, pipeline, list(map(_shaped, intake.feeds)), refresh.target)
    if not refresh.starts_over:
        return intake.plan("appended", append_shaped(refresh, rows))
    result: Result = "appended" if refresh.previous is None else "recomputed"
    work = Work("recompute", refresh.replace_with(rows), rows.violations)
    return intake.plan(result, work, refresh.reason_to_rebuild())


def _shaped(feed: Feed) -> Shaped:
    compute, pipeline = feed.refresh.compute, feed.refresh.pipeline
    rows = shape(compute, pipeline, by_name(compute, pipeline, feed.flow, feed.sql))
    return rows._replace(sql=as_the_stream_began(feed.refresh, rows.sql, feed.written)) if feed.written else rows
