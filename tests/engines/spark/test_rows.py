"""Rows that stay on Spark, and come out as they would on the worker: Parquet files, widening and compaction."""

import json
import os
from datetime import date, datetime, timezone
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake.table import TableOptimizer

from airflow_refresh_provider.engines.delta import upkeep
from airflow_refresh_provider.engines.duckdb.reading import DuckReading
from airflow_refresh_provider.engines.files.parsers.parquet_rows import ParquetRows
from airflow_refresh_provider.errors import QueryError, SourceError

pytestmark = [pytest.mark.slow, pytest.mark.spark]
IS_REAL = os.environ.get("SPARK_SERVER") == "spark"
real_only = pytest.mark.skipif(not IS_REAL, reason="Sail fails on EXCEPT, and on a lambda in WHERE")
MOMENT = datetime(2027, 1, 2, 3, 4, 5, 678901)
PLAIN = {
    "small": pa.array([1, None], pa.int8()),
    "a b": [float("inf"), -0.5],
    "exact": [Decimal("1.10"), None],
    "day": [date(1500, 1, 2), None],
    "local": [MOMENT, None],
    "zoned": pa.array([MOMENT.replace(tzinfo=timezone.utc), None], pa.timestamp("ms", "Europe/Paris")),
    "raw": [b"\xff", None],
    "kind": pa.array(["é", None], pa.dictionary(pa.int32(), pa.string()) if IS_REAL else None),  # Sail can't.
    "nested": [{"xs": [1, None], "Is": True}, None],
    "tags": pa.array([[("a", 1)], None], pa.map_(pa.string(), pa.int32())),
}


@pytest.fixture
def lake(lake_on_spark):
    return lake_on_spark


