"""Aggregates and window functions."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from airflow_refresh_provider.sql.spark import types
from airflow_refresh_provider.sql.spark.casts import cast
from airflow_refresh_provider.sql.spark.functions import arrays
from airflow_refresh_provider.sql.spark.functions.conditions import nullif
from airflow_refresh_provider.sql.spark.functions.registry import AGGREGATES, Aggregate, function, result_type
from airflow_refresh_provider.sql.spark.operators import quotient
from airflow_refresh_provider.sql.spark.types import BIGINT, DOUBLE, INT, STRING, Invalid, decimal
from airflow_refresh_provider.sql.spark.values import SqlValue, fill, joined, sort_key, struct_of, truth

aggregate = partial(function, among=AGGREGATES)


def _plain(names: str, signature: str, name: str = "", template: str = "$0") -> None:
    """Define a form by one of DuckDB's aggregates, which by default has the first of the names."""
    parameters, _, result = signature.partition("-> ")

    def build(over: Aggregate, *arguments: SqlValue) -> SqlValue:
        type_ = result_type(result, arguments)
        value = fill(template, type_, over(name or names.split()[0], type_, *arguments))
        return value if result == "same" else fill(f"CAST($0 AS {type_.sql})", type_, value)

    aggregate(names, parameters.strip())(build)


_NOT_NAN = "nullif($0, CAST('NaN' AS DOUBLE))"
for _name in ("bit_and", "bit_or", "bit_xor"):
    _plain(_name, "integral -> same")
for _name in ("stddev_samp stddev std", "stddev_pop", "var_samp variance", "var_pop"):
    _plain(_name, "double -> double")
for _name in (
    "covar_pop",
    "covar_samp",
    "regr_avgx",
    "regr_avgy",
    "regr_sxx",
    "regr_sxy",
    "regr_syy",
    "regr_intercept",
):
    _plain(_name, "double, double -> double")
for _name in ("row_number", "rank", "dense_rank"):
    _plain(_name, "-> int")
for _name in ("percent_rank", "cume_dist"):
    _plain(_name, "-> double")
_plain("ntile", "int -> int")
_plain("bool_and every", "boolean -> boolean")
_plain("bool_or any some", "boolean -> boolean")
_plain("regr_count", "double, double -> bigint")
_plain("regr_slope", "double, double -> double", template=_NOT_NAN)
_plain("corr", "double, double -> double", template=_NOT_NAN)
_plain("regr_r2", "double, double -> double")
_plain("kurtosis", "double -> double", "kurtosis_pop")
_plain("grouping", "any -> tinyint")
_plain("grouping_id", "any, any... -> bigint")
_plain("median", "double -> double")


def _extreme(name: str, over: Aggregate, value: SqlValue, by: SqlValue | None = None) -> SqlValue:
    if by is None and not value.type.is_nested:
        return over(name, value.type, value)
    return over(f"arg_{name}_null", value.type, value, sort_key(by or value))


for _name in ("min", "max"):
    aggregate(_name, "any")(partial(_extreme, _name))
    aggregate(f"{_name}_by", "any, any")(partial(_extreme, _name))


@aggregate("count", "any, any...")
def _count(over: Aggregate, *values: SqlValue) -> SqlValue:
    if len(values) == 1:
        return over("count", BIGINT, SqlValue("*", INT) if values[0].known == 1 and not over.is_distinct else values[0])
    row = struct_of([(f"c{n}", value) for n, value in enumerate(values)])
    return over(
        "count",
        BIGINT,
        SqlValue(f"CASE WHEN {joined(values, ' IS NOT NULL AND ')} IS NOT NULL THEN {row.sql} END", INT),
    )


@aggregate("count_if", "boolean")
def _count_if(over: Aggregate, test: SqlValue) -> SqlValue:
    return over("count", BIGINT, fill("CASE WHEN $0 THEN 1 END", INT, test))


def _sum(cast_word: str, over: Aggregate, value: SqlValue) -> SqlValue:
    given = value.type
    if given.is_floating:
        return over("sum", DOUBLE, cast(value, DOUBLE))
    result = BIGINT if given.is_integral else decimal(given.precision + 10, given.scale)
    return fill(f"{cast_word}($0 AS {result.sql})", result, over("sum", result, value))


aggregate("sum", "number")(partial(_sum, "CAST"))
aggregate("try_sum", "number")(partial(_sum, "TRY_CAST"))


@aggregate("avg mean try_avg", "number")
def _avg(over: Aggregate, value: SqlValue) -> SqlValue:
    if value.type.kind != "decimal":
        return over("avg", DOUBLE, cast(value, DOUBLE) if value.type.is_floating else value)
    count = cast(nullif(over("count", BIGINT, value)), decimal(20, 0))
    return quotient(_sum("CAST", over, value), count, decimal(value.type.precision + 4, value.type.scale + 4))


