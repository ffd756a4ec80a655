"""Lakehouse pipelines over PostgreSQL's tables."""

import math
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import date, datetime, timezone
from decimal import Decimal
from itertools import permutations

import pytest

from airflow_refresh_provider.assets import source_uri
from airflow_refresh_provider.engines.postgres import copying
from airflow_refresh_provider.engines.postgres.export import PostgresExport
from airflow_refresh_provider.engines.registry import open_engine, open_keeper, open_probe
from airflow_refresh_provider.errors import RefreshError, SourceError
from airflow_refresh_provider.model.naming import Naming
from airflow_refresh_provider.operators.lineage import Findings, operator_lineage
from airflow_refresh_provider.preview.forecast import forecast
from tests.support.definitions import pipeline_of, project_of
from tests.support.servers import Postgres, until
from tests.support.warehouse import Warehouse

CATALOG = "CREATE FOREIGN CATALOG shop USING CONNECTION pg;"
COPY = f"{CATALOG} CREATE MATERIALIZED VIEW v AS SELECT * FROM shop.public.orders"
STREAM = f"{CATALOG} CREATE STREAMING TABLE v AS SELECT * FROM STREAM(shop.public.orders)"


def view(query):
    return f"{CATALOG} CREATE MATERIALIZED VIEW v AS {query}"


@pytest.fixture
def lake(lake, pg):
    pg.sql("CREATE TABLE orders (id int, city text, total numeric(8, 2))")
    pg.sql("INSERT INTO orders VALUES (1, 'A', 1.5), (2, 'B', 2), (3, NULL, 3)")
    pg.track("orders")
    return lake.connect(pg=pg.environment.connection)


@pytest.fixture
def travelled(monkeypatch):
    """The columns and the number of rows of each batch that has left PostgreSQL."""
    seen, batches = [], copying.batches

    def noted(*arguments):
        for batch in batches(*arguments):
            seen.append((" ".join(batch.column_names), len(batch)))
            yield batch

    monkeypatch.setattr(copying, "batches", noted)
    return seen


def captured(pg):
    return pg.sql("SELECT count(*) FROM airflow_refresh.changed_rows")[0][0]


def readers(pg):
    return [it.partition(" ")[0].rpartition("/")[2] for it in pg.column("airflow_refresh.consumers", "target")]


def test_only_the_changes_of_a_tracked_table_travel(lake, pg, travelled):
    lake.refresh(COPY)
    assert lake.refresh(COPY).method == "none"
    pg.sql("UPDATE orders SET city = 'X' WHERE id = 1; DELETE FROM orders WHERE id = 2; INSERT INTO orders VALUES (4)")
    assert lake.refresh(COPY).method == "incremental"
    assert lake.rows("v") == pg.rows("orders")
    assert [rows for _, rows in travelled] == [3, 2, 2]
    assert captured(pg) == 0


def test_a_join_with_delta_reads_its_own_copy_of_the_table(lake, pg, travelled):
    sql = view("SELECT name, max(total) AS most FROM shop.public.orders JOIN cities USING (city) GROUP BY name")
    lake.write("cities", city=["A"], name=["Aarhus"])
    lake.refresh(sql)
    lake.write("cities", city=["B"], name=["Bergen"])
    assert lake.refresh(sql).method == "incremental"
    pg.sql("UPDATE orders SET total = 1 WHERE id = 2")
    assert lake.refresh(sql).method == "incremental"
    assert lake.rows("v") == [("Aarhus", Decimal("1.5")), ("Bergen", 1)]
    assert travelled == [("city total", rows) for rows in (3, 1, 1)]


