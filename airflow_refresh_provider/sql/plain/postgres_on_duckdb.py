"""What PostgreSQL's SQL may use in DuckDB beyond the plain core. Each form is tested against PostgreSQL itself.

The meanings are those of a session in UTC. A form that differs in DuckDB is written anew from a template.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from string import ascii_lowercase, ascii_uppercase
from typing import TYPE_CHECKING

from sqlglot import exp

from airflow_refresh_provider.sql.plain.dialects import BYTE_COLLATIONS
from airflow_refresh_provider.sql.plain.kinds import (
    BOOLEAN,
    DATE,
    DOUBLE,
    EXACT,
    NULL,
    NUMBERS,
    OTHER,
    TEXT,
    TIMESTAMP,
    WHOLE,
    ZONED,
    Kind,
    Place,
    common,
    kind_of,
)
from airflow_refresh_provider.sql.plain.postgres_times import TIMES, PostgresTimes
from airflow_refresh_provider.sql.plain.templates import rewrite
from airflow_refresh_provider.sql.spark.syntax import only_has
from airflow_refresh_provider.sql.spark.types import Unchecked

if TYPE_CHECKING:
    from airflow_refresh_provider.sql.plain.expressions import PlainExpressions

_SPELT_ALIKE = [kind.family for kind in (TEXT, WHOLE, DATE)]
_CALLS: dict[type[exp.Expr], tuple[dict[str, Kind], Kind]] = {
    exp.MD5: ({"this": TEXT}, TEXT),
    exp.Left: ({"this": TEXT, "expression": WHOLE}, TEXT),
    exp.Right: ({"this": TEXT, "expression": WHOLE}, TEXT),
    exp.Replace: ({"this": TEXT, "expression": TEXT, "replacement": TEXT}, TEXT),
    exp.StrPosition: ({"this": TEXT, "substr": TEXT}, WHOLE),
    exp.StartsWith: ({"this": TEXT, "expression": TEXT}, BOOLEAN),
    exp.LogicalAnd: ({"this": BOOLEAN}, BOOLEAN),
    exp.LogicalOr: ({"this": BOOLEAN}, BOOLEAN),
    exp.Stddev: ({"this": DOUBLE}, DOUBLE),
    exp.StddevSamp: ({"this": DOUBLE}, DOUBLE),
    exp.Sqrt: ({"this": DOUBLE}, DOUBLE),
    exp.Ln: ({"this": DOUBLE}, DOUBLE),
    exp.Ntile: ({"this": WHOLE}, WHOLE),
}
"""The calls that mean the same in both, with the kinds of their arguments and of their results."""
_ASCII_UPPER = f"translate({{0}}, '{ascii_lowercase}', '{ascii_uppercase}')"
_ASCII_LOWER = f"translate({{0}}, '{ascii_uppercase}', '{ascii_lowercase}')"
_PLAIN_FORMAT = re.compile(r"(%[YmdHM]|%S(?!%S)|[-/:. ])+")  # SSSS is the seconds since midnight.
_PLAIN_PATTERN = re.compile(r"(?!.*(\[[:.=]|\(\?))(\\[d.+()$-]|[^\\])*")
_ONE_CLASS = re.compile(r"(\[\^?[-\w .,+]+]|\\[dD]|[\w ,-])\+?")
"""Patterns whose first match is also their longest. PostgreSQL takes the longest."""
_FROM_DOUBLE = "CAST(printf('%%.15g', {0}) AS %s)"
"""PostgreSQL keeps 15 digits of a double that becomes a NUMERIC."""
_SUBSTRINGS = {
    1: "substr({0}, CASE WHEN {1} < 1 THEN 1 ELSE {1} END)",
    2: "CASE WHEN {2} < 0 THEN error('A substring has a negative length.') "
    "WHEN {1} < 1 AND {2} >= 0 THEN left({0}, greatest({1} + {2} - 1, 0)) ELSE substr({0}, {1}, {2}) END",
}
"""By the number of their bounds. DuckDB counts a negative start from the end."""
_EXACT_DIGITS = 16
"""PostgreSQL gives a quotient at least this many significant digits."""
_IN_ARRAY = (
    "CASE WHEN list_contains({1}, {0}) THEN TRUE "
    "WHEN len({1}) = 0 OR ({0} IS NOT NULL AND list_count({1}) = len({1})) THEN FALSE END"
)
_WORDS_IN_BRACES = re.compile(r"(?i)(?!.*\bnull\b)\{([-\w.]+(?:, *[-\w.]+)*)}")
_TIME_FORM = r"\d{4}-\d\d-\d\d([ T]([01]\d|2[0-3]):\d\d(:[0-5]\d(\.\d{1,6})?)?)?"
_TEXT_FORMS = {
    WHOLE.family: r"[+-]?\d+",
    "decimal": r"[+-]?(\d+\.?\d*|\.\d+)",
    DOUBLE.family: r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d\d?)?",
    DATE.family: _TIME_FORM,
    TIMESTAMP.family: _TIME_FORM,
    ZONED.family: rf"{_TIME_FORM}(Z|[+-]\d\d(:\d\d)?)?",
}
"""The texts that both read alike. DuckDB would also take 1.5 for a whole number."""


def _is_in_c(value: exp.Expr) -> bool:
    """Whether a COLLATE "C" reaches a value from within. One in a condition doesn't."""
    parts = value.walk(prune=lambda it: isinstance(it, exp.Collate | exp.Predicate | exp.Ordered))
    return any(isinstance(it, exp.Collate) and it.expression.name == "C" for it in parts)


