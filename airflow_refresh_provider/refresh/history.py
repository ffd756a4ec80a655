"""A streaming table may hold rows that its sources no longer have. Nothing drops those unasked, or in silence."""

from __future__ import annotations

from airflow_refresh_provider.engines.protocols import Target
from airflow_refresh_provider.errors import FULL_REFRESH, InvalidValue
from airflow_refresh_provider.model.pipeline import RESET_ALLOWED, Pipeline
from airflow_refresh_provider.refresh.checkpoint import Checkpoint


def is_corrected_stream(pipeline: Pipeline, target: Target, previous: Checkpoint | None) -> bool:
    """Whether someone has mended or erased rows of a streaming table, which goes on from where it was."""
    was_a_stream = previous is not None and previous.kind == pipeline.kind == "streaming_table"
    return was_a_stream and not pipeline.cdc and target.edited and target.corrected_rows is not None


def check_reset(pipeline: Pipeline, previous: Checkpoint | None, *, full: bool) -> None:
    """Before a refresh that would drop what the target holds."""
    drops_a_stream = previous is not None and previous.kind == "streaming_table" and pipeline.kind != previous.kind
    if not pipeline.allows_reset and (full or drops_a_stream):
        what = "A full refresh" if full else "Making it a materialized view"
        rows = f"its {previous.rows:,} rows" if previous else "its rows"
        raise InvalidValue(
            f"{pipeline.name} has '{RESET_ALLOWED}' = 'false'. {what} would replace {rows} with what its sources hold "
            "now, so nothing was changed. To allow that, remove the property."
        )


def dropped_rows(pipeline: Pipeline, previous: Checkpoint, rows_now: int) -> str:
    fewer = f", which is {previous.rows - rows_now:,} fewer" if rows_now < previous.rows else ""
    return f"Rebuilding {pipeline.name} dropped the {previous.rows:,} rows that it had streamed, and wrote {rows_now:,}{fewer}."


def check_same_feed(pipeline: Pipeline, previous: Checkpoint) -> None:
    """Before a streaming table goes on."""
    was, now = (f"applies changes by {it.shape}" if it else "appends rows" for it in (previous.events, pipeline.cdc))
    if was != now:
        raise InvalidValue(
            f"{pipeline.name} was built as a table that {was}, and now it {now}. Undo that. Or: {FULL_REFRESH.lower()}."
        )
