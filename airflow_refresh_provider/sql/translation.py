"""Queries from the dialect that they are written in to an engine's own."""

from __future__ import annotations

from collections.abc import Callable

from sqlglot import exp
from sqlglot.errors import ErrorLevel, SqlglotError

from airflow_refresh_provider.errors import QueryError
from airflow_refresh_provider.sql.parsing import parse_to_translate
from airflow_refresh_provider.sql.trees import parse_type


def translate(sql: str, written_in: str, runs_in: str, adjust: Callable[[exp.Expr], exp.Expr] | None = None) -> str:
    if written_in == runs_in:
        return sql
    try:
        tree = parse_to_translate(sql, written_in)
        for hint in list(tree.find_all(exp.Hint)):
            hint.pop()
        return (adjust(tree) if adjust else tree).sql(runs_in, comments=False, unsupported_level=ErrorLevel.RAISE)
    except SqlglotError as error:
        raise QueryError(
            f"The query can't be translated from {written_in} to {runs_in}: {error}. Rewrite that part."
        ) from None


def cast(value: str, type_: str, dialect: str) -> str:
    """Return SQL that casts a value to a column's type. MySQL casts to only a few types, under other names."""
    if dialect == "mysql" and not (parsed := parse_type(type_, dialect)).is_type(exp.DType.UNKNOWN):
        return exp.Cast(this=exp.Var(this=value), to=parsed.copy()).sql(dialect)
    return f"CAST({value} AS {type_})"
