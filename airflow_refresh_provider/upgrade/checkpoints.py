"""Checkpoints of format 1, which 0.1.0 stored, and of format 2, which 0.2.0 did."""

from __future__ import annotations

import json
from typing import TYPE_CHECKING

from airflow_refresh_provider.model.pipeline import Pipeline
from airflow_refresh_provider.sql.lexicon import SPARK_DIALECTS
from airflow_refresh_provider.stored import Data
from airflow_refresh_provider.upgrade.values import doubt_about_values

if TYPE_CHECKING:
    from airflow_refresh_provider.engines.protocols import Target


def _from_format_1(data: Data) -> Data:
    positions = dict(data["versions"])
    for key, position in positions.items():
        if position.startswith("files-"):  # A ledger of that format doesn't say which folder it lists.
            positions[key] = f"{position.partition(':')[0]}:{key.rpartition('#')[0]}"
    return {**data, "format": 2, "positions": positions, "began_in_format_1": True}


def _from_format_2(data: Data) -> Data:
    """The fields are the same. The format rose since 0.2.0 would pass over ``stored_as`` and durable state."""
    return {**data, "format": 3}


MIGRATIONS = (_from_format_1, _from_format_2)
"""These are enough to read a checkpoint. To refresh from one takes ``with_todays_checkpoint``."""


def with_todays_checkpoint(target: Target, pipeline: Pipeline, runs_in: str) -> Target:
    """``runs_in`` is the dialect of the pipeline's compute."""
    data = json.loads(target.checkpoint or "{}")
    if not data or (found := data.get("format", 1)) not in (1, 2):
        return target
    is_still_a_stream = data["kind"] == pipeline.kind == "streaming_table"
    if found == 1:
        data = _from_format_1(data)
        portable = {source.key: source.portable_key for source in pipeline.sources}
        data["positions"] = {portable.get(key, key): position for key, position in data["positions"].items()}
        if is_still_a_stream:  # Its rows stay whatever its query is now, so nothing hangs on the old fingerprint.
            data["fingerprint"] = pipeline.fingerprint
        elif data["kind"] == pipeline.kind:
            target = target._replace(doubt="0.1.0 built it, which gave some values and columns' names differently")
    elif data["kind"] == pipeline.kind == "materialized_view" and pipeline.dialect != runs_in:
        target = _translated_by_0_2(target, pipeline, runs_in)
    target = target._replace(doubt=target.doubt or doubt_about_values(data, pipeline))
    if data.get("began_in_format_1") and is_still_a_stream:
        # DAG files import this module, and shouldn't have to import sqlglot.
        from airflow_refresh_provider.upgrade.first_columns import first_columns

        data["stored_as"] = first_columns(pipeline, target.fields())
        target = target._replace(is_outdated=True)
    if is_still_a_stream and runs_in == "duckdb" and pipeline.dialect in ("postgres", "duckdb"):
        from airflow_refresh_provider.upgrade.first_columns import columns_named_by_duckdb

        data["stored_as"] = columns_named_by_duckdb(pipeline, target.fields())
    if data["kind"] == "streaming_table" and (doubt := _unrecorded_loss(data, pipeline)):
        keys = _read_whole(data, pipeline)
        losses = dict.fromkeys(["(upgrade)", *keys], f"an earlier release built it, and {doubt}")
        data["provenance"] = {"losses": losses, "first_read": dict.fromkeys(keys, "")}
    return target._replace(checkpoint=json.dumps(_from_format_2(data)), is_inherited=True)


def _read_whole(data: Data, pipeline: Pipeline) -> list[str]:
    """Return the keys of the lookups and the sources of ``ONCE`` flows that a table has read, at positions that weren't noted."""
    have_run = (flow for flow in pipeline.all_flows if not flow.name or flow.name in data.get("flows", {}))
    return (
        [] if pipeline.follows_all_changes else [it.portable_key for flow in have_run for it in flow.query.read_whole]
    )


def _unrecorded_loss(data: Data, pipeline: Pipeline) -> str | None:
    """Neither release noted what a streaming table's sources had lost, so say what leaves room for a loss."""
    shape, references = (data.get("events") or {}).get("shape", ""), pipeline.query.references
    if shape.startswith("FROM SNAPSHOT"):
        return "it may hold versions that only it has seen" if shape.endswith("TYPE 2") else None
    if pipeline.kind != "streaming_table":
        return "didn't note what its sources had lost"
    takes_overwrites = any(it.files and it.files.overwrites for it in pipeline.streams)
    if data.get("skipped") or takes_overwrites or any(it.skip_change_commits for it in references):
        return "it may have passed over deletes or overwrites"
    if pipeline.query.read_whole:
        return "didn't note whether its lookups or the sources of its ONCE flows have changed"
    if not shape and data["rows"] != data["rows_ever_written"]:
        return "someone may have deleted rows of it"
    return None


def _translated_by_0_2(target: Target, pipeline: Pipeline, runs_in: str) -> Target:
    """0.2.0 checked only Spark's SQL on DuckDB, and there it also ran what it couldn't check."""
    if pipeline.dialect in SPARK_DIALECTS and runs_in in SPARK_DIALECTS:
        return target
    if pipeline.dialect in SPARK_DIALECTS and runs_in == "duckdb":
        return target._replace(is_outdated=True)  # The survey then translates it, and so refuses what isn't checked.
    return target._replace(doubt=f"0.2.0 built it, which ran {pipeline.dialect} with the meanings of {runs_in}")
