"""Views under appends.

A source of 10 million orders gets 10,000 more (0.1%) before each refresh. The view has a count, two sums, an average
and a maximum, by day and product. The new rows touch every one of its 4,770 groups, so all are merged, compared and
written, which is most of the time on PostgreSQL. Where it says so, the view is by day alone, with 90 groups.

Times are medians of 5, inside one process. The bare baselines run the same query and write its result, with no
checkpoint: DuckDB on the Delta table's files into `write_deltalake`, and `CREATE TABLE AS`. The large result is a copy
of 2 million rows, where the comparison runs to its end because the rows are equal.

The floor is the least that an incremental refresh on the lakehouse could take: starting DuckDB, opening both tables,
aggregating the new rows alone, and writing that without merging it.
"""

from functools import partial

import duckdb
from deltalake import write_deltalake

from benchmarks.report import figure
from benchmarks.tools import ORDERS, in_turns, median_seconds, write_orders
from tests.support.lake import Lake
from tests.support.servers import Postgres
from tests.support.warehouse import Warehouse

ROWS, NEW_ROWS, LARGE = 10_000_000, 10_000, 2_000_000
QUERY = """SELECT day, product, count(*) AS orders, sum(amount) AS revenue, sum(amount * quantity) AS turnover,
    avg(amount) AS average, max(amount) AS largest FROM t GROUP BY day, product"""
VIEW = f"CREATE MATERIALIZED VIEW v REFRESH POLICY INCREMENTAL AS {QUERY}"
BY_DAY = QUERY.replace(", product", "")


def expecting(result, refresh, *arguments, **options):
    def run():
        assert (outcome := refresh(*arguments, **options)).result == result, outcome

    return run


def side_by_side(name, system, append, bare):
    system.refresh(VIEW)
    incremental, recompute, plain = in_turns(
        expecting("incremental", system.refresh, VIEW),
        expecting("recomputed", system.refresh, VIEW, full=True),
        bare,
        before=append,
    )
    yield figure(f"{name}: incremental refresh", 1000 * incremental, "ms")
    yield figure(f"{name}: recompute", 1000 * recompute, "ms")
    yield figure(f"{name}: recompute over the bare query and write", recompute / plain, "times", at_most=1.3)
    return incremental, recompute


def lead_over_native(pg, name, query, append):
    view = f"CREATE MATERIALIZED VIEW {name} REFRESH POLICY INCREMENTAL AS {query}"
    pg.refresh(view)
    pg.sql(f"CREATE MATERIALIZED VIEW native_{name} AS {query} WITH NO DATA")
    incremental, native = in_turns(
        expecting("incremental", pg.refresh, view),
        lambda: pg.sql(f"REFRESH MATERIALIZED VIEW native_{name}"),
        before=append,
    )
    return native / incremental


def cut_off(name, system):
    views = [
        f"CREATE MATERIALIZED VIEW copy AS SELECT * FROM t WHERE id BETWEEN {NEW_ROWS + 1} AND {LARGE + NEW_ROWS} AND {n} = {n}"
        for n in range(2)
    ]
    written = median_seconds(expecting("recomputed", system.refresh, views[0]), times=1)
    compared = median_seconds(expecting("no_change", system.refresh, views[1]), times=1)
    yield figure(f"{name}: first write of a large result", written, "s")
    yield figure(f"{name}: finding it equal, over that", compared / written, "times", at_most=1.5)


def measure(folder):
    lake = Lake(folder)
    write_orders(lake.path("t"), 0, ROWS)

    def bare(source="t"):
        with duckdb.connect() as connection:
            connection.read_parquet(lake.table(source).file_uris()).create_view("t")
            write_deltalake(lake.path("bare"), connection.sql(QUERY).to_arrow_table(), mode="overwrite")

    incremental, recompute = yield from side_by_side(
        "Lakehouse", lake, lambda: write_orders(lake.path("t"), 0, NEW_ROWS), bare
    )
    yield figure("Lakehouse: incremental is faster than our recompute", recompute / incremental, "times", at_least=5)
    write_orders(lake.path("new"), 0, NEW_ROWS)
    floor = median_seconds(lambda: bare("new"))
    yield figure("Lakehouse: the floor", 1000 * floor, "ms")
    yield figure("Lakehouse: the floor is faster than our recompute", recompute / floor, "times")
    yield from cut_off("Lakehouse", lake)
    write_orders(lake.path("t"), ROWS, 4 * ROWS)
    recompute = median_seconds(expecting("recomputed", lake.refresh, VIEW, full=True))
    incremental = median_seconds(
        expecting("incremental", lake.refresh, VIEW), lambda: write_orders(lake.path("t"), 0, 5 * NEW_ROWS)
    )
    yield figure("Lakehouse, at 50 million rows and 0.1% new: incremental is faster", recompute / incremental, "times")

    with Postgres() as server:
        (pg := Warehouse(server)).sql(f"CREATE TABLE t AS {ORDERS.format(1, ROWS)}")
        pg.sql("VACUUM ANALYZE t")
        pg.track("t")
        append = partial(pg.sql, f"INSERT INTO t {ORDERS.format(1, NEW_ROWS)}")
        plain = partial(pg.sql, f"DROP TABLE IF EXISTS bare; CREATE TABLE bare AS {QUERY}")
        yield from side_by_side("PostgreSQL", pg, append, plain)
        for label, name, query in (("PostgreSQL", "v", QUERY), ("PostgreSQL, by day", "by_day", BY_DAY)):
            lead = lead_over_native(pg, name, query, append)
            yield figure(f"{label}: incremental is faster than `REFRESH MATERIALIZED VIEW`", lead, "times", at_least=20)
        yield from cut_off("PostgreSQL", pg)