@pytest.mark.parametrize(
    ("query", "columns", "rows"),
    [
        ("SELECT count(*) AS n FROM {}", "_refresh_row", 3),
        ("SELECT id FROM {} WHERE total >= 2 AND city IN ('B', \"it's\")", "id city total", 1),
        ("SELECT * EXCEPT (city) FROM {} WHERE id BETWEEN -1 AND 2.5", "id total", 2),
        ("WITH a AS (SELECT * FROM {}) SELECT id FROM (SELECT a.* FROM a)", "id", 3),
        ("SELECT id FROM (SELECT DISTINCT * FROM {})", "id city total", 3),
        ("SELECT c FROM {} AS o (a, b, c) WHERE a = 1", "id city total", 3),
        ("SELECT c FROM (SELECT * FROM {}) AS o (a, b, c)", "id city total", 3),
        ("SELECT to_json(struct(*)) AS j FROM {}", "id city total", 3),
        ("SELECT id FROM (SELECT * FROM {0} UNION SELECT * FROM {0})", "id city total", 3),
        ("SELECT a.id FROM {0} a NATURAL JOIN {0} b", "id city total", 3),
        ("SELECT a.id FROM {0} a LEFT JOIN {0} b ON a.id = b.id + 1 WHERE b.id IS NULL AND a.id = 1", "id", 3),
        ("SELECT a.id FROM {0} a JOIN {0} b ON a.id < b.id WHERE b.id = 3 AND a.id = 1", "id", 2),
        ("SELECT id FROM {0} a WHERE NOT EXISTS (SELECT * FROM {0} b WHERE b.id > a.id)", "id", 3),
        ("SELECT id FROM {0} a LEFT ANTI JOIN {0} b ON a.id < b.id WHERE city = 'A'", "id city", 3),
        ("SELECT CAST(total AS STRING) AS total FROM {}", "total", 3),
        ("SELECT id FROM {} WHERE city < 'a' OR id = 3", "id city", 3),
    ],
)
def test_only_what_the_query_needs_travels(lake, pg, travelled, query, columns, rows):
    lake.refresh(COPY.replace(" v ", " here "))
    travelled.clear()
    lake.refresh(view(query.format("shop.public.orders")))
    lake.refresh(f"CREATE MATERIALIZED VIEW w AS {query.format('here')}")
    assert lake.rows("v") == lake.rows("w")
    assert travelled == [(columns, rows)]


UTC = timezone.utc


@pytest.mark.parametrize(
    ("type_", "values"),
    [
        ("bigint", {"-9223372036854775808": -(2**63)}),
        ("numeric(38, 10)", {"9" * 28 + ".0000000001": Decimal("9" * 28 + ".0000000001")}),
        ("numeric", {"0.000000000000000001": Decimal("1e-18"), "1e19": Decimal("1e19")}),
        ("float8", {"0.30000000000000004": 0.1 + 0.2, "-Infinity": -math.inf, "5e-324": 5e-324}),
        ("boolean", {"t": True, "f": False}),
        ("text", {it: it for it in ["\ufeffa", "", "\\.", 'a"\r\n,b', "NULL", " é "]}),
        ("char(3)", {"a": "a"}),
        ("date", {"0001-01-01": date(1, 1, 1)}),
        ("timestamp(3)", {"9999-12-31 01:02:03.004": datetime(9999, 12, 31, 1, 2, 3, 4000)}),
        ("timestamptz", {"1800-01-01 01:00:00.000001+01": datetime(1800, 1, 1, 0, 0, 0, 1, UTC)}),
        ("bytea", {"\\x00ff": b"\0\xff", "": b""}),
        ("jsonb", {'{"a": [1]}': '{"a": [1]}'}),
        ("inet", {"10.0.0.1": "10.0.0.1"}),
        ("mood", {"sad": "sad"}),
        ("price", {"1.5": Decimal("1.5")}),
        ("int[]", {"{1,NULL}": [1, None], "{}": []}),
        ("mood[]", {"{sad}": ["sad"]}),
        ("timestamptz[]", {'{"2020-01-01 00:00+00"}': [datetime(2020, 1, 1, tzinfo=UTC)]}),
    ],
)
def test_values_arrive_exactly(lake, pg, type_, values):
    pg.sql("CREATE TYPE mood AS ENUM ('sad'); CREATE DOMAIN price AS numeric(5, 1)")
    pg.sql(f"ALTER DATABASE {pg.name} SET DateStyle = German; ALTER DATABASE {pg.name} SET TimeZone = 'Asia/Kolkata'")
    pg.sql(f"CREATE TABLE things (x {type_})")
    pg.track("things")
    for times in (1, 2):
        pg.sql(f"INSERT INTO things VALUES {', '.join(f'($${it}$$)' for it in values)}, (NULL)")
        lake.refresh(view("SELECT * FROM shop.public.things"))
        found = [value for (value,) in lake.rows("v")]
        assert [found.count(it) for it in (*values.values(), None)] == [times] * (len(values) + 1)


