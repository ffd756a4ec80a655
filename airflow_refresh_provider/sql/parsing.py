"""Parsing with sqlglot, with errors that give a position in the file."""

from __future__ import annotations

import re

import sqlglot
from sqlglot import exp
from sqlglot.errors import ParseError, SqlglotError

from airflow_refresh_provider.sql.tokens import SyntaxProblem

MAX_NESTING = 40
TOO_DEEP = f"The query is nested too deeply to parse: the limit is {MAX_NESTING} levels. Split it into CTEs or views."


def parse_sql(text: str, dialect: str, offset: int = 0, into: type[exp.Expr] | None = None) -> exp.Expr:
    """sqlglot's tree, or an error placed in a file in which ``text`` starts at ``offset``."""
    try:
        return sqlglot.parse_one(text, read=dialect, into=into) if into else sqlglot.parse_one(text, read=dialect)
    except RecursionError:
        raise SyntaxProblem(TOO_DEEP, offset) from None
    except SqlglotError as error:
        detail = error.errors[0] if isinstance(error, ParseError) and error.errors else {}
        if "recursion" in str(detail.get("description")):
            raise SyntaxProblem(TOO_DEEP, offset) from None
        near = detail.get("highlight") or ""
        found = text.find(f"{detail.get('start_context') or ''}{near}{detail.get('end_context') or ''}")
        cause = re.sub(r" but got <Token.*| for <class.*", "", detail.get("description") or str(error))
        cause = "something is missing" if cause.startswith("Required keyword") else cause
        message = (
            f"The SQL doesn't parse near '{near}' ({cause}). Check its {dialect} syntax, and for a missing semicolon."
        )
        raise SyntaxProblem(message, offset + max(found, 0) + len(detail.get("start_context") or "")) from None
