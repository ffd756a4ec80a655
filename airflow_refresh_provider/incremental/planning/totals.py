"""Taking aggregates apart into the counts, sums and extremes that ``Partials`` keeps, and putting them together again.

Some need finer groups than the query's, which a second stage adds up: ``count(DISTINCT x)`` one for each ``x``, a sum
of decimals one for each scale, since a scale never shrinks, and a key one for each of its spellings. The last two serve
deletes, so a stream's totals do without them.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from sqlglot import exp

from airflow_refresh_provider.incremental.planning.inputs import Inputs, cast, column, select_from
from airflow_refresh_provider.incremental.rules.partials import ROWS, Part, Partials
from airflow_refresh_provider.sql.parsing import parse_to_rewrite, written_back
from airflow_refresh_provider.sql.trees import function_name, parse_type

Places = Mapping[str | int, exp.Expr]
_ARITHMETIC = (exp.Add, exp.Sub, exp.Mul, exp.Neg, exp.Paren, exp.Column, exp.Identifier, exp.Literal)
_MERGEABLE = (exp.Count, exp.Sum, exp.Avg, exp.Min, exp.Max)


def _bare(call: exp.Expr) -> exp.Expr:
    found: exp.Expr = call.this if isinstance(call, exp.Filter) else call
    return found


class Totals:
    """The parts that a query's aggregates need. The aggregates read the columns of the input named ``alias``."""

    def __init__(self, inputs: Inputs, alias: str, keys: Sequence[str]) -> None:
        self._inputs, self._alias, self._dialect = inputs, alias, inputs.bench.dialect
        self._types, self._keys, self._width = inputs.types[alias], list(keys), len(keys)
        self._finer: list[str] = []
        self._parts = {ROWS: Part("count", "COUNT(*)")}
        self._asked_for: set[str] = set()
        """The parts whose values the query uses, unlike a count that only tells whether a sum has values."""
        self._reads = set(keys)
        self._whole: dict[str | int, exp.Expr] = {}
        self._result_and_sum_types: dict[exp.Expr, tuple[str, str]] = {}
        self._values: list[Callable[[Places], exp.Expr]] = []
        self.is_enough = False
        """Whether the partials have one row for each group of the query, with all that it needs."""

    @staticmethod
    def can_merge(call: exp.Expr) -> bool:
        bare = _bare(call)
        return type(bare) in _MERGEABLE and not bare.expressions and not isinstance(bare.this, exp.Distinct | exp.Order)

    @staticmethod
    def is_distinct(call: exp.Expr) -> bool:
        """Whether an aggregate can be computed from the distinct values of its columns, taken in any order."""
        return isinstance(_bare(call).args.get("this"), exp.Distinct)

    def takes(self, calls: Sequence[exp.Expr]) -> bool:
        """Whether all of these aggregates can be computed from partials."""
        for call in calls:
            self._reads |= {it.name for it in call.find_all(exp.Column)}
        added = [it for it in map(_bare, filter(self.can_merge, calls)) if isinstance(it, exp.Sum | exp.Avg)]
        if probes := [probe for it in added for probe in (it.copy(), exp.Sum(this=it.this.copy()))]:
            types = [field.type for field in self._inputs.describe(select_from(self._alias, probes))]
            self._result_and_sum_types = dict(zip(added, zip(types[::2], types[1::2], strict=True), strict=True))
        values = [self._take(place, call) for place, call in enumerate(calls)]
        self._values = [value for value in values if value] if all(values) else []
        return all(values)

    def _take(self, place: int, call: exp.Expr) -> Callable[[Places], exp.Expr] | None:
        bare = _bare(call)
        is_grouping = isinstance(bare, exp.Func) and function_name(bare) in ("grouping", "grouping_id")
        if is_grouping or self.is_distinct(call):
            self._keys += sorted({it.name for it in call.find_all(exp.Column)} - set(self._keys))
            self._whole[place] = call
            return lambda places: places[place]
        if not self.can_merge(call):
            return None
        if isinstance(bare, exp.Count | exp.Min | exp.Max):
            name = self._part(call, type(bare), bare.this)
            self._asked_for.add(name)
            return lambda places: places[name]
        result, total = self._result_and_sum_types[bare]
        value = bare.this if isinstance(bare, exp.Sum) else _summand_of(bare.this, result, total, self._dialect)
        if value is None:
            return None
        count = self._count_of(call, bare.this)
        name = self._part(call, exp.Sum, value, count)
        total_type = parse_type(total, self._dialect)
        if total_type.is_type(exp.DType.DECIMAL) and not total_type.expressions and not self._has_one_scale(value):
            scale = f"scale(CAST({written_back(value, self._dialect)} AS {total}))"
            is_counted = written_back(call.expression.this, self._dialect) if isinstance(call, exp.Filter) else None
            self._finer.append(f"CASE WHEN {is_counted} THEN {scale} END" if is_counted else scale)
        if isinstance(bare, exp.Sum):
            return lambda places: places[name]
        self._asked_for.add(count)
        return lambda places: _average_of(places[name].copy(), places[count].copy(), result, total, self._dialect)

    def _has_one_scale(self, value: exp.Expr) -> bool:
        types = [parse_type(self._types[it.name], self._dialect) for it in value.find_all(exp.Column)]
        has_fixed_types = all(it.expressions or it.is_type(*exp.DataType.INTEGER_TYPES) for it in types)
        return has_fixed_types and all(isinstance(node, _ARITHMETIC) for node in value.walk())

    def _count_of(self, call: exp.Expr, value: exp.Expr) -> str:
        """Arithmetic is NULL only where a column is, and needn't be done twice to find that out."""
        columns = sorted({it.sql() for it in value.find_all(exp.Column)})
        if len(columns) > 1 and all(isinstance(node, _ARITHMETIC) for node in value.walk()):
            value = exp.Var(this=f"CASE WHEN {' AND '.join(f'{it} IS NOT NULL' for it in columns)} THEN 1 END")
        return self._part(call, exp.Count, value)

    def _part(self, call: exp.Expr, function: type[exp.AggFunc], value: exp.Expr | None, count: str = ROWS) -> str:
        """Return the column for ``function(value)``, under the same FILTER as ``call``."""
        node: exp.Expr = function(this=value.copy() if value else exp.Star())
        if isinstance(call, exp.Filter):
            node = exp.Filter(this=node, expression=call.expression.copy())
        part = Part(function.key, written_back(node, self._dialect), count)
        name = next((name for name, known in self._parts.items() if known == part), f"p{len(self._parts)}")
        self._parts[name] = part
        return name

    def stage(self) -> Partials:
        bench, is_durable = self._inputs.bench, self._inputs.only_gains_rows(self._alias)
        # A later stage computes with the columns that a DISTINCT aggregate reads, so their spellings always count.
        spelled = self._keys[self._width :] if is_durable else self._keys
        spellings = (bench.idioms.spelling(f"{self._alias}.{key}", self._types[key]) for key in spelled)
        finer = dict.fromkeys([*([] if is_durable else self._finer), *filter(None, spellings)])
        groups = {key: f"{self._alias}.{key}" for key in self._keys} | {f"f{n}": sql for n, sql in enumerate(finer)}
        self.is_enough = len(groups) == self._width and not self._whole
        inputs = {self._alias: self._inputs.stages[self._alias]}
        parts = {
            name: part._replace(is_flag=is_durable and part.function == "count" and name not in self._asked_for)
            for name, part in self._parts.items()
        }
        stage = Partials(bench, inputs, self._keys, groups, parts, self._reads)
        stage.is_durable = is_durable
        return stage

    def rolled_up(self) -> dict[str | int, exp.Expr]:
        """The aggregates over the partials, once those are the input, that give the query's groups."""
        outputs: dict[str | int, exp.Expr] = {}
        for name, part in self._parts.items():
            function = {"min": exp.Min, "max": exp.Max}.get(part.function, exp.Sum)
            value: exp.Expr = function(this=column(self._alias, name))
            if part.function == "count":
                value = exp.Coalesce(this=value, expressions=[exp.Literal.number(0)])
            outputs[name] = cast(value, self._inputs.types[self._alias][name])
        return {**outputs, **self._whole}

    def values(self, places: Places) -> list[exp.Expr]:
        """Each aggregate, from the columns that hold what ``rolled_up`` names. Empty unless it ``takes`` them."""
        return [value(places) for value in self._values]