class PostgresOnDuckDB:
    """Each rule gives a node's kind, or None to leave the node to the plain core."""

    def __init__(self, core: PlainExpressions) -> None:
        self._kind, self._need, self._need_order = core.kind, core.need, core.need_order
        self._need_equality, self._compared = core.need_equality, core.compared
        self._aliases_in_c: set[str] = set()
        self.rules: tuple[Callable[[exp.Expr, Place], Kind | None], ...] = (
            *(
                self._member,
                self._call,
                self._case,
                self._text,
                self._search,
                self._aggregate,
                self._number,
                self._cast,
            ),
            *PostgresTimes(core).rules,
        )

    def _member(self, node: exp.Expr, place: Place) -> Kind | None:
        """``= ANY`` is IN, and ``<> ALL`` is NOT IN."""
        if not isinstance(node, exp.EQ | exp.NEQ):
            return None
        right, word = node.expression, "any" if isinstance(node, exp.EQ) else "all"
        if isinstance(right, exp.Anonymous) and right.name.lower() == word and len(right.expressions) == 1:
            members = right.expressions[0].unnest()
        elif right.key == word:
            members = right.this.unnest()
        else:
            return None
        kind = self._kind(node.this, place)
        if isinstance(members, exp.Query):
            test = exp.In(this=node.this, query=members.subquery())
        elif listed := _listed(members, kind):
            test = exp.In(this=node.this, expressions=listed)
        elif element := self._kind(members, place).element:
            self._need_equality(common([kind, element], node), word.upper())
            return rewrite(node, BOOLEAN, f"({'NOT ' * (word == 'all')}{_IN_ARRAY})", node.this, members)
        else:
            return None
        return self._kind(node.replace(exp.Paren(this=exp.Not(this=test) if word == "all" else test)), place)

    def _call(self, node: exp.Expr, place: Place) -> Kind | None:
        if isinstance(node, exp.Is) and isinstance(node.expression, exp.Boolean):
            self._need(node.this, [BOOLEAN.family], place)
            return BOOLEAN
        if isinstance(node, exp.Greatest | exp.Least):
            self._need_order(kind := common([self._kind(it, place) for it in node.iter_expressions()], node), node.key)
            return kind
        if isinstance(node, exp.PercentRank | exp.CumeDist) and not node.expressions:
            return DOUBLE
        if isinstance(node, exp.Coalesce) and self._kind(node.this, place).family in TIMES:
            return self._compared(node, list(node.iter_expressions()), place)  # A string is read as such a time.
        parameters, result = _CALLS.get(type(node), ({}, NULL))
        if not parameters or {it.arg_key for it in node.iter_expressions()} != parameters.keys():
            return None
        for name, kind in parameters.items():
            self._need(node.args[name], [kind.family], place)
        return result

    def _case(self, node: exp.Expr, place: Place) -> Kind | None:
        """Under COLLATE "C", only ASCII's letters have a case."""
        if isinstance(node, exp.Collate) and node.expression.name in BYTE_COLLATIONS:
            if (alias := node.find_ancestor(exp.Alias)) and _is_in_c(alias.this):
                self._aliases_in_c.add(alias.alias.lower())
            self._need(node.this, [TEXT.family], place)
            return rewrite(node, TEXT, "({0})", node.this)
        if not isinstance(node, exp.Upper | exp.Lower | exp.ILike):
            return None
        is_in_c = any(map(_is_in_c, node.iter_expressions()))
        names = {it.name.lower() for it in node.find_all(exp.Column)}
        if names & self._aliases_in_c and not node.find(exp.Collate):
            raise Unchecked(f'{node.key}() of a column that got COLLATE "C" elsewhere, without a COLLATE of its own')
        if isinstance(node, exp.ILike) and (not node.expression.is_string or "\\" in node.expression.name):
            return None
        self._need(node.this, [TEXT.family], place)
        if isinstance(node, exp.ILike):
            like = f"({_ASCII_LOWER} {'NOT ' * bool(node.args.get('negate'))}LIKE {_ASCII_LOWER.format('{1}')})"
            return rewrite(node, BOOLEAN, like, node.this, node.expression) if is_in_c else BOOLEAN
        if isinstance(node, exp.Lower):
            return rewrite(node, TEXT, _ASCII_LOWER, node.this) if is_in_c else TEXT
        # DuckDB has a capital for ß, and PostgreSQL none.
        return rewrite(node, TEXT, _ASCII_UPPER if is_in_c else "replace(upper({0}), 'ẞ', 'ß')", node.this)

    def _text(self, node: exp.Expr, place: Place) -> Kind | None:
        if isinstance(node, exp.Trim):  # DuckDB's default takes off all of Unicode's spaces.
            only_has(node, "this", "expression", "position")
            self._need_all(node, [TEXT.family], place)
            name = {"LEADING": "ltrim", "TRAILING": "rtrim"}.get(node.text("position").upper(), "trim")
            return rewrite(node, TEXT, name + "({0}, {1})", node.this, node.expression or exp.Literal.string(" "))
        if isinstance(node, exp.Substring) and node.args.get("start") and not node.args["start"].is_int:
            self._need(node.this, [TEXT.family], place)
            parts = [part for part in ("start", "length") if node.args.get(part)]
            for part in parts:
                self._need(node.args[part], [WHOLE.family], place)
            return rewrite(node, TEXT, _SUBSTRINGS[len(parts)], node.this, *(node.args[part] for part in parts))
        if isinstance(node, exp.SplitPart):
            separator, index = node.args["delimiter"], node.args["part_index"]
            if not (separator.is_string and separator.name and index.is_int and int(index.to_py()) > 0):
                return None
            self._need(node.this, [TEXT.family], place)
            template = "CASE WHEN {0} IS NOT NULL THEN split_part({0}, {1}, {2}) END"
            return rewrite(node, TEXT, template, node.this, separator, index)
        if isinstance(node, exp.Pad) and (filler := node.args.get("fill_pattern")) and filler.is_string and filler.name:
            self._need(node.this, [TEXT.family], place)
            return TEXT if node.expression.name.isdigit() else None
        if isinstance(node, exp.RegexpReplace):
            self._need_all(node, [TEXT.family], place)
            text, pattern, replacement, *flags = node.iter_expressions()
            is_plain = all(it.is_string for it in (pattern, replacement, *flags)) and "\\" not in replacement.name
            if not (is_plain and _ONE_CLASS.fullmatch(pattern.name) and [it.name for it in flags] in ([], ["g"])):
                return None
            template = "regexp_replace({0}, {1}, {2}, 'g')" if flags else "regexp_replace({0}, {1}, {2})"
            return rewrite(node, TEXT, template, text, pattern, replacement)
        if isinstance(node, exp.Concat | exp.ConcatWs | exp.DPipe):
            self._need_all(node, _SPELT_ALIKE, place)
            return TEXT
        if isinstance(node, exp.TimeToStr) and (form := node.args["format"]).is_string:
            self._need(node.this, TIMES, place)
            return TEXT if _PLAIN_FORMAT.fullmatch(form.name) else None
        return None

    def _search(self, node: exp.Expr, place: Place) -> Kind | None:
        if not isinstance(node, exp.RegexpLike) or not (pattern := node.expression).is_string:
            return None
        self._need(node.this, [TEXT.family], place)
        if not _PLAIN_PATTERN.fullmatch(pattern.name) or node.args.get("flag"):
            return None
        return rewrite(node, BOOLEAN, "regexp_matches({0}, {1}, 's')", node.this, pattern)

    def _aggregate(self, node: exp.Expr, place: Place) -> Kind | None:
        if isinstance(node, exp.GroupConcat | exp.ArrayAgg):
            is_ordered = isinstance(node.this, exp.Order)
            for key in node.this.expressions if is_ordered else ():
                self._need_order(self._kind(key.this, place), "ORDER BY")
            given = node.this.this if is_ordered else node.this
            values = given.expressions if isinstance(given, exp.Distinct) else [given]
            if isinstance(node, exp.ArrayAgg):
                self._need_equality(element := self._kind(values[0], place), "array_agg()")
                return OTHER._replace(element=element)
            self._need(values[0], [TEXT.family], place)
            return TEXT if node.args["separator"].is_string else None
        if isinstance(node, exp.WithinGroup) and isinstance(node.this, exp.PercentileCont) and node.this.this.is_number:
            key = node.expression.expressions[0]
            self._need(key.this, NUMBERS, place)
            template = "quantile_cont(CAST({0} AS DOUBLE), {1})"
            return None if key.args.get("desc") else rewrite(node, DOUBLE, template, key.this, node.this.this)
        if isinstance(node, exp.Filter):
            self._need(node.expression.this, [BOOLEAN.family], place)
        elif not isinstance(node, exp.FirstValue | exp.LastValue):
            return None
        return self._kind(node.this, place)

    def _number(self, node: exp.Expr, place: Place) -> Kind | None:
        if isinstance(node, exp.Floor | exp.Ceil):
            only_has(node, "this")
            return self._need(node.this, ["decimal", DOUBLE.family], place)._replace(scale=0)
        if (
            isinstance(node, exp.Round)
            and (digits := node.args.get("decimals") or exp.Literal.number(0)).name.isdigit()
        ):
            return self._rounded(node, node.this.unnest(), exp.DataType.build(f"DECIMAL(38, {digits.name})"), place)
        if isinstance(node, exp.Div) and (power := re.fullmatch(r"1(0+)(\.0+)?", node.expression.sql())):
            return self._shifted(node, len(power[1]), place, is_numeric=bool(power[2]))
        return None

    def _shifted(self, node: exp.Div, places: int, place: Place, *, is_numeric: bool) -> Kind | None:
        """Divide by a power of ten, as cents are, which is exact as far as PostgreSQL keeps the digits."""
        is_numeric = is_numeric or _is_cast_to_any_numeric(node.this.unnest())
        given = self._kind(node.this, place)
        if given.family not in EXACT or not (is_numeric or given.scale) or given.scale >= _EXACT_DIGITS:
            return None
        error = "error({0} || ' has too many digits to divide exactly. Put round() around the quotient.')"
        product = f"CAST({{0}} AS DECIMAL(36, {given.scale})) * {10**-places:.{places}f}"
        template = f"CASE WHEN abs({{0}}) >= {10 ** (_EXACT_DIGITS - given.scale)} THEN {error} ELSE {product} END"
        return rewrite(node, Kind("decimal", given.scale + places), template, node.this)

    def _rounded(self, node: exp.Expr, value: exp.Expr, to: exp.Expr, place: Place) -> Kind | None:
        """Round a NUMERIC that has no fixed scale: an average, a quotient, or a cast of a double."""
        wanted, shift, type_ = kind_of(to, "duckdb"), 0, to.sql("duckdb")
        if _is_cast_to_any_numeric(cast := value):
            if rounded := self._rounded(node, cast.this.unnest(), to, place):
                return rounded
            is_double = self._kind(cast.this, place) == DOUBLE
            return rewrite(node, wanted, _FROM_DOUBLE % type_, cast.this) if is_double else None
        if isinstance(value, exp.Mul) and re.fullmatch(r"10+(\.0*)?", value.expression.sql()):  # As for a percentage.
            value, shift = value.this.unnest(), len(value.expression.name.partition(".")[0]) - 1
        if (average := _average_in(value)) and not isinstance(average.this, exp.Distinct):
            kinds = [self._kind(average.this, place), WHOLE]
            if kinds[0].family not in EXACT:
                return None
            sides: Sequence[exp.Expr] = [self._in_place_of_average(value, it, place) for it in (exp.Sum, exp.Count)]
        elif isinstance(value, exp.Div):
            is_cast = any(_is_cast_to_any_numeric(it.unnest()) for it in value.iter_expressions())
            kinds = [self._need(it, NUMBERS, place) for it in (value.this, value.expression)]
            sides = [value.this, value.expression]
            if not (is_cast or any(kind.scale for kind in kinds)):  # A sum of integers may be divided as an integer.
                return None
        else:
            return None
        if not all(kind.family in EXACT for kind in kinds):
            return None
        scale = max(kind.scale for kind in kinds)
        top = f"CAST(CAST({{0}} AS DECIMAL(38, {scale})) * {10**scale} AS HUGEINT) * {10 ** (wanted.scale + shift)}"
        bottom = f"CAST(CAST({{1}} AS DECIMAL(38, {scale})) * {10**scale} AS HUGEINT)"
        units = f"sign({{0}}) * sign({{1}}) * ((2 * abs({top}) + abs({bottom})) // (2 * abs({bottom})))"
        result = f"CAST(CAST({units} AS DECIMAL(38, 0)) * {10**-wanted.scale:.{wanted.scale}f} AS {type_})"
        by_zero = "WHEN {1} = 0 AND {0} IS NOT NULL THEN error('Division by zero.') WHEN {1} <> 0"
        return rewrite(node, wanted, f"CASE {by_zero} THEN {result} END", *sides)

    def _in_place_of_average(self, value: exp.Expr, aggregate: type[exp.AggFunc], place: Place) -> exp.Expr:
        """Return another aggregate with an average's argument, FILTER and OVER."""
        holder = exp.Paren(this=value.copy())
        average = holder.find(exp.Avg) or holder
        average.replace(aggregate(this=average.this))
        self._kind(holder, place)
        return holder

    def _cast(self, node: exp.Expr, place: Place) -> Kind | None:
        if type(node) is not exp.Cast or node.args.get("format"):
            return None
        wanted, type_ = kind_of(node.to, "duckdb"), node.to.sql("duckdb")
        is_sized_decimal = wanted.family == "decimal" and bool(node.to.expressions)
        if is_sized_decimal and (rounded := self._rounded(node, node.this.unnest(), node.to, place)):
            return rounded
        if (
            wanted == DOUBLE
            and (average := _average_in(node.this.unnest()))
            and not isinstance(average.this, exp.Distinct)
        ):
            average.set("this", exp.cast(average.this, exp.DType.DOUBLE))
        given = self._kind(node.this, place)
        if _is_cast_to_any_numeric(node):
            template = f"CAST({{0}} AS DECIMAL(38, {given.scale}))"
            return rewrite(node, Kind("decimal", given.scale), template, node.this) if given.family in EXACT else None
        if node.to.expressions and not is_sized_decimal:
            return None
        if given == DOUBLE and is_sized_decimal:
            return rewrite(node, wanted, _FROM_DOUBLE % type_, node.this)
        if given == TEXT and (form := _TEXT_FORMS.get(wanted.family)):
            if node.this.is_string and re.fullmatch(form, node.this.name):
                return wanted
            error = f"error('''' || {{0}} || ''' can''t be cast to {type_} here. Mend it, or leave it out.')"
            template = f"CAST(CASE WHEN NOT regexp_full_match({{0}}, {{1}}) THEN {error} ELSE {{0}} END AS {type_})"
            return rewrite(node, wanted, template, node.this, exp.Literal.string(f" *{form} *"))
        is_alike = (
            (wanted == WHOLE and given.family in (*NUMBERS, BOOLEAN.family))
            or (wanted.family in TIMES and given.family in TIMES)
            or (wanted == TEXT and given in (DATE, BOOLEAN))
        )
        return wanted if is_alike else None

    def _need_all(self, node: exp.Expr, families: Sequence[str], place: Place) -> None:
        for argument in list(node.iter_expressions()):
            self._need(argument, families, place)