@pytest.mark.parametrize(
    ("type_", "text"),
    [
        ("interval", "1 day"),
        ("numeric(50,0)", "1"),
        ("numeric", "0.1234567890123456789"),
        ("numeric", "1" + "0" * 20),
        ("numeric", "1" + "0" * 50),
    ],
)
def test_what_cant_arrive_exactly_is_refused_by_name_and_has_two_ways_out(lake, pg, type_, text):
    pg.sql(f"CREATE TABLE things (id int, odd {type_}); INSERT INTO things VALUES (1, '{text}')")
    with pytest.raises(RefreshError, match=r"The column 'odd' of shop.public.things is .*CAST\(odd AS STRING\)"):
        lake.refresh(view("SELECT * FROM shop.public.things"))
    lake.refresh(view("SELECT * EXCEPT (odd) FROM shop.public.things AS odd"))
    assert lake.rows("v") == [(1,)]
    lake.refresh(
        view("SELECT id, odd FROM (SELECT * EXCEPT (odd), CAST(odd AS STRING) AS odd FROM shop.public.things)")
    )
    assert lake.rows("v") == [(1, text)]


@pytest.mark.parametrize(
    ("type_", "text"),
    [("numeric", "NaN"), ("date", "infinity"), ("timestamp", "0044-03-15 BC"), ("int[]", "{{1},{2}}")],
)
def test_a_value_that_cant_arrive_holds_nothing_up_once_it_is_mended(lake, pg, type_, text):
    pg.sql(f"ALTER TABLE orders ADD odd {type_}")
    lake.refresh(COPY)
    pg.sql(f"UPDATE orders SET odd = '{text}'")
    with pytest.raises(RefreshError, match="The column 'odd' of shop"):
        lake.refresh(COPY)
    pg.sql("UPDATE orders SET odd = NULL, city = 'X'")
    lake.refresh(COPY)
    assert lake.rows("v") == pg.rows("orders")


def test_a_stream_goes_on_under_other_names_for_its_catalog_and_its_connection(lake, pg):
    lake.refresh(STREAM)
    pg.sql("INSERT INTO orders VALUES (4)")
    lake.connect(pg=pg.environment.connection, other=pg.environment.connection).refresh(
        STREAM.replace("shop", "store").replace(" pg;", " other;")
    )
    assert (lake.rows("v"), readers(pg)) == (pg.rows("orders"), ["v"])


def test_a_refresh_gives_way_to_a_migration_of_several_tables(lake, pg):
    pg.sql("CREATE TABLE twins AS TABLE orders")
    sql = view("SELECT id FROM shop.public.orders JOIN shop.public.twins USING (id)")
    for first, second in permutations(["orders", "twins"]):
        with ThreadPoolExecutor() as pool, pg.connect(autocommit=False) as migration:
            migration.execute(f"LOCK {first}")
            refreshed = pool.submit(lake.refresh, sql)
            until(lambda: pg.sql("SELECT 1 FROM pg_locks WHERE NOT granted"), "the refresh to wait")
            migration.execute(f"LOCK {second} NOWAIT")
        assert refreshed.result().checkpoint.rows == 3


