"""Running queries in the user's warehouse."""

from __future__ import annotations

import logging
import time
import uuid

from airflow_refresh_provider.engines.cancellation import Cancellation
from airflow_refresh_provider.engines.protocols import KnownColumns, Name
from airflow_refresh_provider.engines.warehouses.adapters.base import Adapter, Row
from airflow_refresh_provider.errors import Conflict, QueryError, RefreshError
from airflow_refresh_provider.sql.fields import Field
from airflow_refresh_provider.sql.translation import translate
from airflow_refresh_provider.stored import digest

log = logging.getLogger(__name__)


def staged_tables(adapter: Adapter, target: Name) -> list[Name]:
    """Those of all refreshes of a target, alive or killed, in the order in which they began."""
    prefix = _prefix(target)
    return sorted((*target[:-1], name) for name in adapter.tables_in(target[:-1]) if name.startswith(prefix))


def _prefix(target: Name) -> str:
    return f"_refresh_{digest(target[-1], length=12)}_"


class WarehouseCompute:
    """A result is staged in a temporary table, or in an ordinary one beside the target where there are none."""

    def __init__(self, adapter: Adapter, cancellation: Cancellation, target: Name = ("",)) -> None:
        self.adapter, self.cancellation, self.dialect = adapter, cancellation, adapter.dialect
        self.staged: list[Name] = []
        """The ordinary tables, of which the last may still be in the making."""
        self._has_staged = False
        self._target, self._began = target, time.time_ns() // 1_000_000

    def translate(self, sql: str, dialect: str, known: KnownColumns | None = None) -> str:
        return translate(sql, dialect, self.dialect)

    def describe(self, sql: str) -> list[Field]:
        return self.adapter.describe(sql)

    def fetch(self, sql: str) -> list[Row]:
        self.cancellation.check()
        return self.adapter.fetch(sql)

    def stage(self, sql: str) -> str:
        return self.adapter.name(*self.stage_table(sql))

    def stage_table(self, sql: str) -> Name:
        self.cancellation.check()
        schema, name = self._target[:-1], f"{_prefix(self._target)}{self._began}_{uuid.uuid4().hex[:8]}"
        if self.adapter.traits.writing == "transaction":
            return self.adapter.create_temporary(schema, name, sql)
        self.staged.append((*schema, name))
        self.adapter.create((*schema, name), sql)
        self._has_staged = True
        return *schema, name

    def check_not_displaced(self) -> None:
        """A racer that has waited long enough drops our staged table."""
        if self._has_staged and any(self.adapter.note(table) is None for table in self.staged):
            raise Conflict("A later refresh took this one for dead, and may have written first.")

    def drop_staged(self) -> None:
        while self.staged:
            try:
                self._drop(table := self.staged.pop())
            except RefreshError as error:
                log.warning("Couldn't drop %s, which is no longer needed: %s", ".".join(table), error)

    def _drop(self, table: Name) -> None:
        try:
            self.adapter.drop(table)
        except QueryError:
            self.adapter.close()  # The session or its token may have expired.
            self.adapter.drop(table)
