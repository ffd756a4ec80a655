"""How each dialect writes its comments, strings and quoted names. The tokenizer and the quoting both go by this."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cache
from string import ascii_letters, digits, punctuation
from typing import NamedTuple

SPARK_DIALECTS = frozenset({"databricks", "spark", "spark2", "hive"})


class Quote(NamedTuple):
    opening: str
    closing: str
    backslash: bool = False
    """Whether a backslash keeps the next character from closing it."""
    raw: bool = False
    """Whether its content is its value, with no escapes to undo."""


class Lexicon(NamedTuple):
    strings: frozenset[Quote]
    names: frozenset[Quote]
    line_comments: frozenset[str] = frozenset({"--"})
    nested_comments: bool = True
    double_minus: bool = False
    """Whether ``5--1`` is a subtraction."""
    hash_in_names: bool = False
    terminator: str | None = None
    """What ends a statement when it stands on a line of its own, in the dialect's script files."""


_BACKTICK = Quote("`", "`")
_ESCAPE_STRINGS = frozenset(Quote(f"{prefix}'", "'", backslash=True) for prefix in "eE")
_RAW_STRINGS = frozenset(Quote(prefix + mark, mark, raw=True) for prefix in "rR" for mark in "'\"")
_BRACKETS = {"[": "]", "{": "}", "(": ")", "<": ">"}
_ORACLE_STRINGS = frozenset(
    Quote(f"{prefix}'{mark}", f"{_BRACKETS.get(mark, mark)}'", raw=True)
    for prefix in "qQ"
    for mark in ascii_letters + digits + punctuation
)
_TERMINATORS = {"tsql": "GO", "fabric": "GO", "oracle": "/"}

# Written out, so that a DAG file with these dialects needn't import sqlglot. A test holds them equal to sqlglot's.
_BUILT_IN = {
    "databricks": Lexicon(_RAW_STRINGS | {Quote(mark, mark, backslash=True) for mark in "'\""}, frozenset({_BACKTICK})),
    "postgres": Lexicon(_ESCAPE_STRINGS | {Quote("'", "'")}, frozenset({_BACKTICK, Quote('"', '"')})),
}


@cache
def lexicon_of(dialect: str) -> Lexicon:
    return _BUILT_IN.get(dialect) or from_sqlglot(dialect)


def from_sqlglot(dialect: str) -> Lexicon:
    """The rules of sqlglot's own tokenizer, so that we end a statement where the parser of its query would."""
    from sqlglot import Dialect

    # sqlglot's Athena mixes in the rules of its DDL, which is Hive's. Its queries are Trino's.
    rules = Dialect.get_or_raise("trino" if dialect == "athena" else dialect).tokenizer_class
    # The dialects that are named here are those on which sqlglot's versions differ. A fingerprint must not.
    backslash = "\\" in rules.STRING_ESCAPES and dialect != "drill"
    backslash_in_names = "\\" in rules.IDENTIFIER_ESCAPES or dialect == "bigquery"
    names = {Quote(*marks, backslash_in_names) for marks in _pairs(rules.IDENTIFIERS)}
    strings = {Quote(*marks, backslash) for marks in _pairs(rules.QUOTES) if marks not in _pairs(rules.IDENTIFIERS)}
    strings |= {
        Quote(*marks, marks[0] in ("e'", "E'") or "\\" in (rules.BYTE_STRING_ESCAPES or rules.STRING_ESCAPES))
        for marks in _pairs(rules.BYTE_STRINGS)
    }
    strings |= {
        Quote(*marks, backslash and rules.STRING_ESCAPES_ALLOWED_IN_RAW_STRINGS, raw=True)
        for marks in _pairs(rules.RAW_STRINGS)
        if marks != ("$$", "$$")  # The tokenizer reads these in every dialect.
    }
    if dialect == "oracle":
        strings |= _ORACLE_STRINGS
    if not any(quote.opening == "`" for quote in names):  # Headers are in Databricks' grammar, whatever the query's.
        names.add(_BACKTICK)
    line_comments = frozenset(mark for mark in rules.COMMENTS if isinstance(mark, str))
    if dialect == "starrocks":
        line_comments -= {"#"}
    return Lexicon(
        frozenset(strings),
        frozenset(names),
        line_comments,
        rules.NESTED_COMMENTS,
        dialect == "mysql",
        "#" in rules.VAR_SINGLE_TOKENS,
        _TERMINATORS.get(dialect),
    )


def _pairs(marks: Iterable[str | tuple[str, str]]) -> list[tuple[str, str]]:
    return [(mark, mark) if isinstance(mark, str) else mark for mark in marks]
