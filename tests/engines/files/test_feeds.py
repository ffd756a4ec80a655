"""Files as they come: options, nested values, rescued data and types that widen."""

import io
import json
import os
import random
from datetime import date, datetime, timezone
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from airflow_refresh_provider.engines.files.parsers import batches, csv_text
from airflow_refresh_provider.engines.registry import open_engine
from airflow_refresh_provider.errors import RefreshError
from airflow_refresh_provider.refresh.run import refresh
from tests.engines.files.test_files import Inbox
from tests.support.definitions import project_of

CSV, JSON = "format => 'csv'", "format => 'json'"
RESCUE = ", mode => 'PERMISSIVE'"


@pytest.fixture
def inbox(tmp_path, lake):
    return Inbox(tmp_path / "in", lake)


def ingest(inbox, options, *contents):
    """One refresh for each file."""
    for content in contents:
        inbox.put(f"{len(os.listdir(inbox.folder))}.txt", content)
        outcome = inbox.stream(options)
    return outcome


def rescued(inbox):
    found = [json.loads(it) for it in inbox.lake.arrow("s").column("_rescued_data").to_pylist() if it]
    assert all(it.pop("_file_path").startswith(str(inbox.folder)) for it in found)
    return sorted(found, key=repr)


@pytest.mark.parametrize(
    ("options", "content", "rows"),
    [
        (f"{CSV}, inferSchema => true", "a,b\n1,x\n", [(1, "x")]),
        (f"{CSV}, inferColumnTypes => false", "a,b\n1,true\n", [("1", "true")]),
        (f"{JSON}, inferColumnTypes => false", '{"a": 1.50, "b": {"c": [1]}}', [("1.50", '{"c":[1]}')]),
        (f"{CSV}, schemaHints => 'B DECIMAL(5,2), c DATE'", "a,b\n1,2\n", [(1, Decimal("2.00"), None)]),
        (
            f"{JSON}, schemaHints => 'u.id STRING, m MAP<STRING,INT>'",
            '{"u": {"id": 1, "n": 2}, "m": {"k": 3}}',
            [({"id": "1", "n": 2}, [("k", 3)])],
        ),
        (f"{CSV}, schema => 'n INT, word STRING'", "1,x\n2,y\n", [(1, "x"), (2, "y")]),
        (f"{CSV}, schema => 'n INT, word STRING'", "word,n\nx,1\n", [(1, "x")]),
        (f"{CSV}, skipRows => 2", "x,y\n1,2,3\na,b\n1,2\n", [(1, 2)]),
        (f'{CSV}, quote => "\'"', "a,b\n'x,y',\"\n", [("x,y", '"')]),
        (f"{CSV}, quote => ''", 'a,b\n"x,y"\n', [('"x', 'y"')]),
        (CSV + r", escape => '\\'", 'a,b\n"x\\"y",c:\\dir\n', [('x"y', "c:\\dir")]),
        (f"{CSV}, escape => '\"', multiLine => true", 'a,b\n"x""\ny",1\n', [('x"\ny', 1)]),
        (f"{CSV}, nullValue => 'NA', comment => '#'", "# a note\na,b\nNA,1\n# more\n2,NA\n", [(2, None), (None, 1)]),
        (f"{CSV}, ignoreLeadingWhiteSpace => true", "a,b\n x , y\n", [("x ", "y")]),
        (
            f"{CSV}, dateFormat => 'dd/MM/yyyy', timestampFormat => 'M/d/yy h:mm a'",
            "d,t\n02/01/2027,1/2/27 3:04 PM\n",
            [(date(2027, 1, 2), datetime(2027, 1, 2, 15, 4, tzinfo=timezone.utc))],
        ),
        (f"{CSV}, mode => 'DROPMALFORMED', schema => 'a INT, b INT'", "a,b\n1,2\nx,3\n4\n", [(1, 2)]),
        (f"{JSON}, multiLine => true", '{ "a": 1,\n "b": 2 }\n{"a": 3}', [(1, 2), (3, None)]),
        (JSON, '[\n  {"a": 1},\n  {"a": 2}\n]\n', [(1,), (2,)]),
        (JSON, '{\n  "a": 1\n}', [(1,)]),
        (JSON, '{"n": 1.123456789012345678}\n{"n": 2}', [(Decimal("1.123456789012345678"),), (Decimal(2),)]),
        (CSV, "n\n1.123456789012345678\n", [(Decimal("1.123456789012345678"),)]),
        (JSON, '{"n": 0.30000000000000004}\n{"n": 1e5}', [(0.30000000000000004,), (1e5,)]),
        (
            f"{JSON}, schema => 'n DECIMAL(38,18), s STRING'",
            '{"n": 1.123456789012345678, "s": 1.123456789012345678}',
            [(Decimal("1.123456789012345678"), "1.123456789012345678")],
        ),
        (
            JSON,
            '{"id": [98765432109876543210, 98765432109876543211]}',
            [([Decimal(98765432109876543210), Decimal(98765432109876543211)],)],
        ),
        (f"{JSON}, schema => 'u STRUCT<userId: INT>'", '{"u": {"UserId": 1}}', [({"userId": 1},)]),
        (JSON, '{"u": {"v": "a"}}\n{"u": {"v": 1}}', [({"v": "1"},), ({"v": "a"},)]),
        (JSON, '{"_metadata": 1, "file": 2, "c0": {}, "rescued": []}', [(1, 2, None, [])]),
    ],
)
def test_what_a_file_gives(inbox, options, content, rows):
    ingest(inbox, options, content)
    assert inbox.lake.rows("s") == rows
    ingest(inbox, options, content)
    assert inbox.lake.rows("s") == sorted(rows * 2, key=repr)


