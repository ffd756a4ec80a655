"""Looking at data: an ad hoc query, a table's first rows, and whether a pipeline would plan."""

from __future__ import annotations

import os
from typing import Any, NamedTuple

from airflow_refresh_provider.definitions.query import read_query
from airflow_refresh_provider.engines.base import Environment, Field, Session
from airflow_refresh_provider.engines.cancellation import Cancellation
from airflow_refresh_provider.engines.registry import open_engine
from airflow_refresh_provider.errors import InvalidValue
from airflow_refresh_provider.model.naming import Naming
from airflow_refresh_provider.model.pipeline import Pipeline
from airflow_refresh_provider.model.source import Source
from airflow_refresh_provider.refresh.binding import over_all_rows
from airflow_refresh_provider.refresh.shaping import with_declared_columns
from airflow_refresh_provider.sql.cursor import Cursor
from airflow_refresh_provider.sql.names import LAKEHOUSE_DIALECT
from airflow_refresh_provider.sql.tokens import quote_name, split_statements


class Sample(NamedTuple):
    fields: list[Field]
    rows: list[tuple[Any, ...]]


def select(environment: Environment, sql: str, *, limit: int, cancellation: Cancellation) -> Sample:
    """In the engine's own dialect, or in Databricks' for the lakehouse."""
    with cancellation.timing(), open_engine(environment).reader(cancellation) as session:
        is_lakehouse = environment.connection is None
        dialect = LAKEHOUSE_DIALECT if is_lakehouse else session.dialect
        statements = list(split_statements(sql, dialect))
        if len(statements) != 1:
            raise InvalidValue(f"Give one query, not {len(statements)}.")
        query = read_query(Cursor(sql, dialect, statements[0]), Naming(dialect, is_lakehouse, os.getcwd()))
        return _first_rows(session, over_all_rows(session, query, dialect), limit)


def peek(environment: Environment, table: Source, *, limit: int, cancellation: Cancellation) -> Sample:
    with cancellation.timing(), open_engine(environment).reader(cancellation) as session:
        name = quote_name(*session.relation(table, stream=False), dialect=session.dialect)
        return _first_rows(session, f"SELECT * FROM {name}", limit)


def try_plan(environment: Environment, pipeline: Pipeline, cancellation: Cancellation) -> None:
    """Raises what a refresh would, short of running the query."""
    with cancellation.timing(), open_engine(environment).reader(cancellation) as session:
        sql = with_declared_columns(session, pipeline, over_all_rows(session, pipeline.query, pipeline.dialect))
        conditions = [f"({session.translate(rule.condition, pipeline.dialect)})" for rule in pipeline.expectations]
        session.fields(f"SELECT * FROM ({sql}) AS _result WHERE {' AND '.join(conditions) or '1 = 1'}")


def _first_rows(session: Session, sql: str, limit: int) -> Sample:
    return Sample(session.fields(sql), session.fetch(f"SELECT * FROM ({sql}) AS _query LIMIT {limit}") if limit else [])
