"""A grouped query as partial aggregates, which can be stored and merged with those of new rows.

It works on sqlglot's tree in the engine's dialect, and asks the engine for every type, so it serves any engine.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import cast

from sqlglot import exp

from airflow_refresh_provider.errors import QueryError
from airflow_refresh_provider.incremental.appends.analysis import NotBatchable, aggregate_calls
from airflow_refresh_provider.incremental.averages import average_of, summand_of
from airflow_refresh_provider.sql.fields import Field
from airflow_refresh_provider.sql.names import quotes_keep_case
from airflow_refresh_provider.sql.quoting import quote_name
from airflow_refresh_provider.sql.trees import from_items

_MERGED_BY = {"count": "sum", "sum": "sum", "min": "min", "max": "max"}


class Aggregation:
    """Raises ``NotBatchable`` unless the rewritten query has exactly the original's types."""

    def __init__(
        self, query: exp.Expr, dialect: str, describe: Callable[[str], list[Field]], *, keeps_type_sizes: bool
    ) -> None:
        self._describe, self._dialect = describe, dialect
        select = self._select = cast("exp.Select", query.unnest())
        self._tables = {item.alias_or_name.lower() for item in from_items(select)}
        self._aliases = {
            self._fold(item.args["alias"]): item.this for item in select.expressions if isinstance(item, exp.Alias)
        }
        self._inputs: set[str] | None = None
        self._parts: dict[str, tuple[str, exp.Expr]] = {}
        try:
            wanted = describe(select.sql(self._dialect))
            self._keys = self._group_keys()
            self._names = [field.name for field in wanted]
            self._outputs = [self._over_state(item.unalias()) for item in select.expressions]
            self._having = self._over_state(having.this) if (having := select.args.get("having")) else None
            self.partial = self._over_rows(
                [*self._named_keys(), *(exp.alias_(call, name) for name, call in self._parts.values())]
            )
            self._fields = describe(self.partial)
            rewritten = describe(self.result(f"({self.partial}) AS _state"))
        except QueryError as error:
            raise NotBatchable(f"its aggregates can't be taken apart ({str(error).splitlines()[0]})") from None
        if _types(rewritten, keeps_type_sizes) != _types(wanted, keeps_type_sizes):
            raise NotBatchable("its aggregates would change their types")

    def can_merge(self, state: str) -> bool:
        return [field.name for field in self._describe(f"SELECT * FROM {state}")] == [it.name for it in self._fields]

    def merged(self, state: str) -> str:
        """The partial aggregates of the stored state and of this query's rows together."""
        keys = [field.name for field in self._fields[: len(self._keys)]]
        stored = ", ".join(f"CAST({name} AS {type_}) AS {name}" for name, type_ in self._fields)
        merges = [
            f"CAST({_MERGED_BY[name.split('_')[1]]}({name}) AS {type_}) AS {name}"
            for name, type_ in self._fields[len(keys) :]
        ]
        grouping = f" GROUP BY {', '.join(keys)}" if keys else ""
        both = f"SELECT {stored} FROM {state} UNION ALL SELECT * FROM ({self.partial}) AS _new"
        return f"SELECT {', '.join([*keys, *merges])} FROM ({both}) AS _both{grouping}"

    def result(self, state: str) -> str:
        """The user's columns, from partial aggregates."""
        outputs = (
            f"{output.sql(self._dialect)} AS {quote_name(name, dialect=self._dialect)}"
            for output, name in zip(self._outputs, self._names, strict=True)
        )
        return f"SELECT {', '.join(outputs)} FROM {state}" + (
            f" WHERE {self._having.sql(self._dialect)}" if self._having else ""
        )

    def _fold(self, identifier: exp.Expr) -> str:
        is_exact = quotes_keep_case(self._dialect) and identifier.args.get("quoted")
        return identifier.name if is_exact else identifier.name.lower()

    def _named_keys(self) -> list[exp.Expr]:
        return [exp.alias_(key.copy(), f"_key_{index}") for index, key in enumerate(self._keys)]

    def _over_rows(self, projections: list[exp.Expr], *, grouped: bool = True) -> str:
        select = self._select.copy()
        for clause in ("group", "having", "order"):
            select.set(clause, None)
        select.set("expressions", [projection.copy() for projection in projections])
        if grouped and self._keys:
            select.set("group", exp.Group(expressions=[exp.Literal.number(n + 1) for n in range(len(self._keys))]))
        return select.sql(self._dialect)

    def _aliased(self, node: exp.Expr) -> exp.Expr | None:
        """What a bare name stands for, if it is an alias of the SELECT list. An input column goes first."""
        if not isinstance(node, exp.Column) or node.table or (name := self._fold(node.this)) not in self._aliases:
            return None
        if self._inputs is None:
            names = [field.name for field in self._describe(self._over_rows([exp.Star()], grouped=False))]
            self._inputs = set(names if quotes_keep_case(self._dialect) else map(str.lower, names))
        return None if name in self._inputs else cast("exp.Expr", self._aliases[name])

    def _group_keys(self) -> list[exp.Expr]:
        group, projections = self._select.args.get("group"), [item.unalias() for item in self._select.expressions]
        if group and group.args.get("all") and not group.expressions:
            return [item for item in projections if item.find(exp.Column) and not item.find(exp.AggFunc)]
        keys = group.expressions if group else ()
        return [(projections[int(key.name) - 1] if key.is_int else self._aliased(key) or key).unnest() for key in keys]

    def _is_same(self, one: object, other: object, *, loosely: bool) -> bool:
        """Whether two trees are one expression. Loosely compared, ``o.id`` is ``id``."""
        if isinstance(one, list) and isinstance(other, list):
            return len(one) == len(other) and all(
                self._is_same(a, b, loosely=loosely) for a, b in zip(one, other, strict=True)
            )
        if not isinstance(one, exp.Expr) or not isinstance(other, exp.Expr):
            return (one or None) == (other or None)
        if type(one) is not type(other):
            return False
        if isinstance(one, exp.Identifier):
            return self._fold(one) == self._fold(other)
        arguments = one.args.keys() | other.args.keys()
        if loosely and isinstance(one, exp.Column) and isinstance(other, exp.Column):
            qualifiers = [column.table.lower() for column in (one, other) if column.table]
            if len(qualifiers) == 1 and qualifiers[0] in self._tables:
                arguments -= {"table"}
        return all(self._is_same(one.args.get(name), other.args.get(name), loosely=loosely) for name in arguments)

    def _index_among_keys(self, node: exp.Expr) -> int | None:
        for loosely in (False, True):
            for index, key in enumerate(self._keys):
                if self._is_same(node, key, loosely=loosely):
                    return index
        return None

    def _over_state(self, expression: exp.Expr) -> exp.Expr:
        def replace(node: exp.Expr) -> exp.Expr:
            if isinstance(node, exp.AggFunc | exp.Filter):
                return self._from_parts(node)
            if node.find(exp.Column) and (index := self._index_among_keys(node)) is not None:
                return exp.column(f"_key_{index}")
            if (aliased := self._aliased(node)) is not None:
                return exp.Paren(this=self._over_state(aliased))
            if isinstance(node, exp.Column | exp.Star):
                raise NotBatchable(f"{node.sql(self._dialect)} is neither grouped nor aggregated")
            return node

        return expression.transform(replace)

    def _part(self, node: exp.Expr, function: type[exp.AggFunc], argument: exp.Expr | None) -> str:
        """The state's column for ``function(argument)``, under the same FILTER as ``node``."""
        call: exp.Expr = function(this=argument.copy() if argument else exp.Star())
        if isinstance(node, exp.Filter):
            call = exp.Filter(this=call, expression=node.expression.copy())
        return self._parts.setdefault(call.sql(self._dialect), (f"_{function.key}_{len(self._parts)}", call))[0]

    def _from_parts(self, node: exp.Expr) -> exp.Expr:
        [call] = aggregate_calls(node)
        if not isinstance(call, exp.Avg):
            return exp.column(self._part(node, type(call), call.this))
        value = call.this
        types = self._over_rows(
            [exp.alias_(call.copy(), "a"), exp.alias_(exp.Sum(this=value.copy()), "s")], grouped=False
        )
        average, total = (field.type for field in self._describe(types))
        if (summand := summand_of(value, average, total, self._dialect)) is None:
            raise NotBatchable(f"an average of the type {average.lower()}")
        sum_, count = self._part(node, exp.Sum, summand), self._part(node, exp.Count, value)
        return average_of(exp.column(sum_), exp.column(count), average, total, self._dialect)


def _types(fields: list[Field], with_sizes: bool) -> list[str]:
    return [field.type if with_sizes else re.sub(r"\(.*\)", "", field.type) for field in fields]
