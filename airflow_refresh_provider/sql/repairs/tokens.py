"""Repairs to a query's tokens, before sqlglot parses them."""

from __future__ import annotations

import re
from collections.abc import Iterator
from decimal import Decimal
from itertools import pairwise

from sqlglot import Dialect, TokenType, exp
from sqlglot.tokenizer_core import Token

from airflow_refresh_provider.sql.repairs.intervals import guard_intervals
from airflow_refresh_provider.sql.repairs.refusals import misreads
from airflow_refresh_provider.sql.tokens import code_tokens

SPARK = ("databricks", "spark")
# A call whose name ends in a space stands in for other syntax until the tree is built.
DATE_PART, WHOLE = "DATE_PART ", "WHOLE "

_SETS = (TokenType.ROLLUP, TokenType.CUBE, TokenType.GROUPING_SETS)
_BEFORE_SETS = (TokenType.GROUP_BY, TokenType.COMMA, TokenType.L_PAREN, TokenType.DISTINCT, TokenType.ALL)
_WRITTEN_IN_CAPITALS = {"duckdb": ("ARG_MAX_NULL", "ARG_MIN_NULL"), "postgres": ("JSON_VALUE",)}
_SPARK_ESCAPE = re.compile(r"\\(?:u([0-9a-fA-F]{4})|U(000[0-9a-fA-F]{5}|0010[0-9a-fA-F]{4})|([01][0-7]{2})|(.))", re.S)
_SPARK_ESCAPED = {"0": "\0", "b": "\b", "n": "\n", "r": "\r", "t": "\t", "Z": "\x1a", "%": "\\%", "_": "\\_"}
_JSON_OPERATORS = (TokenType.ARROW, TokenType.DARROW, TokenType.HASH_ARROW, TokenType.DHASH_ARROW)
_CLOSINGS = (TokenType.R_PAREN, TokenType.R_BRACKET)
_ENDS_A_VALUE = (*_CLOSINGS, TokenType.NUMBER, TokenType.STRING, TokenType.END)


def repaired_tokens(text: str, dialect: str) -> list[Token]:
    tokens = _tokenize(text, dialect)
    _disguise_calls(tokens, dialect)
    guard_intervals(tokens, dialect, WHOLE)
    if dialect == "postgres" and misreads("DATE_TRUNC('DAY', a, 'UTC')", dialect):
        _keep_zones_of_date_trunc(tokens)
    if dialect in SPARK:
        for token in tokens:
            if token.token_type == TokenType.STRING and "\\" in (written := text[token.start + 1 : token.end]):
                token.text = _spark_string(written)
        tokens = list(_with_sized_decimals(tokens))
        for place in reversed(range(len(tokens) - 1)):
            if (tokens[place].token_type, tokens[place + 1].token_type) == (TokenType.PIVOT, TokenType.L_PAREN):
                _wrap_pivot_aggregates(tokens, place + 2)
    return tokens


def keeping_spelling(tokens: list[Token], text: str, dialect: str) -> Iterator[Token]:
    """For a query that is written back in its own dialect: keep what an older sqlglot would spell wrongly."""
    loses_backslashes = dialect in ("duckdb", "postgres") and misreads(r"e'\\'", dialect)
    for place, token in enumerate(tokens):
        if loses_backslashes and token.token_type == TokenType.BYTE_STRING:
            written = text[token.start + 2 : token.end]
            token.text = re.sub(r"(\\\\)|\\'|''", lambda found: found[1] or "'", written)
        if dialect == "postgres" and _is_misread_operator(*tokens[place : place + 3]):
            yield from Dialect.get_or_raise(dialect).tokenize(f"OPERATOR({token.text})")
        else:
            yield token


def _is_misread_operator(token: Token, *following: Token) -> bool:
    """Find PostgreSQL's ``<=>``, and its JSON operators with anything but a plain constant on their right."""
    if token.token_type not in _JSON_OPERATORS or not following:
        return token.token_type == TokenType.NULLSAFE_EQ
    if (following[0].token_type, following[0].text) == (TokenType.STRING, ""):  # Every version drops an empty key.
        return True
    is_constant = following[0].token_type in (TokenType.STRING, TokenType.NUMBER) and "'" not in following[0].text
    return (not is_constant or following[-1].token_type == TokenType.DCOLON) and misreads("a ->> b", "postgres")


def _tokenize(text: str, dialect: str) -> list[Token]:
    """Hide MySQL's ``5--1`` and Oracle's ``q'[it's]'`` under text of the same length, and then put them back."""
    plain, hidden = list(text), {}
    for ours in code_tokens(text, dialect) if dialect in ("mysql", "oracle") else ():
        if dialect == "mysql" and ours.text == "-" and text.startswith("--", ours.start):
            plain[ours.start], hidden[ours.start] = "+", (TokenType.DASH, "-")
        elif ours.quote and ours.quote.opening[0] in "qQ":
            plain[ours.start : ours.end] = f"'{' ' * (len(ours.text) - 2)}'"
            hidden[ours.start] = (TokenType.RAW_STRING, ours.value)
    tokens = Dialect.get_or_raise(dialect).tokenize("".join(plain))
    for token in tokens:
        token.token_type, token.text = hidden.get(token.start, (token.token_type, token.text))
    return tokens


