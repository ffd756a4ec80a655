"""A query's fingerprint: a hash that changes with its meaning, and not with its comments or layout."""

from __future__ import annotations

from airflow_refresh_provider.sql.keywords import KEYWORDS
from airflow_refresh_provider.sql.tokens import Token
from airflow_refresh_provider.stored import digest


def fingerprint_of(tokens: list[Token]) -> str:
    """Return the hash of a query's tokens. The case of keywords and functions doesn't count, and that of names does."""
    spelled = []
    for before, token, after in zip([None, *tokens], tokens, [*tokens[1:], None], strict=False):
        is_name = before is not None and before.keyword in ("AS", ":")
        is_call = after is not None and after.keyword == "("
        folds = token.kind == "word" and (is_call or (not is_name and token.keyword in KEYWORDS))
        spelled.append(token.keyword if folds else token.text.replace("\r\n", "\n"))
    return digest(spelled)
