"""A lexer that knows only what the header grammar needs: where words, strings and comments end."""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

from airflow_refresh_provider.errors import InvalidValue

SPARK_DIALECTS = frozenset({"databricks", "spark", "spark2", "hive"})
_BACKSLASH_DIALECTS = SPARK_DIALECTS | {"mysql", "bigquery", "snowflake", "clickhouse", "redshift"}
_DOUBLE_QUOTED_STRINGS = SPARK_DIALECTS | {"mysql", "bigquery"}
_FLAT_COMMENTS = frozenset({"mysql", "sqlite", "bigquery", "snowflake", "oracle"})
_COMMENT_EDGE = re.compile(r"/\*|\*/")
_ESCAPES = {"n": "\n", "t": "\t", "r": "\r"}


class SyntaxProblem(InvalidValue):
    """An error at an offset in the text."""

    def __init__(self, message: str, offset: int) -> None:
        super().__init__(message)
        self.offset = offset


class Token(NamedTuple):
    kind: str
    """word, number, string, quoted, symbol, comment, cell (a notebook's separator), unclosed or end."""
    text: str
    start: int

    @property
    def end(self) -> int:
        return self.start + len(self.text)

    @property
    def keyword(self) -> str:
        """The text to match against the grammar; a string or quoted name matches nothing."""
        return self.text.upper() if self.kind in ("word", "symbol") else ""


def _enclosed(quote: str, *, backslash: bool) -> str:
    plain = f"[^{quote}\\\\]" if backslash else f"[^{quote}]"
    escape = f"{quote}{quote}|\\\\." if backslash else quote * 2
    return f"{quote}{plain}*(?:(?:{escape}){plain}*)*{quote}"


@cache
def _pattern(dialect: str) -> re.Pattern[str]:
    backslash = dialect in _BACKSLASH_DIALECTS
    strings = [_enclosed("'", backslash=backslash)]
    quoted = [_enclosed("`", backslash=False)]
    if dialect in _DOUBLE_QUOTED_STRINGS:
        strings += [_enclosed('"', backslash=True), "[rR]'[^']*'", '[rR]"[^"]*"']
    else:
        strings.append("[eE]" + _enclosed("'", backslash=True))
        quoted.append(_enclosed('"', backslash=False))
    rules = {
        "cell": r"--[ \t]*COMMAND[ \t]+-{5,}[^\r\n]*",
        "comment": r"--[^\r\n]*|/\*",
        "string": "|".join([*strings, r"\$(?P<tag>[A-Za-z_]*)\$.*?\$(?P=tag)\$"]),
        "quoted": "|".join(quoted),
        "number": r"[0-9]+(?:\.[0-9]+)?(?!\w)",
        "word": r"(?:\w|[^\x00-\x7f\s])(?:\w|[^\x00-\x7f\s]|\$(?!\{))*",
        "unclosed": r"""['"`].*""",
        "symbol": r"::|=>|\|\||\S",
    }
    return re.compile("|".join(f"(?P<{kind}>{rule})" for kind, rule in rules.items()), re.DOTALL)


def tokenize(text: str, dialect: str) -> Iterator[Token]:
    search = _pattern(dialect).search
    position = 0
    while match := search(text, position):
        kind, position = str(match.lastgroup), match.end()
        if match[0] == "/*":
            end = _comment_end(text, position, nested=dialect not in _FLAT_COMMENTS)
            kind, position = ("comment", end) if end else ("unclosed", len(text))
        yield Token(kind, text[match.start() : position], match.start())


def code_tokens(text: str, dialect: str) -> list[Token]:
    return [token for token in tokenize(text, dialect) if token.kind not in ("comment", "cell")]


def _comment_end(text: str, position: int, *, nested: bool) -> int | None:
    depth = 1
    for edge in _COMMENT_EDGE.finditer(text, position):
        depth += -1 if edge[0] == "*/" else nested
        if depth == 0:
            return edge.end()
    return None


def split_statements(text: str, dialect: str) -> Iterator[list[Token]]:
    """The tokens of each statement, without comments. A notebook's cell ends one as a semicolon does."""
    statement: list[Token] = []
    for token in tokenize(text, dialect):
        if token.kind == "cell" or token.text == ";":
            if statement:
                yield statement
            statement = []
        elif token.kind != "comment":
            statement.append(token)
    if statement:
        yield statement


def unquote(token: Token, dialect: str) -> str:
    """The value of a string or a quoted name."""
    text = token.text
    if text[0] in "rR":
        return text[2:-1]
    if text[0] == "$":
        tag = text.index("$", 1) + 1
        return text[tag:-tag]
    escapes = token.kind == "string" and (dialect in _BACKSLASH_DIALECTS or text[0] in "eE")
    quote, body = text[-1], text[text.index(text[-1]) + 1 : -1]
    if not escapes:
        return body.replace(quote * 2, quote)
    return re.sub(rf"\\(.)|{quote}({quote})", lambda found: found[2] or _ESCAPES.get(found[1], found[1]), body)


def quote_string(value: str, dialect: str) -> str:
    if dialect in _BACKSLASH_DIALECTS:
        return "'" + value.replace("\\", "\\\\").replace("'", "\\'") + "'"
    return "'" + value.replace("'", "''") + "'"


def quote_name(*parts: str, dialect: str) -> str:
    quote = "`" if dialect in _DOUBLE_QUOTED_STRINGS else '"'
    return ".".join(quote + part.replace(quote, quote * 2) + quote for part in parts)