@pytest.fixture
def put(tmp_path):
    def put(name, columns, **options):
        (path := tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(pa.table(columns), path, **options)

    return put


@pytest.fixture
def on_both(lake, tmp_path):
    """Streams the files into ``w`` on the worker and ``v`` on Spark, and tells whether the worker read rows for ``v``."""

    def refresh(columns="*", options="", path=""):
        query = f"SELECT {columns} FROM STREAM read_files('{tmp_path}/in{path}', format => 'parquet'{options})"
        lake.compute, reads = None, []
        lake.refresh(f"CREATE STREAMING TABLE w AS {query}")
        lake.compute = "spark"
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(ParquetRows, "load", lambda *given, real=ParquetRows.load: reads.append(1) or real(*given))
            patch.delattr(DuckReading, "all_rows")
            refresh.warnings = lake.refresh(f"CREATE STREAMING TABLE v AS {query}").warnings
        assert (lake.rows("v"), lake.arrow("v").schema) == (lake.rows("w"), lake.arrow("w").schema)
        return bool(reads)

    return refresh


@pytest.mark.parametrize("columns", ["*", "*, _metadata.file_name, _metadata.file_path, _metadata.file_size"])
def test_spark_reads_parquet_files_where_they_are(put, on_both, columns):
    put("n=1/a b.parquet", PLAIN)
    put("n=a%2Fb/b.parquet", {"more": ["x"], "small": pa.array([3], pa.int8())})
    put("n=2/c.parquet", {"n": ["own", None]})
    put("n=__HIVE_DEFAULT_PARTITION__/empty.parquet", {"more": pa.array([], pa.string())})
    assert not on_both(columns)
    put("d.parquet", {"late": [1]})
    assert not on_both(columns)


@pytest.mark.parametrize(
    "options", [", schema => 'id BIGINT, n INT'", ", schemaHints => 'n DATE', mode => 'PERMISSIVE'"]
)
def test_options_that_change_no_value_leave_the_files_to_spark(put, on_both, options):
    put(f"n={'2027-01-02' if 'DATE' in options else 5}/a.parquet", {"id": [1], "more": ["x"]})
    assert not on_both(options=options)


@pytest.mark.parametrize(
    ("second", "written", "options"),
    [
        ({"id": pa.array([2], pa.int32())}, {}, ""),
        ({"ID": [2]}, {}, ""),
        ({"a": [2], "A": [3]}, {}, ""),
        ({"n": pa.array([2**64 - 1], pa.uint64())}, {}, ""),
        ({"at": pa.array([1001], pa.timestamp("ns"))}, {}, ""),
        ({"at": [MOMENT]}, {"use_deprecated_int96_timestamps": True}, ""),
        ({"nothing": pa.nulls(1)}, {}, ""),
        ({"id": [2], "s": ["x"]}, {"compression": {"s": "brotli"}}, ""),
        ({"at": [datetime(1, 1, 1), datetime(9999, 12, 31)]}, {"use_deprecated_int96_timestamps": True}, ""),
        ({"id": [2], "more": ["x"]}, {}, ", schema => 'id BIGINT', mode => 'PERMISSIVE'"),
    ],
)
def test_parquet_that_spark_would_read_otherwise_gives_the_worker_s_rows(put, on_both, second, written, options):
    put("1.parquet", {"id": [1]})
    put("2.parquet", second, **written)
    on_both(options=options)


@pytest.mark.parametrize(
    "query",
    [
        "SELECT DISTINCT * /* no _metadata */ FROM {0} WHERE order_metadata > 0",
        "SELECT DISTINCT * FROM {0} WHERE _metadata.file_size > 0",
        "SELECT * FROM {0} WHERE _METADATA.file_size > 0 UNION SELECT * FROM {0}",
        "SELECT count(*) AS n FROM (SELECT DISTINCT F.* FROM {0} AS f JOIN {0} AS g ON g._metadata.file_size > 0)",
        "SELECT DISTINCT to_json(struct(*)) AS whole, _metadata.file_size FROM {0}",
        pytest.param("SELECT DISTINCT * EXCEPT (id) FROM {0} WHERE _metadata.file_size > 0", marks=real_only),
        pytest.param("SELECT DISTINCT f.* EXCEPT (id) FROM {0} f WHERE _metadata.file_size > 0", marks=real_only),
        pytest.param(
            "SELECT DISTINCT * FROM {0} f JOIN {0} g USING (id, order_metadata) WHERE f._metadata.file_size > 0",
            marks=real_only,
        ),
    ],
)
def test_a_star_leaves_out_a_file_s_metadata(lake, put, tmp_path, query):
    for name in "12":
        put(f"{name}.parquet", {"id": [1], "order_metadata": [2]})
    query = query.format(f"parquet.`{tmp_path}/in`")
    lake.refresh(f"CREATE MATERIALIZED VIEW v AS {query}")
    lake.refresh(f"CREATE MATERIALIZED VIEW w TBLPROPERTIES ('refresh.compute' = '') AS {query}")
    assert (lake.arrow("v").to_pylist(), len(lake.rows("v"))) == (lake.arrow("w").to_pylist(), 1)


@pytest.mark.parametrize("rest", ["NATURAL JOIN t", "PIVOT (max(_metadata.file_name) FOR id IN (1))"])
def test_a_file_s_metadata_never_becomes_a_key(lake, put, tmp_path, rest):
    put("1.parquet", {"id": [1]})
    lake.write("t", id=[1])
    with pytest.raises(QueryError, match="Select their columns in a subquery first"):
        lake.refresh(f"CREATE MATERIALIZED VIEW v AS SELECT _metadata FROM parquet.`{tmp_path}/in` {rest}")


@pytest.mark.skipif(not IS_REAL, reason="Sail knows one calendar")
def test_only_spark_corrects_the_calendar_of_spark_2(lake, tmp_path):
    julian_new_year = pa.table({"day": [date(1500, 1, 10)]}, metadata={"org.apache.spark.version": "2.4.8"})
    pq.write_table(julian_new_year, tmp_path / "old.parquet")
    view = f"CREATE MATERIALIZED VIEW v AS SELECT day FROM read_files('{tmp_path}/old.parquet')"
    lake.compute = None
    with pytest.raises(SourceError, match="Run the pipeline on Spark"):
        lake.refresh(view)
    lake.compute = "spark"
    lake.refresh(view)
    assert lake.rows("v") == [(date(1500, 1, 1),)]


def test_a_geometry_is_binary(lake, on_both, tmp_path):
    point = bytes.fromhex("0101000000000000000000f03f000000000000f03f")
    about = {"version": "1.0.0", "primary_column": "g", "columns": {"g": {"encoding": "WKB", "geometry_types": []}}}
    (tmp_path / "in").mkdir()
    pq.write_table(pa.table({"g": [point]}, metadata={"geo": json.dumps(about)}), tmp_path / "in/1.parquet")
    assert (on_both(), lake.rows("v")) == (False, [(point,)])


@pytest.mark.parametrize("where", [None, "spark"])
@pytest.mark.parametrize(
    ("given", "wanted"),
    [
        ("named_struct('LON', 2, 'lat', 1)", {"lat": 1.0, "lon": 2.0}),
        ("named_struct('lon', 2, 'high', 3)", {"lat": None, "lon": 2.0}),
        ("struct(1, 2)", {"lat": 1.0, "lon": 2.0}),
    ],
)
def test_a_declared_struct_takes_fields_by_name_if_it_knows_any(lake, where, given, wanted):
    lake.compute, type_ = where, "STRUCT<lat: DOUBLE, lon: DOUBLE>"
    lake.write("t", id=[1])
    lake.refresh(f"CREATE MATERIALIZED VIEW v (a {type_}, b ARRAY<{type_}>) AS SELECT {given}, array({given}) FROM t")
    assert lake.rows("v") == [(wanted, [wanted])]


@pytest.mark.parametrize("name", ["_1.parquet", "000000_0", "a [1].parquet", "12:30.parquet", "50%25 #?.parquet"])
def test_no_file_is_passed_over_for_its_name(lake, put, on_both, name):
    put(name, {"id": [1]})
    assert on_both(path=f"/{name}") == any("went through the worker" in it for it in on_both.warnings)
    assert lake.rows("v") == [(1,)]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (pa.array([1, None], pa.int32()), [2**40]),
        ([7], [1.5]),
        (pa.nulls(1), [{"a": 1}]),
        (pa.nulls(1), [[1]]),
        ([{"a": None, "b": 1}], [{"a": 5, "b": 1}]),
        ([{"a": 1, "b": "x"}, None], [{"c": [1], "b": "y", "a": 1.5}]),
        pytest.param([[]], [[1]], marks=real_only),
        pytest.param([[{"a": 1}, None], None], [[{"z": 2, "a": 3}]], marks=real_only),
    ],
)
def test_a_column_widens_as_it_does_on_the_worker(lake, put, on_both, first, second):
    for place, values in enumerate([first, second]):
        put(f"{place}.parquet", {"n": values})
        on_both()
        lake.refresh("CREATE STREAMING TABLE below PARTITIONED BY (part) AS SELECT n, 'a' AS part FROM STREAM(v)")
    assert "has widened" in on_both.warnings[0]
    assert lake.rows("below") == [(*row, "a") for row in lake.rows("v")]


