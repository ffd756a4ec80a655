"""A system as a third party wrote it for 0.1.0: append-only SQLite tables, whose position is the last rowid.

It must go on working unedited, so it is a sample like the others here.
"""

import sqlite3
from contextlib import closing, contextmanager
from itertools import count

from airflow_refresh_provider.definitions.model import Pipeline, Source
from airflow_refresh_provider.engines.base import Change, Engine, Environment, Field, Probe, Session, System, Target
from airflow_refresh_provider.engines.cancellation import Cancellation
from airflow_refresh_provider.errors import QueryError
from airflow_refresh_provider.timing.readings import Fault, Reading, Version


def last_row(database: sqlite3.Connection, source: Source) -> str:
    return str(database.execute(f"SELECT coalesce(max(rowid), 0) FROM {source.name}").fetchone()[0])


class JournalProbe(Probe):
    interval = 1

    def __init__(self, environment: Environment):
        self.database = sqlite3.connect(environment.connection.host)

    def read(self, sources, *, exact=False) -> dict[str, Reading]:
        readings = {}
        for source in sources:
            try:
                readings[source.key] = Version(last_row(self.database, source))
            except sqlite3.Error as error:
                readings[source.key] = Fault(str(error))
        return readings

    def close(self):
        self.database.close()


class JournalSession(Session):
    dialect = "sqlite"

    def __init__(self, database: sqlite3.Connection, pipeline: Pipeline | None):
        self.database, self.numbers, self.warnings, self.versions = database, count(), [], {}
        self.name = pipeline.name if pipeline else None

    def exists(self, table):
        return bool(self.fetch(f"SELECT 1 FROM sqlite_master WHERE name = '{table}'"))

    def target(self):
        self.fetch("CREATE TABLE IF NOT EXISTS checkpoints (target PRIMARY KEY, checkpoint)")
        stored = self.fetch(f"SELECT checkpoint FROM checkpoints WHERE target = '{self.name}'")
        return Target(self.exists(self.name), bool(stored), stored[0][0] if stored else None)

    def target_fields(self):
        return self.fields(f"SELECT * FROM {self.name}")

    def change(self, source, since, *, stream):
        version = self.versions[source.key] = last_row(self.database, source)
        return Change("none" if version == since else "appended", version, "has new rows")

    def relation(self, source, *, stream):
        return (source.name,)

    def new_rows(self, source, since):
        return (
            self.stage(f"SELECT * FROM {source.name} WHERE rowid > {since} AND rowid <= {self.versions[source.key]}"),
        )

    def translate(self, sql, dialect):
        return sql

    def fields(self, sql):
        try:
            cursor = self.database.execute(f"SELECT * FROM ({sql}) LIMIT 0")
        except sqlite3.Error as error:
            raise QueryError(str(error)) from None
        return [Field(column[0], "NUMERIC") for column in cursor.description]

    def fetch(self, sql):
        return self.database.execute(sql).fetchall()

    def stage(self, sql):
        self.fetch(f"CREATE TEMPORARY TABLE {(table := f'staged_{next(self.numbers)}')} AS {sql}")
        return table

    def replace(self, sql, rows, *, compare):
        if compare and sorted(self.fetch(sql)) == sorted(self.fetch(f"SELECT * FROM {self.name}")):
            return False
        self.fetch(f"DROP TABLE IF EXISTS {self.name}")
        self.fetch(f"CREATE TABLE {self.name} AS {sql}")
        return True

    def append(self, sql, rows):
        self.fetch(f"INSERT INTO {self.name} {sql}")

    def state(self):
        return f"{self.name}_state" if self.exists(f"{self.name}_state") else None

    def keep_state(self, staged):
        self.fetch(f"DROP TABLE IF EXISTS {self.name}_state")
        if staged:
            self.fetch(f"CREATE TABLE {self.name}_state AS SELECT * FROM {staged}")

    def commit(self, checkpoint):
        self.database.execute("REPLACE INTO checkpoints VALUES (?, ?)", (self.name, checkpoint))
        self.database.execute("COMMIT")
        self.warnings.append("committed")


class Journal(Engine):
    def __init__(self, environment: Environment):
        self.file = environment.connection.host

    @contextmanager
    def session(self, pipeline, cancellation: Cancellation):
        with closing(sqlite3.connect(self.file, isolation_level=None)) as database:
            database.execute("BEGIN")
            with cancellation.interrupting(database.interrupt):
                yield JournalSession(database, pipeline)

    def reader(self, cancellation):
        return self.session(None, cancellation)


SYSTEM = System(JournalProbe, Journal)
