"""A third party's system, with only the roles and methods that 0.2.0's manual shows. It must go on working unedited.

Its tables are append-only tables of SQLite, and a position is the last rowid.
"""

import sqlite3
from contextlib import closing, contextmanager
from itertools import count

from airflow_refresh_provider.engines.protocols import (
    Append,
    Capabilities,
    Change,
    Counts,
    System,
    Target,
    Transaction,
    Workspace,
)
from airflow_refresh_provider.errors import QueryError
from airflow_refresh_provider.sql.fields import Field
from airflow_refresh_provider.watching.readings import Fault, Version


def last_row(database, source):
    return str(database.execute(f"SELECT coalesce(max(rowid), 0) FROM {source.name}").fetchone()[0])


class JournalProbe:
    interval = 1

    def __init__(self, environment):
        self.database = sqlite3.connect(environment.connection.host)

    def read(self, sources, *, exact=False):
        readings = {}
        for source in sources:
            try:
                readings[source.key] = Version(last_row(self.database, source))
            except sqlite3.Error as error:
                readings[source.key] = Fault(str(error))
        return readings

    def close(self):
        self.database.close()


class JournalCompute:
    dialect = "sqlite"

    def __init__(self, database):
        self.database, self.numbers = database, count()

    def translate(self, sql, dialect, known=None):
        return sql

    def describe(self, sql):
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


class JournalReader:
    def __init__(self, compute, source):
        self.compute, self.source = compute, source

    def recognizes(self, position):
        return False

    def compare(self, since):
        last = last_row(self.compute.database, self.source)
        new = f"SELECT * FROM {self.source.name} WHERE rowid > {since.first or 0} AND rowid <= {last}"
        kind = "none" if last == since.first else "appended"
        return Change(kind, last, "has new rows", lambda: (self.compute.stage(new),))

    def rows(self):
        return (self.source.name,)


class JournalWriter:
    def __init__(self, compute, name):
        self.compute, self.fetch, self.name = compute, compute.fetch, name

    def inspect(self):
        self.fetch("CREATE TABLE IF NOT EXISTS checkpoints (target PRIMARY KEY, checkpoint)")
        exists = bool(self.fetch(f"SELECT 1 FROM sqlite_master WHERE name = '{self.name}'"))
        stored = self.fetch(f"SELECT checkpoint FROM checkpoints WHERE target = '{self.name}'")
        checkpoint = stored[0][0] if stored else None
        return Target(
            exists, bool(stored), checkpoint, fields=lambda: self.compute.describe(f"SELECT * FROM {self.name}")
        )

    def commit(self, write, checkpoint):
        if isinstance(write, Append):
            self.fetch(f"INSERT INTO {self.name} {write.sql}")
        elif write:
            self.fetch(f"DROP TABLE IF EXISTS {self.name}")
            self.fetch(f"CREATE TABLE {self.name} AS {write.sql}")
        stored = checkpoint(write and Counts(write.rows, 0))
        self.compute.database.execute("REPLACE INTO checkpoints VALUES (?, ?)", (self.name, stored))
        self.fetch("COMMIT")


class Journal:
    capabilities = Capabilities(appends=True)

    def __init__(self, environment):
        self.file = environment.connection.host

    @contextmanager
    def workspace(self, cancellation):
        with closing(sqlite3.connect(self.file, isolation_level=None)) as database:
            database.execute("BEGIN")
            with cancellation.interrupting(database.interrupt):
                yield Workspace(JournalCompute(database), lambda source: (source.name,))

    @contextmanager
    def transaction(self, pipeline, cancellation):
        with self.workspace(cancellation) as workspace:
            compute = workspace.compute
            yield Transaction(
                workspace, lambda it: JournalReader(compute, it), JournalWriter(compute, pipeline.name), []
            )


SYSTEM = System(JournalProbe, Journal)
