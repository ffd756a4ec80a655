"""Snowflake. A target is changed in place, so it keeps its history, its policies and the streams on it."""

from __future__ import annotations

import math
import re
from collections.abc import Callable

from airflow_refresh_provider.engines.protocols import Name
from airflow_refresh_provider.engines.warehouses.adapters.base import Adapter, Result, Traits
from airflow_refresh_provider.errors import Conflict, InvalidValue, QueryError
from airflow_refresh_provider.sql.fields import Field

_LONGEST_TIMEOUT = 604_800
_TIMES = (4, 6, 7, 8, 12)
"""The connector's codes for TIME and the kinds of TIMESTAMP."""
_BARE_NAME = re.compile(r"[A-Z_][A-Z\d_$]*")


class Snowflake(Adapter):
    traits = Traits(
        "transaction",
        has_notes=True,
        locks_whole_tables=True,
        misses_new_columns=True,
        settings="SHOW PARAMETERS LIKE 'TIMEZONE'",
    )
    _session_id: str | None = None

    def _set_up(self) -> None:
        [(self._session_id, *self._schema)] = self.fetch(
            "SELECT CURRENT_SESSION(), CURRENT_DATABASE(), CURRENT_SCHEMA()"
        )
        if self.timeout:
            seconds = min(math.ceil(self.timeout), _LONGEST_TIMEOUT)
            self.fetch(f"ALTER SESSION SET STATEMENT_TIMEOUT_IN_SECONDS = {seconds}")

    def qualify(self, table: Name) -> Name:
        database, schema = self._schema if self.connection else (None, None)
        return (database or "", schema or "PUBLIC")[: max(3 - len(table), 0)] + table

    def name_as_text(self, table: Name) -> str:
        return ".".join(part if _BARE_NAME.fullmatch(part) else self.name(part) for part in table)

    def run(self, sql: str) -> Result:
        try:
            return super().run(sql)
        except QueryError as error:
            if "000625" in str(error):  # Too many statements were waiting for a table's lock.
                raise Conflict(str(error)) from None
            raise

    def cancel(self) -> None:
        if self._session_id is not None:
            self._run_in_another_session(f"SELECT SYSTEM$CANCEL_ALL_QUERIES({int(self._session_id)})")

    def _note(self, table: Name) -> str:
        *schema, name = self.qualify(table)
        found = self.run(f"SHOW TABLES IN SCHEMA {self.name(*schema)} STARTS WITH {self.literal(name)}").named()
        return "".join(row["comment"] or "" for row in found if row["name"] == name)

    def _describing(self, table: Name) -> str:
        return f"DESCRIBE TABLE {self.name(*table)}"

    def declared_columns(self, table: Name) -> list[Field]:
        """A time has nanoseconds by default, and seldom uses them."""
        return [
            it._replace(type=re.sub(r"^(TIMESTAMP\w*)\(\d\)", r"\1", it.type)) for it in super().declared_columns(table)
        ]

    def exactly(self, column: str, type_: str) -> str:
        """The connector would drop any nanoseconds. As text, they are refused."""
        if not type_.startswith("TIMESTAMP"):
            return column
        moment = column if type_ == "TIMESTAMP_NTZ" else f"CONVERT_TIMEZONE('UTC', {column})"
        return f"REGEXP_REPLACE(TO_VARCHAR({moment}, 'YYYY-MM-DD HH24:MI:SS.FF9'), '000$', '')"

    def _finer_part(self, column: str, type_code: object) -> str | None:
        return f"DATE_PART(NANOSECOND, {column})" if type_code in _TIMES else None

    def can_refill(self, table: Name, stage_empty_result: Callable[[], Name]) -> bool:
        old, new = (self.fetch_pairs(f"DESCRIBE TABLE {self.name(*it)}") for it in (table, stage_empty_result()))
        return old == new

    def create_temporary(self, schema: Name, name: str, sql: str) -> Name:
        self.fetch(f"CREATE TEMPORARY TABLE {self.name(*schema, name)} AS {sql}")
        return *schema, name

    def create(self, table: Name, sql: str, note: str = "") -> None:
        self.fetch(f"CREATE TABLE {self.name(*table)} COMMENT = {self.literal(note)} AS {sql}")

    def replace(self, table: Name, sql: str, note: str) -> None:
        name = self.qualify(table)
        references = self.name(name[0], "INFORMATION_SCHEMA") + ".POLICY_REFERENCES"
        of_table = f"REF_ENTITY_NAME => {self.literal(self.name(*name))}, REF_ENTITY_DOMAIN => 'table'"
        if policies := self.try_fetch(f"SELECT policy_name FROM TABLE({references}({of_table}))"):
            raise InvalidValue(
                f"The columns of {self.name(*table)} have changed, and making it again would keep its grants and lose its "
                f"policy {policies[0][0]}. Alter it to have the query's columns and types, or drop it and set its policies again."
            )
        self.fetch(f"CREATE OR REPLACE TABLE {self.name(*table)} COPY GRANTS COMMENT = {self.literal(note)} AS {sql}")
