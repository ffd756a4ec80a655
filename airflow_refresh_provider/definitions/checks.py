"""What is wrong with a whole pipeline, once its views and alterations are applied."""

from __future__ import annotations

from collections.abc import Mapping

from airflow_refresh_provider.definitions.flows import check_flows
from airflow_refresh_provider.definitions.secrets import check_secret_columns
from airflow_refresh_provider.errors import InvalidValue, clock_needs_a_pace
from airflow_refresh_provider.model.pipeline import Pipeline
from airflow_refresh_provider.timing.grains import PAID_DIALECTS
from airflow_refresh_provider.timing.schedules import OnUpdate


def is_watched(pipeline: Pipeline) -> bool:
    """Whether a watcher, rather than a timetable, starts the pipeline's runs."""
    if pipeline.schedule is None:
        return False
    # Without a watcher, a tick that finds the data not ready would wait for the next.
    waits = pipeline.options.ready_when is not None and not pipeline.drift.volatile and not why_unwatchable(pipeline)
    return isinstance(pipeline.schedule, OnUpdate) or pipeline.options.only_if_changed or waits


def check_pipeline(pipeline: Pipeline) -> None:
    check_flows(pipeline)
    check_secret_columns(pipeline)
    references = pipeline.query.references
    streams = [reference for reference in references if reference.stream]
    if pipeline.kind == "materialized_view" and streams:
        raise InvalidValue("A materialized view can't read a STREAM. Remove the keyword, or make it a streaming table.")
    if pipeline.follows_all_changes and streams:
        what = "A snapshot is" if pipeline.cdc else "REPLACE WHERE reads"
        raise InvalidValue(f"{what} a whole table, and no STREAM. Remove the keyword.")
    for flow in pipeline.all_flows:
        kinds = {reference.source.kind for reference in flow.query.references if reference.stream}
        if not pipeline.follows_all_changes and not flow.once and (not kinds or "unknown" in kinds):
            remedy = "Write ONCE for a flow that should run only once" if flow.name else "Use a materialized view"
            raise InvalidValue(f"A streaming table needs a table or read_files(...) to stream from. {remedy}.")
    if len({reference.source for reference in streams}) > len({reference.source.key for reference in streams}):
        raise InvalidValue("The same files are streamed twice with different options. Use the same, or two tables.")
    if any(reference.skip_change_commits and not reference.stream for reference in references):
        raise InvalidValue("SKIPCHANGECOMMITS applies to the stream of a streaming table. Remove it here.")
    if pipeline.options.target_lag and pipeline.schedule and not isinstance(pipeline.schedule, OnUpdate):
        raise InvalidValue("'refresh.target_lag' decides when it runs, and so does its SCHEDULE. Keep one of them.")
    if is_watched(pipeline) and (cause := why_unwatchable(pipeline)):
        raise InvalidValue(
            f"{cause} Name the tables to watch in the property 'refresh.sources', or use a plain SCHEDULE."
        )


def check_clock(pipeline: Pipeline, dialect: str) -> None:
    """Raise for a view whose runs for the clock would cost money that nobody has agreed to. ``dialect`` is its connection's."""
    # Databricks' SQL may be meant for any database, so only its refresh can tell.
    if dialect in PAID_DIALECTS - {"databricks"} and pipeline.drift.is_constant and pipeline.waits_for_sources_alone:
        raise clock_needs_a_pace(pipeline.name, str(pipeline.drift.clock))


def check_compute(conn_id: str | None, dialect: str, *, is_lakehouse: bool) -> None:
    if conn_id and not is_lakehouse:
        raise InvalidValue(
            "A compute runs the lakehouse's queries, and with conn_id they run in that database. Keep one of the two."
        )
    if conn_id and dialect not in ("databricks", "spark"):
        raise InvalidValue(f"Spark gets each query as it is written, and these are in {dialect}. Leave dialect out.")


def why_unwatchable(pipeline: Pipeline) -> str | None:
    watched = [source for group in pipeline.trigger_groups.values() for source in group]
    if not watched and pipeline.flows and all(flow.once for flow in pipeline.flows):
        return "All of its flows run once, so no update could ever start it."
    if not watched and not pipeline.drift.grains:
        return "The query reads no table, so no update could ever start it."
    unknown = [source for source in watched if source.kind == "unknown" and not pipeline.options.sources]
    return f"{unknown[0].name} can't be probed for updates." if unknown else None


def option_warnings(pipeline: Pipeline) -> list[str]:
    options = pipeline.options
    given: Mapping[str, object] = {}
    if not is_watched(pipeline):
        given = {
            "wait_after_last_change": options.wait_after_last_change,
            "max_wait": options.max_wait,
            "condition": options.condition != "ANY_UPDATED",
            "backup_schedule": options.backup_schedule,
            "target_lag": options.target_lag,
            "expect_change_within": options.expect_change_within,
        }
    warnings = [f"'refresh.{name}' has no effect without TRIGGER ON UPDATE." for name, value in given.items() if value]
    files = [reference.source.files for reference in pipeline.query.references if reference.source.files]
    if ignored := dict.fromkeys(name for given_options in files for name in given_options.ignored):
        warnings.append(f"These options only tune Databricks, and have no effect here: {', '.join(ignored)}.")
    if options.skip and pipeline.kind != "streaming_table":
        warnings.append("'refresh.skip' has no effect on a materialized view.")
    if options.renamed_columns and not pipeline.cdc:
        warnings.append("'refresh.renamed_columns' has an effect only on a table that applies changes or snapshots.")
    if options.edited_values:
        warnings.append(
            "'refresh.edited_values' would decide later edits too. Remove it once the pipeline has refreshed."
        )
    if options.moved_source:
        warnings.append(
            "'refresh.moved_source' would decide later moves too. Remove it once the pipeline has refreshed."
        )
    return warnings
