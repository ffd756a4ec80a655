"""The tables of the random queries on each engine, changed as users' own tools change them."""

from collections import Counter

import pyarrow as pa

from airflow_refresh_provider.engines.cancellation import Cancellation
from airflow_refresh_provider.engines.registry import open_engine
from airflow_refresh_provider.refresh.reading import select
from airflow_refresh_provider.refresh.run import refresh
from tests.support.definitions import pipeline_of
from tests.support.grammar import COLUMNS, draw_rows

SCHEMA = pa.schema(zip(COLUMNS, (pa.int32(), pa.int32(), pa.string(), pa.decimal128(10, 2), pa.float64()), strict=True))
CONDITIONS = ["k = 1", "k = 2 AND j = 2", "j = 3", "tag = 'b'", "k IS NULL", "price > 0.25", "x < 0", "k > 3", "j = 1"]
ASSIGNMENTS = [
    ("k", "5 - k"),
    ("j", "j + 1"),
    ("tag", "'a'"),
    ("k", "NULL"),
    ("price", "0.10"),
    ("x", "x + 0.25"),
    ("k", "k"),
]


def comparable(rows):
    """Floating-point results agree to 9 significant digits."""
    return Counter(tuple(round(float(f"{it:.9g}"), 12) if isinstance(it, float) else it for it in row) for row in rows)


class Tables:
    def change(self, chance):
        """One random statement on one table."""
        table, kind = chance.choice("abc"), chance.choice(["insert"] * 8 + ["delete"] * 4 + ["update"] * 7 + ["empty"])
        if kind == "insert":
            self.insert(table, draw_rows(chance, chance.randint(1, 3)))
        elif kind == "update":
            self.update(table, *chance.choice(ASSIGNMENTS), chance.choice(CONDITIONS))
        else:
            self.delete(table, chance.choice(CONDITIONS) if kind == "delete" else "true")

    def refresh(self, query, name="v", header="REFRESH POLICY INCREMENTAL", **options):
        sql = f"CREATE MATERIALIZED VIEW {name} {header} AS {query}"
        pipeline = pipeline_of(
            sql, dialect=self.dialect, lakehouse=self.dialect != "postgres", compute=getattr(self.home, "compute", None)
        )
        return refresh(pipeline, open_engine(self.home.environment), **options)

    def check(self, query, name="v", header="REFRESH POLICY INCREMENTAL"):
        """Refresh a view, which must then be what its query gives, and not have been recomputed."""
        before = comparable(self.home.rows(name))
        outcome, after = self.refresh(query, name, header), comparable(self.home.rows(name))
        assert after == comparable(self.plain(query)), query
        # Spark's and Sail's optimizers fail on some correlated subqueries over changes, and the view is then recomputed.
        gave_up = getattr(self.home, "compute", None) and "computing its changes failed" in outcome.reason
        assert outcome.method != "recompute" or gave_up, (query, outcome.reason)
        assert outcome.checkpoint.rows == after.total(), query
        assert outcome.rows_inserted - outcome.rows_deleted == after.total() - before.total(), query
        return outcome


class OnLakehouse(Tables):
    """The table a has a change feed, and b has partitions."""

    dialect = "databricks"

    def __init__(self, home, chance):
        self.home = home
        options = {"a": {"configuration": {"delta.enableChangeDataFeed": "true"}}, "b": {"partition_by": ["tag"]}}
        for table in "abc":
            self.insert(table, draw_rows(chance, 6) if chance else [], options.get(table))

    def insert(self, table, rows, options=None):
        arrow = pa.Table.from_pylist([dict(zip(COLUMNS, row, strict=True)) for row in rows], SCHEMA)
        self.home.write(table, options=options, **{name: arrow[name] for name in COLUMNS})

    def delete(self, table, condition):
        self.home.table(table).delete(condition)

    def update(self, table, column, value, condition):
        self.home.table(table).update(updates={column: value}, predicate=condition)

    def plain(self, query):
        return select(self.home.environment, query, limit=10**6, cancellation=Cancellation(None)).rows


class OnPostgres(Tables):
    """The table b has partitions, and c has decimals of any scale."""

    dialect = "postgres"

    def __init__(self, home, chance):
        self.home, self.plain = home, home.sql
        columns = "(k int, j int, tag text, price numeric{}, x float8)".format
        home.sql(f"CREATE TABLE a {columns('(10, 2)')}; CREATE TABLE c {columns('')}")
        home.sql(f"CREATE TABLE b {columns('(10, 2)')} PARTITION BY LIST (k)")
        home.sql("CREATE TABLE b1 PARTITION OF b FOR VALUES IN (1, 2); CREATE TABLE b2 PARTITION OF b DEFAULT")
        home.track("a", "b", "c")
        for table in "abc":
            self.insert(table, draw_rows(chance, 6) if chance else [])
        home.sql("ANALYZE a, b, c; SET jit = off")

    def insert(self, table, rows):
        with self.home.connect() as writer, writer.cursor().copy(f"COPY {table} FROM STDIN") as copy:
            for row in rows:
                copy.write_row(row)

    def delete(self, table, condition):
        self.home.sql(f"DELETE FROM {table} WHERE {condition}")

    def update(self, table, column, value, condition):
        self.home.sql(f"UPDATE {table} SET {column} = {value} WHERE {condition}")


class FromPostgres(Tables):
    """The tables are in PostgreSQL, and the views in the lakehouse. The plain query reads whole copies of them."""

    dialect = "databricks"

    def __init__(self, lake, pg, chance):
        self.home, self._pg = lake.connect(pg=pg.environment.connection), pg
        source = OnPostgres(pg, chance)
        pg.sql("ALTER TABLE c ALTER price TYPE numeric(10, 2)")
        self.insert, self.delete, self.update = source.insert, source.delete, source.update

    def refresh(self, query, name="v", header="REFRESH POLICY INCREMENTAL"):
        catalog = "CREATE FOREIGN CATALOG far USING CONNECTION pg; USE CATALOG far; USE SCHEMA public;"
        return self.home.refresh(f"{catalog} CREATE MATERIALIZED VIEW main.default.{name} {header} AS {query}")

    def plain(self, query):
        for table in "abc":
            arrow = pa.Table.from_pylist([dict(zip(COLUMNS, row, strict=True)) for row in self._pg.rows(table)], SCHEMA)
            self.home.write(table, "overwrite", **{name: arrow[name] for name in COLUMNS})
        return select(self.home.environment, query, limit=10**6, cancellation=Cancellation(None)).rows
