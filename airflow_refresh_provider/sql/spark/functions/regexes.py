"""Java's regular expressions. DuckDB runs those that mean the same in RE2, and Python the rest."""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import lru_cache

from airflow_refresh_provider.sql.spark import types
from airflow_refresh_provider.sql.spark.functions.registry import function, python
from airflow_refresh_provider.sql.spark.types import BOOLEAN, STRING, Invalid, Unchecked
from airflow_refresh_provider.sql.spark.values import SqlValue, fill, in_python, text

_STRINGS = types.array(STRING)
_PIECE = re.compile(
    r"\\Q.*?(?:\\E|\Z)|\\[pP]\{\w+\}|\\u[0-9a-fA-F]{4}|\\.|\(\?<(?=[A-Za-z])|\(\?[a-zA-Z]+[:)]|&&|.", re.DOTALL
)
_LINE_ENDS = "\\n\\r\x85\u2028\u2029"
_CLASSES = {
    "Alpha": "a-zA-Z",
    "Digit": "0-9",
    "Alnum": "a-zA-Z0-9",
    "Upper": "A-Z",
    "Lower": "a-z",
    "XDigit": "0-9a-fA-F",
    "Punct": r"!-/:-@\[-`{-~",
    "Space": r" \t-\r",
    r"\s": r" \t-\r",
    r"\h": " \\t\xa0\u1680\u180e\u2000-\u200a\u202f\u205f\u3000",
    "InCombiningDiacriticalMarks": "\u0300-\u036f",
    "Blank": r" \t",
    "Cntrl": r"\x00-\x1f\x7f",
    "Print": " -~",
    "Graph": "!-~",
    "ASCII": r"\x00-\x7f",
}
_ONLY_IN_PYTHON = re.compile(
    r"\\[bB]|\(\?[ms]*i.*[^\x00-\x7f\x85\u2028\u2029]|\(\?<?[=!]|\(\?>|\\[1-9]|(?<!\\)[*+?]\+|[\d,]}\+|\(\?P="
)


def _pieces(pattern: str, *, for_python: bool) -> Iterator[str]:
    """Raises ``ValueError`` for what neither has."""
    flags = "".join(re.findall(r"\(\?([a-zA-Z]+)[:)]", pattern))
    if set(flags) - set("ism"):
        raise ValueError(f"the flags (?{flags})")
    in_class = False
    for piece in _PIECE.findall(pattern):
        if (in_class and piece in ("[", "&&")) or piece in (r"\H", r"\v", r"\V", r"\G", r"\X", r"\k"):
            raise ValueError(piece)
        in_class = piece == "[" or (in_class and piece != "]")
        ranges = _CLASSES.get(piece[3:-1] if piece.startswith(r"\p") else piece if piece.startswith("\\") else "")
        if ranges:
            yield ranges if in_class else f"[{ranges}]"
        elif piece.startswith((r"\Q", r"\u")):
            yield re.escape(piece[2:].removesuffix(r"\E") if piece[1] == "Q" else chr(int(piece[2:], 16)))
        elif in_class:
            yield piece
        elif piece == r"\R":
            yield rf"(?:\r\n|[{_LINE_ENDS}\x0b\x0c])"
        elif piece in (r"\b", r"\B") and for_python:  # Java 17 counts the letters of any alphabet here.
            yield f"(?u:{piece})"
        elif piece == "." and "s" not in flags:
            yield f"[^{_LINE_ENDS}]"
        elif piece == r"\Z" or (piece == "$" and "m" not in flags):  # Also before a last line end.
            yield rf"(?=(?:\r\n|[{_LINE_ENDS}])?\Z)" if for_python else rf"(?:\r\n|[{_LINE_ENDS}])?\z"
        else:
            yield {"(?<": "(?P<", r"\z": r"\Z" if for_python else piece}.get(piece, piece)


@lru_cache(maxsize=256)
def _compiled(pattern: str) -> re.Pattern[str]:
    try:
        return re.compile("".join(_pieces(pattern, for_python=True)), re.ASCII)
    except (re.error, ValueError) as error:
        raise ValueError(f"The pattern '{pattern}' is wrong, or has something that isn't supported: {error}") from None


def _in_duckdb(pattern: SqlValue, *, only_tests: bool = False) -> SqlValue | None:
    """The pattern for RE2, if that matches just what Java would. They differ over matches of nothing."""
    if pattern.known is None:
        return None
    try:
        translated = "".join(_pieces(pattern.known, for_python=False))
        stand_in = _compiled(re.sub(r"\\[pP](\{(L|Lu|Ll|M|N|Nd|P|S|Sc|Z|C)\}|[LMNPSZC])", "a", pattern.known))
        if _ONLY_IN_PYTHON.search(translated) or (
            not only_tests and (stand_in.search("") or re.search(r"\\z", translated))
        ):
            _compiled(pattern.known)
            return None
    except ValueError as error:
        raise Unchecked(f"with the pattern '{pattern.known}'") from error
    return text(translated)


def _matches(value: str, pattern: str) -> Iterator[re.Match[str]]:
    """As Java finds them: after a match of nothing, it moves on by one character."""
    start, compiled = 0, _compiled(pattern)
    while start <= len(value) and (found := compiled.search(value, start)):
        yield found
        start = found.end() + (not found[0])


def _group(found: re.Match[str], index: int) -> str:
    if not 0 <= index <= found.re.groups:
        raise ValueError(
            f"The pattern has {found.re.groups} groups, so there is no group {index}. 0 is the whole match."
        )
    return found[index] or ""


