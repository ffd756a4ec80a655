"""The six comparisons of an if/else condition. Equality compares text, and the other four compare numbers."""

from __future__ import annotations

import operator
from decimal import Decimal, InvalidOperation

from airflow_refresh_provider.errors import InvalidValue, did_you_mean

_SYMBOLS = {
    "==": "EQUAL_TO",
    "!=": "NOT_EQUAL",
    ">": "GREATER_THAN",
    ">=": "GREATER_THAN_OR_EQUAL",
    "<": "LESS_THAN",
    "<=": "LESS_THAN_OR_EQUAL",
}
_ORDERINGS = {
    "GREATER_THAN": operator.gt,
    "GREATER_THAN_OR_EQUAL": operator.ge,
    "LESS_THAN": operator.lt,
    "LESS_THAN_OR_EQUAL": operator.le,
}


def parse_comparison(op: str) -> str:
    name = _SYMBOLS.get(op, str(op).upper())
    if name not in _SYMBOLS.values():
        raise InvalidValue(
            f"op must be one of {', '.join(_SYMBOLS.values())}, not {op!r}.{did_you_mean(name, _SYMBOLS.values())}"
        )
    return name


def _text(value: object, what: str) -> str:
    # A template renders Python's None, True and False by those names.
    if (text := str(value)) == "None":
        raise InvalidValue(f"{what} is missing. Check that the task before ran, and the key that it pushes.")
    return text.lower() if text in ("True", "False") else text


def to_number(value: object, what: str) -> Decimal:
    try:
        if (number := Decimal(_text(value, what))).is_finite():
            return number
    except InvalidOperation:
        pass
    raise InvalidValue(f"{what} must be a number, not {value!r}.")


def compare(left: object, op: str, right: object) -> bool:
    if op in _ORDERINGS:
        return bool(_ORDERINGS[op](to_number(left, "The left value"), to_number(right, "The right value")))
    return (_text(left, "The left value") == _text(right, "The right value")) == (op == "EQUAL_TO")
