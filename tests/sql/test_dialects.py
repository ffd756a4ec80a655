"""Each dialect's comments, quotes and names."""

import pytest
import sqlglot
from sqlglot import exp

from airflow_refresh_provider import TableUpdate
from airflow_refresh_provider.model.naming import table_parts
from airflow_refresh_provider.sql.lexicon import from_sqlglot, lexicon_of
from airflow_refresh_provider.sql.parsing import parse_sql
from airflow_refresh_provider.sql.quoting import quote_name, quote_string
from airflow_refresh_provider.sql.tokens import code_tokens
from tests.support.definitions import pipeline_of, project_of

NOT_SQL = ("", "dax", "prql", "tableau")
DIALECTS = [dialect.value for dialect in sqlglot.Dialects if dialect.value not in NOT_SQL]


@pytest.mark.parametrize(
    ("dialect", "query", "source"),
    [
        ("mysql", "SELECT a # it's\nFROM t", ("t",)),
        ("mysql", "SELECT a # a; b\nFROM t", ("t",)),
        ("mysql", "SELECT 5--1 AS a FROM t", ("t",)),
        ("mysql", r'SELECT "it\"s;" FROM `a``b`', ("a`b",)),
        ("doris", r"SELECT 'it\'s;' # it's" "\nFROM `t`", ("t",)),
        ("clickhouse", "SELECT a #! it's\nFROM t", ("t",)),
        ("snowflake", "SELECT a // it's\nFROM t", ("T",)),
        ("snowflake", "SELECT $$it's;$$, 'http://x' FROM db..t", ("DB", "PUBLIC", "T")),
        ("duckdb", "SELECT 7 // 2, ['];'] FROM t", ("t",)),
        ("bigquery", "SELECT a FROM my-project.ds.t", ("my-project", "ds", "t")),
        ("bigquery", "SELECT t.a FROM my-project-123.ds.t", ("my-project-123", "ds", "t")),
        ("bigquery", "SELECT t.a FROM `my-project.ds.t`", ("my-project", "ds", "t")),
        ("bigquery", "SELECT t.a FROM `my-project`.ds.t", ("my-project", "ds", "t")),
        ("bigquery", "SELECT " + "'" * 3 + "it's;\n" + "'" * 3 + ' # "\nFROM ds.t', ("ds", "t")),
        ("bigquery", "SELECT a FROM `p.Sales`.Orders", ("p", "Sales", "Orders")),
        ("oracle", "SELECT a FROM t#1", ("T#1",)),
        ("tsql", "SELECT [it's;], N'x' FROM [dbo].[t]", ("dbo", "t")),
        ("tsql", "SELECT a FROM db..[a]]b] WITH (NOLOCK)", ("db", "dbo", "a]b")),
        ("sqlite", "SELECT [it's] FROM [my table]", ("my table",)),
        ("oracle", "SELECT q'[it's;]' FROM t", ("T",)),
        ("postgres", "SELECT $a1$it's;$a1$, b # 1 FROM t", ("t",)),
        ("trino", "SELECT a /* /* it's */ FROM t", ("t",)),
    ],
)
def test_a_query_is_read_as_its_dialect_reads_it(dialect, query, source):
    project = project_of(
        f"CREATE MATERIALIZED VIEW v AS {query};\nCREATE MATERIALIZED VIEW w AS SELECT 1", dialect=dialect
    )
    first, _ = sorted(project.pipelines.values(), key=lambda pipeline: pipeline.name)
    assert (project.errors, first.query.text, [it.parts for it in first.sources]) == ([], query, [source])
    bound = parse_sql(first.query.render(lambda _: "bound"), dialect)
    assert [(table.name, table.db, table.alias) for table in bound.find_all(exp.Table)] == [("bound", "", source[-1])]