@pytest.mark.parametrize(
    ("schema", "line", "cause"),
    [
        ("u STRUCT<n: INT>", '{"u": {"n": "abc"}}', "'abc' in the column 'u.n', which is INT"),
        ("u ARRAY<INT>", '{"u": [1, 1.5]}', "'1.5' in the column 'u'"),
        ("u ARRAY<STRUCT<d: DATE>>", '{"u": [{"d": "2027-01-02 10:00"}]}', "in the column 'u.d'"),
        ("u MAP<INT, INT>", '{"u": {"x": 1}}', "'x' in the column 'u'"),
        ("u STRUCT<n: INT>", '{"u": 7}', "'7' in the column 'u', which is STRUCT"),
        ("u STRUCT<n: INT>", '{"u": {"n": 1, "N": 2}}', "'u.N' in two spellings"),
    ],
)
def test_a_nested_value_that_does_not_fit_is_named_or_rescued(inbox, schema, line, cause):
    inbox.put("1.json", "{}\n" + line)
    with pytest.raises(RefreshError, match=rf"1\.json, line 2 has .*{cause}"):
        inbox.stream(f"{JSON}, schema => '{schema}'")
    inbox.stream(f"{JSON}, schema => '{schema}'{RESCUE}")
    assert rescued(inbox) == [json.loads(line)]


def test_nested_keys_come_and_go(inbox):
    ingest(inbox, JSON, '{"u":{"a":1,"b":2},"later":null}\n{"u":{"a":3}}', '{"u":{"c":[{"d":1}]},"later":{"x":1}}')
    assert inbox.lake.rows("s") == [
        ({"a": 1, "b": 2, "c": None}, None),
        ({"a": 3, "b": None, "c": None}, None),
        ({"a": None, "b": None, "c": [{"d": 1}]}, {"x": 1}),
    ]


def test_bad_rows_are_kept_aside_and_the_feed_goes_on(inbox):
    bad = b'id,name\nN/A,a\n3,b,extra\n4,caf\xe9\n5,"open\n6,f\n7\n'
    outcome = ingest(inbox, CSV + RESCUE, "id,name\n1,x\n", bad)
    assert (outcome.rows_written, outcome.violations) == (6, {"_rescued_data": 5})
    assert (6, "f", None) in inbox.lake.rows("s")
    records = ["3,b,extra", "4,caf\\xe9", '5,"open', "7"]
    assert rescued(inbox) == [*({"_corrupt_record": it} for it in records), {"id": "N/A"}]


def test_a_cut_json_line_and_a_value_of_another_kind_are_rescued_with_every_digit(inbox):
    ingest(inbox, f"{JSON}, rescuedDataColumn => '_rescued_data'", '{"n": true}', '{"n": 1.10}\n{"n": ')
    texts = sorted(filter(None, inbox.lake.arrow("s").column("_rescued_data").to_pylist()))
    assert [text.partition(',"_file_path"')[0] for text in texts] == ['{"_corrupt_record":"{\\"n\\":"', '{"n":1.10']


