"""The tokenizer: SQL text to words, strings, names and comments, each with its offset. It accepts any text."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Literal, NamedTuple, cast

from airflow_refresh_provider.errors import InvalidValue
from airflow_refresh_provider.sql.lexicon import Lexicon, Quote, lexicon_of

TokenKind = Literal["word", "number", "string", "quoted", "symbol", "comment", "cell", "unclosed", "end"]
"""A cell is the line that separates two cells of an exported notebook, or two batches of a script."""

_COMMENT_EDGE = re.compile(r"/\*|\*/")
_ESCAPES = {"n": "\n", "t": "\t", "r": "\r"}


class SyntaxProblem(InvalidValue):
    """An error at an offset in the text."""

    def __init__(self, message: str, offset: int) -> None:
        super().__init__(message)
        self.offset = offset


class Token(NamedTuple):
    kind: TokenKind
    text: str
    start: int
    quote: Quote | None = None

    @property
    def end(self) -> int:
        return self.start + len(self.text)

    @property
    def keyword(self) -> str:
        """The text to match against the grammar; a string or quoted name matches nothing."""
        return self.text.upper() if self.kind in ("word", "symbol") else ""

    @property
    def value(self) -> str:
        """The text without its quotes and escapes."""
        if self.quote is None:
            return self.text
        body, closing = self.text[len(self.quote.opening) : -len(self.quote.closing)], self.quote.closing
        if self.quote.raw:
            return body
        if not self.quote.backslash:
            return body.replace(closing * 2, closing)
        escape = rf"\\(.)|{closing}({closing})"
        return re.sub(escape, lambda found: found[2] or _ESCAPES.get(found[1], found[1]), body)


def _any_of(marks: Iterable[str]) -> str:
    return "|".join(map(re.escape, sorted(marks, key=len, reverse=True)))


@cache
def _starts(lexicon: Lexicon) -> re.Pattern[str]:
    """Matches the next token, or only its opening if it is quoted or a block comment."""
    # `--note` isn't a comment in MySQL either, but files have those between their statements.
    subtraction = r"(?!(?<=[\w)])--\S|--[\d(])" if lexicon.double_minus else ""
    terminator = rf"|(?<![^\r\n])(?i:{lexicon.terminator})[ \t]*(?![^\r\n])" if lexicon.terminator else ""
    in_words = r"\w|[^\x00-\x7f\s]|\$(?!\{)" + ("|#" if lexicon.hash_in_names else "")
    rules = {
        "cell": r"--[ \t]*COMMAND[ \t]+-{5,}[^\r\n]*" + terminator,
        "comment": rf"{subtraction}(?:{_any_of(lexicon.line_comments)})[^\r\n]*",
        "block": r"/\*",
        "dollars": r"(?P<tag>\$(?:[A-Za-z_]\w*)?\$).*?(?P=tag)",
        "opening": _any_of(quote.opening for quote in lexicon.strings | lexicon.names),
        "number": r"[0-9]+(?:\.[0-9]+)?(?!\w)",
        "word": rf"(?:\w|[^\x00-\x7f\s])(?:{in_words})*",
        "symbol": r"::|=>|\|\||\S",
    }
    return re.compile("|".join(f"(?P<{kind}>{rule})" for kind, rule in rules.items()), re.DOTALL)


@cache
def _quotes(lexicon: Lexicon) -> dict[str, Quote]:
    return {quote.opening: quote for quote in lexicon.strings | lexicon.names}


@cache
def _stops(quote: Quote) -> re.Pattern[str]:
    """Matches the closing mark, and the escapes that look like it."""
    closing = re.escape(quote.closing)
    escapes = [r"\\."] if quote.backslash else []
    if not quote.raw and len(quote.closing) == 1:
        escapes.append(closing * 2)
    return re.compile("|".join([*escapes, f"(?P<closing>{closing})"]), re.DOTALL)


def _quote_end(text: str, position: int, quote: Quote) -> int | None:
    return next((stop.end() for stop in _stops(quote).finditer(text, position) if stop["closing"]), None)


def _comment_end(text: str, position: int, *, nested: bool) -> int | None:
    depth = 1
    for edge in _COMMENT_EDGE.finditer(text, position):
        if edge[0] == "*/":
            depth -= 1
        elif nested:
            depth += 1
        if depth == 0:
            return edge.end()
    return None


def tokenize(text: str, lexicon: Lexicon) -> Iterator[Token]:
    """A quote or comment that is never closed takes the rest of the text, as one ``unclosed`` token."""
    search, quotes, position = _starts(lexicon).search, _quotes(lexicon), 0
    while found := search(text, position):
        kind, quote = cast("TokenKind", found.lastgroup), None
        end: int | None = found.end()
        if found["block"]:
            kind, end = "comment", _comment_end(text, found.end(), nested=lexicon.nested_comments)
        elif found["dollars"]:
            kind, quote = "string", Quote(found["tag"], found["tag"], raw=True)
        elif found["opening"]:
            quote = quotes[found[0]]
            kind, end = "quoted" if quote in lexicon.names else "string", _quote_end(text, found.end(), quote)
        if end is None:
            yield Token("unclosed", text[found.start() :], found.start())
            return
        yield Token(kind, text[found.start() : end], found.start(), quote)
        position = end


def code_tokens(text: str, dialect: str) -> list[Token]:
    return [token for token in tokenize(text, lexicon_of(dialect)) if token.kind not in ("comment", "cell")]


def split_statements(text: str, dialect: str) -> Iterator[list[Token]]:
    """Yield the tokens of each statement, without comments. A notebook's cell ends one as a semicolon does."""
    statement: list[Token] = []
    for token in tokenize(text, lexicon_of(dialect)):
        if token.kind == "cell" or token.text == ";":
            if statement:
                yield statement
            statement = []
        elif token.kind != "comment":
            statement.append(token)
    if statement:
        yield statement
