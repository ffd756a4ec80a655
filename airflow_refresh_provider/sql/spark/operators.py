"""Arithmetic and comparison."""

from __future__ import annotations

from collections.abc import Callable
from decimal import ROUND_HALF_UP, Context, Decimal

from airflow_refresh_provider.sql.spark import types
from airflow_refresh_provider.sql.spark.casts import cast, unified, unscaled
from airflow_refresh_provider.sql.spark.types import (
    BIGINT,
    BOOLEAN,
    DATE,
    DOUBLE,
    INT,
    MOST_DIGITS,
    STRING,
    TIMESTAMP,
    VOID,
    Invalid,
    Type,
    as_decimal,
    decimal,
)
from airflow_refresh_provider.sql.spark.values import SqlValue, failure, fill, in_python, shared, sort_key

EXACTLY = Context(prec=400, rounding=ROUND_HALF_UP)
_LEAST_SCALE = 6
_BY_ZERO = failure("Division by zero. Use try_divide to get NULL.")


def compare(operator: str, left: SqlValue, right: SqlValue) -> SqlValue:
    operands = unified(_beside_decimals(left, right))
    if operator in ("<", "<=", ">", ">="):
        operands = list(map(sort_key, operands))
    return fill(f"($0 {operator} $1)", BOOLEAN, *operands)


def calculate(operator: str, left: SqlValue, right: SqlValue) -> SqlValue:
    """``operator`` is one of ``+ - * / % div``."""
    if any(value.type.is_time or value.type.kind == "interval" for value in (left, right)):
        return _with_times(operator, left, right)
    left, right = as_numbers(left, right)
    if operator in ("/", "%", "div") and not right.known:
        return shared(
            lambda left, right: _with_numbers(operator, left, _not_zero(right, unless_null=left)), left, right
        )
    return _with_numbers(operator, left, right)


def _with_numbers(operator: str, left: SqlValue, right: SqlValue) -> SqlValue:
    if operator == "div":
        return _whole_quotient(left, right)
    if left.type.kind == "decimal":
        return _with_decimals(operator, left, right)
    if operator == "/":
        left, right = cast(left, DOUBLE), cast(right, DOUBLE)
    return fill(f"($0 {operator} $1)", left.type, left, right)


def as_numbers(left: SqlValue, right: SqlValue) -> list[SqlValue]:
    """Return both operands in one numeric type, or as decimals of their own sizes."""
    operands = _beside_decimals(left, right)
    common = types.common_type(value.type for value in operands)
    if common in (VOID, STRING):
        common = DOUBLE
    if not common.is_number:
        raise Invalid(f"The query calculates with {left.type} and {right.type}. Cast them to numbers.")
    if common.kind == "decimal":
        return [cast(value, common if value.type == VOID else as_decimal(value.type)) for value in operands]
    return [cast(value, common) for value in operands]


def _beside_decimals(*operands: SqlValue) -> list[SqlValue]:
    """Beside a decimal, a whole constant counts with just the digits that it has."""
    if not any(value.type.kind == "decimal" for value in operands):
        return list(operands)
    return [
        SqlValue(cast(it, sized := decimal(len(str(abs(it.known))), 0)).sql, sized, Decimal(it.known))
        if it.type.is_integral and it.known is not None
        else it
        for it in operands
    ]


def _not_zero(divisor: SqlValue, unless_null: SqlValue) -> SqlValue:
    template = "CASE WHEN $0 <> 0 THEN $0 WHEN $0 = 0 AND $1 IS NOT NULL THEN $2 END"
    return fill(template, divisor.type, divisor, unless_null, _BY_ZERO.sql)


def _whole_quotient(left: SqlValue, right: SqlValue) -> SqlValue:
    if left.type.is_floating:
        raise Invalid("div takes whole numbers and decimals. Cast its operands, or use / and floor.")
    if left.type.kind == "decimal":
        left, right = map(unscaled, unified([left, right]))
    return fill("CAST(CAST($0 AS HUGEINT) // $1 AS BIGINT)", BIGINT, left, right)


def _fitted(precision: int, scale: int) -> Type:
    """Past 38 digits, Spark gives up decimal places, down to six."""
    if precision > MOST_DIGITS:
        scale = max(MOST_DIGITS - (precision - scale), min(scale, _LEAST_SCALE))
    return decimal(precision, scale)


def _with_decimals(operator: str, left: SqlValue, right: SqlValue) -> SqlValue:
    one, other = left.type, right.type
    wholes, scale = (one.precision - one.scale, other.precision - other.scale), max(one.scale, other.scale)
    if operator == "/":
        scale = max(_LEAST_SCALE, one.scale + other.precision + 1)
        return quotient(left, right, _fitted(wholes[0] + other.scale + scale, scale))
    if operator == "*":
        precision, scale = one.precision + other.precision + 1, one.scale + other.scale
    else:
        precision = scale + (min(wholes) if operator == "%" else max(wholes) + 1)
    result = _fitted(precision, scale)

    def quickly(left: SqlValue, right: SqlValue) -> SqlValue:
        # DuckDB keeps to 18 digits unless an operand has more.
        wide = cast(left, decimal(MOST_DIGITS, one.scale)) if precision > 18 else left
        return fill(f"CAST($0 {operator} $1 AS {result.sql})", result, wide, right)

    if result.scale == scale and (operator != "%" or max(wholes) + scale <= MOST_DIGITS):
        return quickly(left, right)
    if scale >= MOST_DIGITS:
        return in_python(_exactly, result, left, right, operator=operator, result=result)
    size = f"abs(CAST($0 AS DOUBLE)) {'*' if operator == '*' else '+'} abs(CAST($1 AS DOUBLE))"
    return _where_it_fits(f"{size} < 1e{MOST_DIGITS - 1 - scale}", quickly, operator, left, right, result)


