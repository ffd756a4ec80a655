"""An average as a sum and a count, divided so that the result is the engine's own. The types are those of avg and sum."""

from __future__ import annotations

from sqlglot import exp

from airflow_refresh_provider.sql.parsing import parse_to_rewrite
from airflow_refresh_provider.sql.trees import parse_type


def summand_of(value: exp.Expr, average: str, total: str, dialect: str) -> exp.Expr | None:
    """What to add up. None if the average can't be had from a sum, as where a fixed scale would round first."""
    type_ = parse_type(average, dialect)
    if not (type_.is_type(exp.DType.DOUBLE) or (type_.is_type(exp.DType.DECIMAL) and not type_.expressions)):
        return None
    # Such a sum is in single precision, where the average isn't.
    return exp.cast(value.copy(), exp.DType.DOUBLE) if parse_type(total, dialect).is_type(exp.DType.FLOAT) else value


def average_of(sum_: exp.Expr, count: exp.Expr, average: str, total: str, dialect: str) -> exp.Expr:
    # Whole numbers divide as the engine's own average does: 0.6 / 3 is not quite 0.2, and 6 / 30 is.
    scale = _to_whole_numbers(parse_type(total, dialect))
    scaled = f" * {scale}" if scale > 1 else ""
    return parse_to_rewrite(f"(CAST({sum_.sql()}{scaled} AS {average}) / NULLIF({count.sql()}{scaled}, 0))", dialect)


def _to_whole_numbers(total: exp.DataType) -> int:
    """The factor that makes a decimal whole. It is 1 for other types, and for scales at which it might overflow."""
    is_scaled = total.is_type(exp.DType.DECIMAL) and len(total.expressions) == 2
    digits = int(total.expressions[1].name) if is_scaled else 0
    return int(10**digits) if digits < 10 else 1
