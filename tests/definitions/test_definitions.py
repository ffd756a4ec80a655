import codecs
import re

import pytest

from airflow_refresh_provider.definitions.cache import Cache
from airflow_refresh_provider.definitions.loading import Parser, load_project
from airflow_refresh_provider.model.pipeline import Column, Expectation
from airflow_refresh_provider.timing.schedules import CronSchedule, EverySchedule, OnUpdate
from tests.support.definitions import pipeline_of, project_of

LAKEHOUSE = Parser("databricks", True, {})

CDC = "CREATE STREAMING TABLE t; APPLY CHANGES INTO t FROM STREAM s KEYS (id)"


def view(header="", query="SELECT * FROM t", name="v"):
    return f"CREATE MATERIALIZED VIEW {name} {header} AS {query};\n"


@pytest.mark.parametrize(
    ("header", "schedule"),
    [
        ("", None),
        ("SCHEDULE EVERY 1 HOUR", EverySchedule(3600)),
        ("schedule refresh every 2 weeks", EverySchedule(1_209_600)),
        ("SCHEDULE CRON '0 0 6 * * ?'", CronSchedule("0 0 6 * * ?")),
        ("SCHEDULE REFRESH CRON \"0 6 * * *\" AT TIME ZONE 'PST'", CronSchedule("0 6 * * *", "PST")),
        ("TRIGGER ON UPDATE", OnUpdate()),
        ("TRIGGER /* a /* b */ c */ ON -- ;\n UPDATE AT MOST EVERY INTERVAL 5 MINUTES", OnUpdate(300)),
        ("TRIGGER ON UPDATE AT MOST EVERY INTERVAL '0' SECOND", OnUpdate(0)),
        ("TRIGGER ON UPDATE AT MOST EVERY INTERVAL '1 hour' COMMENT 'x'", OnUpdate(3600)),
    ],
)
def test_schedules(header, schedule):
    assert pipeline_of(view(header)).schedule == schedule


@pytest.mark.parametrize(
    ("opening", "kind"),
    [
        ("CREATE OR REFRESH PRIVATE MATERIALIZED VIEW IF NOT EXISTS", "materialized_view"),
        ("CREATE OR REPLACE TEMPORARY LIVE TABLE", "materialized_view"),
        ("create or replace streaming table", "streaming_table"),
        ("CREATE STREAMING LIVE TABLE", "streaming_table"),
    ],
)
def test_openings(opening, kind):
    assert pipeline_of(f"{opening} x AS (SELECT * FROM t)").kind == kind


def test_clauses_in_any_order():
    pipeline = pipeline_of("""CREATE MATERIALIZED VIEW v (
        id BIGINT NOT NULL COMMENT 'it''s, the key', tags MAP<STRING, ARRAY<INT>>, cost DECIMAL(10, 2),
        twice INT GENERATED ALWAYS AS (CAST(id AS INT) * 2),
        CONSTRAINT cheap EXPECT (cost < 5) ON VIOLATION DROP ROW
        CONSTRAINT known EXPECT (id IN (1, 2)) ON VIOLATION FAIL UPDATE
      ) TBLPROPERTIES (refresh.max_wait = '2 minutes', 'quality' 'gold', 'refresh.sources' = 'a.b.c, d')
      REFRESH POLICY INCREMENTAL STRICT TRIGGER ON UPDATE PARTITIONED BY (id) COMMENT "Costs"
      AS WITH x AS (SELECT * FROM t) SELECT * FROM x""")
    assert pipeline.columns == (
        Column("id", "BIGINT", "it's, the key"),
        Column("tags", "MAP<STRING, ARRAY<INT>>"),
        Column("cost", "DECIMAL(10, 2)"),
        Column("twice", "INT", generated="CAST(id AS INT) * 2"),
    )
    assert pipeline.expectations[1:] == (
        Expectation("cheap", "cost < 5", "drop"),
        Expectation("known", "id IN (1, 2)", "fail"),
    )
    assert (pipeline.options.max_wait, pipeline.properties) == (120, {"quality": "gold"})
    assert (pipeline.policy, pipeline.partitioned_by, pipeline.comment) == ("incremental_strict", ("id",), "Costs")
    assert pipeline.source_names == ["a.b.c", "main.default.d", "main.default.t"]


