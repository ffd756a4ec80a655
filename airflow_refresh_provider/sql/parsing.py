"""Parsing with sqlglot, with errors that give a position in the file."""

from __future__ import annotations

import re
from collections.abc import Collection

import sqlglot
from sqlglot import Dialect, TokenType, exp
from sqlglot.errors import ParseError, SqlglotError
from sqlglot.tokenizer_core import Token

from airflow_refresh_provider.sql.repairs.refusals import refuse_misread_syntax
from airflow_refresh_provider.sql.repairs.tokens import keeping_spelling, repaired_tokens
from airflow_refresh_provider.sql.repairs.trees import repaired_tree
from airflow_refresh_provider.sql.tokens import SyntaxProblem

MAX_NESTING = 40
TOO_DEEP = f"The query is nested too deeply to parse: the limit is {MAX_NESTING} levels. Split it into CTEs or views."


def parse_sql(text: str, dialect: str, offset: int = 0, into: type[exp.Expr] | None = None) -> exp.Expr:
    """sqlglot's tree, or an error placed in a file in which ``text`` starts at ``offset``."""
    try:
        if into:
            return sqlglot.parse_one(text, read=dialect, into=into)
        return tree_of(tokens_of(text, dialect), text, dialect)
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


_AGGREGATES = {name for kind in exp.ALL_FUNCTIONS if issubclass(kind, exp.AggFunc) for name in kind.sql_names()}


_BEFORE_ARGUMENTS = (TokenType.L_PAREN, TokenType.COMMA, TokenType.DISTINCT, TokenType.FARROW)
_NAMES = (TokenType.VAR, TokenType.IDENTIFIER)
_AFTER_INTERVALS = {"YEAR", "MONTH", "DAY", "HOUR", "MINUTE", "SECOND", "PRECEDING", "FOLLOWING", "AT", "NULLS"}


def tokens_of(text: str, dialect: str) -> list[Token]:
    tokens = repaired_tokens(text, dialect)
    for index, token in enumerate(tokens):
        # It is also the name of the column that Spark's window() gives.
        if token.token_type == TokenType.WINDOW and [it.text.upper() for it in tokens[index + 2 : index + 3]] != ["AS"]:
            token.token_type = TokenType.VAR
    # Spark allows a space in X'1F'.
    for index in reversed(range(1, len(tokens))) if dialect in ("databricks", "spark") else ():
        mark, digits = tokens[index - 1 : index + 1]
        if (mark.token_type, mark.text.upper(), digits.token_type) == (TokenType.VAR, "X", TokenType.STRING):
            digits.token_type = TokenType.HEX_STRING
            del tokens[index - 1]
    return tokens


def tree_of(tokens: list[Token], text: str, dialect: str) -> exp.Expr:
    trees = [tree for tree in Dialect.get_or_raise(dialect).parser().parse(tokens, text) if tree]
    if len(trees) != 1:
        raise ParseError("Expected one statement")
    return repaired_tree(trees[0], dialect)


def parse_to_translate(sql: str, dialect: str) -> exp.Expr:
    """A tree with sqlglot's own nodes for the calls that it knows, to be written in another dialect."""
    refuse_misread_syntax(sql, dialect)
    tokens = tokens_of(sql, dialect)
    return tree_of(_unmistakable(tokens) if dialect == "postgres" else tokens, sql, dialect)


def keep_calls(tokens: list[Token], but: Collection[str] = ()) -> None:
    """Have sqlglot leave calls as they are written. It would change their names and arguments to those of its own."""
    opened = []
    for before, token in zip([None, *tokens], tokens, strict=False):
        if token.token_type == TokenType.L_PAREN:
            opened.append(before.text.upper() if before else "")
        elif token.token_type == TokenType.R_PAREN and opened and opened.pop() not in but:
            token.comments = [exp.SQLGLOT_ANONYMOUS]


def written_back(node: exp.Expr, dialect: str) -> str:
    """The text of such a tree as ``parse_to_rewrite`` gives. A quoted function's name keeps its case."""
    return node.sql(dialect, normalize_functions=False)


def _unmistakable(tokens: list[Token]) -> list[Token]:
    """sqlglot takes PostgreSQL's ``f(doc -> 'a')`` for a lambda, and the alias in ``interval '3' d`` for a unit."""
    opening, closing = Token(TokenType.L_PAREN, "("), Token(TokenType.R_PAREN, ")")
    kinds, result = [None, None, *(token.token_type for token in tokens), None], []
    for place, token in enumerate(tokens):
        earlier, before, kind, after = kinds[place : place + 4]
        if (
            after == TokenType.ARROW
            and before in _BEFORE_ARGUMENTS
            and kind not in (TokenType.R_PAREN, TokenType.R_BRACKET)
        ):
            result += [opening, opening, token, closing, closing]
        elif (
            (earlier, before) == (TokenType.INTERVAL, TokenType.STRING)
            and kind in _NAMES
            and token.text.upper() not in _AFTER_INTERVALS
        ):
            result += [Token(TokenType.ALIAS, "AS"), token]
        else:
            result.append(token)
    return result


def parse_to_rewrite(sql: str, dialect: str) -> exp.Expr:
    """Return a tree to write back in its own dialect. In it, sqlglot recognizes no calls but aggregates."""
    refuse_misread_syntax(sql, dialect)
    tokens = list(keeping_spelling(tokens_of(sql, dialect), sql, dialect))
    keep_calls(tokens, but=_AGGREGATES)
    tree = tree_of(_unmistakable(tokens) if dialect == "postgres" else tokens, sql, dialect)
    for node in tree.walk():
        node.comments = None
    return tree