@pytest.mark.parametrize(("mode", "last"), [("addNewColumns", (2, "x")), ("none", (2,)), ("rescue", None)])
def test_schema_evolution(inbox, mode, last):
    ingest(inbox, f"{JSON}, schemaEvolutionMode => '{mode}'", '{"a": 1}', '{"a": 2, "b": "x"}')
    assert rescued(inbox) == [{"b": "x"}] if last is None else inbox.lake.rows("s")[-1] == last


def test_fail_on_new_columns_until_a_hint_names_them(inbox):
    options = f"{CSV}, schemaEvolutionMode => 'failOnNewColumns'"
    with pytest.raises(RefreshError, match=r"1\.txt.* has the new column 'b'. Add it to schemaHints"):
        ingest(inbox, options, "a\n1\n", "a,b\n2,x\n")
    inbox.stream(f"{options}, schemaHints => 'b STRING'")
    assert inbox.lake.rows("s") == [(1, None), (2, "x")]


def refresh_all(lake, sql):
    return [refresh(it, open_engine(lake.environment)) for it in project_of(sql).pipelines.values()]


def test_cloud_files_reads_text_as_text_and_warns_of_options_that_only_tune(inbox):
    inbox.put("1.csv", "id\n1\n")
    call = f"cloud_files('{inbox.folder}', 'csv', map('cloudFiles.maxFilesPerTrigger', '9'))"
    project = project_of(sql := f"CREATE STREAMING TABLE s AS SELECT * FROM {call}")
    assert "only tune Databricks, and have no effect here: maxFilesPerTrigger" in project.warnings[0].message
    refresh_all(inbox.lake, sql)
    assert inbox.lake.arrow("s").to_pylist() == [{"id": "1", "_rescued_data": None}]


def test_naming_the_rescued_column_downstream_turns_rescuing_on(inbox):
    inbox.put("1.csv", "id\n1\n")
    bronze = f"CREATE STREAMING TABLE s AS SELECT * FROM STREAM read_files('{inbox.folder}', {CSV});"
    refresh_all(inbox.lake, bronze + "CREATE MATERIALIZED VIEW v AS SELECT '_rescued_data' AS x FROM s")
    assert inbox.lake.arrow("s").column_names == ["id"]
    inbox.put("2.csv", "id\nx\n2\n")
    refresh_all(inbox.lake, bronze + "CREATE MATERIALIZED VIEW v AS SELECT id FROM s WHERE _rescued_data IS NULL")
    assert inbox.lake.column("v", "id") == [1, 2]


def test_a_type_widens_in_place_all_the_way_downstream(inbox):
    sql = f"""
        CREATE STREAMING TABLE s AS SELECT * FROM STREAM read_files('{inbox.folder}', {CSV});
        CREATE STREAMING TABLE silver AS SELECT amount FROM STREAM s;
        CREATE MATERIALIZED VIEW total AS SELECT sum(amount) AS amount FROM silver"""
    inbox.put("1.csv", "amount\n10\n20\n")
    refresh_all(inbox.lake, sql)
    (inbox.folder / "1.csv").unlink()
    inbox.put("2.csv", "amount\n30.50\n")
    outcomes = refresh_all(inbox.lake, sql)
    assert [it.rows_written for it in outcomes] == [1, 1, 1]
    assert outcomes[0].warnings == ["The column 'amount' has widened from BIGINT to DOUBLE."]
    assert (inbox.lake.column("silver", "amount"), inbox.lake.rows("total")) == ([10, 20, 30.5], [(60.5,)])
    assert [it.result for it in refresh_all(inbox.lake, sql)] == ["no_change"] * 3


def test_a_type_does_not_widen_if_a_stored_value_would_change_and_a_hint_can_make_it_text(inbox):
    with pytest.raises(RefreshError, match="is BIGINT, and the new rows bring DOUBLE"):
        ingest(inbox, CSV, "id\n9007199254740993\n", "id\n1.5\n")
    inbox.stream(f"{CSV}, schemaHints => 'id STRING'")
    assert inbox.lake.column("s", "id") == ["1.5", "9007199254740993"]


def test_existing_files_can_be_left_out(inbox):
    options = f"{CSV}, includeExistingFiles => false"
    with pytest.raises(RefreshError, match="includeExistingFiles"):
        inbox.stream(options)
    ingest(inbox, options, "id\n1\n", "id\n2\n")
    assert inbox.lake.rows("s") == [(2,)]