@pytest.mark.parametrize(
    ("query", "sources"),
    [
        ("SELECT /*+ broadcast(r) */ * FROM a JOIN b r USING (id)", "a b"),
        ("WITH a AS (SELECT * FROM a), c AS (SELECT * FROM A JOIN d), d AS (SELECT 1) SELECT * FROM c, d", "a d"),
        ("WITH RECURSIVE r AS (SELECT 1 FROM a UNION ALL SELECT 1 FROM r) SELECT * FROM r", "a"),
        (
            "SELECT (SELECT max(x) FROM a) FROM (WITH b AS (SELECT 1) SELECT * FROM b) s WHERE x IN (SELECT x FROM b)",
            "a b",
        ),
        ("SELECT extract(year FROM d), 'FROM x' FROM LIVE.a, range(3) LATERAL VIEW explode(z) e AS y", "a"),
        ("SELECT * FROM IDENTIFIER('default.' || 'A') UNION ALL SELECT * FROM `Größe`", "a größe"),
        ("SELECT begin, 'a\\\\', r'\\' FROM stream", "stream"),
        ("SELECT * FROM VALUES (1), (2)", ""),
    ],
)
def test_sources(query, sources):
    assert pipeline_of(view(query=query)).source_names == [f"main.default.{name}" for name in sources.split()]


def test_paths_keep_their_case_and_start_from_the_file():
    query = "SELECT * FROM delta.`/Data/T`, delta.`../t`, json.`s3://Bucket/x`, read_files('in/*.csv')"
    assert pipeline_of(view(query=query)).source_names == [
        "/defs/in/*.csv",
        "delta.`/Data/T`",
        "delta.`/t`",
        "s3://Bucket/x",
    ]


@pytest.mark.parametrize(
    ("query", "streams"),
    [
        ("SELECT x, stream s, watermark, delay FROM b, STREAM a WHERE x IS DISTINCT FROM stream", [("a", False)]),
        ("SELECT * FROM a JOIN b", [("a", False)]),
        ("SELECT * FROM b JOIN STREAM a x", [("a", False)]),
        ("SELECT * FROM STREAM(LIVE.a) WITH (SKIPCHANGECOMMITS) x JOIN b", [("a", True)]),
        (
            "SELECT * FROM STREAM a UNION ALL SELECT * FROM stream (b) with (skipChangeCommits)",
            [("a", False), ("b", True)],
        ),
        ("WITH l AS (SELECT * FROM b), s AS (SELECT * FROM a) SELECT * FROM s JOIN l", [("a", False)]),
    ],
)
def test_streams(query, streams):
    references = pipeline_of(f"CREATE STREAMING TABLE s AS {query}").query.references
    assert [(ref.source.parts[-1], ref.skip_change_commits) for ref in references if ref.stream] == streams


def test_use_and_set_hold_for_the_rest_of_their_file():
    first = f"{view(name='a')} USE CATALOG c; USE SCHEMA s; SET STATEMENT_TIMEOUT = '6h'; {view(name='b')}"
    project = project_of(f"{first} USE d.e; SET STATEMENT_TIMEOUT = 90; {view(name='f')}", view(name="g"))
    assert {name: (p.timeout, *p.source_names) for name, p in project.pipelines.items()} == {
        "main.default.a": (None, "main.default.t"),
        "c.s.b": (21_600, "c.s.t"),
        "d.e.f": (90, "d.e.t"),
        "main.default.g": (None, "main.default.t"),
    }


@pytest.mark.parametrize(
    ("changes", "schedule"),
    [
        (["ADD TRIGGER ON UPDATE"], OnUpdate()),
        (["ADD TRIGGER ON UPDATE", "ALTER SCHEDULE EVERY 5 MINUTES"], EverySchedule(300)),
        (["ADD SCHEDULE EVERY 1 DAY", "ALTER TRIGGER ON UPDATE AT MOST EVERY INTERVAL 1 HOUR"], OnUpdate(3600)),
        (["ADD TRIGGER ON UPDATE", "DROP SCHEDULE"], None),
    ],
)
def test_alter_applies_after_every_create(changes, schedule):
    assert pipeline_of(*(f"ALTER MATERIALIZED VIEW v {change}" for change in changes), view()).schedule == schedule


