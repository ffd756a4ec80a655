"""The columns that a name can mean at some point in a query."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from airflow_refresh_provider.errors import did_you_mean
from airflow_refresh_provider.sql.spark.types import Invalid
from airflow_refresh_provider.sql.spark.values import SqlValue, each, fields_of, fill, text


class SqlColumn(NamedTuple):
    name: str
    value: SqlValue
    table: str = ""
    """The name of its table in the query."""
    shown_by: Literal["*", "table.*", "name"] = "*"
    """The widest selection that gives it."""


class Scope(NamedTuple):
    columns: Sequence[SqlColumn] = ()
    outer: Scope | None = None
    """Where to look next: aliases of the SELECT list, or the query around this one."""

    def resolve(self, parts: Sequence[str]) -> SqlValue:
        if (found := self.find(parts)) is None:
            names = [column.name for scope in self._chain() for column in scope.columns]
            remedy = did_you_mean(parts[-1], names) or f" Choose from: {', '.join(dict.fromkeys(names)) or 'none'}."
            raise Invalid(f"""Column "{".".join(parts)}" not found.{remedy}""")
        return found

    def find(self, parts: Sequence[str]) -> SqlValue | None:
        """``a.b`` is a column of the table ``a``, or else a field of the column ``a``."""
        first, *rest = (part.lower() for part in parts)
        for scope in self._chain():
            of_table = [it for it in scope.columns if rest and (it.table.lower(), it.name.lower()) == (first, rest[0])]
            named = [it for it in scope.columns if it.name.lower() == first]
            if matches := of_table or [it for it in named if it.shown_by == "*"] or named:
                if len({match.value for match in matches}) > 1:
                    raise Invalid(f"The column '{'.'.join(parts)}' is ambiguous. Put its table's name before it.")
                value = matches[0].value
                for name in parts[2 if of_table else 1 :]:
                    value = field_of(value, name)
                return value
        return None

    def star(self, qualifier: Sequence[str]) -> list[SqlColumn]:
        """What ``*`` gives, after a table's name or a struct's if there is one."""
        if not qualifier:
            return [column for column in self.columns if column.shown_by == "*"]
        of_table = [it for it in self.columns if [it.table.lower()] == [part.lower() for part in qualifier]]
        if of_table:
            return [column for column in of_table if column.shown_by != "name"]
        if (value := self.resolve(qualifier)).type.kind != "struct":
            raise Invalid(f"{'.'.join(qualifier)}.* needs a table or a struct, and that is {value.type}.")
        return [SqlColumn(name, field) for name, field in fields_of(value)]

    def _chain(self) -> Iterator[Scope]:
        scope: Scope | None = self
        while scope is not None:
            yield scope
            scope = scope.outer


def field_of(value: SqlValue, name: str) -> SqlValue:
    if value.type.kind == "array":
        return each(value, lambda item: field_of(item, name))
    if value.type.kind == "map":
        return fill("map_extract_value($0, $1)", value.type.parts[1], value, text(name))
    if value.type.kind != "struct":
        hint = " A column of files is a string if it has had only NULLs, or values of several kinds, unless schemaHints gives its type."
        raise Invalid(
            f"'{name}' is asked of a value of the type {value.type}, which has no fields.{hint * (value.type.kind == 'string')}"
        )
    for known, field in fields_of(value):
        if known.lower() == name.lower():
            return field
    raise Invalid(f"The field '{name}' is not found. Choose from: {', '.join(value.type.names)}.")
