"""The cost of a poll.

The median of 21 polls of 1,000 quiet tables, after each has been read once. The files are 100,000 CSV files of one
row, in 100 folders.
"""

import shutil
from contextlib import closing

from airflow_refresh_provider.engines.registry import open_probe
from airflow_refresh_provider.model.naming import named_source
from benchmarks.report import figure
from benchmarks.tools import median_seconds, seconds
from tests.support.definitions import pipeline_of
from tests.support.lake import Lake
from tests.support.servers import Postgres, until
from tests.support.warehouse import Warehouse

NAMES = [f"t{n}" for n in range(1000)]


def poll_ms(environment, sources, times=21):
    with closing(open_probe(environment, sources[0])) as probe:
        until(
            lambda: sum(hasattr(reading, "token") for reading in probe.read(sources).values()) == len(sources),
            "all versions",
        )
        return 1000 * median_seconds(lambda: probe.read(sources), times=times)


def measure(folder):
    lake = Lake(folder / "lake")
    lake.write("template", id=[1])
    for name in NAMES:
        shutil.copytree(lake.path("template"), lake.path(name))
    yield figure(
        "1,000 Delta tables", poll_ms(lake.environment, [named_source(name, None) for name in NAMES]), "ms", at_most=100
    )

    with Postgres() as server:
        pg, sources = Warehouse(server), [named_source(f"public.{name}", "pg") for name in NAMES]
        for name in NAMES:
            pg.sql(f"CREATE TABLE {name} AS SELECT 1 AS id, 'x' AS note, now() AS at, 1.5 AS amount")
        pg.sql("ANALYZE")
        yield figure("1,000 PostgreSQL tables", poll_ms(pg.environment, sources), "ms", at_most=100)
        for start in range(0, 1000, 100):
            pg.track(*NAMES[start : start + 100])
        yield figure("1,000 tracked PostgreSQL tables", poll_ms(pg.environment, sources), "ms", at_most=100)

    for n in range(100_000):
        (part := folder / f"in/{n % 100}").mkdir(parents=True, exist_ok=True)
        (part / f"{n}.csv").write_text(f"id\n{n}\n")
    sql = f"CREATE STREAMING TABLE s AS SELECT * FROM STREAM read_files('{folder}/in', format => 'csv')"
    yield figure("Listing 100,000 files", poll_ms(lake.environment, pipeline_of(sql).sources, 3) / 1000, "s")
    yield figure("Ingesting them", seconds(lambda: lake.refresh(sql)), "s")
    (folder / "in/0/late.csv").write_text("id\n100000\n")
    yield figure("Ingesting one more", seconds(lambda: lake.refresh(sql)), "s")
    assert lake.column("s", "id") == list(range(100_001))
