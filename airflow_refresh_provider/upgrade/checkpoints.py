"""Checkpoints of format 1, which 0.1.0 stored, and of format 2, which 0.2.0 did."""

from __future__ import annotations

import json
from typing import TYPE_CHECKING

from sqlglot import exp
from sqlglot.errors import SqlglotError

from airflow_refresh_provider.errors import RefreshError
from airflow_refresh_provider.model.pipeline import Pipeline
from airflow_refresh_provider.sql.fields import Field
from airflow_refresh_provider.sql.lexicon import SPARK_DIALECTS
from airflow_refresh_provider.sql.parsing import parse_to_translate
from airflow_refresh_provider.sql.spark import syntax
from airflow_refresh_provider.sql.spark.column_names import column_name
from airflow_refresh_provider.stored import Data

if TYPE_CHECKING:
    from airflow_refresh_provider.engines.protocols import Target

_HAD_ITS_OWN_NAME = (exp.Alias, exp.Aliases, exp.Column, exp.Star, exp.Dot, exp.UDTF, exp.Explode)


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


def with_todays_checkpoint(target: Target, pipeline: Pipeline) -> Target:
    data = json.loads(target.checkpoint or "{}")
    if not data or (found := data.get("format", 1)) > len(MIGRATIONS):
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
    if data.get("began_in_format_1") and is_still_a_stream:
        data["stored_as"] = _first_columns(pipeline, target.fields())
        target = target._replace(is_outdated=True)
    return target._replace(checkpoint=json.dumps(_from_format_2(data)))


def _first_columns(pipeline: Pipeline, stored: list[Field]) -> dict[str, Field]:
    """Return ``Checkpoint.stored_as`` for a stream that 0.1.0 began.

    In the lakehouse, it named a column with no alias after its text, and computed doubles where Spark has exact numbers.
    """
    if pipeline.dialect not in SPARK_DIALECTS:
        return {}
    names, types = {it.name: it.name for it in pipeline.columns if it.generated or not it.type}, dict(stored)
    for flow in pipeline.all_flows:
        names |= _computed_columns(flow.query.render(lambda _: "t"), pipeline.dialect)
    columns = {now: Field(then, "DOUBLE" * (types[then] == "DOUBLE")) for now, then in names.items() if then in types}
    return {now: then for now, then in columns.items() if then != (now, "") and (now == then.name or now not in types)}


def _computed_columns(sql: str, dialect: str) -> dict[str, str]:
    """Return the name that 0.1.0 gave each column that a query computes, by its name today."""
    try:
        now, then = syntax.parse(sql, dialect), parse_to_translate(sql, dialect)
    except (SqlglotError, RefreshError):  # Such a query is still translated as it was then.
        return {}
    names = {it.alias: it.alias for it in then.find_all(exp.Alias) if not isinstance(it.this, exp.Column)}
    if isinstance(now, exp.Query) and isinstance(then, exp.Query):
        for today, first in zip(now.selects, then.selects, strict=False):
            if not isinstance(first, _HAD_ITS_OWN_NAME):
                names[column_name(today)] = first.sql("databricks", normalize_functions="lower")
    return names
