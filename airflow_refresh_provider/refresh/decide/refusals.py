"""The refreshes that are refused whatever the sources hold, mostly since they would drop rows unasked."""

from __future__ import annotations

from airflow_refresh_provider.errors import FULL_REFRESH, InvalidValue, Redefined, SourceError, StreamBroken
from airflow_refresh_provider.model.pipeline import RESET_ALLOWED
from airflow_refresh_provider.refresh.situation import Situation


def check_target(situation: Situation) -> None:
    pipeline, target = situation.pipeline, situation.target
    if target.exists and not target.ours and not pipeline.options.adopt:
        raise InvalidValue(
            f"{pipeline.name} exists and was not created by this provider, so it is left alone. Choose another name, "
            "or set the property 'refresh.adopt' = 'true' to replace its contents."
            + (f" It may be ours after all: {target.doubt}." if target.doubt else "")
        )
    if target.exists and not pipeline.allows_reset:
        _check_no_reset(situation)
    if pipeline.kind == "streaming_table":
        _check_streaming_table(situation)


def _check_no_reset(situation: Situation) -> None:
    pipeline, checkpoint = situation.pipeline, situation.checkpoint
    drops_a_stream = (
        checkpoint is not None and checkpoint.kind == "streaming_table" and pipeline.kind != checkpoint.kind
    )
    if situation.full or drops_a_stream:
        what = "A full refresh" if situation.full else "Making it a materialized view"
        rows = f"its {checkpoint.rows:,} rows" if checkpoint else "its rows"
        raise InvalidValue(
            f"{pipeline.name} has '{RESET_ALLOWED}' = 'false'. {what} would replace {rows} with what its sources hold "
            "now, so nothing was changed. To allow that, remove the property."
        )


def _check_streaming_table(situation: Situation) -> None:
    pipeline = situation.pipeline
    if not situation.capabilities.appends or (pipeline.cdc and not situation.can_patch):
        what = f"{pipeline.streams[0].name} can't be streamed" if pipeline.streams else "Its flows can't run"
        raise SourceError(f"{what}: its system can't tell new rows apart safely. Use a materialized view.")
    if continued := situation.continued:
        was, now = (
            f"applies changes by {it.shape}" if it else "appends rows" for it in (continued.events, pipeline.cdc)
        )
        if was != now:
            raise Redefined(
                f"{pipeline.name} was built as a table that {was}, and now it {now}. Undo that. Or: {FULL_REFRESH.lower()}."
            )
    has_events_to_start_from = pipeline.cdc and situation.checkpoint
    if situation.is_edited and not situation.full and not has_events_to_start_from:
        raise StreamBroken(
            f"Someone else changed {pipeline.name}, as by a restore or an overwrite, so its "
            f"checkpoint no longer holds. {FULL_REFRESH}."
        )
