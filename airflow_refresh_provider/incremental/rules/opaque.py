"""A part of the query that has no rule, such as a recursive CTE: keep its rows, for as long as its sources don't change.

    WITH RECURSIVE tree AS (... FROM categories ...) SELECT ... FROM orders JOIN tree ...

Changes to ``orders`` are joined to the stored tree. A change to ``categories`` recomputes the view.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property

from airflow_refresh_provider.incremental.changes import Changes
from airflow_refresh_provider.incremental.rules.stage import NotMaintainable, Stage, StageContext
from airflow_refresh_provider.incremental.rules.table import Table
from airflow_refresh_provider.sql.fields import Field


class Opaque(Stage):
    """``sql`` is as it was written, and reads its tables itself. They are its inputs only so that their changes show."""

    is_stored = True

    def __init__(self, sql: str, fields: list[Field], tables: Mapping[str, Table], construct: str) -> None:
        super().__init__(tables, {f"c{place}": field.type for place, field in enumerate(fields)})
        self._tables = tables.values()
        self._sql, self.construct, self.title = sql, construct, f"keep the result of {construct}"

    def sql_over(self, rows: Mapping[str, str]) -> str:
        return f"SELECT {', '.join(self.types)} FROM ({self._sql}) AS _opaque ({', '.join(self.all_types)})"

    @cached_property
    def name(self) -> str:
        sql = self.sql_over({})
        for table in self._tables:  # An engine may give its sources other names in each refresh.
            sql = sql.replace(table.relation, table.source.portable_key)
        return self._name_for(sql)

    def changes(self, run: StageContext) -> Changes | None:
        raise NotMaintainable(self.construct)