def test_a_column_widens_to_a_type_that_needs_a_feature(put, on_both):
    put("1.parquet", {"n": [MOMENT.date()]})
    on_both()
    put("2.parquet", {"n": [MOMENT]})
    assert not on_both(options=", schemaHints => 'n TIMESTAMP_NTZ'")


@pytest.mark.parametrize("stored", [2**53 + 1, 2**63 - 1])
def test_a_column_does_not_widen_if_a_value_would_change(lake, tmp_path, stored):
    sql = f"CREATE STREAMING TABLE v AS SELECT * FROM STREAM read_files('{tmp_path}/*.json'%s)"
    (tmp_path / "1.json").write_text(f'{{"n": {stored}, "s": {{"a": null, "b": 1}}, "late": null}}')
    lake.refresh(sql % "")
    (tmp_path / "2.json").write_text('{"n": 1.5, "s": "x", "late": 5}')
    with pytest.raises(QueryError, match="is BIGINT, and the new rows bring DOUBLE"):
        lake.refresh(sql % ", schemaHints => 's STRING'")
    lake.refresh(sql % ", schemaHints => 'n STRING, s STRING'")
    text = '{"a":null,"b":1}' if IS_REAL else '{"b":1}'  # Sail's to_json always leaves NULL out.
    assert lake.rows("v") == [("1.5", "x", 5), (str(stored), text, None)]


@pytest.mark.parametrize("is_together", [True, False])
@pytest.mark.parametrize(
    ("flow", "sources"),
    [
        ("INSERT INTO v BY NAME SELECT * FROM STREAM({})", "ut"),
        ("AUTO CDC INTO v FROM STREAM({}) KEYS (id) SEQUENCE BY id", "tu"),
    ],
)
def test_a_struct_s_fields_go_by_name(lake, flow, sources, is_together):
    lake.write("t", id=[1], at=[{"lat": 1.0, "lon": 2.0}])
    lake.write("u", id=[2], at=[{"lon": 4.0, "high": 5, "lat": 3.0}])
    first, second = (f"CREATE FLOW {it} AS {flow.format(it)};" for it in sources)
    if not is_together:
        lake.refresh(f"CREATE STREAMING TABLE v; {first}")
    lake.refresh(f"CREATE STREAMING TABLE v; {first} {second}")
    assert lake.rows("v") == [(1, {"lat": 1.0, "lon": 2.0, "high": None}), (2, {"lat": 3.0, "lon": 4.0, "high": 5})]


@pytest.mark.parametrize("layout", ["", "PARTITIONED BY (kind)"])
def test_spark_compacts_small_files_and_that_is_no_change(lake, monkeypatch, layout):
    monkeypatch.setattr(upkeep, "ROUND", 4)
    monkeypatch.setattr(upkeep, "_MANY_FILES", 3)
    monkeypatch.delattr(TableOptimizer, "compact")
    sql = f"CREATE STREAMING TABLE v {layout} AS SELECT * FROM STREAM(t)"
    below = ["CREATE STREAMING TABLE s AS SELECT * FROM STREAM(v)", "CREATE MATERIALIZED VIEW m AS SELECT * FROM v"]
    for id_ in range(5):
        lake.write("t", id=[id_, id_], kind=["a/b", None])
        assert lake.refresh(sql).warnings == []
        if id_ == 0:
            list(map(lake.refresh, below))
    most_files = 2 if layout else 1 if IS_REAL else 4  # Sail spreads any write over four.
    assert (len(lake.table("v").file_uris()) <= most_files, lake.refresh(sql).method) == (True, "none")
    assert [lake.refresh(it).rows_inserted for it in below] == [8, 8]
    assert lake.rows("v") == lake.rows("s") == lake.rows("m") == lake.rows("t")