def test_parquet_with_our_names_and_types_that_delta_lacks(inbox):
    rows = pa.table(
        {"file_index": [0, 7, 9], "at": pa.array([1001] * 3, pa.timestamp("ns")), "n": pa.array([1] * 3, pa.uint8())}
    )
    for name in ("1.parquet", "2.parquet"):
        pq.write_table(rows, inbox.folder / name)
        assert inbox.stream("format => 'parquet'").rows_written == 3


def test_parquet_values_that_do_not_fit_a_schema(inbox):
    pq.write_table(pa.table({"n": [1.0, 1.5], "more": [None, "x"]}), inbox.folder / "1.parquet")
    with pytest.raises(RefreshError, match=r"1\.parquet has '1.5' in the column 'n'"):
        inbox.stream("format => 'parquet', schema => 'n INT'")
    assert inbox.stream(f"format => 'parquet', schema => 'n INT'{RESCUE}").violations == {"_rescued_data": 1}
    assert rescued(inbox) == [{"n": 1.5, "more": "x"}]


@pytest.mark.parametrize(
    ("path", "ids"),
    [("/Exports [EU]", [0]), ("/*/Q[1]", [1]), ("/{ab,c{de,fh}}", [2, 3]), ("/latin", [5]), ("/{,x}ab", [2])],
)
def test_names_and_patterns(inbox, path, ids):
    for n, name in enumerate(["Exports [EU]", "y/Q[1]", "ab", "cfh", "cxx", "latin"]):
        inbox.put(f"{name}/caf\udce9.csv", f"id\n{n}\n")
    assert [inbox.stream(path=path).result for _ in range(2)] == ["appended", "no_change"]
    assert inbox.lake.column("s", "id") == ids


