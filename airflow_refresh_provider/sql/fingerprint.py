"""A query's fingerprint: a hash that changes with its meaning, and not with its comments or layout."""

from __future__ import annotations

from functools import cache

from sqlparse.lexer import Lexer
from sqlparse.tokens import Name

from airflow_refresh_provider.sql.tokens import Token
from airflow_refresh_provider.stored import digest


@cache
def _keywords() -> Lexer:
    """Only its table of keywords is used."""
    lexer = Lexer()
    lexer.default_initialization()
    return lexer


def fingerprint_of(tokens: list[Token]) -> str:
    """The case of keywords and functions doesn't count. That of a column's name does."""
    spelled = []
    for before, token, after in zip([None, *tokens], tokens, [*tokens[1:], None], strict=False):
        is_name = before is not None and before.keyword in ("AS", ":")
        is_call = after is not None and after.keyword == "("
        folds = token.kind == "word" and (
            is_call or (not is_name and _keywords().is_keyword(token.text)[0] is not Name)
        )
        spelled.append(token.keyword if folds else token.text.replace("\r\n", "\n"))
    return digest(spelled)