def _average_in(node: exp.Expr) -> exp.Avg | None:
    while isinstance(node, exp.Filter | exp.Window):
        node = node.this
    return node if isinstance(node, exp.Avg) else None


def _listed(array: exp.Expr, kind: Kind) -> list[exp.Expr]:
    """Return the items of an array that is written out, and that a value of this kind is looked for in."""
    if isinstance(array, exp.Cast) and array.to.is_type(exp.DType.ARRAY):  # As pg_dump writes IN.
        item_type = array.to.expressions[0]
        items = _listed(array.this.unnest(), TEXT)
        return [exp.Cast(this=it, to=item_type.copy()) for it in items]
    if array.is_string and (found := _WORDS_IN_BRACES.fullmatch(array.name)):
        words = re.split(", *", found[1])
        are_whole = kind == WHOLE and all(re.fullmatch(r"-?[0-9]+", it) for it in words)
        return [exp.Literal.number(it) if are_whole else exp.Literal.string(it) for it in words]
    is_plain = isinstance(array, exp.Array) and not array.find(exp.Query)
    return array.expressions if is_plain else []


def _is_cast_to_any_numeric(node: exp.Expr) -> bool:
    return isinstance(node, exp.Cast) and node.to.is_type(exp.DType.DECIMAL) and not node.to.expressions
