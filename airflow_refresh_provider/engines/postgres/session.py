"""A refresh in PostgreSQL: one REPEATABLE READ transaction, so versions and rows come from the same snapshot."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from typing import Any

from airflow_refresh_provider.engines.base import Change, Environment, Field, Session, Target
from airflow_refresh_provider.engines.cancellation import Cancellation
from airflow_refresh_provider.engines.postgres import relations, tracking
from airflow_refresh_provider.engines.postgres.capture import Consumer, Position, load_new_rows
from airflow_refresh_provider.engines.postgres.database import DIALECT, Database
from airflow_refresh_provider.engines.postgres.relations import Resolved
from airflow_refresh_provider.engines.postgres.target import PostgresTarget, is_ours
from airflow_refresh_provider.errors import Conflict, HistoryLost, InvalidValue, QueryError, RefreshError
from airflow_refresh_provider.incremental.analysis import followed_sources
from airflow_refresh_provider.model.pipeline import Pipeline
from airflow_refresh_provider.model.source import Source
from airflow_refresh_provider.sql.translation import translate

_LONGEST_TIMEOUT_MS = 2**31 - 1
_CHECKS_FOR_DEAD_CLIENTS = 140_000


class Postgres:
    def __init__(self, environment: Environment) -> None:
        self._environment = environment

    @contextmanager
    def _connect(self, cancellation: Cancellation) -> Iterator[Database]:
        with Database(self._environment) as database, cancellation.interrupting(database.cancel):
            # The server's own limits end the statement even if this process is killed outright.
            timeout = min(int((cancellation.timeout + 5) * 1000), _LONGEST_TIMEOUT_MS) if cancellation.timeout else 0
            database.fetch(
                f"SET statement_timeout = {timeout}; SET extra_float_digits = 3; SET client_min_messages = error"
            )
            if database.version >= _CHECKS_FOR_DEAD_CLIENTS:
                with suppress(QueryError):  # Not on every platform.
                    database.fetch("SET client_connection_check_interval = '1s'")
            yield database

    @contextmanager
    def session(self, pipeline: Pipeline, cancellation: Cancellation) -> Iterator[Session]:
        with self._connect(cancellation) as database:
            session = _Session(database, self._environment, cancellation)
            session.begin(pipeline)
            yield session

    @contextmanager
    def reader(self, cancellation: Cancellation) -> Iterator[Session]:
        with self._connect(cancellation) as database:
            database.fetch("BEGIN READ ONLY")
            yield _Session(database, self._environment, cancellation)


class _Session:
    dialect = DIALECT

    def __init__(self, database: Database, environment: Environment, cancellation: Cancellation) -> None:
        self.warnings: list[str] = []
        self._database, self._cancellation = database, cancellation
        self._conn_id = environment.connection.conn_id if environment.connection else ""
        self._numbers = count()
        self._resolved: dict[str, Resolved] = {}
        self._logs: dict[int, tracking.Log] = {}
        self._followed: set[int] = set()
        self._new_rows: dict[str, str] = {}

    def begin(self, pipeline: Pipeline) -> None:
        database = self._database
        self._target = PostgresTarget(database, pipeline)
        self._consumer = Consumer(database, self._target.sql)
        self._target.lock()
        self._target.prepare_schema()
        sources = [source for source in pipeline.sources if source.kind == "table"]
        before = self._resolve(sources)
        for source in followed_sources(pipeline):
            if source.kind == "table":
                self._follow(source, before[source.key], is_stream=pipeline.kind == "streaming_table")
        database.fetch("BEGIN ISOLATION LEVEL REPEATABLE READ")
        # TRUNCATE and a rename swap would show our snapshot an empty table, so hold them off before taking it.
        if lockable := [found.head.sql for found in before.values() if found.head.kind in ("r", "p", "v")]:
            database.fetch(f"LOCK TABLE {', '.join(lockable)} IN ACCESS SHARE MODE")
        self._snapshot: str = database.value("SELECT pg_current_snapshot()::text")
        self._resolved = self._resolve(sources)
        if any(self._resolved[key].head.oid != found.head.oid for key, found in before.items()):
            raise Conflict("A source was replaced as the refresh began.")
        self._unsteady = relations.unsteady_function(database, pipeline)
        self._logs = tracking.read_logs(database, self._resolved.values())
        self._read_up_to = self._consumer.positions() if tracking.is_installed(database) else {}

    def _resolve(self, sources: list[Source]) -> dict[str, Resolved]:
        resolved = {}
        self._database.fetch("SET jit = off")
        for key, found in relations.resolve(self._database, sources).items():
            if not isinstance(found, Resolved):
                raise found
            resolved[key] = found
        self._database.fetch("RESET jit")
        return resolved

    def _follow(self, source: Source, resolved: Resolved, *, is_stream: bool) -> None:
        database = self._database
        if is_stream and not resolved.head.seal and is_ours(database, resolved.head.oid):
            # Another pipeline's target is no user's table, so a chain of streams needs no command.
            with suppress(QueryError, InvalidValue):
                tracking.carry_out(database, tracking.plan_track(database, [source]))
            resolved = self._resolve([source])[source.key]
        if resolved.head.oid in tracking.read_logs(database, [resolved]) and not self._has_row_security(resolved):
            self._consumer.register(resolved, self._cancellation, wait=is_stream)
            self._followed.add(resolved.head.oid)

    def _has_row_security(self, source: Resolved) -> bool:
        return bool(self._database.value("SELECT row_security_active(%s::oid)", [source.head.oid]))

    def _obstacle(self, source: Source, resolved: Resolved) -> str | None:
        head = resolved.head
        if head.oid in self._followed and head.oid in self._logs:
            return None
        if head.kind not in ("r", "p") or head.is_partition:
            return "is a view or a partition, whose new rows aren't captured. Read the table behind it"
        if head.oid not in self._logs:
            state = "lost its tracking, perhaps to a new partition" if head.seal else "is not tracked"
            return (
                f"{state}. Run `airflow refresh track {head.sql} --conn-id {self._conn_id}`, which takes ownership "
                "of the table and CREATE on the database"
            )
        if self._has_row_security(resolved):
            return "has row security, which captured rows would bypass. Grant BYPASSRLS to this role"
        return "has new rows in a place where the query can't take them on their own"

    def target(self) -> Target:
        return self._target.describe()

    def target_fields(self) -> list[Field]:
        return self._target.fields()

    def change(self, source: Source, since: str | None, *, stream: bool) -> Change:
        resolved = self._resolved[source.key]
        obstacle = self._obstacle(source, resolved)
        if self._unsteady and not stream:
            return Change("unknown", None, f"is read with {self._unsteady}(), which isn't IMMUTABLE", obstacle)
        if resolved.has_foreign_data or relations.changes_by_itself(self._database, resolved):
            return Change("unknown", None, "can change without a commit here", obstacle)
        if resolved.tables and all(table.oid in self._logs for table in resolved.tables):
            snapshot = self._snapshot if resolved.head.oid in self._followed else None
            columns = relations.column_numbers(self._database, resolved.head.oid)
            position = Position.of(resolved, [self._logs[table.oid] for table in resolved.tables], snapshot, columns)
            return position.change_since(Position.parse(since), self._read_up_to.get(resolved.head.oid), obstacle)
        if stream:
            return Change("unknown", None, "is not tracked", obstacle)
        version = relations.scan(self._database, resolved)
        return Change("none" if version == since else "lost", version, "changed, and is not tracked", obstacle)

    def relation(self, source: Source, *, stream: bool) -> tuple[str, ...]:
        head = (self._resolved.get(source.key) or relations.resolve_one(self._database, source)).head
        return head.schema, head.name

    def new_rows(self, source: Source, since: str) -> tuple[str, ...]:
        if source.key not in self._new_rows:
            if (position := Position.parse(since)) is None:
                raise HistoryLost(f"{source.name} wasn't tracked before")
            self._new_rows[source.key] = self._new_name()
            self._make_room_for_hashing()
            load_new_rows(self._database, self._resolved[source.key], position, self._new_rows[source.key])
        return "pg_temp", self._new_rows[source.key]

    def _make_room_for_hashing(self) -> None:
        """A few thousand groups outgrow the default of 4 MB, and sorting them instead is twice as slow."""
        self.fetch(
            "SELECT set_config('work_mem', '32MB', true) WHERE pg_size_bytes(current_setting('work_mem')) < 2 ^ 25"
        )

    def _new_name(self) -> str:
        return f"_refresh_{next(self._numbers)}"

    def translate(self, sql: str, dialect: str) -> str:
        return translate(sql, dialect, DIALECT)

    def fields(self, sql: str) -> list[Field]:
        return self._database.fields(sql)

    def fetch(self, sql: str) -> list[tuple[Any, ...]]:
        self._cancellation.check()
        return self._database.fetch(sql)

    def stage(self, sql: str) -> str:
        self.fetch(f"CREATE TEMPORARY TABLE {(table := self._new_name())} ON COMMIT DROP AS {sql}")
        return f"pg_temp.{table}"

    def replace(self, sql: str, rows: int, *, compare: bool) -> bool:
        # These statements join results that have no statistics, where a nested loop could take for ever.
        self.fetch("SET LOCAL enable_nestloop = off; SET LOCAL jit = off")
        self._make_room_for_hashing()
        return self._target.replace(sql) or not compare

    def append(self, sql: str, rows: int) -> None:
        self._target.append(sql)

    def state(self) -> str | None:
        return self._target.state()

    def keep_state(self, staged: str | None) -> None:
        self._target.keep_state(staged)

    def commit(self, checkpoint: str) -> None:
        self._target.record(checkpoint)
        if self._followed or self._read_up_to:
            self._consumer.advance(sorted(self._followed), self._snapshot)
        self.fetch("COMMIT")
        try:
            if tracking.is_installed(self._database):
                target = self._database.value("SELECT %s::regclass::oid", [self._target.sql])
                for table in {target, *self._logs, *self._read_up_to}:
                    tracking.tidy(self._database, table)
        except RefreshError as error:  # The refresh is committed, and the next one tidies again.
            self.warnings.append(f"Couldn't trim the trigger log: {error}")