def test_an_untracked_table_or_a_view_is_read_whole_when_it_has_changed(lake, pg):
    pg.sql("CREATE TABLE plain (id int); CREATE VIEW twice AS SELECT id * 2 AS id FROM plain")
    sql = view("SELECT * FROM shop.public.twice")
    lake.refresh(sql)
    assert lake.refresh(sql).method == "none"
    pg.sql("INSERT INTO plain VALUES (1)")
    lake.refresh(sql)
    assert lake.rows("v") == [(2,)]
    pg.sql("CREATE OR REPLACE VIEW twice AS SELECT id FROM plain WHERE now() > '2000-01-01'")
    assert [lake.refresh(sql).method for _ in range(2)] == ["recompute"] * 2


def test_the_tables_of_a_database_are_read_in_one_snapshot(lake, pg, monkeypatch):
    pg.sql("CREATE TABLE twins AS TABLE orders")
    batches = copying.batches

    def with_a_commit_after(*arguments):
        yield from batches(*arguments)
        pg.sql("INSERT INTO orders VALUES (9); INSERT INTO twins VALUES (9)")

    monkeypatch.setattr(copying, "batches", with_a_commit_after)
    same = f"CREATE FOREIGN CATALOG same USING CONNECTION pg OPTIONS (database '{pg.name}');"
    lake.refresh(
        same + view("SELECT (SELECT count(*) FROM shop.public.orders) a, (SELECT count(*) FROM same.public.twins) b")
    )
    assert lake.rows("v") == [(3, 3)]


@pytest.mark.parametrize("sql", [COPY, STREAM])
def test_a_refresh_that_dies_before_it_acknowledges_doubles_nothing(lake, pg, monkeypatch, sql):
    with monkeypatch.context() as dying:
        dying.setattr(PostgresExport, "acknowledge", lambda *_, **__: [])
        for id_ in (4, 5, 6):
            pg.sql(f"INSERT INTO orders VALUES ({id_})")
            outcome = lake.refresh(sql)
    assert (outcome.method, captured(pg)) == ("incremental", 2)
    assert (lake.refresh(sql).method, captured(pg)) == ("none", 0)
    assert lake.rows("v") == pg.rows("orders")


def test_a_target_that_is_put_back_from_a_backup_never_skips_rows(lake, pg, tmp_path):
    lake.refresh(STREAM)
    shutil.copytree(lake.path("v"), tmp_path / "backup")
    pg.sql("INSERT INTO orders VALUES (4)")
    lake.refresh(STREAM)
    shutil.rmtree(lake.path("v"))
    shutil.copytree(tmp_path / "backup", lake.path("v"))
    with pytest.raises(SourceError, match="changed while its rows weren't captured"):
        lake.refresh(STREAM)


def test_a_postgres_server_that_is_put_back_from_a_backup_is_read_again(lake, tmp_path):
    with Postgres() as server, closing(pg := Warehouse(server)):
        lake.connect(pg=pg.environment.connection)
        pg.sql("CREATE TABLE orders (id int)")
        pg.track("orders")
        lake.refresh(COPY)

        def while_stopped(*command):
            pg.close()
            server.stop()
            subprocess.run(command, check=True)
            server.start()

        while_stopped("cp", "-a", f"{server.folder}/data", tmp_path)
        assert lake.refresh(COPY).method == "none"
        pg.sql("INSERT INTO orders VALUES (1)")
        lake.refresh(COPY)
        while_stopped("sh", "-c", 'rm -r "$1/data" && cp -a "$0/data" "$1"', tmp_path, server.folder)
        pg.sql("INSERT INTO orders VALUES (2)")
        assert "may have been restored" in lake.refresh(COPY).reason
        assert lake.rows("v") == [(2,)]


def test_databases_that_were_set_up_alike_are_told_apart(lake, pg, postgres):
    pg.close()
    with postgres.connect("postgres") as admin:
        admin.execute(f"SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = '{pg.name}'")
        admin.execute(f"CREATE DATABASE {pg.name}_twin TEMPLATE {pg.name} OWNER {pg.name}")
    twin = f"CREATE FOREIGN CATALOG twin USING CONNECTION pg OPTIONS (database '{pg.name}_twin');"
    lake.refresh(STREAM)
    lake.refresh(f"{twin} {STREAM} UNION ALL SELECT * FROM STREAM(twin.public.orders)")
    assert lake.column("v", "id") == [1, 1, 2, 2, 3, 3]


