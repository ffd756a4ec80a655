"""JSON text as Spark reads and writes it, in Python. A VARIANT is kept as its JSON text, with sorted keys."""

from __future__ import annotations

import base64
import json
import math
import re
from collections.abc import Sequence
from datetime import datetime, timedelta, timezone
from decimal import ROUND_HALF_UP, Context, Decimal
from json.encoder import encode_basestring
from typing import Any

from airflow_refresh_provider.sql.spark import texts
from airflow_refresh_provider.sql.spark.types import BITS, BOOLEAN, DATE, FLOAT, STRING, TIMESTAMP, VARIANT, Type

Path = Sequence[str | int | None]
"""Keys and indexes. None stands for every element."""
_EPOCH = datetime(1970, 1, 1, tzinfo=timezone.utc)
_QUOTED = re.compile(r""""(?:[^"\\]|\\.)*"|'((?:[^'\\]|\\.)*)'""", re.DOTALL)
_SURROGATES = re.compile(r"(?i)(\\\\|\\ud[89ab]..\\ud[c-f]..)|\\ud[89a-f]..")
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", re.ASCII)
_TRUTHS = {
    **dict.fromkeys(("t", "true", "y", "yes", "1"), True),
    **dict.fromkeys(("f", "false", "n", "no", "0"), False),
}


class Fraction(str):
    """A number with a point or an exponent, as it was written, so that no digit is lost."""


def _no_constant(word: str) -> None:
    raise ValueError(word)


