"""Functions of numbers."""

from __future__ import annotations

import decimal
import math
from decimal import Decimal
from functools import partial
from typing import Any

from airflow_refresh_provider.sql.spark import types
from airflow_refresh_provider.sql.spark.casts import cast, is_negligible
from airflow_refresh_provider.sql.spark.functions.conditions import nullif
from airflow_refresh_provider.sql.spark.functions.registry import function, python, sql
from airflow_refresh_provider.sql.spark.operators import EXACTLY, as_numbers, calculate
from airflow_refresh_provider.sql.spark.types import BIGINT, BITS, DOUBLE, FLOAT, INT, Type, Unchecked
from airflow_refresh_provider.sql.spark.values import SqlValue, fill, in_python, shared

_NAN = "CAST('NaN' AS DOUBLE)"

sql("abs", "number -> same", "abs($0)")
sql("positive", "number -> same", "$0")
sql("negative", "number -> same", "-$0")
sql("negative", "interval -> same", "-$0")
sql("sign signum", "double -> double", "CASE WHEN isnan($0) THEN $0 ELSE sign($0) END")
sql("isnan", "double -> boolean", "coalesce(isnan($0), FALSE)")
sql("nanvl", "double, double -> double", "CASE WHEN isnan($0) THEN $1 ELSE $0 END")
sql("monotonically_increasing_id", "-> bigint", "row_number() OVER () - 1")
sql("pi", "-> double", "pi()")
sql("e", "-> double", "exp(1)")
sql("rand random", "-> double", "random()")
sql("randn", "-> double", "sqrt(-2 * ln(1 - random())) * cos(2 * pi() * random())")
sql("sqrt", "double -> double", f"CASE WHEN $0 < 0 THEN {_NAN} ELSE sqrt($0) END")
sql(
    "pow power",
    "double, double -> double",
    "CASE WHEN $0 = 0 AND $1 < 0 THEN CAST('inf' AS DOUBLE) ELSE pow($0, $1) END",
)
sql("hypot", "double, double -> double", "sqrt($0 * $0 + $1 * $1)")
sql("atan2", "double, double -> double", "atan2($0, $1)")
sql("log", "double, double -> double", "CASE WHEN $0 > 0 AND $1 > 0 THEN ln($1) / ln($0) END")
sql("ln log", "double -> double", "CASE WHEN $0 > 0 THEN ln($0) END")
sql("log10", "double -> double", "CASE WHEN $0 > 0 THEN log10($0) END")
sql("log2", "double -> double", "CASE WHEN $0 > 0 THEN ln($0) / ln(2) END")
sql("acosh", "double -> double", f"CASE WHEN $0 < 1 THEN {_NAN} ELSE acosh($0) END")
sql("cot", "double -> double", "CASE WHEN $0 = 0 THEN CAST('inf' AS DOUBLE) ELSE 1 / tan($0) END")
sql("csc", "double -> double", "CASE WHEN $0 = 0 THEN CAST('inf' AS DOUBLE) ELSE 1 / sin($0) END")
sql("sec", "double -> double", "1 / cos($0)")
sql("rint", "double -> double", "round_even($0, 0)")
sql("factorial", "int -> bigint", "CASE WHEN $0 BETWEEN 0 AND 20 THEN factorial($0) END")
for _name in ("cbrt", "exp", "sin", "cos", "tan", "atan", "sinh", "cosh", "tanh", "asinh", "degrees", "radians"):
    sql(_name, "double -> double", f"{_name}($0)")
for _name in ("acos", "asin", "atanh"):
    sql(_name, "double -> double", f"CASE WHEN abs($0) > 1 THEN {_NAN} ELSE {_name}($0) END")
sql(
    "width_bucket",
    "double, double, double, bigint -> bigint",
    """CASE WHEN $3 > 0 AND $1 <> $2 AND isfinite($1) AND isfinite($2) AND NOT isnan($0) THEN CASE
        WHEN ($0 - $1) / ($2 - $1) < 0 THEN 0 WHEN ($0 - $1) / ($2 - $1) >= 1 THEN $3 + 1
        ELSE trunc($3 * ($0 - $1) / ($2 - $1)) + 1 END END""",
)
python("expm1", "double -> double")(math.expm1)


@python("log1p", "double -> double")
def _log1p(value: float) -> float | None:
    return None if value <= -1 else math.log1p(value)


function("mod", "any, any")(partial(calculate, "%"))


@function("pmod", "any, any")
def _pmod(value: SqlValue, divisor: SqlValue) -> SqlValue:
    def build(value: SqlValue, divisor: SqlValue) -> SqlValue:
        rest = calculate("%", value, divisor)
        return fill(
            "CAST(CASE WHEN $0 < 0 THEN ($0 + $1) % $1 ELSE $0 END AS $2)", rest.type, rest, divisor, rest.type.sql
        )

    return shared(build, *as_numbers(value, divisor))


def _or_null(operator: str, left: SqlValue, right: SqlValue) -> SqlValue:
    def build(left: SqlValue, right: SqlValue) -> SqlValue:
        result = calculate(operator, left, right)
        return fill("TRY($0)", result.type, result)

    if operator in "/%":
        return calculate(operator, left, nullif(right) if not right.known else right)
    return shared(build, left, right, always=True)  # TRY takes no aggregate.


for _name, _operator in {"add": "+", "subtract": "-", "multiply": "*", "divide": "/", "mod": "%"}.items():
    function(f"try_{_name}", "any, any")(partial(_or_null, _operator))


