"""Numbers as formatted text, and back."""

from __future__ import annotations

import re
from decimal import ROUND_HALF_EVEN, Decimal
from functools import partial
from typing import Any

from airflow_refresh_provider.sql.spark import types
from airflow_refresh_provider.sql.spark.casts import cast
from airflow_refresh_provider.sql.spark.functions.registry import function, python
from airflow_refresh_provider.sql.spark.operators import EXACTLY
from airflow_refresh_provider.sql.spark.types import STRING, Unchecked
from airflow_refresh_provider.sql.spark.values import SqlValue, in_python

_JAVA_NUMBER = re.compile(r"([#,]*)([0,]*)(?:\.(0*)(#*))?")
_SPECIFIER = re.compile(r"%(?:(\d+)\$)?([-+0,]*)(\d*)(?:\.(\d+))?(.?)")
_PICTURE = re.compile(r"(?P<before>S?)(?P<dollar>\$?)(?P<whole>[09][09,]*|)(?:\.(?P<places>[09]*))?(?P<after>S?)")


@python("format_number", "number, int -> string")
def _with_places(value: Any, places: int) -> str | None:
    return None if places < 0 else f"{Decimal(value).quantize(Decimal(1).scaleb(-places), ROUND_HALF_EVEN, EXACTLY):,f}"


def _with_pattern(value: Any, *, groups: bool, digits: int, places: int, most_places: int) -> str:
    whole, _, fraction = (_with_places(abs(value), most_places) or "").partition(".")
    whole = f"{int(whole.replace(',', '')):0{digits}{',' * groups}d}" if digits or whole != "0" else ""
    fraction = fraction.rstrip("0").ljust(places, "0")
    return "-" * bool(value < 0) + (f"{whole}.{fraction}" if fraction else whole or "0")


@function("format_number", "number, string")
def _format_number(value: SqlValue, pattern: SqlValue) -> SqlValue:
    found = _JAVA_NUMBER.fullmatch(pattern.constant)
    if not found or not re.fullmatch("[#0]+(,[#0]{3})*", whole := found[1] + found[2]) or whole.count("0") > 3:
        raise Unchecked(f"with the pattern '{pattern.known}'")
    places, optional = len(found[3] or ""), len(found[4] or "")
    digits = whole.count("0") or int(bool(optional) and not places)
    settings = {"groups": "," in whole, "digits": digits, "places": places, "most_places": places + optional}
    return in_python(_with_pattern, STRING, value, **settings)  # type: ignore[arg-type]


def _formatted(pattern: str | None, *values: Any) -> str | None:
    remaining = iter(values)

    def piece(found: re.Match[str]) -> str:
        index, flags, width, places, kind = found.groups()
        if kind in "%n":
            return "%" if kind == "%" else "\n"
        value = values[int(index) - 1] if index else next(remaining)
        if value is None or kind == "s":
            shown = ("null" if value is None else value)[: int(places) if places else None]
        else:
            if kind == "f":  # Java rounds the digits that it would print.
                value = EXACTLY.quantize(Decimal(str(value)), Decimal(1).scaleb(-int(places or 6)))
            zeros = f"0{width}" if "0" in flags else ""
            shown = format(value, f"{'+' * ('+' in flags)}{zeros}{',' * (',' in flags)}{kind}")
        return str(shown.ljust(int(width or 0)) if "-" in flags else shown.rjust(int(width or 0)))

    return pattern and _SPECIFIER.sub(piece, pattern)


@function("format_string printf", "string, any...")
def _format_string(pattern: SqlValue, *values: SqlValue) -> SqlValue:
    given, place = list(values), 0
    for index, _, _, _, kind in _SPECIFIER.findall(pattern.constant):
        if kind in ("%", "n"):
            continue
        chosen, place = (int(index) - 1, place) if index else (place, place + 1)
        type_ = values[chosen].type if chosen < len(values) else types.BINARY
        if kind == "s" and (type_ in (STRING, types.BOOLEAN, types.VOID) or type_.is_number):
            given[chosen] = cast(values[chosen], STRING)
        elif not ((kind == "d" and type_.is_integral) or (kind == "f" and type_.is_floating)):
            raise Unchecked(f"with %{kind} for its argument {chosen + 1}")
    return in_python(_formatted, STRING, pattern, *given, takes_null=True)


def _picture(written: str) -> re.Match[str]:
    found = _PICTURE.fullmatch(written.upper().replace("G", ",").replace("D", "."))
    if not found or not (found["whole"] or found["places"]):
        raise Unchecked(f"with the format '{written}'")
    return found


def _read_picture(value: str, *, picture: str, safe: bool) -> Decimal | None:
    wanted = _picture(picture)
    found = re.fullmatch(r"([+-]?)(\$?)([\d,]*)(?:(\.)(\d*))?([+-]?)", re.sub(r"\s", "", value), re.ASCII)
    if found and _follows(wanted, *(part or "" for part in found.groups())):
        return Decimal(
            f"{found[1] or found[6]}0{found[3].replace(',', '')}.{(found[5] or '').ljust(len(wanted['places'] or ''), '0')}"
        )
    if not safe:
        raise ValueError(f"'{value[:80]}' doesn't have the format '{picture}'. Use try_to_number to get NULL.")
    return None


def _follows(wanted: re.Match[str], before: str, dollar: str, whole: str, point: str, places: str, after: str) -> bool:
    if (before and not wanted["before"]) or (after and not wanted["after"]) or dollar != wanted["dollar"]:
        return False
    if (point and wanted["places"] is None) or len(places) > len(wanted["places"] or "") or not (whole or places):
        return False
    groups, sizes = whole.split(",")[::-1], wanted["whole"].split(",")[::-1]
    if len(groups) > len(sizes) or any(len(it) > len(size) for it, size in zip(groups, sizes, strict=False)):
        return False
    return all(
        len(it) == len(size) for it, size in zip([*groups, *[""] * len(sizes)], sizes, strict=False) if size[:1] == "0"
    )


def _to_number(safe: bool, value: SqlValue, picture: SqlValue) -> SqlValue:
    found = _picture(picture.constant)
    scale = len(found["places"] or "")
    result = types.decimal(len(found["whole"].replace(",", "")) + scale, scale)
    return in_python(_read_picture, result, value, picture=picture.known, safe=safe)


function("to_number", "string, string")(partial(_to_number, False))
function("try_to_number", "string, string")(partial(_to_number, True))
