"""MySQL and MariaDB."""

from __future__ import annotations

from collections.abc import Callable
from importlib import import_module
from typing import Any

from airflow_refresh_provider.engines.protocols import Name
from airflow_refresh_provider.engines.warehouses.adapters.base import Adapter, Traits
from airflow_refresh_provider.errors import Conflict, InvalidValue
from airflow_refresh_provider.sql.fields import Field
from airflow_refresh_provider.sql.quoting import quote_string
from airflow_refresh_provider.stored import digest

_VARIABLES = (
    "binlog_format",
    "information_schema_stats_expiry",
    "innodb_force_primary_key",
    "innodb_read_only",
    "lower_case_table_names",
    "sql_mode",
    "sql_require_primary_key",
    "version",
)
_FLOAT, _DATES = 4, (7, 10, 12)
"""The protocol's codes for those types."""
_WITHOUT_TRANSACTIONS = ("MyISAM", "Aria", "MEMORY", "CSV", "ARCHIVE")
_HIDDEN_KEY = "(_refresh_row BIGINT UNSIGNED NOT NULL AUTO_INCREMENT INVISIBLE PRIMARY KEY)"


def _takes(old: dict[str, Any], new: dict[str, Any]) -> bool:
    """A primary key that the user has added is why a column refuses NULL, and is worth keeping."""
    takes_nulls = old["null"] == "YES" or new["null"] == "NO" or old["key"] == "PRI"
    return takes_nulls and (old["type"], old["collation"]) == (new["type"], new["collation"])