def _where_it_fits(
    test: str,
    quickly: Callable[[SqlValue, SqlValue], SqlValue],
    operator: str,
    left: SqlValue,
    right: SqlValue,
    result: Type,
) -> SqlValue:
    """DuckDB's 38 digits do for most values, and Python has as many as the rest need."""

    def build(left: SqlValue, right: SqlValue) -> SqlValue:
        slowly = in_python(_exactly, result, left, right, operator=operator, result=result)
        return fill(f"CASE WHEN {test} THEN $2 ELSE $3 END", result, left, right, quickly(left, right).sql, slowly.sql)

    return shared(build, left, right)


def _exactly(left: Decimal, right: Decimal, *, operator: str, result: Type) -> Decimal:
    operations = {"+": EXACTLY.add, "-": EXACTLY.subtract, "*": EXACTLY.multiply, "/": EXACTLY.divide}
    exact = operations.get(operator, EXACTLY.remainder)(left, right)
    rounded = EXACTLY.quantize(exact, Decimal(1).scaleb(-result.scale))
    if rounded and rounded.adjusted() >= result.precision - result.scale:
        raise ValueError(f"{left} {operator} {right} doesn't fit {str(result).upper()}. Cast to DOUBLE first.")
    return rounded


def quotient(left: SqlValue, right: SqlValue, result: Type) -> SqlValue:
    """Divide two decimals, rounding half up. DuckDB would give a double, so their digits are divided as integers."""
    shift = result.scale - left.type.scale + right.type.scale
    if not 0 <= shift < MOST_DIGITS or result.scale == MOST_DIGITS:
        return in_python(_exactly, result, left, right, operator="/", result=result)

    def quickly(left: SqlValue, right: SqlValue) -> SqlValue:
        step = f"CAST('1e-{result.scale}' AS DECIMAL({result.scale + 1}, {result.scale}))"
        digits = f"(($0 * {10**shift} + sign($0) * (abs($1) // 2)) // $1)"
        return fill(
            f"CAST(CAST({digits} AS DECIMAL(38, 0)) * {step} AS {result.sql})", result, unscaled(left), unscaled(right)
        )

    if left.type.precision + shift <= MOST_DIGITS:
        return quickly(left, right)
    fits = f"abs(CAST($0 AS DOUBLE)) < 1e{MOST_DIGITS - 1 - shift - left.type.scale}"
    return _where_it_fits(fits, quickly, "/", left, right, result)


def _with_times(operator: str, left: SqlValue, right: SqlValue) -> SqlValue:
    if operator in "+-" and left.type == STRING and right.type.kind == "interval" and not right.type.counts_months:
        return cast(_with_times(operator, cast(left, TIMESTAMP), right), STRING)
    if operator in "+*" and (right.type.is_time or (right.type.kind == "interval" and not left.type.is_time)):
        left, right = (left, right) if left.type.kind == right.type.kind == "interval" else (right, left)
    one, other = left.type, right.type
    if operator in "+-" and one.kind == other.kind == "interval":
        return fill(f"($0 {operator} $1)", types.common_type([one, other]), left, right)
    if operator == "*" and one.kind == "interval" and other.is_integral:
        return fill("($0 * $1)", types.interval("month" if one.counts_months else "second"), left, right)
    if operator in ("*", "/") and one.kind == "interval" and not one.counts_months and other.is_number:
        micros = calculate(operator, fill("(epoch($0) * 1e6)", DOUBLE, left), right)
        return fill("to_microseconds(CAST(round($0) AS BIGINT))", types.interval("second"), micros)
    if operator in "+-" and one == DATE and (other == VOID or (other.is_integral and other != BIGINT)):
        return fill(f"($0 {operator} $1)", DATE, left, cast(right, INT))
    if operator in "+-" and one.is_time and other.kind == "interval":
        result = TIMESTAMP if one == DATE and other.unit not in ("year", "month", "day") else one
        return fill(f"CAST(CAST($0 AS TIMESTAMP) {operator} $1 AS {result.sql})", result, left, right)
    if operator == "-" and (one.is_time or one == STRING) and (other.is_time or other == STRING):
        left, right = unified([left, right])
        span = types.DAYS_BETWEEN if left.type == DATE else types.interval("second")
        return fill("(CAST($0 AS TIMESTAMP) - CAST($1 AS TIMESTAMP))", span, left, right)
    raise Invalid(f"There is no {one} {operator} {other}. Use an INTERVAL, or a function such as date_add.")
