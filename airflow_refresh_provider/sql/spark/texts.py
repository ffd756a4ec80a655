"""Values to text and back as Java and Spark do it, in Python."""

from __future__ import annotations

import math
import re
import struct
from datetime import date, datetime, timezone
from decimal import Decimal

from airflow_refresh_provider.errors import InvalidValue
from airflow_refresh_provider.timing.zones import parse_zone

BLANKS = "".join(map(chr, [*range(33), 127]))
_DATE = re.compile(r"\+?(\d{4,7})(?:-(\d\d?)(?:-(\d\d?)(?:[ T].*)?)?)?", re.ASCII | re.DOTALL)
_TIMESTAMP = re.compile(
    r"\+?(\d{4,6})(?:-(\d\d?)(?:-(\d\d?)(?:[ T](\d\d?)(?::(\d\d?)(?::(\d\d?)(?:\.(\d*))?\s*([^\d\s].*)?)?)?)?)?)?",
    re.ASCII,
)


def floating_text(value: float, *, is_single: bool = False) -> str:
    if not math.isfinite(value):
        return "NaN" if math.isnan(value) else f"{'-' * (value < 0)}Infinity"
    shortest = repr(value)
    if is_single:
        candidates = (f"{value:.{digits}e}" for digits in range(9))
        shortest = next(it for it in candidates if abs(float(it)) < 3.4028236e38 and as_single(float(it)) == value)
    if value == 0 or 1e-3 <= abs(value) < 1e7:
        return repr(float(shortest))
    exact = Decimal(shortest).normalize()
    first, *rest = map(str, exact.as_tuple().digits)
    return f"{'-' * (value < 0)}{first}.{''.join(rest) or 0}E{exact.adjusted()}"


def as_single(value: float) -> float:
    single: float = struct.unpack("f", struct.pack("f", value))[0]
    return single


def read_date(value: str) -> date | None:
    if not (found := _DATE.fullmatch(value.strip(BLANKS))):
        return None
    year, month, day = (int(part or 1) for part in found.groups())
    try:
        return date(year, month, day)
    except ValueError:
        return None


def read_timestamp(value: str, *, has_zone: bool) -> datetime | None:
    """Without ``has_zone``, an offset in the text is ignored."""
    if not (found := _TIMESTAMP.fullmatch(value.strip(BLANKS))):
        return None
    year, month, day = (int(part or 1) for part in found.groups()[:3])
    hour, minute, second = (int(part or 0) for part in found.groups()[3:6])
    try:
        local = datetime(year, month, day, hour, minute, second, int((found[7] or "").ljust(6, "0")[:6]))
        zone = parse_zone(found[8] or "UTC")
        return local.replace(tzinfo=zone).astimezone(timezone.utc) if has_zone else local
    except (ValueError, OverflowError, InvalidValue):
        return None
