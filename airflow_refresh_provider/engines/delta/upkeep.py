"""Keeping a target quick to open, however many refreshes it has had. None of this changes its rows."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Callable

import pyarrow as pa
from deltalake import DeltaTable

from airflow_refresh_provider.engines.delta.data_files import file_bytes
from airflow_refresh_provider.engines.delta.declared import comment_to_keep
from airflow_refresh_provider.engines.delta.log import SIDE_FOLDER
from airflow_refresh_provider.engines.delta.own_commits import respell_paths
from airflow_refresh_provider.engines.delta.retention import DEFAULT_LOG_RETENTION, clean_up
from airflow_refresh_provider.engines.delta.states import PREFIX
from airflow_refresh_provider.engines.delta.target import NO_HOOKS, DeltaTarget
from airflow_refresh_provider.model.pipeline import RETENTIONS, Pipeline

ROUND = 20
"""Commits between two rounds of compaction and checkpointing."""
SCRATCH = "scratch"
"""The purpose of a folder in which Spark stages results."""
_CLEANING_ROUND = 10 * ROUND
_MANY_FILES = 16
_SIDE_FILE_GRACE = 3_600


def describe_table(table: DeltaTable, target: DeltaTarget, pipeline: Pipeline) -> None:
    """An overwrite leaves the comment and properties as they were, so they take commits of their own."""
    metadata = table.metadata()
    comment = comment_to_keep(metadata.description, target.declared_before.comment, pipeline.comment)
    if comment != (metadata.description or ""):
        table.alter.set_table_description(comment, post_commithook_properties=NO_HOOKS)
    for field in table.schema().fields:
        stored = field.metadata.get("comment", "")
        if (comment := target.column_comment(field.name, stored)) != stored:
            table.alter.set_column_metadata(field.name, {"comment": comment}, post_commithook_properties=NO_HOOKS)
    properties = {
        key: value
        for key, value in pipeline.properties.items()
        if (key in RETENTIONS or not key.lower().startswith("delta.")) and metadata.configuration.get(key) != value
    }
    if properties:
        table.alter.set_table_properties(properties, raise_if_not_exists=False, post_commithook_properties=NO_HOOKS)


def keep_up(
    table: DeltaTable,
    target: DeltaTarget,
    pipeline: Pipeline,
    retention: float,
    compact: Callable[[DeltaTable, int], None],
    *,
    appended: bool,
) -> None:
    # Other commits fall in between ours, so look for a round's end anywhere since our last one.
    previous, version = target.record.version if target.record else 0, table.version()
    if version // ROUND == previous // ROUND:
        return
    if size := _size_to_compact_to(table, file_bytes(pipeline, target.record.rows if target.record else 0)):
        respell_paths(table, target.log)
        compact(table, size)
    table.create_checkpoint()
    if version // _CLEANING_ROUND > previous // _CLEANING_ROUND:
        # A stream downstream reads appended files by name, so they stay as long as the log that names them.
        clean_up(table, target.log.folder, max(retention, DEFAULT_LOG_RETENTION if appended else 0))
        _remove_old_side_files(target)


def _size_to_compact_to(table: DeltaTable, aim: int) -> int | None:
    added = pa.table(table.get_add_actions())
    by_partition: dict[str, list[int]] = defaultdict(list)
    for path, size in zip(added.column("path").to_pylist(), added.column("size_bytes").to_pylist(), strict=True):
        if size < aim / 2:
            by_partition[path.rpartition("/")[0]].append(size)
    crowded = max(map(sorted, by_partition.values()), key=len, default=[])
    # Aim at the size of the smallest files together. Larger ones are left alone, so no row is rewritten often.
    return min(sum(crowded[:_MANY_FILES]) * 2, 2 * aim) if len(crowded) >= _MANY_FILES else None


def remove_old_states(target: DeltaTarget) -> None:
    """States can be large, so they don't wait for a round. The previous ones stay, for a refresh that is reading them."""
    previous = set(target.record.attachments.values()) if target.record else set()
    if any(f".{PREFIX}" in name for name in previous):
        for name in set(target.log.folder.names(SIDE_FOLDER)) - previous:
            if f".{PREFIX}" in name and int(name.partition(".")[0]) < (target.last_id or 0):
                target.log.folder.remove(f"{SIDE_FOLDER}/{name}")


def _remove_old_side_files(target: DeltaTarget) -> None:
    """Only files from before our previous commit: a writer that started that early can't commit any more."""
    keep = {*target.attachments.values(), *(target.record.attachments.values() if target.record else ())}
    horizon = min(target.last_id or 0, time.time_ns() - _SIDE_FILE_GRACE * 10**9)
    for name in target.log.folder.names(SIDE_FOLDER):
        if (id_ := name.partition(".")[0]).isdigit() and int(id_) < horizon and name not in keep:
            remove = target.log.folder.remove_all if name.endswith(SCRATCH) else target.log.folder.remove
            remove(f"{SIDE_FOLDER}/{name}")
