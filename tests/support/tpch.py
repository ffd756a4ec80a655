"""TPC-H data on either engine, and changes to its orders and line items."""

import re
import subprocess
import sys
from pathlib import Path

import duckdb
import pyarrow as pa
from deltalake import write_deltalake

VECTORS = Path(__file__).parents[3] / "shared/vectors/tpch.sql"
KEYS = {
    "region": "r_regionkey",
    "nation": "n_nationkey",
    "supplier": "s_suppkey",
    "customer": "c_custkey",
    "part": "p_partkey",
    "partsupp": "ps_partkey, ps_suppkey",
    "orders": "o_orderkey",
    "lineitem": "l_orderkey, l_linenumber",
}
ORDER_KEYS = {"orders": "o_orderkey", "lineitem": "l_orderkey"}
_UPDATES = {"orders": ("o_totalprice", "o_totalprice + 1"), "lineitem": ("l_quantity", "l_quantity + 1")}


def views():
    """By name, the queries of the vectors, if those are there."""
    text = VECTORS.read_text() if VECTORS.exists() else ""
    return dict(re.findall(r"CREATE MATERIALIZED VIEW (\w+) AS\s(.*?);", text, re.DOTALL))


def reads_orders(query):
    return bool(re.search(r"\b(orders|lineitem)\b", query))


class Data:
    def __init__(self, folder, scale):
        self.folder, self.duck = folder, duckdb.connect()
        generator = Path(sys.executable).with_name("tpchgen-cli")
        subprocess.run([generator, "parquet", "-s", str(scale), "-o", folder], check=True, capture_output=True)
        [(self.last,)] = self.duck.sql(f"SELECT max(o_orderkey) FROM '{folder}/orders.parquet'").fetchall()
        self.span, self.copied = self.last, 0

    def churn(self, share, *, is_recent):
        """Changes that share of the orders and of their items: a third each is inserted, updated and deleted."""
        width = int(self.span * share / 3)
        for table, key in ORDER_KEYS.items():
            if is_recent:
                updated, deleted = (
                    f"{key} > {self.last - n * width} AND {key} <= {self.last - (n - 1) * width}" for n in (1, 2)
                )
            else:
                every = round(3 / share) | 1
                updated, deleted = (f"{key} % {every} = {(self.copied + n) % every}" for n in (1, 2))
            self.update(table, *_UPDATES[table], updated)
            self.delete(table, deleted)
            start = self.copied * width % (self.span - width)
            moved = f"SELECT * REPLACE ({key} + {self.last - start} AS {key}) FROM '{self.folder}/{table}.parquet'"
            self.insert(table, f"{moved} WHERE {key} > {start} AND {key} <= {start + width}")
        self.last, self.copied = self.last + width, self.copied + 3


class OnLakehouse(Data):
    def __init__(self, home, folder, scale):
        super().__init__(folder, scale)
        self.home = home
        for table in KEYS:
            feed = {"delta.enableChangeDataFeed": "true"}
            rows = self.duck.sql(f"FROM '{folder}/{table}.parquet'").to_arrow_reader(100_000)
            write_deltalake(home.path(table), rows, configuration=feed, target_file_size=16 * 2**20)

    def insert(self, table, query):
        write_deltalake(self.home.path(table), pa.table(self.duck.sql(query)), mode="append")

    def update(self, table, column, value, condition):
        self.home.table(table).update(updates={column: value}, predicate=condition)

    def delete(self, table, condition):
        self.home.table(table).delete(condition)


class OnPostgres(Data):
    def __init__(self, home, folder, scale):
        super().__init__(folder, scale)
        self.home = home
        for table, key in KEYS.items():
            rows = self.duck.sql(query := f"FROM '{folder}/{table}.parquet'")
            columns = ", ".join(f"{name} {type_}" for name, type_ in zip(rows.columns, rows.types, strict=True))
            home.sql(f"CREATE TABLE {table} ({columns})")
            self.insert(table, query)
            home.sql(f"ALTER TABLE {table} ADD PRIMARY KEY ({key})")
        home.sql("CREATE INDEX ON orders (o_custkey); CREATE INDEX ON lineitem (l_partkey, l_suppkey)")
        home.sql("VACUUM ANALYZE")
        home.track(*KEYS)

    def insert(self, table, query):
        self.duck.sql(query).to_csv(str(file := self.folder / "rows.csv"), header=False)
        with (
            self.home.connect() as writer,
            writer.cursor().copy(f"COPY {table} FROM STDIN (FORMAT csv)") as copy,
            file.open("rb") as rows,
        ):
            while block := rows.read(2**20):
                copy.write(block)

    def update(self, table, column, value, condition):
        self.home.sql(f"UPDATE {table} SET {column} = {value} WHERE {condition}")

    def delete(self, table, condition):
        self.home.sql(f"DELETE FROM {table} WHERE {condition}")
