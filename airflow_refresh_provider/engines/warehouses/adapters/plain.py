"""The systems that need little beyond standard SQL. They are watched by a user's version query."""

from __future__ import annotations

import re
import uuid
from collections.abc import Callable

from airflow_refresh_provider.engines.protocols import Name
from airflow_refresh_provider.engines.warehouses.adapters.base import Adapter, Traits
from airflow_refresh_provider.sql.fields import Field

_AFFINITIES = (("INT|BOOL", "BIGINT"), ("CHAR|CLOB|TEXT|DATE|TIME", "TEXT"), ("REAL|FLOA|DOUB|NUM|DEC", "DOUBLE"))


class _Transactional(Adapter):
    """A transaction covers making and dropping tables too."""

    def replace(self, table: Name, sql: str, note: str) -> None:
        self.begin()
        self.drop(table)
        self.fetch(f"CREATE TABLE {self.name(*table)} AS {sql}")
        self.set_note(table, note)

    def rename(self, table: Name, new: Name) -> None:
        super().rename(table, new[-1:])


class SQLite(_Transactional):
    """It has no comments, so the note is in a trigger that never fires."""

    traits = Traits(
        "transaction",
        has_notes=True,
        query_interval=1,
        own_functions="SELECT name FROM pragma_function_list WHERE NOT builtin",
    )

    def declared_columns(self, table: Name) -> list[Field]:
        """By each declared type's affinity. Dates and times are text here."""
        self.describe(f"SELECT * FROM {self.name(*table)}")
        found = self.fetch(
            f"SELECT name, upper(type) FROM pragma_table_xinfo({', '.join(map(self.literal, table[::-1]))})"
        )
        return [
            Field(
                name,
                next((type_ for words, type_ in _AFFINITIES if re.search(words, declared)), declared or "of no type"),
            )
            for name, declared in found
        ]

    def _note(self, table: Name) -> str:
        triggers = self.fetch(
            f"SELECT sql FROM {self.name(*table[:-1], 'sqlite_master')} "
            f"WHERE type = 'trigger' AND name LIKE '_refresh_note_%' AND lower(tbl_name) = lower({self.literal(table[-1])})"
        )
        return "".join(note for (sql,) in triggers for note in re.findall(r"SELECT '(.*)'; END", sql))

    def set_note(self, table: Name, note: str) -> None:
        trigger = self.name(*table[:-1], f"_refresh_note_{uuid.uuid4().hex}")
        self.fetch(
            f"CREATE TRIGGER {trigger} AFTER UPDATE ON {self.name(table[-1])} WHEN 0 BEGIN SELECT {self.literal(note)}; END"
        )


class DuckDB(_Transactional):
    traits = Traits(
        "transaction",
        query_interval=1,
        settings="SELECT current_setting('TimeZone'), current_setting('default_collation'), current_setting('integer_division')",
        own_functions="SELECT function_name FROM duckdb_functions() WHERE NOT internal",
    )

    def _finer_part(self, column: str, type_code: object) -> str | None:
        return f"CAST({column} AS VARCHAR)" if "_NS" in str(type_code) else None

    def can_refill(self, table: Name, stage_empty_result: Callable[[], Name]) -> bool:
        old, new = (self.fetch_pairs(f"DESCRIBE {self.name(*it)}") for it in (table, stage_empty_result()))
        return old == new


class _WithPgCatalog(_Transactional):
    def begin_reading(self) -> None:
        self.begin()
        self.fetch("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")

    def _describing(self, table: Name) -> str:
        return (
            "SELECT attname, format_type(atttypid, atttypmod) FROM pg_attribute "
            f"WHERE attrelid = CAST({self.literal(self.name(*table))} AS regclass) AND attnum > 0 AND NOT attisdropped ORDER BY attnum"
        )


class PostgresLike(_WithPgCatalog):
    """PostgreSQL's dialect behind another type of connection."""

    traits = Traits("transaction")

    def check_writable(self, table: Name) -> None:
        oid = f"to_regclass({self.literal(self.name(*table))})"
        if self.try_fetch(f"SELECT 1 FROM pg_class WHERE oid = {oid} AND relkind = 'v'"):
            self._refuse_view(table)


class Redshift(_WithPgCatalog):
    traits = Traits("transaction", long_text="VARCHAR(65535)")


class Spark(Adapter):
    """Through ODBC or JDBC, on tables of a format that can be updated."""

    traits = Traits("replace", long_text="STRING")