def _without_twins(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        raise ValueError("a key twice")
    return found


# Spark's readers differ over NaN, raw control characters, and a key that comes twice.
FOR_PATHS = json.JSONDecoder(parse_float=Fraction, parse_constant=_no_constant, strict=False)
FOR_SCHEMAS = json.JSONDecoder(parse_float=Fraction, parse_constant=Fraction)
FOR_VARIANTS = json.JSONDecoder(parse_float=Fraction, parse_constant=_no_constant, object_pairs_hook=_without_twins)


def parse(text: str, decoder: json.JSONDecoder = FOR_PATHS) -> Any:
    """As Spark's functions of JSON strings do, it takes single quotes, and ignores what follows the value."""
    text = _whole_characters(text).lstrip()
    try:
        return decoder.raw_decode(text)[0]
    except ValueError:
        return decoder.raw_decode(_QUOTED.sub(_double_quoted, text))[0]


def parse_strictly(text: str) -> Any:
    return FOR_SCHEMAS.decode(text)


def _whole_characters(text: str) -> str:
    """With a question mark for each escape of half a character, as Java writes it."""
    return _SURROGATES.sub(lambda found: found[1] or "?", text) if "\\u" in text else text


def _double_quoted(found: re.Match[str]) -> str:
    if found[1] is None:
        return found[0]
    return '"' + re.sub(r'\\.|"', lambda it: {"\\'": "'", '"': '\\"'}.get(it[0], it[0]), found[1]) + '"'


def quoted(text: str) -> str:
    written = encode_basestring(text)
    return re.sub(r"\\\\|\\u00..", lambda it: it[0][:2] + it[0][2:].upper(), written) if "\\u" in written else written


def render(value: Any, numbers: str = "as written") -> str:
    """Compact JSON. Fractions are ``as written``, ``as doubles``, or ``as variants``, which also sorts the keys."""
    if isinstance(value, dict):
        keys = sorted(value) if numbers == "as variants" else value
        return "{" + ",".join(f"{quoted(key)}:{render(value[key], numbers)}" for key in keys) + "}"
    if isinstance(value, list):
        return "[" + ",".join(render(item, numbers) for item in value) + "]"
    if not isinstance(value, Fraction):
        return quoted(value) if isinstance(value, str) else "null" if value is None else str(value).lower()
    if numbers == "as written":
        return str(value)
    if numbers == "as variants" and re.fullmatch(r"-?[\d.]{1,39}", value):
        return value.rstrip("0").rstrip(".").replace("-0", "0" if float(value) == 0 else "-0")
    return texts.floating_text(float(value))


def plain(value: Any, numbers: str = "as written") -> str:
    """A string without its quotes, and anything else as JSON."""
    return value if type(value) is str else render(value, numbers)


def follow(value: Any, path: Path, *, any_case: bool = False) -> Any:
    """What is at a path. Raises ``LookupError`` if nothing is."""
    for index, step in enumerate(path):
        is_there = isinstance(value, dict if isinstance(step, str) else list)
        if not is_there:
            raise LookupError(step)
        if step is None:
            return [_follow_or_none(item, path[index + 1 :], any_case) for item in value]
        if any_case and isinstance(step, str) and step not in value:
            step = next((key for key in value if key.lower() == str(step).lower()), step)
        value = value[step]
    return value


def _follow_or_none(value: Any, path: Path, any_case: bool) -> Any:
    try:
        return follow(value, path, any_case=any_case)
    except LookupError:
        return None


def convert_text(text: str, *, wanted: Type, safe: bool) -> object:
    """A cast of a variant."""
    return _convert(parse_strictly(text), wanted, safe)


def _convert(value: Any, wanted: Type, safe: bool) -> object:
    if wanted == VARIANT:
        return render(value, "as variants")
    if value is None:
        return None
    if wanted.kind == "array" and isinstance(value, list):
        return [_convert(item, wanted.element, safe) for item in value]
    if wanted.kind == "map" and isinstance(value, dict):
        return [(key, _convert(item, wanted.parts[1], safe)) for key, item in value.items()]
    if wanted.kind == "struct" and isinstance(value, dict):
        return {name: _convert(value[name], type_, safe) if name in value else None for name, type_ in wanted.fields}
    if wanted == STRING:
        return plain(value, "as variants")
    if (converted := _convert_scalar(value, wanted)) is None and not safe:
        raise ValueError(
            f"The variant {render(value)[:80]} can't be cast to {str(wanted).upper()}. Use try_cast to get NULL."
        )
    return converted


def _convert_scalar(value: Any, wanted: Type) -> object:
    if isinstance(value, dict | list):
        return None
    if type(value) is str:
        return read_scalar(value, wanted)
    if wanted == BOOLEAN:
        return bool(float(value))
    if wanted == TIMESTAMP and not isinstance(value, bool):
        return from_seconds(Decimal(value))
    return fit_number(Decimal(value), wanted) if wanted.is_number else None


def from_seconds(seconds: Decimal) -> datetime | None:
    try:
        return _EPOCH + timedelta(microseconds=int(seconds * 1_000_000))
    except OverflowError:
        return None


def read_scalar(text: str, wanted: Type) -> object:
    """A cast of a string. None if it doesn't fit."""
    text = text.strip(texts.BLANKS)
    if wanted.is_time:
        return texts.read_date(text) if wanted == DATE else texts.read_timestamp(text, has_zone=wanted == TIMESTAMP)
    if wanted == BOOLEAN:
        return _TRUTHS.get(text.lower())
    if wanted.is_floating and re.fullmatch(r"(?i)[+-]?inf(inity)?|nan", text):
        return float(text)
    if not wanted.is_number or not _NUMBER.fullmatch(text) or (wanted.is_integral and not text.lstrip("+-").isdigit()):
        return None
    return fit_number(Decimal(text), wanted)


def fit_number(number: Decimal, wanted: Type) -> object:
    """Return a number in a numeric type, or None if it is too large for that type."""
    if wanted.is_floating:
        return float(number)
    if not number.is_finite() or number.adjusted() > 40:
        return None
    if wanted.is_integral:
        return int(number) if -(limit := 2 ** (BITS[wanted.kind] - 1)) <= int(number) < limit else None
    rounded = number.quantize(Decimal(1).scaleb(-wanted.scale), ROUND_HALF_UP, Context(prec=100))
    return None if rounded and rounded.adjusted() >= wanted.precision - wanted.scale else rounded


def from_value(value: Any, *, given: Type, keeps_nulls: bool = False) -> str:
    """A value of any type as JSON."""
    if value is None:
        return "null"
    if given.kind == "array":
        return "[" + ",".join(from_value(it, given=given.element, keeps_nulls=keeps_nulls) for it in value) + "]"
    if given.kind == "struct":
        members = [(name, value[name], type_) for name, type_ in given.fields if keeps_nulls or value[name] is not None]
    elif given.kind == "map":
        members = [(plain(parse_strictly(from_value(k, given=given.parts[0]))), v, given.parts[1]) for k, v in value]
    else:
        return _from_scalar(value, given)
    pairs = (f"{quoted(key)}:{from_value(it, given=type_, keeps_nulls=keeps_nulls)}" for key, it, type_ in members)
    return "{" + ",".join(pairs) + "}"


def _from_scalar(value: Any, given: Type) -> str:
    if given.is_floating:
        shown = texts.floating_text(value, is_single=given == FLOAT)
        return shown if math.isfinite(value) else quoted(shown)
    if isinstance(value, datetime):
        return quoted(value.isoformat(timespec="milliseconds").replace("+00:00", "Z"))
    if isinstance(value, bytes):
        return quoted(base64.b64encode(value).decode())
    if given in (STRING, DATE):
        return quoted(str(value))
    return json.dumps(value) if given == BOOLEAN else str(value)
