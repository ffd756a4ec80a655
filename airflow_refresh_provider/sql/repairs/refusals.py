"""Rare syntax that an older sqlglot would write back with another meaning, and that we don't repair."""

from __future__ import annotations

import re
from functools import cache
from importlib.metadata import version
from typing import NamedTuple

import sqlglot
from sqlglot.errors import SqlglotError

from airflow_refresh_provider.sql.tokens import code_tokens


class Misread(SqlglotError):
    """The installed sqlglot can't rewrite this query."""


class _Syntax(NamedTuple):
    pattern: str
    """Finds it in a query's outline."""
    sample: str
    written_back: str | None = None
    """How an sqlglot that understands the sample writes it, if not as it stands."""


_CHAINED_TESTS = [
    _Syntax(
        r"\b(NOTNULL|IS (NOT )?(NULL|TRUE|FALSE|UNKNOWN|DISTINCT FROM [\w.']+)) ?(IS\b|[=<>!])|(?<!-)[=<>] ?NOT\b",
        "a IS DISTINCT FROM b IS NULL",
        "(a IS DISTINCT FROM b) IS NULL",
    )
]
_SYNTAX = {
    "databricks": _CHAINED_TESTS,
    "spark": _CHAINED_TESTS,
    "duckdb": [
        *_CHAINED_TESTS,
        _Syntax(r"[\w)'] ?(?<!SELECT )!?~(?!~)", "a ~ b", "REGEXP_MATCHES(a, b)"),
        _Syntax(r"<=>", "a <=> b", "LIST_COSINE_DISTANCE(a, b)"),
        _Syntax(r"->>? ?[\w.']+ ?::|\|\| ?[\w.]+ ?->", "a -> b::TEXT", "a -> CAST(b AS TEXT)"),
        _Syntax(r"->>? ?'(?!\$)[^']*('|\.[^']*)'", "a -> 'b.c'", "a -> '$.\"b.c\"'"),
    ],
    "postgres": [
        *_CHAINED_TESTS,
        _Syntax(r"\? ?[\w.']+ ?::", "a ? b::TEXT", "a ? CAST(b AS TEXT)"),
        _Syntax(r"\|/", "|/ a + b", "SQRT(a + b)"),
        _Syntax(r"(?<![<@])@(?![>@?])", "@ a", "ABS(a)"),
        _Syntax(r"\bU&'[^']*''", "U&'it''s'"),
        _Syntax(r"\b(0[XOB]\w+|\d+_\d)", "0x10 + 1_000", "16 + 1000"),
        _Syntax(r'(::|\bAS) ?"', 'CAST(a AS "char")'),
    ],
}


@cache
def misreads(sample: str, dialect: str, written_back: str | None = None) -> bool:
    """Return whether the installed sqlglot writes a sample back as anything but ``written_back``, or else itself."""
    try:
        return sqlglot.transpile(sample, read=dialect) != [written_back or sample]
    except SqlglotError:
        return True


def refuse_misread_syntax(sql: str, dialect: str) -> None:
    misread = [it for it in _SYNTAX.get(dialect, ()) if misreads(it.sample, dialect, it.written_back)]
    outline = _outline(sql, dialect) if misread else ""
    for syntax in misread:
        if found := re.search(syntax.pattern, outline, re.IGNORECASE):
            raise Misread(f"the syntax `{found[0].strip()}` (it needs a newer sqlglot than {version('sqlglot')})")


def _outline(sql: str, dialect: str) -> str:
    """Return the query without comments, with single spaces, and with nothing in quotes that could pass for syntax."""
    parts, end = [], 0
    for token in code_tokens(sql, dialect):
        text = token.text
        if token.kind == "string":
            text = text[0] + re.sub(r"[^'.$]", "s", text[1:])
        elif token.kind == "quoted" and text != '"char"':
            text = "name"
        parts.append(" " * (token.start > end) + text)
        end = token.end
    return "".join(parts)