def _is_match(value: str, pattern: str) -> bool:
    return _compiled(pattern).search(value) is not None


@function("rlike regexp regexp_like", "string, string")
def _rlike(value: SqlValue, pattern: SqlValue) -> SqlValue:
    if quick := _in_duckdb(pattern, only_tests=True):
        return fill("regexp_matches($0, $1)", BOOLEAN, value, quick)
    return in_python(_is_match, BOOLEAN, value, pattern)


def _first_group(value: str, pattern: str, index: int) -> str:
    return next((_group(found, index) for found in _matches(value, pattern)), "")


def _all_groups(value: str, pattern: str, index: int) -> list[str]:
    return [_group(found, index) for found in _matches(value, pattern)]


def _groups_in(pattern: SqlValue) -> int:
    return sum(map(bool, re.findall(r"\\.|\[(?:\\.|[^]\\])*\]|(\((?!\?(?!P<)))", pattern.known)))


@function("regexp_extract", "string, string, int=1")
def _regexp_extract(value: SqlValue, pattern: SqlValue, index: SqlValue) -> SqlValue:
    if (quick := _in_duckdb(pattern)) and index.known in range(min(_groups_in(quick), 9) + 1):
        return fill("regexp_extract($0, $1, $2)", STRING, value, quick, index)
    return in_python(_first_group, STRING, value, pattern, index)


@function("regexp_extract_all", "string, string, int=1")
def _regexp_extract_all(value: SqlValue, pattern: SqlValue, index: SqlValue) -> SqlValue:
    if (quick := _in_duckdb(pattern)) and index.known in range(min(_groups_in(quick), 9) + 1):
        template = "list_transform(regexp_extract_all($0, $1, $2), lambda _x: coalesce(_x, ''))"
        return fill(template, _STRINGS, value, quick, index)
    return in_python(_all_groups, _STRINGS, value, pattern, index)


def _replaced(value: str, pattern: str, replacement: str, start: int) -> str:
    def expanded(found: re.Match[str]) -> str:
        def part(reference: re.Match[str]) -> str:
            if reference[1]:
                return reference[1]
            if not reference[2]:
                raise ValueError(f"The replacement '{replacement}' has a bare $ or \\. Put a backslash before it.")
            digits = reference[2] if int(reference[2]) <= found.re.groups else reference[2][0]
            return _group(found, int(digits)) + reference[2][len(digits) :]

        return re.sub(r"\\(.)|\$(\d\d?)|[$\\]", part, replacement, flags=re.DOTALL)

    pieces, copied, rest = [value[: start - 1]], 0, value[start - 1 :]
    for found in _matches(rest, pattern) if start <= max(len(value), 1) else ():
        pieces += [rest[copied : found.start()], expanded(found)]
        copied = found.end()
    return "".join([*pieces, rest[copied:]])


@function("regexp_replace", "string, string, string, int=1")
def _regexp_replace(value: SqlValue, pattern: SqlValue, replacement: SqlValue, start: SqlValue) -> SqlValue:
    if start.constant < 1:
        raise Invalid("regexp_replace counts its position from 1.")
    quick = _in_duckdb(pattern)
    if quick and start.known == 1 and replacement.known is not None:
        references = rf"\$[0-{min(_groups_in(quick), 9)}](?!\d)"
        if not re.search(r"[$\\]", re.sub(references, "", replacement.known)):
            return fill(
                "regexp_replace($0, $1, $2, 'g')", STRING, value, quick, text(replacement.known.replace("$", "\\"))
            )
    return in_python(_replaced, STRING, value, pattern, replacement, start)


def _parts(value: str, pattern: str, limit: int = -1) -> list[str]:
    if value and not pattern:
        return [*value[: limit - 1], value[limit - 1 :]] if 0 < limit < len(value) else list(value)
    parts, copied = list[str](), 0
    for found in _matches(value, pattern):
        if len(parts) + 1 == limit:
            break
        if found.end():
            parts.append(value[copied : found.start()])
            copied = found.end()
    return [*parts, value[copied:]]


@function("split", "string, string, int=-1")
def _split(value: SqlValue, pattern: SqlValue, limit: SqlValue) -> SqlValue:
    if (quick := _in_duckdb(pattern)) and limit.known in (0, -1) and "^" not in quick.known.replace("[^", ""):
        return fill("regexp_split_to_array($0, $1)", _STRINGS, value, quick)
    return in_python(_parts, _STRINGS, value, pattern, limit)


@python("regexp_count", "string, string -> int")
def _regexp_count(value: str, pattern: str) -> int:
    return sum(1 for _ in _matches(value, pattern))


@python("regexp_substr", "string, string -> string")
def _regexp_substr(value: str, pattern: str) -> str | None:
    return _first_group(value, pattern, 0) or None


@python("regexp_instr", "string, string -> int")
def _regexp_instr(value: str, pattern: str) -> int:
    return next((found.start() + 1 for found in _matches(value, pattern)), 0)


@python("str_to_map", "string, string=',', string=':' -> map<string,string>")
def _str_to_map(value: str, between_pairs: str, within_pair: str) -> list[tuple[str | None, ...]]:
    pairs = [(*_parts(pair, within_pair, 2), None)[:2] for pair in _parts(value, between_pairs)]
    if len({key for key, _ in pairs}) < len(pairs):
        raise ValueError(f"'{value[:80]}' has a key twice, and a map's keys must differ.")
    return pairs