class MySQL(Adapter):
    traits = Traits(
        "transaction",
        has_notes=True,
        long_text="MEDIUMTEXT",
        query_interval=5,
        settings="SELECT @@time_zone, @@sql_mode, @@collation_connection, @@lc_time_names, @@div_precision_increment, "
        "@@group_concat_max_len, @@default_week_format",
        clock_words=("utc_date", "utc_time", "utc_timestamp"),
        own_functions="SELECT routine_name FROM information_schema.routines",
    )
    lock_patience: int | None = None
    """The seconds that a statement waits for a locked table, if not the server's own."""
    _session_id: int | None = None

    def _set_up(self) -> None:
        [(self._session_id, self._database)] = self.fetch("SELECT connection_id(), database()")
        self._variables: dict[str, str] = self.fetch_pairs(f"SHOW VARIABLES WHERE variable_name IN {_VARIABLES}")
        if "information_schema_stats_expiry" in self._variables:  # Or a table's time of change is a day old.
            self.fetch("SET SESSION information_schema_stats_expiry = 0")
        if self.lock_patience:
            self.fetch(f"SET SESSION lock_wait_timeout = {self.lock_patience}")
        # Above this level, copying a query's rows locks those of its sources against their writers.
        if self._variables.get("binlog_format") != "STATEMENT":
            self.fetch("SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED")

    def variable(self, name: str) -> str:
        return self._variables.get(name, "") if self.connection else ""

    def qualify(self, table: Name) -> Name:
        """As the server's catalog has it."""
        folds = self.variable("lower_case_table_names") != "0"
        parts = table if len(table) > 1 else (self._database or "", *table)
        return tuple(part.lower() if folds else part for part in parts)

    def literal(self, text: str) -> str:
        return quote_string(text, "sqlite" if "NO_BACKSLASH_ESCAPES" in self.variable("sql_mode") else self.dialect)

    def cancel(self) -> None:
        if self._session_id is not None:
            self._run_in_another_session(f"KILL QUERY {int(self._session_id)}")

    def begin_reading(self) -> None:
        self.commit()
        self.fetch("SET SESSION time_zone = '+00:00'")
        self.fetch("SET SESSION TRANSACTION ISOLATION LEVEL REPEATABLE READ")
        self.fetch("START TRANSACTION WITH CONSISTENT SNAPSHOT, READ ONLY")

    def declared_columns(self, table: Name) -> list[Field]:
        return [Field(column["field"], column["type"]) for column in self._columns(table)]

    def exactly(self, column: str, type_: str) -> str:
        """The driver would round a FLOAT, and give NULL for a zero date. A YEAR would be compared with 50 as with 2050."""
        if type_.startswith(("date", "timestamp")):
            return f"CAST({column} AS CHAR)"
        if type_.startswith("year"):
            return f"{column} + 0"
        return f"{column} + 0e0" if type_.startswith("float") else column

    def _streaming_cursor(self) -> Any:
        """The usual one holds the whole result. That of MySQL's own connector doesn't."""
        driver = type(self.connection).__module__.partition(".")[0]
        if driver == "mysql":
            return self.connection.cursor()
        return self.connection.cursor(import_module(f"{driver}.cursors").SSCursor)

    def _about(self, table: Name, column: str) -> str:
        schema, name = map(self.literal, self.qualify(table))
        query = f"SELECT {column} FROM information_schema.tables WHERE table_schema = {schema} AND table_name = {name}"
        return "".join(value or "" for (value,) in self.fetch(query))

    def check_writable(self, table: Name) -> None:
        if self._about(table, "table_type") == "VIEW":
            self._refuse_view(table)

    def _check_unreferenced(self, table: Name) -> None:
        schema, name = map(self.literal, self.qualify(table))
        if children := self.fetch(
            "SELECT table_name, constraint_name FROM information_schema.key_column_usage "
            f"WHERE referenced_table_schema = {schema} AND referenced_table_name = {name}"
        ):
            raise InvalidValue(
                f"{children[0][0]} has the foreign key {children[0][1]} to {self.name(*table)}, all of whose rows a refresh "
                "deletes and writes again. Drop that key."
            )

    def _note(self, table: Name) -> str:
        return self._about(table, "table_comment")

    def set_note(self, table: Name, note: str) -> None:
        self.fetch(f"ALTER TABLE {self.name(*table)} COMMENT = {self.literal(note)}")

    def _finer_part(self, column: str, type_code: object) -> str | None:
        if type_code in _DATES:  # A zero date arrives as NULL.
            return f"CAST({column} AS CHAR)"
        return f"{column} + 0e0" if type_code == _FLOAT else None

    def can_refill(self, table: Name, stage_empty_result: Callable[[], Name]) -> bool:
        if self._about(table, "engine") in _WITHOUT_TRANSACTIONS:
            return False
        return all(map(_takes, self._columns(table), self._columns(stage_empty_result())))

    def _columns(self, table: Name) -> list[dict[str, Any]]:
        return [
            it
            for it in self.run(f"SHOW FULL COLUMNS FROM {self.name(*table)}").named()
            if "INVISIBLE" not in it["extra"]
        ]

    def empty(self, table: Name) -> None:
        """Nor may it cascade through a key that this user can't see."""
        self._check_unreferenced(table)
        self.fetch("SET SESSION foreign_key_checks = 0")
        super().empty(table)
        self.fetch("SET SESSION foreign_key_checks = DEFAULT")

    def create_temporary(self, schema: Name, name: str, sql: str) -> Name:
        self.fetch(f"CREATE TEMPORARY TABLE {self.name(*schema, name)} {self._key()} AS {sql}")
        return *schema, name

    def create(self, table: Name, sql: str, note: str = "") -> None:
        self.fetch(f"CREATE TABLE {self.name(*table)} {self._key()} COMMENT = {self.literal(note)} AS {sql}")

    def replace(self, table: Name, sql: str, note: str) -> None:
        """The spare tables have fixed names, so that those of a killed refresh go with the next. Hence the lock."""
        self._check_unreferenced(table)
        key = digest(self.qualify(table))
        if self.fetch(f"SELECT get_lock('airflow_refresh {key}', 3600)") != [(1,)]:
            raise Conflict(f"Another refresh is replacing {self.name(*table)}.")
        new, old = ((*table[:-1], f"_refresh_{role}_{key}") for role in ("new", "old"))
        self.drop(new)
        self.drop(old)
        self.create(new, sql, note)
        self.fetch(f"RENAME TABLE {self.name(*table)} TO {self.name(*old)}, {self.name(*new)} TO {self.name(*table)}")
        self.drop(old)

    def _key(self) -> str:
        needs_one = "ON" in map(self.variable, ("sql_require_primary_key", "innodb_force_primary_key"))
        return _HIDDEN_KEY if needs_one else ""