def _summand_of(value: exp.Expr, average: str, total: str, dialect: str) -> exp.Expr | None:
    """Return what to add up for an average, given the types of its avg and its sum.

    None if the average can't be had from a sum, as where a fixed scale would round first.
    """
    type_ = parse_type(average, dialect)
    if not (type_.is_type(exp.DType.DOUBLE) or (type_.is_type(exp.DType.DECIMAL) and not type_.expressions)):
        return None
    # Such a sum is in single precision, where the average isn't.
    return exp.cast(value.copy(), exp.DType.DOUBLE) if parse_type(total, dialect).is_type(exp.DType.FLOAT) else value


def _average_of(sum_: exp.Expr, count: exp.Expr, average: str, total: str, dialect: str) -> exp.Expr:
    """Return an average from its sum and its count, divided so that the result is the engine's own."""
    # Whole numbers divide as the engine's own average does: 0.6 / 3 is not quite 0.2, and 6 / 30 is.
    scale = _to_whole_numbers(parse_type(total, dialect))
    scaled = f" * {scale}" if scale > 1 else ""
    return parse_to_rewrite(f"(CAST({sum_.sql()}{scaled} AS {average}) / NULLIF({count.sql()}{scaled}, 0))", dialect)


def _to_whole_numbers(total: exp.DataType) -> int:
    """Return the factor that makes a decimal whole. It is 1 for other types, and for scales at which it might overflow."""
    is_scaled = total.is_type(exp.DType.DECIMAL) and len(total.expressions) == 2
    digits = int(total.expressions[1].name) if is_scaled else 0
    return int(10**digits) if digits < 10 else 1
