"""What a table has beside its columns and rows, such as indexes, policies and comments. Making it again loses them."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from sqlglot import TokenType, tokenize
from sqlglot.tokenizer_core import Token

Columns = Mapping[str, str]
"""A table's types by column, in its order, and spelt as in ``CREATE TABLE``."""


class Attachment(NamedTuple):
    what: str
    columns: Collection[str] = ()
    """The columns that can't be dropped without harm to the attachment."""


def mentioning(text: str, columns: Columns) -> Attachment:
    """Return an attachment that is taken to need each column that its text names."""
    named = [column for column in columns if re.search(rf"(?<!\w){re.escape(column)}(?!\w)", text, re.IGNORECASE)]
    return Attachment(" ".join(text.split()), named)


class TableDefinition:
    """A system's own ``CREATE TABLE`` for a table, taken apart. Whatever isn't a column's name or type is an attachment.

    It is split by its tokens, since a parser would have to know every clause that a vendor has or will add.
    """

    def __init__(self, sql: str, dialect: str, columns: Columns) -> None:
        self._sql, self._dialect, self._columns = sql, dialect, columns
        lists = _lists(tokenize(sql, dialect))
        # Snowflake writes the list of clustering keys first. A virtual table has no list of columns.
        start, self._items, end = next((it for it in lists if len(it[1]) >= len(columns)), (0, [], 0))
        self.head, self.tail = sql[:start].strip(), sql[end:].strip(" \n;")
        """The text before and after the list of columns and constraints."""

    def attachments(
        self, usual: re.Pattern[str] | None = None, droppable: re.Pattern[str] | None = None
    ) -> list[Attachment]:
        """Return the attachments in the list of columns. ``usual`` matches what the system writes after the type of a
        column that has none, and ``droppable`` what may go with its column.
        """
        found = []
        for item in self._items:
            name, text, clauses = item[0].text, self._text(item), self._after_type(item)
            if name not in self._columns:
                found.append(mentioning(text, self._columns))
            elif clauses is None:
                found.append(Attachment(text, [name]))
            elif clauses and not (usual and usual.fullmatch(clauses)):
                found.append(Attachment(text, [] if droppable and droppable.fullmatch(clauses) else [name]))
        return found

    def clauses_of(self, column: str) -> str | None:
        """Return what follows a column's type, or None if that type isn't spelt as expected."""
        return next((self._after_type(item) for item in self._items if item[0].text == column), None)

    def _after_type(self, item: list[Token]) -> str | None:
        type_ = [token.text.lower() for token in tokenize(self._columns.get(item[0].text, ""), self._dialect)]
        is_spelt_so = [token.text.lower() for token in item[1 : 1 + len(type_)]] == type_
        return self._text(item[1 + len(type_) :]) if is_spelt_so else None

    def _text(self, tokens: list[Token]) -> str:
        return self._sql[tokens[0].start : tokens[-1].end + 1] if tokens else ""


def _lists(tokens: list[Token]) -> Iterator[tuple[int, list[list[Token]], int]]:
    """Yield, for each outermost pair of parentheses, where it starts, the items between its commas, and where it ends."""
    depth, angles, start, items = 0, 0, 0, list[list[Token]]()
    for token in tokens:
        kind = token.token_type
        depth += (kind == TokenType.L_PAREN) - (kind == TokenType.R_PAREN)
        if depth == 1 and kind in (TokenType.LT, TokenType.GT):  # As in MAP<STRING, INT>.
            angles += 1 if kind == TokenType.LT else -1
        if (depth, kind) == (1, TokenType.L_PAREN):
            start, items = token.start, [[]]
        elif (depth, kind) == (0, TokenType.R_PAREN):
            yield start, list(filter(None, items)), token.end + 1
        elif (depth, angles, kind) == (1, 0, TokenType.COMMA):
            items.append([])
        elif depth:
            items[-1].append(token)