@aggregate("skewness", "double")
def _skewness(over: Aggregate, value: SqlValue) -> SqlValue:
    """DuckDB's is corrected for a sample's size, and Spark's isn't."""
    count, spread, skew = (over(name, DOUBLE, value) for name in ("count", "var_pop", "skewness"))
    return fill(
        "CASE WHEN $1 > 0 THEN coalesce($2 * ($0 - 2) / sqrt($0 * ($0 - 1)), 0) END", DOUBLE, count, spread, skew
    )


def _pick(name: str, over: Aggregate, value: SqlValue, skips_nulls: SqlValue) -> SqlValue:
    skips = skips_nulls.constant or over.ignores_nulls
    if over.window:
        return over(f"{name}_value", value.type, value, inside=" IGNORE NULLS" * skips)
    return over(name, value.type, value, only=f"{value.sql} IS NOT NULL" * skips)


aggregate("first first_value any_value", "any, boolean=False")(partial(_pick, "first"))
aggregate("last last_value", "any, boolean=False")(partial(_pick, "last"))


def _neighbour(name: str, over: Aggregate, value: SqlValue, offset: SqlValue, default: SqlValue) -> SqlValue:
    return over(name, value.type, value, offset, cast(default, value.type), inside=" IGNORE NULLS" * over.ignores_nulls)


aggregate("lag", "any, int=1, any=None")(partial(_neighbour, "lag"))
aggregate("lead", "any, int=1, any=None")(partial(_neighbour, "lead"))


@aggregate("nth_value", "any, int")
def _nth_value(over: Aggregate, value: SqlValue, place: SqlValue) -> SqlValue:
    return over("nth_value", value.type, value, place, inside=" IGNORE NULLS" * over.ignores_nulls)


@aggregate("collect_list array_agg", "any")
def _collect_list(over: Aggregate, value: SqlValue) -> SqlValue:
    items = over("list", types.array(value.type), value, only=f"{value.sql} IS NOT NULL")
    return fill("coalesce($0, [])", items.type, items)


aggregate("collect_set", "any")(lambda over, value: _collect_list(replace(over, is_distinct=True), value))


@aggregate("listagg string_agg", "string, string=''")
def _listagg(over: Aggregate, value: SqlValue, separator: SqlValue) -> SqlValue:
    return over("string_agg", STRING, value, separator, inside=f" ORDER BY {over.order}" * bool(over.order))


def _fractions(name: str, over: Aggregate, value: SqlValue, fractions: SqlValue) -> SqlValue:
    known = fractions.constant
    listed = known if isinstance(known, list) else [known]
    if not all(0 <= float(fraction) <= 1 for fraction in listed):
        raise Invalid("A percentile is asked for as a fraction from 0 to 1.")
    results = [over(name, value.type, value, SqlValue(f"CAST({float(it)!r} AS DOUBLE)", DOUBLE)) for it in listed]
    return (
        fill("CASE WHEN $1 IS NOT NULL THEN $0 END", (it := arrays.array_of(*results)).type, it, results[0])
        if listed is known
        else results[0]
    )


aggregate("percentile", "double, any")(partial(_fractions, "quantile_cont"))


@aggregate("percentile_approx approx_percentile", "number, any, int=10000")
def _percentile_approx(over: Aggregate, value: SqlValue, fractions: SqlValue, _accuracy: SqlValue) -> SqlValue:
    """The exact value, which Spark's is within its accuracy of."""
    return _fractions("quantile_disc", over, value, fractions)


def _ordered_key(over: Aggregate) -> tuple[SqlValue, bool]:
    if len(over.keys) != 1:
        raise Invalid("This aggregate needs WITHIN GROUP (ORDER BY one value).")
    return over.keys[0]


def _percentile_within(name: str, over: Aggregate, fraction: SqlValue) -> SqlValue:
    key, descends = _ordered_key(over)
    value = cast(key, DOUBLE)
    if descends:
        return fill("(0 - $0)", DOUBLE, _fractions(name, over, fill("(-$0)", DOUBLE, value), fraction))
    return _fractions(name, over, value, fraction)


aggregate("percentile_cont", "any")(partial(_percentile_within, "quantile_cont"))
aggregate("percentile_disc", "any")(partial(_percentile_within, "quantile_disc"))


@aggregate("mode", "any, boolean=False")
def _mode(over: Aggregate, value: SqlValue, _is_deterministic: SqlValue, *, descends: bool = False) -> SqlValue:
    """Of equally frequent values, the lowest."""
    counts = over("histogram", types.map_of(value.type, BIGINT), value)
    tied = "list_filter(map_keys($0), lambda _x: map_extract_value($0, _x) = list_max(map_values($0)))"
    return fill(f"list_{'max' if descends else 'min'}({tied})", value.type, counts)


@aggregate("mode", "")
def _mode_within(over: Aggregate) -> SqlValue:
    key, descends = _ordered_key(over)
    return _mode(over, key, truth(True), descends=descends)


@aggregate("approx_count_distinct", "any, double=None")
def _approx_count_distinct(over: Aggregate, value: SqlValue, _error: SqlValue) -> SqlValue:
    """The exact count, which Spark's is within its error of."""
    return _count(replace(over, is_distinct=True), value)
