"""Whether a file that has grown is a new delivery of all its rows, or has only some more."""

from __future__ import annotations

from sqlglot import exp

from airflow_refresh_provider.model.pipeline import Pipeline
from airflow_refresh_provider.model.source import Source
from airflow_refresh_provider.sql.parsing import parse_sql

_FILE_TIME = "file_modification_time"


def takes_whole_files(pipeline: Pipeline, source: Source, flow_name: str) -> bool:
    """Whether a flow tells a file's versions apart by their time. Its new lines alone would then replace the others."""
    flow = next((it for it in pipeline.all_flows if it.name == flow_name), None)
    if flow is None or _FILE_TIME not in (sql := flow.query.render(lambda _: "_source")).lower():
        return False
    if flow.using:
        return _FILE_TIME in _names_behind(flow.using.sequence, parse_sql(sql, pipeline.dialect))
    return bool(source.files and source.files.overwrites)


def _names_behind(column: str, query: exp.Expr) -> set[str]:
    """Return the names that a column is computed from, at any depth of its query."""
    names = {column.lower()}
    for output in query.find_all(exp.Alias):  # The outer ones come first.
        if output.alias.lower() in names:
            names |= {name.name.lower() for name in output.find_all(exp.Identifier)}
    return names