def test_views_resolve_to_their_tables_and_count_as_one():
    views = "CREATE VIEW w AS SELECT * FROM x JOIN b; CREATE TEMPORARY VIEW x (n) COMMENT 'c' AS SELECT 1 FROM a"
    pipeline = pipeline_of(view("TRIGGER ON UPDATE", "SELECT * FROM w JOIN c"), views)
    groups = {name: [source.parts[-1] for source in group] for name, group in pipeline.trigger_groups.items()}
    assert groups == {"main.default.w": ["a", "b"], "main.default.c": ["c"]}
    assert pipeline.files == ("/defs/0.sql", "/defs/1.sql")


def test_variables():
    query = "SELECT j:a, b::int, ':x', '${n}' /* ${gone} */ FROM IDENTIFIER(:t) WHERE c = :text AND d = :n"
    pipeline = pipeline_of(
        view("SCHEDULE EVERY ${n} HOURS", query, "${env}_c.s.v"), env="dev", n=2, t="a.b.c", text="it's"
    )
    assert (pipeline.name, pipeline.schedule, pipeline.source_names) == ("dev_c.s.v", EverySchedule(7200), ["a.b.c"])
    assert pipeline.query.render(lambda _: "r").endswith(
        "':x', '2' /* ${gone} */ FROM r AS `c` WHERE c = 'it\\'s' AND d = 2"
    )
    assert pipeline.query.text == query


def test_notebooks_and_unrelated_statements():
    project = project_of("""-- Databricks notebook source
-- MAGIC %md Don't panic; it's ${fine}

-- COMMAND ----------

CREATE LIVE TABLE a AS SELECT 1

-- COMMAND ----------

GRANT SELECT ON other TO x; REFRESH MATERIALIZED VIEW a FULL ASYNC;
CREATE LIVE TABLE b CLUSTER BY (x) AS SELECT * FROM LIVE.a""")
    parents = {name: list(above) for name, above in project.parents.items()}
    assert (project.errors, parents) == ([], {"main.default.a": [], "main.default.b": ["main.default.a"]})
    assert [warning.place.line for warning in project.warnings] == [10, 10, 11]


def test_postgres_folds_only_unquoted_names():
    query = """SELECT $$a;b$$, 'c\\', x[1:n] FROM "Raw".Orders, generate_series(1, 2)"""
    pipeline = pipeline_of(view(query=query, name='Gold."Daily"'), dialect="postgres")
    assert (pipeline.name, pipeline.source_names) == ("gold.Daily", ["Raw.orders"])


def test_postgres_tells_quoted_ctes_and_users_functions_from_what_they_resemble():
    query = 'WITH "U" AS (SELECT 1) SELECT * FROM u, "U", json_orders(), json_each(x) WITH NO DATA'
    assert pipeline_of(view(query=query), dialect="postgres").source_names == ["json_orders()", "u"]


def test_only_a_changed_query_changes_the_fingerprint():
    def fingerprint(header, query):
        return pipeline_of(view(header, query)).fingerprint

    original = fingerprint("", "SELECT sum(a) AS total FROM t WHERE b = 'x'")
    assert fingerprint("SCHEDULE EVERY 1 DAY", "select SUM( a ) as total -- hi\r\nfrom t where b='x'") == original
    assert fingerprint("", "SELECT sum(a) AS total FROM t WHERE b = 'X'") != original
    assert fingerprint("", "SELECT sum(a) AS Total FROM t WHERE b = 'x'") != original


