"""A connection to PostgreSQL that speaks in our errors."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psycopg
from psycopg import errors, pq
from psycopg.rows import dict_row

from airflow_refresh_provider.engines.environment import Environment
from airflow_refresh_provider.errors import Conflict, InvalidValue, QueryError, SourceError
from airflow_refresh_provider.model.naming import table_parts
from airflow_refresh_provider.model.source import Source
from airflow_refresh_provider.sql.fields import Field
from airflow_refresh_provider.sql.quoting import quote_name

DIALECT = "postgres"
_OLDEST_SERVER = 130_000
_COPY_BLOCK = 2**17
_IN_TRANSACTION = (pq.TransactionStatus.INTRANS, pq.TransactionStatus.INERROR)
_DEFAULTS = {
    "application_name": "airflow-refresh",
    "connect_timeout": 10,
    "keepalives_idle": 30,
    "keepalives_interval": 10,
    "keepalives_count": 3,
}


class Denied(QueryError):
    """The role lacks a right."""


class BadValue(QueryError):
    """A value doesn't fit its type."""


class Duplicate(BadValue):
    """A unique index has this value already."""


class TooSlow(QueryError):
    """A statement or lock timeout ran out, or the statement was cancelled."""


def name(*parts: str) -> str:
    return quote_name(*parts, dialect=DIALECT)


def literal(text: str) -> str:
    """Quote text for a statement that takes no parameters. It reads the same whatever ``standard_conforming_strings`` is."""
    return "E'" + text.replace("\\", "\\\\").replace("'", "''") + "'"


def _lock_key(table: str) -> str:
    return f"hashtextextended({literal(f'airflow_refresh {table}')}, 0)"


