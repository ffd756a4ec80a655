"""Reading a statement's tokens from left to right."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from airflow_refresh_provider.errors import InvalidValue, did_you_mean
from airflow_refresh_provider.sql.tokens import SyntaxProblem, Token, code_tokens


class Cursor:
    def __init__(self, text: str, dialect: str, tokens: list[Token] | None = None) -> None:
        self.text = text
        self.dialect = dialect
        self.tokens = code_tokens(text, dialect) if tokens is None else tokens
        self.index = 0

    @property
    def done(self) -> bool:
        return self.index >= len(self.tokens)

    @property
    def previous(self) -> Token:
        return self.tokens[self.index - 1]

    def peek(self, ahead: int = 0) -> Token:
        if self.index + ahead < len(self.tokens):
            return self.tokens[self.index + ahead]
        return Token("end", "", self.tokens[-1].end if self.tokens else 0)

    def take(self) -> Token:
        token = self.peek()
        self.index = min(self.index + 1, len(self.tokens))
        return token

    def at(self, phrase: str) -> bool:
        return all(self.peek(ahead).keyword == word for ahead, word in enumerate(phrase.split()))

    def accept(self, *phrases: str) -> str | None:
        """Pass over the first of the phrases that comes next, and return it."""
        for phrase in phrases:
            if self.at(phrase):
                self.index += len(phrase.split())
                return phrase
        return None

    def expect(self, *phrases: str) -> str:
        if found := self.accept(*phrases):
            return found
        hint = did_you_mean(
            self.peek().keyword, (phrase.split()[0] for phrase in phrases if not self.at(phrase.split()[0]))
        )
        raise self.expected(" or ".join(phrases), hint)

    def expect_end(self) -> None:
        if not self.done:
            raise self.expected("the end of the statement", " Is a semicolon missing?")

    def expected(self, what: str, hint: str = "") -> SyntaxProblem:
        found = "the end of the statement" if self.done else f"'{self.peek().text[:40]}'"
        return self.problem(f"Expected {what}, but found {found}.{hint}")

    def problem(self, message: str) -> SyntaxProblem:
        return SyntaxProblem(message, self.peek().start)

    @contextmanager
    def blaming_next(self) -> Iterator[None]:
        """Give the next token's position to errors about a value that starts there."""
        offset = self.peek().start
        try:
            yield
        except SyntaxProblem:
            raise
        except InvalidValue as error:
            raise SyntaxProblem(str(error), offset) from None

    def string(self, what: str) -> str:
        if self.peek().kind != "string":
            raise self.expected(f"{what} in single quotes")
        value = ""
        while self.peek().kind == "string":
            value += self.take().value
        return value

    def value(self, what: str) -> str:
        """A string, or a bare word or number."""
        if self.peek().kind == "string":
            return self.string(what)
        if self.peek().kind not in ("word", "number"):
            raise self.expected(what)
        return self.take().text

    def identifier(self, what: str) -> tuple[str, bool]:
        """One part of a name, and whether it was quoted."""
        if self.peek().kind == "quoted":
            return self.take().value, True
        if self.peek().kind != "word":
            raise self.expected(what)
        return self.take().text, False

    def group(self) -> Cursor:
        """What stands in the parentheses that come next."""
        self.expect("(")
        opening, first, depth = self.previous, self.index, 1
        while depth:
            if self.done:
                raise SyntaxProblem("This parenthesis is never closed. Add the ')'.", opening.start)
            depth += {"(": 1, ")": -1}.get(self.take().keyword, 0)
        if first == self.index - 1:
            raise SyntaxProblem("These parentheses are empty. Fill or remove them.", opening.start)
        return Cursor(self.text, self.dialect, self.tokens[first : self.index - 1])

    def skip(self) -> None:
        """Pass over the next token, or over the whole of the parentheses that it opens."""
        if self.at("("):
            self.group()
        else:
            self.take()

    def items(self) -> Iterator[Cursor]:
        """Go through a comma-separated list: the caller reads one item at each turn."""
        while True:
            yield self
            if self.done:
                return
            self.expect(",")

    def rest(self) -> str:
        """The remaining text, as written."""
        text = self.text[self.peek().start : self.tokens[-1].end]
        self.index = len(self.tokens)
        return text
