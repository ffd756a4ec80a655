import statistics
import time
from contextlib import contextmanager, suppress

import duckdb
import psutil
from deltalake import write_deltalake

from airflow_refresh_provider.demo.local_airflow import LocalAirflow
from tests.support.servers import Postgres
from tests.support.warehouse import Warehouse

# The same rows in DuckDB and in PostgreSQL.
ORDERS = """SELECT i AS id, DATE '2027-01-01' + CAST(i % 90 AS int) AS day, 'product ' || i * 7 % 53 AS product,
    CAST(i * 13 % 9973 / 100.0 AS decimal(10, 2)) AS amount, CAST(i % 7 AS int) AS quantity
    FROM generate_series(CAST({} AS bigint), {}) AS numbers (i)"""


def write_orders(path, first, count):
    with duckdb.connect() as connection:
        write_deltalake(path, connection.sql(ORDERS.format(first, first + count - 1)).to_arrow_reader(), mode="append")


def seconds(call):
    started = time.perf_counter()
    call()
    return time.perf_counter() - started


def in_turns(*calls, before=lambda: None, times=5):
    """Each call's median time. Taking turns lets a slow spell of the machine fall on all of them."""
    rounds = []
    for _ in range(times):
        before()
        rounds.append([seconds(call) for call in calls])
    return [statistics.median(samples) for samples in zip(*rounds, strict=True)]


def median_seconds(call, before=lambda: None, times=5):
    return in_turns(call, before=before, times=times)[0]


def percentile(values, share):
    return sorted(values)[min(int(len(values) * share), len(values) - 1)]


def family(*processes):
    found = []
    for process in processes:
        found += [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]
    return found


def cpu_seconds(*processes):
    """Of these processes and all below them, those that have ended included."""
    total = 0
    for process in family(*processes):
        with suppress(psutil.Error):
            total += sum(process.cpu_times()[:4])
    return total


@contextmanager
def airflow_on_postgres(home, settings=None):
    """At its default settings, apart from those given."""
    with Postgres() as server:
        database = Warehouse(server)
        defaults = {"database.sql_alchemy_conn": server.url(database.name, "postgresql+psycopg2")}
        with LocalAirflow(home, settings={**defaults, **(settings or {})}) as airflow:
            airflow.database = database
            yield airflow