class Database:
    """A connection, which is in autocommit outside ``begin`` and ``transaction``.

    Behind a pooler, the next transaction may get another server session and another client gets this one. So nothing
    may outlast a transaction: ``settings`` are made anew in each, and no lock or temporary table is the session's.
    """

    def __init__(self, environment: Environment, **settings: object) -> None:
        self.settings = settings
        self._type_names: dict[tuple[int, int], str] = {}
        given = environment.connection
        if given is None:
            raise InvalidValue("PostgreSQL needs a conn_id.")
        if given.sign_in:
            given = given.sign_in()
        keywords = {option.keyword.decode() for option in pq.Conninfo.get_defaults()}
        fields = {
            "host": given.host,
            "port": given.port,
            "dbname": given.schema,
            "user": given.login,
            "password": given.password,
        }
        parameters: dict[str, Any] = {
            **_DEFAULTS,
            **{key: value for key, value in fields.items() if value},
            **{key: value for key, value in given.extra.items() if key in keywords},
            **({"dbname": environment.database} if environment.database else {}),
        }
        try:
            self._connection = psycopg.connect(
                autocommit=True, prepare_threshold=None, client_encoding="UTF8", **parameters
            )
        except psycopg.Error as error:
            cause = " ".join(str(error).split())
            raise SourceError(
                f"Can't connect to '{given.conn_id}': {cause} Check the server and the connection."
            ) from None
        info, self.conn_id = self._connection.info, given.conn_id
        other_database = f" --database {environment.database}" if environment.database else ""
        self.arguments = f"--conn-id {given.conn_id}{other_database}"
        """The arguments that point a command at this database."""
        self.user, self.version, self.name = info.user, info.server_version, info.dbname
        if self.version < _OLDEST_SERVER:
            self.close()
            raise SourceError(
                f"'{given.conn_id}' is PostgreSQL {self.version // 10_000}. Version 13 or later is needed."
            )

    def __enter__(self) -> Database:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        with suppress(psycopg.Error):  # A pooler would throw away a session that is left in a transaction.
            if self._is_in_transaction:
                self._connection.rollback()
        self._connection.close()

    @property
    def _is_in_transaction(self) -> bool:
        return self._connection.info.transaction_status in _IN_TRANSACTION

    def is_read_only(self) -> bool:
        return bool(self.value("SHOW transaction_read_only") == "on")

    def cancel(self) -> None:
        self._connection.cancel_safe(timeout=5)

    def locate(self, source: Source) -> tuple[str | None, str]:
        """Return a source's schema, if it names one, and its table."""
        *database, schema, table = (None, *table_parts(source, DIALECT))
        if database[1:] not in ([], [self.name]):
            raise SourceError(f"{source.name} is not in the database '{self.name}'. Use a connection to its own.")
        return schema, str(table)

    @contextmanager
    def _running(self) -> Iterator[None]:
        """Surrounds each statement, to raise our errors in place of psycopg's."""
        try:
            yield
        except (errors.SerializationFailure, errors.DeadlockDetected) as error:
            raise Conflict(str(error)) from None
        except errors.InsufficientPrivilege as error:
            raise Denied(f"{error.diag.message_primary}. Grant that right to {name(self.user)}.") from None
        except errors.DependentObjectsStillExist as error:  # Its own hint is CASCADE, which no command of ours has.
            cause = f"{error.diag.message_primary}: {error.diag.message_detail}"
            raise QueryError(f"{cause}. Drop or change those first.") from None
        except psycopg.Error as error:
            if self._connection.closed:
                raise SourceError(f"Lost the connection to PostgreSQL: {' '.join(str(error).split())}") from None
            details = (error.diag.message_primary or str(error), error.diag.message_detail, error.diag.message_hint)
            kind = BadValue if isinstance(error, errors.DataError | errors.IntegrityError) else QueryError
            if isinstance(error, errors.UniqueViolation):
                kind = Duplicate
            if isinstance(error, errors.QueryCanceled | errors.LockNotAvailable):
                kind = TooSlow
            raise kind(". ".join(detail.rstrip(".") for detail in details if detail) + ".") from None

    def fetch(
        self, sql: str, parameters: Sequence[object] | Mapping[str, object] | None = None
    ) -> list[tuple[Any, ...]]:
        with self._running():
            cursor = self._connection.execute(sql.encode(), parameters)
            return cursor.fetchall() if cursor.description else []

    def fetch_with_times(self, sql: str, parameters: Sequence[object]) -> list[tuple[Any, ...]]:
        """Fetch in binary, since psycopg reads a time's text only under the ISO ``DateStyle``."""
        with self._running():
            return self._connection.execute(sql.encode(), parameters, binary=True).fetchall()

    def fetch_named(self, sql: str, parameters: Mapping[str, object]) -> list[dict[str, Any]]:
        with self._running():
            return self._connection.cursor(row_factory=dict_row).execute(sql.encode(), parameters).fetchall()

    def copy_out(self, sql: str, size: int) -> Iterator[bytearray]:
        """Yield a query's result as CSV, in whole rows of about ``size`` bytes together."""
        with (
            self._running(),
            self._connection.cursor().copy(f"COPY ({sql}) TO STDOUT (FORMAT csv)".encode()) as copy,
        ):
            rows = bytearray()
            for row in copy:
                rows += row
                if len(rows) > size:
                    yield rows
                    rows = bytearray()
        if rows:
            yield rows

    def copy_in(self, table: str, csv: Path) -> None:
        with (
            self._running(),
            csv.open("rb") as file,
            self._connection.cursor().copy(f"COPY {table} FROM STDIN (FORMAT csv)".encode()) as copy,
        ):
            while block := file.read(_COPY_BLOCK):
                copy.write(block)

    def value(self, sql: str, parameters: Sequence[object] | None = None) -> Any:
        rows = self.fetch(sql, parameters)
        return rows[0][0] if rows else None

    def fields(self, sql: str) -> list[Field]:
        """Return a query's columns. An error ends the transaction that this is called in."""
        with self._running():
            result = self._connection.execute(f"SELECT * FROM ({sql}) AS _query WHERE false".encode()).pgresult
        if result is None:
            return []
        types = [(result.ftype(n), result.fmod(n)) for n in range(result.nfields)]
        if unnamed := [type_ for type_ in types if type_ not in self._type_names]:
            names = self.fetch(
                "SELECT format_type(type, modifier) FROM unnest(%s::oid[], %s::int[]) AS _ (type, modifier)",
                [[oid for oid, _ in unnamed], [modifier for _, modifier in unnamed]],
            )
            self._type_names |= {type_: found for type_, (found,) in zip(unnamed, names, strict=True)}
        return [Field((result.fname(n) or b"").decode(), self._type_names[type_]) for n, type_ in enumerate(types)]

    def begin(self, mode: str) -> None:
        """Open a transaction that the caller ends. It has no snapshot yet."""
        self.fetch(f"BEGIN {mode}; {self._set_locally()}")

    @contextmanager
    def transaction(self, *, keep: bool = True) -> Iterator[None]:
        """Open a transaction, or a savepoint inside one. Without ``keep``, it is rolled back even if all goes well."""
        is_outermost = not self._is_in_transaction
        with self._running(), self._connection.transaction(force_rollback=not keep):
            if is_outermost and self.settings:
                self.fetch(self._set_locally())
            yield

    @contextmanager
    def without_jit(self) -> Iterator[None]:
        """Read the catalog in here. Such queries look costly to the planner, and take longer to compile than to run."""
        with self.transaction(keep=False):
            self.fetch("SET LOCAL jit = off")
            yield

    def try_lock(self, table: str) -> bool:
        """Keep other refreshes of a table out until the transaction ends. Returns False if one has the lock."""
        return bool(self.value(f"SELECT pg_try_advisory_xact_lock({_lock_key(table)})"))

    def wait_for_lock(self, table: str) -> None:
        self.fetch(f"SELECT pg_advisory_xact_lock({_lock_key(table)})")

    def _set_locally(self) -> str:
        return "; ".join(f"SET LOCAL {setting} = {literal(str(value))}" for setting, value in self.settings.items())
