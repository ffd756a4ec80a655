"""Numbers and intervals as they are written."""

from __future__ import annotations

import re
from decimal import Decimal

from sqlglot import exp

from airflow_refresh_provider.sql.spark import types
from airflow_refresh_provider.sql.spark.types import DOUBLE, MOST_DIGITS, Invalid, Unchecked
from airflow_refresh_provider.sql.spark.values import SqlValue, literal, whole

_MONTHS = {"year": 12, "month": 1}
_MICROSECONDS = {
    "week": 604_800_000_000,
    "day": 86_400_000_000,
    "hour": 3_600_000_000,
    "minute": 60_000_000,
    "second": 1_000_000,
    "millisecond": 1000,
    "microsecond": 1,
}
_COUNTED_IN = {"week": "day", "millisecond": "second", "microsecond": "second"}
_AMOUNT = re.compile(r"\s*([+-]?\s*\d+(?:\.\d+)?)\s*([a-z]+?)s?\b\s*")


def number(written: str) -> SqlValue:
    if "e" in written.lower():
        return literal(float(written), DOUBLE)
    if "." not in written and -(2**63) <= int(written) < 2**63:
        return whole(int(written))
    scale = len(written.partition(".")[2])
    precision = max(len(written.lstrip("-").replace(".", "").lstrip("0")), scale, 1)
    if precision > MOST_DIGITS:
        raise Invalid(f"{written} has more than {MOST_DIGITS} digits. Write it as a double, with D after it.")
    type_ = types.decimal(precision, scale)
    return SqlValue(literal(written, type_).sql, type_, Decimal(written))


def interval(node: exp.Interval) -> SqlValue:
    amount, unit = node.this, node.args.get("unit")
    sign, amount = (-1, amount.this) if isinstance(amount, exp.Neg) else (1, amount)
    if not isinstance(amount, exp.Literal):
        raise Unchecked("an INTERVAL whose amount isn't a constant")
    if not isinstance(unit, exp.IntervalSpan):
        return interval_of(f"{amount.name} {unit.name if unit else ''}", sign)
    first, last = (types.INTERVAL_UNITS.index(end.name.lower()) for end in (unit.this, unit.expression))
    written = amount.name.strip()
    parts, units = re.split(r"[-: ]", written.lstrip("+-")), types.INTERVAL_UNITS[first : last + 1]
    if len(parts) != len(units):
        raise Invalid(f"INTERVAL '{written}' needs {len(units)} parts: {', '.join(units)}.")
    amounts = " ".join(f"{part} {name}" for part, name in zip(parts, units, strict=True))
    return interval_of(amounts, -sign if written.startswith("-") else sign)


def interval_of(written: str, sign: int = 1) -> SqlValue:
    """From text such as ``1 day 2 hours``. It is known as a count of months or of microseconds."""
    written = written.lower().strip().removeprefix("interval")
    amounts = [(Decimal(amount.replace(" ", "")), unit) for amount, unit in _AMOUNT.findall(written)]
    sizes = _MONTHS if amounts and amounts[0][1] in _MONTHS else _MICROSECONDS
    if not amounts or _AMOUNT.sub("", written) or any(unit not in sizes for _, unit in amounts):
        raise Invalid(f"'{written.strip()}' is no interval. Write years and months, or else days and shorter units.")
    total = sign * int(sum(amount * sizes[unit] for amount, unit in amounts))
    smallest = max((_COUNTED_IN.get(unit, unit) for _, unit in amounts), key=types.INTERVAL_UNITS.index)
    return SqlValue(f"to_{'months' if sizes is _MONTHS else 'microseconds'}({total})", types.interval(smallest), total)
