"""Which rows to erase. The condition is itself personal, so no error and no ``repr`` may show it.

Parsers and engines quote SQL in their errors. So the text goes only into the statements of this module, whose errors
are replaced. All later statements read the rows that one of those has staged.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from sqlglot import exp

from airflow_refresh_provider.engines.abilities import KeepsCharColumns
from airflow_refresh_provider.engines.protocols import Compute, Workspace
from airflow_refresh_provider.errors import Cancelled, Conflict, InvalidValue, QueryError
from airflow_refresh_provider.model.source import Source
from airflow_refresh_provider.refresh.attempt import Attempt
from airflow_refresh_provider.sql.char_columns import CharColumns
from airflow_refresh_provider.sql.fields import Field
from airflow_refresh_provider.sql.parsing import parse_sql
from airflow_refresh_provider.sql.quoting import quote_name

_EXAMPLE = 'such as "customer_id = 42"'


class LacksColumn(InvalidValue):
    """A table lacks a column that the condition reads."""


class ConditionFails(QueryError):
    """An engine can't compute the condition over a table's columns."""


class Condition:
    def __init__(self, text: str, dialect: str) -> None:
        try:
            parse_sql(text, dialect)  # Alone too, so that it can't close the parenthesis.
            tree = parse_sql(enclosed := f"({text}\n)", dialect)
        except InvalidValue:
            raise InvalidValue(f"--where isn't a condition in {dialect}'s SQL. Give one {_EXAMPLE}.") from None
        self._text, self._dialect = enclosed, dialect
        self.columns = sorted({column.parts[0].name.lower() for column in tree.find_all(exp.Column)})
        if not self.columns or tree.find(exp.Query, exp.AggFunc, exp.Window):
            raise InvalidValue(f"--where must judge a row by its own columns, with no subquery. Give one {_EXAMPLE}.")

    def can_judge(self, fields: Iterable[Field]) -> bool:
        return set(self.columns) <= {field.name.lower() for field in fields}

    def check(self, fields: Iterable[Field]) -> None:
        if not self.can_judge(fields):  # The error names none, since a value without its quotes looks like a column.
            raise LacksColumn("It lacks a column of the condition.")

    def staged_matches(self, attempt: Attempt, sql: str) -> str:
        """Stage a query's rows that match, and return what to write in FROM for them."""
        with self._unquoted(fields := attempt.compute.describe(sql)):
            matches = attempt.compute.translate(self._blind_to_blanks(attempt, fields), self._dialect, {"": fields})
            return attempt.bench.keep(f"SELECT * FROM ({sql}) AS _rows WHERE {matches}")

    def _blind_to_blanks(self, attempt: Attempt, fields: list[Field]) -> str:
        """Return the text in which the target's CHAR(n) columns compare as such. No query runs that would tell the compute of them."""
        if not isinstance(compute := attempt.compute, KeepsCharColumns):
            return self._text
        [view] = attempt.transaction.workspace.rows(attempt.pipeline.target)
        stored = CharColumns(typed=compute.char_columns.by_table.get(view, {}))
        stored.trimmed_in_result.update(compute.char_columns.trimmed.get(view, {}))
        return stored.edited(self._text, self._dialect, compute.describe, {"": fields})

    def count(self, workspace: Workspace, table: Source, keys: Sequence[str] = ()) -> int:
        """Count a table's rows that match. With ``keys``, count all rows of each key for which one does."""
        name, fields = self._open(workspace, table)
        query = f"SELECT count(*) FROM {name} WHERE {self._text}"
        if keys:
            query = (
                f"SELECT sum(_all) FROM ({self._by_key(name, _as_spelled(keys, fields))}) AS _keys WHERE _matching > 0"
            )
        return int(self._fetch(workspace.compute, query, fields)[0][0] or 0)

    def for_other_versions(self, workspace: Workspace, table: Source, keys: Sequence[str]) -> Condition | None:
        """Return a condition for the keys of a history that match in some of their versions only, if there are any."""
        name, fields = self._open(workspace, table)
        keys = _as_spelled(keys, fields)
        query = f"SELECT * FROM ({self._by_key(name, keys)}) AS _keys WHERE _matching > 0 AND _matching < _all"
        if not (found := self._fetch(workspace.compute, query, fields)):
            return None
        tests = (
            exp.column(key).isin(*map(exp.Literal.string, {row[place] for row in found}))
            for place, key in enumerate(keys)
        )
        return Condition(exp.and_(*tests).sql(self._dialect, identify=True), self._dialect)

    def _open(self, workspace: Workspace, table: Source) -> tuple[str, list[Field]]:
        """Return a table's name in the condition's dialect, and its columns. Raises ``LacksColumn``."""
        compute, rows = workspace.compute, workspace.rows(table)
        self.check(fields := compute.describe(f"SELECT * FROM {quote_name(*rows, dialect=compute.dialect)}"))
        return quote_name(*rows, dialect=self._dialect), fields

    def _by_key(self, table: str, keys: Sequence[str]) -> str:
        key = ", ".join(quote_name(it, dialect=self._dialect) for it in keys)
        counts = f"count(*) AS _all, count(CASE WHEN {self._text} THEN 1 END) AS _matching"
        return f"SELECT {key}, {counts} FROM {table} GROUP BY {key}"

    def _fetch(self, compute: Compute, query: str, fields: Sequence[Field]) -> list[tuple[Any, ...]]:
        with self._unquoted(fields):
            return compute.fetch(compute.translate(query, self._dialect))

    @contextmanager
    def _unquoted(self, fields: Sequence[Field]) -> Iterator[None]:
        try:
            yield
        except (Cancelled, Conflict):
            raise
        except Exception:
            types = ", ".join(f"{it.name} is {it.type}" for it in fields if it.name.lower() in self.columns)
            raise ConditionFails(
                f"The condition fails on it, where {types}. Check its functions and types: a value in quotes fits both "
                "text and numbers. The engine's own error would quote the condition, so it isn't shown."
            ) from None


def _as_spelled(columns: Sequence[str], fields: Sequence[Field]) -> list[str]:
    names = {field.name.lower(): field.name for field in fields}
    return [names.get(column.lower(), column) for column in columns]
