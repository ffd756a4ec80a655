"""What a flow takes from a file's path and time to tell one delivery from another, although their bytes may be equal."""

from __future__ import annotations

from typing import NamedTuple

from sqlglot import exp

from airflow_refresh_provider.model.pipeline import Pipeline
from airflow_refresh_provider.model.source import Source
from airflow_refresh_provider.sql.parsing import parse_sql

_FILE_TIME = "file_modification_time"


class DeliveryMarks(NamedTuple):
    """The names, in lower case, that a delivery's sequence is computed from: columns, folders and fields of ``_metadata``."""

    names: frozenset[str] = frozenset()
    replaces: bool = False
    """Whether a delivery takes the place of earlier ones, as under ``REPLACE USING``."""

    @property
    def has_time(self) -> bool:
        """Whether a file that has grown is a new delivery of all its rows. Its new lines alone would replace the others."""
        return _FILE_TIME in self.names

    @property
    def has_path(self) -> bool:
        return not self.names.isdisjoint(("file_name", "file_path"))

    def tell_apart(self, folders: dict[str, str], others: dict[str, str]) -> bool:
        """Whether two files lie in folders such as ``sent=1`` and ``sent=2``, which give them their sequences."""
        return any(key.lower() in self.names and others.get(key, value) != value for key, value in folders.items())


def delivery_marks(pipeline: Pipeline, source: Source, flow_name: str) -> DeliveryMarks:
    if (flow := next((it for it in pipeline.all_flows if it.name == flow_name), None)) is None:
        return DeliveryMarks()
    sql = flow.query.render(lambda _: "_source")
    if flow.using:
        return DeliveryMarks(frozenset(_names_behind(flow.using.sequence, parse_sql(sql, pipeline.dialect))), True)
    keeps_versions = _FILE_TIME in sql.lower() and source.files and source.files.overwrites
    return DeliveryMarks(frozenset([_FILE_TIME] if keeps_versions else []))


def _names_behind(column: str, query: exp.Expr) -> set[str]:
    """Return the names that a column is computed from, at any depth of its query."""
    names = {column.lower()}
    for output in query.find_all(exp.Alias):  # The outer ones come first.
        if output.alias.lower() in names:
            names |= {name.name.lower() for name in output.find_all(exp.Identifier)}
    return names