def _rounded_type(given: Type, digits: int) -> Type:
    if given.kind != "decimal":
        return given
    whole = given.precision - given.scale + 1
    if digits < 0:
        return types.decimal(max(whole, 1 - digits), 0)
    return types.decimal(whole + min(given.scale, digits), min(given.scale, digits))


def _round_exactly(value: Any, *, digits: int, mode: str, result: Type) -> object:
    """Spark rounds the digits that it would print, not the binary value."""
    if isinstance(value, float) and not math.isfinite(value):
        return value
    rounded = Decimal(str(value)).quantize(Decimal(1).scaleb(-min(digits, 80)), mode, EXACTLY)
    if result.is_floating:
        return float(rounded) + 0.0
    return int(rounded) if result.is_integral else EXACTLY.quantize(rounded, Decimal(1).scaleb(-result.scale))


def _round(mode: str, value: SqlValue, digits: SqlValue) -> SqlValue:
    given, places = value.type, digits.constant
    result = _rounded_type(given, places)
    slowly = partial(in_python, _round_exactly, result, digits=places, mode=mode, result=result)
    if not given.is_floating and places >= given.scale:
        return cast(value, result)
    if mode != decimal.ROUND_HALF_UP or given == FLOAT or not 0 <= places <= 15:
        return slowly(value)
    if given != DOUBLE:
        return cast(value, result)
    quickly = f"CAST(CAST(CAST(CAST($0 AS VARCHAR) AS DECIMAL(18, {places})) AS VARCHAR) AS DOUBLE)"
    template = (
        f"CASE WHEN {is_negligible('$0', places)} THEN 0 WHEN abs($0) < 1e{17 - places} THEN {quickly} ELSE $1 END"
    )
    return shared(lambda it: fill(template, DOUBLE, it, slowly(it).sql), value)


def _to_whole(name: str, value: SqlValue) -> SqlValue:
    given = value.type
    result = BIGINT if given.kind != "decimal" else _rounded_type(given, 0) if given.scale else given
    return cast(value, result) if given.is_integral else fill(f"CAST({name}($0) AS {result.sql})", result, value)


def _to_places(mode: str, value: SqlValue, digits: SqlValue) -> SqlValue:
    floating = {FLOAT: types.decimal(14, 7), DOUBLE: types.decimal(30, 15)}
    return _round(mode, cast(value, floating.get(value.type) or types.as_decimal(value.type)), digits)


function("round", "number, int=0")(partial(_round, decimal.ROUND_HALF_UP))
function("bround", "number, int=0")(partial(_round, decimal.ROUND_HALF_EVEN))
function("ceil ceiling", "number")(partial(_to_whole, "ceil"))
function("floor", "number")(partial(_to_whole, "floor"))
function("ceil ceiling", "number, int")(partial(_to_places, decimal.ROUND_CEILING))
function("floor", "number, int")(partial(_to_places, decimal.ROUND_FLOOR))


def _bitwise(template: str, left: SqlValue, right: SqlValue) -> SqlValue:
    common = types.common_type([left.type, right.type])
    return fill(template, common, cast(left, common), cast(right, common))


function("&", "integral, integral")(partial(_bitwise, "($0 & $1)"))
function("|", "integral, integral")(partial(_bitwise, "($0 | $1)"))
function("^", "integral, integral")(partial(_bitwise, "xor($0, $1)"))
sql("~", "integral -> same", "-1 - $0")
sql("bit_count", "bigint -> int", "bit_count($0)")


def signed(value: int, bits: int) -> int:
    return (value + (1 << bits - 1)) % (1 << bits) - (1 << bits - 1)


def _shifted(value: int, by: int, *, way: str, bits: int) -> int:
    if way == "rightunsigned":
        value %= 1 << bits
    return signed(value << by % bits if way == "left" else value >> by % bits, bits)


def _shift(way: str, value: SqlValue, by: SqlValue) -> SqlValue:
    result = BIGINT if value.type == BIGINT else INT
    return in_python(_shifted, result, value, by, way=way, bits=BITS[result.kind])


for _way in ("left", "right", "rightunsigned"):
    function(f"shift{_way}", "integral, int")(partial(_shift, _way))


@function("bit_get getbit", "integral, int")
def _bit_get(value: SqlValue, place: SqlValue) -> SqlValue:
    if not 0 <= place.constant < BITS[value.type.kind]:
        raise Unchecked("with a place outside its number")
    return fill("CAST(($0 >> $1) & 1 AS TINYINT)", types.TINYINT, value, place)


@python("bin", "bigint -> string")
def _bin(value: int) -> str:
    return f"{value % 2**64:b}"


@python("conv", "string, int, int -> string")
def _conv(written: str, base: int, new_base: int) -> str | None:
    alphabet, written = "0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZ", written.strip(" ").upper()
    if not written or not 2 <= base <= 36 or not 2 <= abs(new_base) <= 36:
        return None
    is_negative, rest = written.startswith("-"), written.removeprefix("-")
    value = int(rest[: len(rest) - len(rest.lstrip(alphabet[:base]))] or "0", base)
    if value >= 2**64:
        raise ValueError(f"conv('{written}') doesn't fit 64 bits. Convert a shorter part of it.")
    if is_negative and new_base > 0:
        value, is_negative = (2**64 - 1 if value >= 2**63 else -value % 2**64), False
    if new_base < 0 and value >= 2**63:
        value, is_negative = 2**64 - value, True
    digits = ""
    while value:
        value, digit = divmod(value, abs(new_base))
        digits = alphabet[digit] + digits
    return "-" * is_negative + (digits or "0")