@pytest.mark.parametrize(
    ("text", "culprit", "message"),
    [
        (view("SCHEDULE EVERY 1 MONTH"), "1 MONTH", "seconds to weeks"),
        (view("SCHEDULE EVERY 0 HOURS"), "0 HOURS", "above 0"),
        (view("SCHEDUEL EVERY 1 DAY"), "SCHEDUEL", "Did you mean 'SCHEDULE'"),
        (view("SCHEDULE CRON '0 5 * * * *'"), "'0 5", "Unix cron"),
        (view("SCHEDULE CRON '0 0 6 ? * 2-FRI'"), "'0 0", "two names or two numbers"),
        (view("SCHEDULE CRON '0 0 * * * ?' AT TIME ZONE 'Mars'"), "'Mars", "Unknown time zone"),
        (view("TRIGGER ON UPDATE AT MOST EVERY 5 MINUTES"), "5 MIN", "Expected INTERVAL"),
        (view("SCHEDULE EVERY 1 DAY TRIGGER ON UPDATE"), "TRIGGER", "refresh.backup_schedule"),
        (view("TBLPROPERTIES ('refresh.max_wiat' = '1')"), "'refresh", "Did you mean 'refresh.max_wait'"),
        (view("TBLPROPERTIES ('refresh.condition' = 'SOME')"), "'SOME", "ANY_UPDATED or ALL_UPDATED"),
        (view("WITH ROW FILTER f ON (a)"), "ROW FILTER", "ROW FILTER is not supported"),
        (view("(a INT MASK f)"), "MASK", "MASK is not supported"),
        (view("(a INT, A INT)"), "A INT", "declared twice"),
        ("CREATE FLOW f AS INSERT INTO t BY NAME SELECT * FROM STREAM s", "CREATE", "No file here defines"),
        ("CREATE STREAMING TABLE t", "CREATE", "neither a query nor a flow"),
        (f"{CDC} SEQUENCE BY n STORED AS SCD TYPE 3", "3", "Expected 1 or 2"),
        (f"{CDC} SEQUENCE BY n TRACK HISTORY ON a", "TRACK", "is for SCD TYPE 2"),
        (f"{CDC} APPLY AS TRUNCATE WHEN x SEQUENCE BY n STORED AS SCD TYPE 2", "APPLY AS", "is for SCD TYPE 1"),
        (f"{CDC} SEQUENCE BY n; CREATE FLOW g AS INSERT ONCE INTO t BY NAME SELECT 1", "CREATE", "can't share it"),
        (f"{CDC} SEQUENCE BY n; APPLY CHANGES INTO t FROM STREAM r KEYS (id) SEQUENCE BY n", "CREATE", "same name"),
        ("CREATE FOREIGN CATALOG c USING CONNECTION pg OPTIONS (host 'x')", "host", "only option is database"),
        (
            "CREATE STREAMING TABLE s AS SELECT * FROM STREAM t WATERMARK ts DELAY OF INTERVAL 1 HOUR",
            "WATER",
            "WATERMARK",
        ),
        ("CREATE STREAMING TABLE s AS SELECT median(a) FROM STREAM t", "SELECT", "Use a materialized view"),
        ("CREATE STREAMING TABLE s AS SELECT * FROM a LEFT JOIN STREAM t", "SELECT", "optional side"),
        ("CREATE MATERIALISED VIEW v AS SELECT 1", "MATERIALISED", "Did you mean 'MATERIALIZED'"),
        ("CRAETE MATERIALIZED VIEW v AS SELECT 1", "MATERIALIZED", "looks like a definition"),
        ("CREATE MATERIALIZED VIEW v SELECT 1", "SELECT", "Expected AS and a query"),
        (view(query="SELECT a FROM t WHERE b = = 1"), "= 1", "doesn't parse"),
        (view(query="TABLE t"), "TABLE", "Write SELECT"),
        (
            "CREATE STREAMING TABLE s AS SELECT * FROM read_files('/*.csv') UNION ALL SELECT * FROM read_files('/*.csv', sep => ';')",
            "CREATE",
            "streamed twice",
        ),
        (view(query="DELETE FROM t"), "DELETE", "only reads"),
        (view(query="SELECT 'oops FROM t"), "'oops", "never closed"),
        (view(query="SELECT * FROM ${nope}.t"), "${nope}", "--var nope="),
        (view(query="SELECT * FROM t VERSION AS OF 1"), "t VERSION", "Time travel"),
        (view(query="SELECT * FROM STREAM t"), "CREATE", "can't read a STREAM"),
        (view(query="SELECT * FROM read_files('/x', formt => 'csv')"), "formt", "Did you mean 'format'"),
        (view(query=f"SELECT {'(' * 40}(1){')' * 40}"), "(1)", "limit is 40"),
        (view(query=f"SELECT {'NOT ' * 5000}x"), "SELECT", "nested too deeply"),
        (view(name="`../up`"), "`../up`", "can't name a folder"),
        (view("TRIGGER ON UPDATE", "SELECT 1"), "CREATE", "reads no table"),
        (view("TRIGGER ON UPDATE", "SELECT * FROM f(1)"), "CREATE", r"f\(\) can't be probed"),
        ("ALTER MATERIALIZED VIEW v DROP SCHEDULE", "ALTER", "No file here defines"),
        (f"SET STATEMENT_TIMEOUT = 'long'; {view()}", "'long'", "not a length of time"),
    ],
)
def test_errors_give_the_place_and_the_cause(text, culprit, message):
    project = project_of(f"-- é\r\n\r\n{text}")
    [error] = project.errors
    assert re.search(message, error.message), error
    assert (error.place.line, error.place.column) == (3, text.index(culprit) + 1)
    assert not project.pipelines