def _disguise_calls(tokens: list[Token], dialect: str) -> None:
    """As a call, ``ROLLUP (a)`` keeps its place among a GROUP BY's keys, and ``date_part`` its type."""
    for before, token, after in zip(tokens, tokens[1:], tokens[2:], strict=False):
        if after.token_type != TokenType.L_PAREN:
            continue
        name = token.text.upper() if token.token_type == TokenType.VAR else ""
        if token.token_type in _SETS and before.token_type in _BEFORE_SETS:
            token.token_type, token.text = TokenType.VAR, f"{token.text} "
        elif name in _WRITTEN_IN_CAPITALS.get(dialect, ()):
            token.text = name
        elif (name, dialect) == ("DATE_PART", "postgres") and misreads("DATE_PART('day', a)", dialect):
            token.text = DATE_PART


def _keep_zones_of_date_trunc(tokens: list[Token]) -> None:
    """An older sqlglot drops the zone of ``date_trunc('day', a, 'UTC')``, unless it takes that for an unknown call."""
    calls: list[list[str]] = []  # For each open parenthesis, the word before it and its commas.
    for before, token in pairwise([Token(TokenType.VAR, ""), *tokens]):
        if token.token_type in (TokenType.L_PAREN, TokenType.L_BRACKET):
            calls.append([before.text.upper()])
        elif calls and token.token_type == TokenType.COMMA:
            calls[-1].append(",")
        elif calls and token.token_type in _CLOSINGS and calls.pop() == ["DATE_TRUNC", ",", ","]:
            token.comments = [exp.SQLGLOT_ANONYMOUS]


def _spark_string(written: str) -> str:
    """Undo the escapes of a string, as Spark does. Half of a surrogate pair becomes a question mark."""

    def unescape(escape: re.Match[str]) -> str:
        if escape[4]:
            return _SPARK_ESCAPED.get(escape[4], escape[4])
        return chr(int(escape[3], 8) if escape[3] else int(escape[1] or escape[2], 16))

    paired = _SPARK_ESCAPE.sub(unescape, written).encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")
    return paired.encode(errors="replace").decode()


def _with_sized_decimals(tokens: list[Token]) -> Iterator[Token]:
    """Spell ``1.50BD`` as ``'1.50'::DECIMAL(3, 2)``. sqlglot gives it as a number, perhaps a ``::``, and the suffix."""
    place = 0
    while place < len(tokens):
        token = tokens[place]
        length = 3 if [it.text for it in tokens[place + 1 : place + 2]] == ["::"] else 2
        suffix = tokens[min(place + length, len(tokens)) - 1]
        if token.token_type == TokenType.NUMBER and suffix.text.upper() == "BD" and suffix.start <= token.end + 1:
            _, digits, exponent = Decimal(token.text).as_tuple()
            scale = max(-int(exponent), 0)
            precision = max(len(digits) + max(int(exponent), 0), scale)
            yield Token(TokenType.STRING, token.text, token.line, token.col, token.start, token.end)
            yield from Dialect.get_or_raise("spark").tokenize(f"::DECIMAL({precision}, {scale})")
            place += length
        else:
            yield token
            place += 1


def _wrap_pivot_aggregates(tokens: list[Token], first: int) -> None:
    """Put ``sum(a) + 1`` inside a call, which is all that an older sqlglot takes before a PIVOT's FOR."""
    depth, separators, closings = 0, [first - 1], []
    for place, token in enumerate(tokens[first:], first):
        depth += (token.token_type == TokenType.L_PAREN) - (token.token_type == TokenType.R_PAREN)
        if depth == 0 and token.token_type == TokenType.R_PAREN:
            closings.append(place)
        if depth == 0 and token.token_type in (TokenType.COMMA, TokenType.FOR):
            separators.append(place)
        if depth < 0 or (depth == 0 and token.token_type == TokenType.FOR):
            break
    for before, end in reversed(list(pairwise(separators))):
        if tokens[end - 2].token_type == TokenType.ALIAS:
            end -= 2
        elif tokens[end - 2].token_type in _ENDS_A_VALUE and tokens[end - 1].token_type not in _ENDS_A_VALUE:
            end -= 1  # An alias without AS.
        is_call = tokens[before + 2].token_type == TokenType.L_PAREN
        if end > before + 1 and not (is_call and [it for it in closings if before < it < end] == [end - 1]):
            tokens.insert(end, Token(TokenType.R_PAREN, ")"))
            tokens[before + 1 : before + 1] = [Token(TokenType.VAR, WHOLE), Token(TokenType.L_PAREN, "(")]
