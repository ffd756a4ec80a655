"""The version of a snapshot, which is the sequence of its events: what ``WITH VERSION`` gives, or else the time."""

from __future__ import annotations

import time
from datetime import datetime, timezone

from sqlglot import exp

from airflow_refresh_provider.errors import FULL_REFRESH, NotReady, QueryError, Redefined, SourceError, StreamBroken
from airflow_refresh_provider.incremental.ordering import sort_keys
from airflow_refresh_provider.incremental.workbench import typed
from airflow_refresh_provider.model.pipeline import Query
from airflow_refresh_provider.refresh.attempt import Attempt
from airflow_refresh_provider.refresh.flows.event_shaping import order_clash
from airflow_refresh_provider.refresh.flows.event_store import OTHER_SEQUENCE, EventStore
from airflow_refresh_provider.refresh.flows.uniting import quoted
from airflow_refresh_provider.refresh.shaping import bind
from airflow_refresh_provider.sql.parsing import parse_sql
from airflow_refresh_provider.sql.version_query import always_gives_a_row, version_column

_KINDS_OF_VERSION = ("NULL", *(f"CAST(NULL AS {it})" for it in ("BIGINT", "DATE", "TIMESTAMP", "STRING")))


def ask_for_version(attempt: Attempt, query: Query) -> bool | None:
    """Run ``WITH VERSION``, once in an attempt. Returns whether its version is new, or None if none was read before."""
    compute, is_first = attempt.compute, attempt.situation.starts_over
    sql = _bound(attempt, query, _last_version(attempt, query) if query.version_function else None)
    attempt.given_version = sql
    if not attempt.can_read_rows or (is_first and attempt.is_preview):
        return None
    attempt.given_version = f"SELECT * FROM {compute.stage(sql)}"
    found = compute.fetch(f"{attempt.given_version} LIMIT 2")
    may_end_in_null = query.version_function and always_gives_a_row(_tree_of(attempt, query))
    if not found or (may_end_in_null and list(found[0]) == [None]):
        if is_first:
            raise NotReady("WITH VERSION gives no version yet")
        return False
    if len(found) != 1 or len(found[0]) != 1 or found[0][0] is None:
        raise SourceError(
            "WITH VERSION must give one row with one value, which isn't NULL, or else no row. Nothing was written. "
            "Pick one with IS NOT NULL and ORDER BY ... LIMIT 1."
        )
    return None if is_first else _is_later_than_last(attempt, f"({attempt.given_version})")


def _tree_of(attempt: Attempt, query: Query) -> exp.Expr:
    return parse_sql(query.render(lambda _: "_source"), attempt.pipeline.dialect)


def _bound(attempt: Attempt, query: Query, last: str | None, *, is_bare_null: bool = False) -> str:
    rows, dialect = attempt.transaction.workspace.rows, attempt.pipeline.dialect
    return bind(attempt.compute, query, dialect, lambda it: rows(it.source), last, is_bare_null=is_bare_null)


def _last_version(attempt: Attempt, query: Query) -> str:
    """Return a query for what ``last_snapshot_version()`` gives, whose column is named as that of ``WITH VERSION``."""
    compute = attempt.compute
    column = quoted(compute, [version_column(_tree_of(attempt, query), attempt.pipeline.dialect) or "version"])
    if not attempt.situation.starts_over:
        store = EventStore(attempt, None)
        return f"SELECT {store.events.sequence[0]} AS {column} FROM ({store.horizon()}) AS _last"
    # Its type is that of the query which reads it, so that query is tried over each kind of version.
    errors = []
    for null in _KINDS_OF_VERSION:
        trial = f"SELECT {compute.translate(null, 'databricks', {'': []})} AS {column}"
        try:
            given, *_ = compute.describe(_bound(attempt, query, trial, is_bare_null=null == "NULL"))
        except QueryError as error:
            errors.append(error)
        else:
            return f"SELECT {typed('NULL', given.type)} AS {column} WHERE 1 = 0"
    raise errors[0]


def _is_later_than_last(attempt: Attempt, version: str) -> bool:
    """Whether a version wasn't read yet. Raises if it has fallen."""
    last = _last(attempt, version)
    texts = f"CAST({version} AS VARCHAR(200)) AS _given, CAST({last} AS VARCHAR(200)) AS _read"
    [(_, type_)] = attempt.compute.describe(f"SELECT {version} AS _new")
    new, old = (", ".join(sort_keys(it, type_, attempt.compute.dialect)) for it in ("_new", "_old"))
    [(is_later, is_same, given, read)] = attempt.compute.fetch(
        f"SELECT ({new}) > ({old}), _new = _old, {texts} FROM (SELECT {version} AS _new, {last} AS _old) AS _both"
    )
    if not is_later and not is_same:
        raise StreamBroken(
            f"WITH VERSION gives {given}, and a snapshot of the later version {read} has been read. "
            f"Versions must rise. Mend that. Or: {FULL_REFRESH.lower()}."
        )
    return bool(is_later)


def next_version(attempt: Attempt) -> str:
    """Return an expression for the version of the snapshot that is read now."""
    if attempt.given_version:
        return f"({attempt.given_version})"
    moment = datetime.fromtimestamp(time.time(), timezone.utc)
    now = attempt.compute.translate(f"CAST('{moment}' AS TIMESTAMP)", "databricks", {"": []})
    if attempt.situation.starts_over:
        return now
    # Another worker's clock may be ahead of this one's.
    later = f"SELECT greatest({now}, {_last(attempt, now)} + INTERVAL '1 millisecond') AS _version"
    return f"(SELECT * FROM {attempt.compute.stage(later)})"


def _last(attempt: Attempt, version: str) -> str:
    """Return an expression for the version that was read last, which must sort as this one does."""
    last = f"({EventStore(attempt, None).horizon()})"
    stored, given = attempt.compute.describe(f"SELECT {last} AS _last, {version} AS _next")
    if clash := order_clash(stored.type, given.type, attempt.compute.dialect):
        raise Redefined(f"{clash} Without WITH VERSION it is a time. {OTHER_SEQUENCE}")
    return last