def test_one_pass_reports_every_error_and_keeps_what_is_good():
    twice_bad = view("SCHEDULE EVERY ${long_name} YEARS TBLPROPERTIES ('refresh.x' = '1')", name="a")
    project = project_of(twice_bad + view(name="good") + view(query="SELECT FROM", name="b"), long_name=1)
    assert [(error.place.line, error.place.column) for error in project.errors[:2]] == [(1, 43), (1, 77)]
    assert (len(project.errors), list(project.pipelines)) == (3, ["main.default.good"])


def test_duplicates_and_cycles_name_every_file():
    reads = [view(query=f"SELECT * FROM {source}", name=name) for name, source in ("ab", "bc", "ca", "da")]
    project = project_of(view(), view(name="main.default.V"), *reads)
    assert [set(re.findall(r"\d(?=\.sql)", error.message)) for error in project.errors] == [{"0", "1"}] * 2 + [
        {"2", "3", "4"}
    ] * 3
    assert list(project.pipelines) == ["main.default.d"]


def test_a_pipeline_over_a_broken_view_is_held_back():
    project = project_of("CREATE VIEW t AS SELECT FROM", view())
    assert not project.pipelines
    assert "which has an error" in project.errors[1].message


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
        lambda text: text.rstrip(";\n").replace(" VIEW", "\u00a0view").encode(),
    ],
)
def test_files_as_people_save_them(tmp_path, save):
    text = "-- Umsätze\n" + view("TRIGGER ON UPDATE", "SELECT a -- why\nFROM Straße", "größe")
    (tmp_path / "Ü.SQL").write_bytes(save(text))
    [pipeline], clean = load_project([tmp_path], LAKEHOUSE).pipelines.values(), pipeline_of(text)
    assert (pipeline.name, pipeline.schedule, pipeline.query, pipeline.place.line) == (
        clean.name,
        clean.schedule,
        clean.query,
        2,
    )


@pytest.mark.parametrize(
    ("data", "message"),
    [(b"\n-- caf\xe9", "2:7: Byte 0xe9"), ("SELECT 1".encode("utf-16-le"), "NUL bytes"), (b" " * 10_485_761, "10 MB")],
    ids=["latin-1", "utf-16", "large"],
)
def test_unreadable_files(tmp_path, data, message):
    (tmp_path / "a.sql").write_bytes(data)
    [error] = load_project([tmp_path], LAKEHOUSE).errors
    assert message in str(error)


def test_the_cache_follows_content_and_survives_damage(tmp_path, monkeypatch):
    file, cache = tmp_path / "a.sql", Cache(tmp_path / "cache")
    file.write_text(view(name="a"))
    first = load_project([file], LAKEHOUSE, cache)
    with monkeypatch.context() as patch:
        patch.delattr(Parser, "parse")
        assert load_project([file], LAKEHOUSE, cache) == first
    file.write_text(view(name="b"))
    assert list(load_project([file], LAKEHOUSE, cache).pipelines) == ["main.default.b"]
    next((tmp_path / "cache").rglob("*.json")).write_text("{")
    assert list(load_project([file], LAKEHOUSE, cache).pipelines) == ["main.default.b"]