def test_a_connection_that_cant_write_reads_whole_and_streams_nothing(lake, pg):
    pg.sql(f"ALTER DATABASE {pg.name} SET default_transaction_read_only = on")
    lake.refresh(COPY)
    assert lake.refresh(COPY).method == "none"
    pg.sql("SET default_transaction_read_only = off")
    pg.sql("DELETE FROM orders WHERE id = 1")
    assert (lake.refresh(COPY).method, lake.rows("v")) == ("recompute", pg.rows("orders"))
    with pytest.raises(SourceError, match="through a connection that can't write"):
        lake.refresh(STREAM)


def test_a_claim_follows_a_rename_and_ends_with_the_target_or_the_source(lake, pg):
    v, w = (Naming().parse(it) for it in "vw")
    lake.refresh(STREAM)
    pg.sql("INSERT INTO orders VALUES (4)")
    with open_keeper(lake.environment) as keeper:
        keeper.rename(v, w)
        assert lake.refresh(STREAM.replace(" v ", " w ")).rows_inserted == 1
        lake.refresh(COPY)
        assert readers(pg) == ["v", "w"]
        keeper.drop(w)
    assert readers(pg) == ["v"]
    lake.refresh(view("SELECT 1 AS id"))
    assert readers(pg) == []


def test_two_statements_keep_a_table_s_history(lake, pg, travelled):
    sql = f"""{CATALOG} CREATE STREAMING TABLE h; CREATE FLOW f AS AUTO CDC INTO h FROM SNAPSHOT (SELECT * FROM shop.public.orders)
        KEYS (id) COLUMNS * EXCEPT (total) STORED AS SCD TYPE 2"""
    lake.refresh(sql)
    pg.sql("UPDATE orders SET city = 'X' WHERE id = 1")
    assert lake.refresh(sql).method == "incremental"
    assert [(id_, city, end is None) for id_, city, _, end in lake.rows("h")][:2] == [(1, "A", False), (1, "X", True)]
    assert travelled == [("id city", rows) for rows in (3, 1, 1)]


def test_it_is_watched_and_planned_where_it_lies(lake, pg):
    [source] = pipeline_of(COPY).sources
    with closing(open_probe(lake.environment, source)) as probe:
        before = probe.read([source], exact=True)
        pg.sql("UPDATE orders SET total = 0")
        assert probe.read([source], exact=True) != before
    pg.sql("CREATE TABLE plain (id int, odd interval)")
    project = project_of(
        STREAM,
        "CREATE STREAMING TABLE a AS SELECT id FROM STREAM(shop.public.plain)",
        "CREATE MATERIALIZED VIEW b AS SELECT * FROM shop.public.plain",
        "CREATE STREAMING TABLE h FLOW AUTO CDC FROM SNAPSHOT (SELECT * FROM v) KEYS (id) STORED AS SCD TYPE 2",
        "CREATE MATERIALIZED VIEW c AS SELECT total, __END_AT - __START_AT > INTERVAL 1 DAY AS is_long FROM h",
        "CREATE MATERIALIZED VIEW d AS SELECT totals FROM h",
    )
    found = {name[-1]: it for name, it in forecast(project, open_engine(lake.environment), 60).items()}
    assert [found[it].action for it in "vhcabd"] == ["create"] * 3 + ["break"] * 3
    assert "airflow refresh track" in found["a"].why
    assert "'odd'" in found["b"].why


def test_lineage_and_assets_name_a_foreign_table_as_its_own_system_does(lake, pg, monkeypatch):
    monkeypatch.setenv("AIRFLOW_CONN_PG", pg.server.url(pg.name))
    [source] = (pipeline := pipeline_of(COPY)).sources
    [dataset] = operator_lineage(pipeline, None, Findings()).inputs
    assert (dataset.namespace.rpartition(":")[0], dataset.name) == ("postgres://127.0.0.1", f"{pg.name}.public.orders")
    assert source_uri(source, None) == "x-refresh://pg/public.orders"
