"""Reading the clauses ``REPLACE USING`` and ``REPLACE WHERE`` of a flow."""

from __future__ import annotations

from sqlglot import exp

from airflow_refresh_provider.definitions.clauses import read_column_name
from airflow_refresh_provider.model.replacing import ReplaceUsing, ReplaceWhere
from airflow_refresh_provider.sql.aggregates import has_aggregate
from airflow_refresh_provider.sql.cursor import Cursor
from airflow_refresh_provider.sql.parsing import parse_sql
from airflow_refresh_provider.sql.tokens import SyntaxProblem
from airflow_refresh_provider.sql.volatility import drift_of

_AFTER_THE_CLAUSE = ("BY NAME", "SELECT", "WITH", "VALUES", "FROM", "( SELECT", "( WITH")


def read_replace_using(cursor: Cursor) -> ReplaceUsing:
    start = cursor.peek().start
    keys = tuple(dict.fromkeys(map(read_column_name, cursor.group().items())))
    cursor.expect("SEQUENCE BY")
    sequence = read_column_name(cursor)
    if not cursor.done and not any(map(cursor.at, _AFTER_THE_CLAUSE)):
        raise cursor.problem("SEQUENCE BY takes one column here. Compute it in the query, and give its alias.")
    if sequence.lower() in map(str.lower, keys):
        raise SyntaxProblem(f"'{sequence}' is the sequence, so as a key too it would replace nothing.", start)
    return ReplaceUsing(keys, sequence)


def read_replace_where(cursor: Cursor) -> ReplaceWhere:
    first = cursor.index
    while not cursor.done and not _is_past_the_condition(cursor):
        if not cursor.accept("( )"):
            cursor.skip()
    if cursor.index == first:
        raise cursor.expected("a condition")
    start = cursor.tokens[first].start
    text = cursor.text[start : cursor.previous.end]
    condition = parse_sql(text, cursor.dialect, start, exp.Condition)
    if condition.find(exp.Table, exp.Window) or has_aggregate(condition):
        raise SyntaxProblem(
            "REPLACE WHERE judges each row by its own columns, with no table, aggregate or window function. "
            "Compare a column with a value, or with the clock.",
            start,
        )
    drift = drift_of(condition, cursor.dialect)
    if drift.volatile:
        raise SyntaxProblem(f"With {drift.volatile}, REPLACE WHERE would delete rows by chance. Take that out.", start)
    columns = dict.fromkeys(column.parts[0].name for column in condition.find_all(exp.Column))
    return ReplaceWhere(text, tuple(columns), drift.with_stamps_used())


def _is_past_the_condition(cursor: Cursor) -> bool:
    """Some words that begin a query also occur in a condition, as in ``IS DISTINCT FROM`` and ``x IN (SELECT 1)``."""
    before = cursor.previous
    wants_more = before.keyword in (".", "DISTINCT", "IN", "EXISTS", "AND", "OR", "NOT", "WHERE", "ANY", "ALL")
    is_operator = before.kind == "symbol" and before.text not in (")", "]")
    return any(map(cursor.at, _AFTER_THE_CLAUSE)) and not (wants_more or is_operator or cursor.at("WITH TIME ZONE"))
