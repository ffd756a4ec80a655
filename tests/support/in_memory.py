"""Views that are maintained on a workbench alone, with no Delta table and no server."""

from collections import Counter

from airflow_refresh_provider.errors import OutOfStep
from airflow_refresh_provider.incremental.changes import without
from airflow_refresh_provider.incremental.maintenance import Maintenance
from airflow_refresh_provider.incremental.view import View
from airflow_refresh_provider.model.source import Source

A, B = (Source("table", name, (name,)) for name in "ab")
TYPES = {"k": "INTEGER", "v": "INTEGER", "x": "DOUBLE"}


def keep_rows(bench, types, rows):
    """Return the name of a new table that holds these rows."""

    def select(row):
        values = ("NULL" if value is None else f"'{value}'" for value in row)
        casts = (f"CAST({value} AS {types[column]}) AS {column}" for column, value in zip(types, values, strict=True))
        return f"SELECT {', '.join(casts)}"

    return bench.keep(" UNION ALL ".join([f"{select([None] * len(types))} WHERE FALSE", *map(select, rows)]))


class MemoryStates:
    def __init__(self, bench):
        self.bench, self.tables = bench, {}

    def names(self):
        return set(self.tables)

    def read(self, name, types):
        return self.tables[name]

    def create(self, name, sql, keys):
        self.tables[name] = self.bench.keep(sql)
        return len(self.bench.fetch(f"FROM {self.tables[name]}"))

    def patch(self, name, types, keys, inserted, deleted):
        rows = f"FROM {self.tables[name]}"
        if deleted and self.bench.fetch(without(self.bench.idioms, types, deleted, rows)):
            raise OutOfStep("a deleted row isn't in the state")
        rows = without(self.bench.idioms, types, rows, deleted) if deleted else rows
        self.tables[name] = self.bench.keep(f"{rows} UNION ALL {inserted}" if inserted else rows)


class MemoryView:
    """A view over the tables ``a`` and ``b``, which both have the columns of ``TYPES``."""

    def __init__(self, bench, query, a=(), b=()):
        self.bench, self.query, self.states = bench, query, MemoryStates(bench)
        self.rows = {A: Counter(a), B: Counter(b)}
        self._store()
        self.view = View(bench, query, {("a",): A, ("b",): B}, keeps_type_sizes=True)
        self.state_rows = Maintenance(bench, self.states).build(self.view.result)

    def _store(self):
        for source, rows in self.rows.items():
            table = keep_rows(self.bench, TYPES, rows.elements())
            # In DuckDB 1.5, only a query has rows to fetch.
            self.bench.fetch(f"CREATE OR REPLACE TEMP VIEW {source.name} AS FROM {table}; SELECT 1")

    def recomputed(self):
        return Counter(self.bench.fetch(self.query))

    def change(self, **changes):
        """Give each named table ``(inserted, deleted)``. Return the rows that the stages say the view gains and loses."""
        signed = {}
        for source in (it for it in self.rows if it.name in changes):
            inserted, deleted = changes[source.name]
            self.rows[source] = self.rows[source] + Counter(inserted) - Counter(deleted)
            by_sign = {1: inserted, -1: deleted}
            signed[source] = [(sign, keep_rows(self.bench, TYPES, rows)) for sign, rows in by_sign.items() if rows]
        self._store()
        found = Maintenance(self.bench, self.states).advance(self.view.result, signed, signed.get)
        if found is None:
            return Counter(), Counter()
        return tuple(Counter(self.bench.fetch(found.rows(self.view.columns, sign))) for sign in (1, -1))
