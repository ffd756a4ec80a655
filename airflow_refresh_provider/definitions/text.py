"""A definition file's bytes as text, with variables filled in and positions that point into the original."""

from __future__ import annotations

import codecs
import re
from bisect import bisect_right
from collections.abc import Iterator, Mapping
from pathlib import Path

from airflow_refresh_provider.errors import InvalidValue, did_you_mean
from airflow_refresh_provider.model.pipeline import Place, VariableValues
from airflow_refresh_provider.sql.lexicon import SPARK_DIALECTS, lexicon_of
from airflow_refresh_provider.sql.quoting import quote_string
from airflow_refresh_provider.sql.tokens import SyntaxProblem, tokenize

MAX_BYTES = 10 * 1024 * 1024

Variables = Mapping[str, str | int | float | bool]

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF8, "utf-8"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
)
_PLACEHOLDER = re.compile(r"\$\{\s*(?P<text>[\w.:-]+)\s*\}|(?<![\w:)\]`'\"]):(?P<value>[A-Za-z_]\w*)")
LINE_BREAK = re.compile(r"\r\n|\r|\n")


class UnreadableFile(InvalidValue):
    def __init__(self, message: str, line: int = 1, column: int = 1) -> None:
        super().__init__(message)
        self.line, self.column = line, column


def read_bytes(file: str | Path) -> bytes:
    try:
        with open(file, "rb") as stream:
            data = stream.read(65536)
            data += stream.read(MAX_BYTES) if len(data) == 65536 else b""
    except OSError as error:
        raise UnreadableFile(f"Can't read it: {error.strerror}. Check the path and its permissions.") from None
    if len(data) > MAX_BYTES:
        raise UnreadableFile("The file is larger than the limit of 10 MB. Split it, or move it out of this folder.")
    return data


def detect_encoding(data: bytes) -> tuple[bytes, str]:
    """The byte order mark, if any, and the encoding of what follows it."""
    return next(((mark, encoding) for mark, encoding in _MARKS if data.startswith(mark)), (b"", "utf-8"))


def decode(data: bytes) -> str:
    mark, encoding = detect_encoding(data)
    body = data[len(mark) :]
    try:
        text = body.decode(encoding)
    except UnicodeDecodeError as error:
        lines = LINE_BREAK.split(body[: error.start].decode(encoding))
        message = f"Byte 0x{body[error.start]:02x} is not valid {encoding.upper()}. Save the file as UTF-8."
        raise UnreadableFile(message, len(lines), len(lines[-1]) + 1) from None
    if "\0" in text:
        raise UnreadableFile("The file holds NUL bytes: it is binary, or UTF-16 with no BOM. Save it as UTF-8.")
    return text


class Script:
    """``text`` has ``${name}`` replaced by the variable's text, and ``:name`` by its value as a literal."""

    def __init__(self, file: str, original: str, dialect: str, variables: Variables) -> None:
        self.file = file
        self.used: VariableValues = {}
        self.unset: list[SyntaxProblem] = []
        self._line_starts = [0, *(found.end() for found in LINE_BREAK.finditer(original))]
        # Each run of text: where it starts here, where it starts in the original, and its original length.
        self._runs: list[tuple[int, int, int]] = []
        pieces: list[str] = []
        copied = length = 0
        for found in _placeholders(original, dialect, variables):
            name = found["text"] or found["value"]
            plain, filled = original[copied : found.start()], found[0]
            if name in variables:
                self.used[name] = variables[name]
                filled = str(variables[name]) if found["text"] else _literal(variables[name], dialect)
            else:
                remedy = f"Pass it as variables={{'{name}': ...}} to the loader, or as --var {name}=..."
                message = f"The variable '{name}' has no value.{did_you_mean(name, variables)} {remedy}"
                self.unset.append(SyntaxProblem(message, length + len(plain)))
            self._runs += [(length, copied, len(plain)), (length + len(plain), found.start(), len(found[0]))]
            pieces += [plain, filled]
            copied, length = found.end(), length + len(plain) + len(filled)
        self._runs.append((length, copied, len(original) - copied))
        self.text = "".join([*pieces, original[copied:]])

    def original_offset(self, offset: int) -> int:
        start, original_start, length = self._runs[bisect_right(self._runs, offset, key=lambda run: run[0]) - 1]
        return original_start + min(offset - start, length)

    def place(self, offset: int) -> Place:
        original = self.original_offset(offset)
        line = bisect_right(self._line_starts, original)
        return Place(self.file, line, original - self._line_starts[line - 1] + 1)


def _placeholders(text: str, dialect: str, variables: Variables) -> Iterator[re.Match[str]]:
    candidates = list(_PLACEHOLDER.finditer(text))
    tokens = tokenize(text, lexicon_of(dialect))
    token = next(tokens, None) if candidates else None
    for found in candidates:
        while token and token.end <= found.start():
            token = next(tokens, None)
        if token is None or token.kind in ("comment", "cell"):
            continue
        # Outside Spark, ``:name`` may be the end of an array slice.
        if found["text"] or (token.kind == "symbol" and (dialect in SPARK_DIALECTS or found["value"] in variables)):
            yield found


def _literal(value: str | int | float | bool, dialect: str) -> str:
    if isinstance(value, str):
        return quote_string(value, dialect)
    return f"({value})" if value < 0 else str(value)