@pytest.mark.parametrize("seed", range(12))
def test_arrow_and_python_read_a_file_alike_however_it_is_cut_into_batches(tmp_path, lake, monkeypatch, seed):
    draw = random.Random(seed)
    pools = [
        ["1", "-20", "0", "", "3000000000", *draw.choice([[], ["2.5"], ["007"], ["1.123456789012345678"], [" 4"]])],
        ["a", '"b,""c"""', '"d\ne"', "", " é ", '""', *draw.choice([[], ['5" nail'], ['"x"y'], ["p,q"]])],
        ["2027-01-02", "", *draw.choice([[], ["2027-01-02 03:04:05"], ["2027-01-02T03:04:05+02:00"], ["2027-02-30"]])],
        ["true", "FALSE", "", *draw.choice([[], ["1"]])],
    ]
    lines = [",".join(draw.choice(pool[: 2 + n // 20]) for pool in pools) for n in range(200)]
    content = draw.choice(["\n", "\r\n"]).join(["a,b,c,d", *lines, draw.choice(["", "a,b,c,d", " ,,,"]), "1,a,,"])
    results = []
    for name, size, worth in [("whole", 2**20, 2**30), ("cut", 150, 0)]:
        for module in (batches, csv_text):
            monkeypatch.setattr(module, "BATCH_CHARACTERS", size)
        monkeypatch.setattr(csv_text, "_WORTH_ARROW", worth)
        (tmp_path / "1.csv").write_text(content, newline="")
        lake.refresh(f"CREATE MATERIALIZED VIEW {name} AS SELECT * FROM read_files('{tmp_path}/1.csv'{RESCUE})")
        results.append((lake.arrow(name).schema, lake.rows(name)))
    assert results[0] == results[1]


@pytest.mark.parametrize("is_together", [True, False])
@pytest.mark.parametrize(
    ("first", "second", "values"),
    [
        (
            pa.array([Decimal("19.99")], pa.decimal128(38, 2)),
            pa.array([Decimal("0.123456")], pa.decimal128(38, 6)),
            None,
        ),
        (pa.array([123456789]), pa.array([1.5], pa.float32()), None),
        (
            pa.array([{"a": 1, "b": 2}]),
            pa.array([{"a": 3, "c": 4}]),
            [{"a": 1, "b": 2, "c": None}, {"a": 3, "b": None, "c": 4}],
        ),
        (
            pa.array([86_399_999_999_999], pa.timestamp("ns")),
            pa.nulls(1),
            [datetime(1970, 1, 1, 23, 59, 59, 999999), None],
        ),
    ],
)
def test_parquet_files_of_other_types_keep_their_values(inbox, first, second, values, is_together):
    for n, column in enumerate([first, second]):
        pq.write_table(pa.table({"n": [n], "v": column}), inbox.folder / f"{n}.parquet")
        if n or not is_together:
            inbox.stream("format => 'parquet'")
    assert [value for _, value in inbox.lake.rows("s")] == (values or first.to_pylist() + second.to_pylist())


@pytest.mark.parametrize(
    ("first", "second", "options"),
    [([1.5], [2**53 + 1], ""), ([1], ["x"], ""), ([{"a": 1.0}], [{"a": 1.7}], ", schema => 'v STRUCT<a: INT>'")],
)
def test_a_parquet_value_that_would_change_is_named_or_rescued(inbox, first, second, options):
    pq.write_table(pa.table({"v": first}), inbox.folder / "1.parquet")
    inbox.stream(options := f"format => 'parquet'{options}")
    pq.write_table(pa.table({"v": second}), inbox.folder / "2.parquet")
    with pytest.raises(RefreshError, match=r"2\.parquet has .* in the column 'v'"):
        inbox.stream(options)
    inbox.stream(options + RESCUE)
    assert rescued(inbox) == [{"v": second[0]}]


@pytest.mark.parametrize("number", ["99999999999999.99", "0.123456789012345678", "1.2345678901234567891e+5"])
def test_digits_that_a_double_would_change_are_kept(inbox, number):
    ingest(inbox, CSV, "a\n0.1\n", f"a\n{number}\n", "a\n1e-05\n")
    assert inbox.lake.column("s", "a") == sorted(map(Decimal, ["0.1", number, "1e-05"]))


@pytest.mark.parametrize(
    ("options", "first", "second", "hint", "values"),
    [
        (
            CSV,
            "a\n2027-01-01\n",
            "a\n2027-01-01 05:00\n",
            "a TIMESTAMP",
            [datetime(2027, 1, 1, hour, tzinfo=timezone.utc) for hour in (0, 5)],
        ),
        (JSON, '{"a": {"x": 1}}', '{"a": {"x": "hi"}}', "a.x STRING", [{"x": "1"}, {"x": "hi"}]),
        (JSON, '{"a": {"x": 1}}', '{"a": "hi"}', "a STRING", ["hi", '{"x":1}']),
    ],
)
def test_the_hint_that_an_error_suggests_works(inbox, options, first, second, hint, values):
    with pytest.raises(RefreshError, match="schemaHints"):
        ingest(inbox, options, first, second)
    inbox.stream(f"{options}, schemaHints => '{hint}'")
    assert [value for (value,) in inbox.lake.rows("s")] == values


@pytest.mark.parametrize(
    ("options", "first", "second"),
    [(CSV, "i,a\n1,\n", "i,a\n2,10\n"), (JSON, '{"i": 1, "a": null}', '{"i": 2, "a": 10}')],
)
def test_a_column_that_has_had_no_value_takes_the_type_of_its_first(inbox, options, first, second):
    ingest(inbox, options, first, second)
    assert inbox.lake.rows("s") == [(1, None), (2, 10)]


@pytest.mark.parametrize("format_", ["json", "parquet"])
@pytest.mark.parametrize(
    ("first", "second"),
    [([], [1]), ([], ["x"]), ({"x": None, "y": 1}, {"x": 5, "y": 1}), ({"x": None}, {"x": {"z": 1}})],
)
def test_so_does_a_list_or_a_field(inbox, format_, first, second):
    for row in ({"i": 1, "a": first}, {"i": 2, "a": second}):
        pq.write_table(pa.Table.from_pylist([row]), parquet := io.BytesIO())
        ingest(inbox, f"format => '{format_}'", json.dumps(row) if format_ == "json" else parquet.getvalue())
    assert inbox.lake.rows("s") == [(1, first), (2, second)]


@pytest.mark.parametrize(
    ("options", "contents", "cause"),
    [
        (f"{JSON}, mode => 'DROPMALFORMED'", ['[{"a": 1}, {"a": x}, {"a": 3}]'], "the rest can't be read"),
        (JSON, ['{"a": 1, "a": 2}'], "one key two values"),
        (CSV, ["id,amt\n1,5\n2,6\n\nregion,n,total\nEU,1,5\nUS,1,6\nAS,2,3\nAF,1,1"], "3 fields where the file has 2"),
        (CSV + RESCUE, ["id,a\n1,2\n", "3,4\n5,6\n"], "has none of the columns id, a"),
        (CSV, ["i,a\nx,y\n\ufeffi,a\nz,w\n"], "repeats the header"),
    ],
)
def test_what_would_lose_rows_or_values_is_an_error(inbox, options, contents, cause):
    with pytest.raises(RefreshError, match=cause):
        ingest(inbox, options, *contents)
