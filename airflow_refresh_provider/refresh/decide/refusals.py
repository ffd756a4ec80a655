"""The refreshes that are refused before any row is read, mostly since they would drop rows unasked."""

from __future__ import annotations

from msgspec.structs import replace

from airflow_refresh_provider.errors import (
    FULL_REFRESH,
    InvalidValue,
    LossNotAllowed,
    NeedsOldRows,
    Redefined,
    SourceError,
    StreamBroken,
    did_you_mean,
    how_to_allow_loss,
)
from airflow_refresh_provider.model.pipeline import RESET_ALLOWED, Flow
from airflow_refresh_provider.refresh.checkpoint import Checkpoint
from airflow_refresh_provider.refresh.situation import Situation


def check_target(situation: Situation) -> None:
    pipeline, target = situation.pipeline, situation.target
    if target.exists and not target.ours and not pipeline.options.adopt:
        raise InvalidValue(
            f"{pipeline.name} exists and was not created by this provider, so it is left alone. Choose another name, "
            "or set the property 'refresh.adopt' = 'true' to replace its contents."
            + (f" It may be ours after all: {target.doubt}." if target.doubt else "")
        )
    if target.exists:
        _check_starting_over(situation)
    if pipeline.kind == "streaming_table":
        _check_streaming_table(situation)


def _check_starting_over(situation: Situation) -> None:
    pipeline, checkpoint = situation.pipeline, situation.checkpoint
    was_stream = checkpoint.kind == "streaming_table" if checkpoint else situation.target.was_stream
    drops_a_stream = was_stream and pipeline.kind != "streaming_table"
    if not situation.full and not drops_a_stream and not situation.why_old_rows:
        return
    what = "Making it a materialized view" if drops_a_stream else "A full refresh"
    if situation.why_old_rows and not situation.full:
        what = f"It needs its old rows, since {situation.why_old_rows}. Reading them again"
    rows = f"its {checkpoint.rows:,} rows" if checkpoint else "its rows"
    effect = f"{what} would replace {rows} with what its sources hold now, so nothing was changed."
    if pipeline.allows_reset is False:
        raise InvalidValue(
            f"{pipeline.name} has '{RESET_ALLOWED}' = 'false'. {effect} To allow that, remove the property."
        )
    if not situation.may_lose and (losses := situation.losses()):
        raise LossNotAllowed(
            f"{pipeline.name} may hold what its sources can't give back: {'; '.join(losses)}. {effect} "
            f"To accept that loss, {how_to_allow_loss(pipeline.name)}."
            + " To keep the rows, give the view another name." * drops_a_stream
            + (f" {_way_to_keep_totals(situation)}" if situation.why_old_rows and not situation.full else "")
        )


def _way_to_keep_totals(situation: Situation) -> str:
    remedy = "To keep the rows, undo the edit, or give the new query a table of its own."
    if isinstance(situation.setback, NeedsOldRows) and situation.setback.may_be_vouched_for:
        remedy += (
            " To keep the totals and apply the query to new rows only, set the table property "
            "'refresh.edited_values' to 'changes' for one refresh."
        )
    return remedy


def _check_streaming_table(situation: Situation) -> None:
    pipeline = situation.pipeline
    if pipeline.replaces and not situation.can_patch:
        raise SourceError(f"{pipeline.name} can't replace some of its rows in this system. Use a materialized view.")
    if pipeline.flow_kind == "totals" and not situation.can_patch:
        raise InvalidValue(
            f"{pipeline.name} aggregates a stream, and its system can't keep the totals for that. Only the lakehouse "
            "and PostgreSQL can. Use a materialized view."
        )
    if not situation.capabilities.appends or (pipeline.cdc and not situation.can_patch):
        what = f"{pipeline.streams[0].name} can't be streamed" if pipeline.streams else "Its flows can't run"
        raise SourceError(f"{what}: its system can't tell new rows apart safely. Use a materialized view.")
    if continued := situation.continued:
        was, now = (
            f"applies changes by {it.shape}" if it else "appends or replaces rows"
            for it in (continued.events, pipeline.cdc)
        )
        if was != now and not _has_only_renamed_keys(situation):
            raise Redefined(
                f"{pipeline.name} was built as a table that {was}, and now it {now}. Undo that. "
                + "If a key was only renamed, say so in the property 'refresh.renamed_columns', as 'old:new'. "
                * bool(continued.events and pipeline.cdc)
                + f"Or: {FULL_REFRESH.lower()}."
            )
        if pipeline.replaces and continued.rows and not situation.is_same_definition:
            _check_replaceable(situation, continued)
    if situation.is_edited and continued and continued.totals and not situation.undoes_edits:
        raise LossNotAllowed(
            f"Someone else changed rows of {pipeline.name}, which are made from the totals that it keeps. Going on "
            f"would undo that, so nothing was changed. To have the rows made from the totals again, "
            f"{how_to_allow_loss(pipeline.name)}."
        )
    has_more_to_start_from = situation.why_old_rows or (pipeline.has_durable_state and situation.checkpoint)
    if situation.is_edited and not situation.full and not has_more_to_start_from:
        if situation.checkpoint is None:
            raise StreamBroken(
                f"The checkpoint of {pipeline.name} is gone or damaged, so nothing shows which rows it has read. "
                f"Restore the target from a backup. Or: {FULL_REFRESH.lower()}."
            )
        raise StreamBroken(
            f"Someone else changed {pipeline.name}, as by a restore or an overwrite, so its "
            f"checkpoint no longer holds. {FULL_REFRESH}."
        )


def _check_replaceable(situation: Situation, checkpoint: Checkpoint) -> None:
    """Stored rows would have NULL in a new key, or a new column of the condition, and stay beside their replacements."""
    columns = [column for flow in situation.pipeline.all_flows for column in _replaces_by(flow)]
    stored = [name.lower() for name in (*dict(situation.target.fields()), *checkpoint.stored_as)]
    for column in (it for it in columns if it.lower() not in stored):
        raise Redefined(
            f"{situation.pipeline.name} now replaces rows by the column '{column}', which its stored rows don't have, so "
            f"they would stay beside the new ones.{did_you_mean(column.lower(), stored)} If it was renamed, give it its "
            "old name in the query. If it is new, add it to the query alone, and use it once the stored rows that may "
            f"be replaced have their values. Or: {FULL_REFRESH.lower()}."
        )


def _replaces_by(flow: Flow) -> tuple[str, ...]:
    return flow.using.keys if flow.using else flow.where.columns if flow.where else ()


def _has_only_renamed_keys(situation: Situation) -> bool:
    cdc, layout = situation.pipeline.cdc, situation.checkpoint.events if situation.checkpoint else None
    if cdc is None or layout is None:
        return False
    earlier = {new.lower(): old for old, new in situation.pipeline.options.renamed_columns}
    return replace(cdc, keys=tuple(earlier.get(key.lower(), key) for key in cdc.keys)).shape == layout.shape