@pytest.mark.parametrize(
    ("dialect", "comment"),
    [("mysql", "# it's"), ("mysql", "-- it's"), ("snowflake", "// it's"), ("bigquery", "# ${x};")],
)
def test_comments_between_clauses_keep_positions_and_change_no_fingerprint(dialect, comment):
    text = "{0}\nCREATE MATERIALIZED VIEW v {0}\nSCHEDULE EVERY 1 {1} AS SELECT a {0}\nFROM t {0}"
    commented, plain = (pipeline_of(text.format(remark, "DAY"), dialect=dialect) for remark in (comment, ""))
    assert commented.fingerprint == plain.fingerprint
    [error] = project_of(text.format(comment, "YEAR"), dialect=dialect).errors
    assert (error.place.line, error.place.column) == (3, 16)


def test_what_only_looks_like_a_comment_counts_in_the_fingerprint():
    text = "--it's between statements\nCREATE MATERIALIZED VIEW v AS SELECT 5--{}"
    first, second = (pipeline_of(text.format(n), dialect="mysql") for n in (1, 2))
    assert first.fingerprint != second.fingerprint


@pytest.mark.parametrize(("dialect", "name"), [("bigquery", "my-project.ds.v"), ("tsql", "[my db].[v]")])
def test_targets_and_triggers_take_such_names_too(dialect, name):
    target = pipeline_of(f"CREATE MATERIALIZED VIEW {name} AS SELECT 1", dialect=dialect).target
    assert table_parts(TableUpdate(name, conn_id="c").sources[0], dialect) == target.parts
    assert target.name == name.replace("[", "").replace("]", "")


@pytest.mark.parametrize(
    ("dialect", "text", "names"),
    [
        ("snowflake", "USE DATABASE d; USE SCHEMA s; CREATE MATERIALIZED VIEW v COMMENT = 'x' AS SELECT 1", ["D.S.V"]),
        ("tsql", "USE shop\nGO\nCREATE MATERIALIZED VIEW v AS SELECT 1 AS go\r\ngo\r\n", ["shop.dbo.v"]),
        ("oracle", "CREATE MATERIALIZED VIEW v AS SELECT 4 / 2 FROM dual\n/\n", ["V"]),
        ("mysql", "USE shop; CREATE MATERIALIZED VIEW v AS SELECT 1 FROM DUAL", ["shop.v"]),
    ],
)
def test_scripts_as_each_system_s_tools_save_them(dialect, text, names):
    pipeline = pipeline_of(text, dialect=dialect)
    assert [pipeline.name, *pipeline.source_names] == names


@pytest.mark.parametrize(
    ("dialect", "name"), [("bigquery", "ds.events_*"), ("oracle", "t@link"), ("postgres", 'U&"t"')]
)
def test_a_name_that_would_be_cut_short_is_refused(dialect, name):
    [error] = project_of(f"CREATE MATERIALIZED VIEW v AS SELECT a FROM {name}", dialect=dialect).errors
    assert "can't be followed" in error.message or "near '&'" in error.message  # An older sqlglot stops there itself.


def test_a_comment_that_mysql_runs_counts_in_the_fingerprint():
    text = "CREATE MATERIALIZED VIEW v AS SELECT 1 /*! + {} */ AS n"
    assert len({pipeline_of(text.format(n), dialect="mysql").fingerprint for n in (1, 2)}) == 2


@pytest.mark.parametrize("dialect", ["databricks", "postgres"])
def test_the_written_out_lexicons_are_sqlglot_s(dialect):
    assert lexicon_of(dialect) == from_sqlglot(dialect)


@pytest.mark.parametrize("dialect", DIALECTS)
def test_quoted_text_stays_one_token_with_its_value(dialect):
    text = 'it\'s "a" `b` [c]; -- # \\ /*'
    tokens = code_tokens(f"{quote_string(text, dialect)} {quote_name(text, dialect=dialect)}", dialect)
    assert [(token.kind, token.value) for token in tokens] == [("string", text), ("quoted", text)]
