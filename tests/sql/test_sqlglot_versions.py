"""Syntax that sqlglot's versions read differently. ``make test-oldest-sqlglot`` runs these on the oldest."""

import pytest
from sqlglot import exp

from airflow_refresh_provider.errors import QueryError
from airflow_refresh_provider.sql.lexicon import lexicon_of
from airflow_refresh_provider.sql.parsing import parse_sql, parse_to_rewrite, written_back
from airflow_refresh_provider.sql.repairs.refusals import Misread, misreads
from airflow_refresh_provider.sql.spark import syntax
from airflow_refresh_provider.sql.translation import Translator
from airflow_refresh_provider.stored import digest

GROUPINGS = [
    ("a - b % c", "a - (b % c)"),
    ("a % b * c / d", "((a % b) * c) / d"),
    ("a + b % c % d * e - f", "(a + (((b % c) % d) * e)) - f"),
    ("a = b IS NULL", "(a = b) IS NULL"),
    ("NOT a > b + 1 IS NOT TRUE", "NOT ((a > (b + 1)) IS NOT TRUE)"),
    ("a = b IS DISTINCT FROM c", "(a = b) IS DISTINCT FROM c"),
    ("1 UNION ALL SELECT 2 INTERSECT SELECT 3", "1 UNION ALL (SELECT 2 INTERSECT SELECT 3)"),
    ("1 EXCEPT SELECT 2 INTERSECT SELECT 3 LIMIT 1", "1 EXCEPT (SELECT 2 INTERSECT SELECT 3) LIMIT 1"),
]
IN_SPARK = [
    ("a % b div c", "(a % b) div c"),
    ("a = b IN (c)", "(a = b) IN (c)"),
    ("a < b NOT BETWEEN c AND d", "(a < b) NOT BETWEEN c AND d"),
    ("a - INTERVAL 1 MONTH + 7", "(a - INTERVAL 1 MONTH) + 7"),
    ("a + INTERVAL '- 1 day' + '2 hours'::INTERVAL", "(a + INTERVAL '-1' DAY) + '2 hours'::INTERVAL"),
    ("extract(dow FROM a)", "dayofweek(a)"),
    ("a = b < c", "(a = b) < c"),
    ("a = like(b, c)", "a = (like(b, c))"),
    ("1.50BD + 0BD - 1e3bd", "'1.50'::DECIMAL(3, 2) + '0'::DECIMAL(1, 0) - '1e3'::DECIMAL(4, 0)"),
]


def outline(tree):
    """Its operators and operands in prefix order, which shows the grouping with no parentheses."""
    nodes = (node for node in tree.walk(bfs=False) if not isinstance(node, exp.Paren))
    return [(node.key, node.name if node.is_leaf() else "") for node in nodes]


@pytest.mark.parametrize("dialect", ["duckdb", "postgres"])
@pytest.mark.parametrize(("written", "meant"), GROUPINGS)
def test_operators_bind_as_in_the_engine(written, meant, dialect):
    assert outline(parse_to_rewrite(f"SELECT {written}", dialect)) == outline(
        parse_to_rewrite(f"SELECT {meant}", dialect)
    )


@pytest.mark.parametrize(("written", "meant"), GROUPINGS + IN_SPARK)
def test_operators_bind_as_in_spark(written, meant):
    ours, sparks = (syntax.parse(f"SELECT {text}", "databricks") for text in (written, meant))
    assert outline(ours) == outline(sparks)


@pytest.mark.parametrize(
    ("written", "value"),
    [
        (r"\u00e9\U0001F600\uD83D\uDE00\uD83D", "é😀😀?"),
        (r"\101\0\Z\b", "A\0\x1a\b"),
        (r"\d\%\_\\u0041\'\"", "d\\%\\_\\u0041'\""),
    ],
)
def test_spark_s_escapes(written, value):
    assert parse_sql(f"'{written}'", "databricks").name == value


@pytest.mark.parametrize(
    ("dialect", "query"),
    [
        ("postgres", "SELECT a FROM t GROUP BY ROLLUP (a, (b, c)), d, GROUPING SETS (CUBE (e), ())"),
        ("postgres", r"SELECT a -> 'b' ->> 0, DATE_PART('dow', a), e'\\d+\n''', cube(a) FROM t"),
        ("duckdb", r"SELECT [{'a': (SELECT 1)}, {'a': 2}], ARG_MAX_NULL(a, b), e'\\'"),
        ("databricks", "SELECT * FROM t PIVOT(SUM(a) + 1 AS x, MAX(b) AS y, 2 * MIN(a) FOR c IN (1))"),
        ("mysql", "SELECT 5 - -1 FROM t"),
        ("postgres", "SELECT INTERVAL '1 day 02:00:00', INTERVAL '.5 day', INTERVAL '1 day ago', INTERVAL 'P1M'"),
        ("postgres", "SELECT a + INTERVAL '1 MONTH' + 7 * b, a - INTERVAL '1 DAY' + '2 hours'"),
        ("postgres", "SELECT a > b - INTERVAL '1 DAY' AND (c OR d)"),
        ("duckdb", "SELECT INTERVAL '1.5 DAYS', a + INTERVAL '1' MONTH + 1"),
    ],
)
def test_a_query_is_written_back_as_it_was(dialect, query):
    assert written_back(parse_to_rewrite(query.replace("- -", "--"), dialect), dialect) == query


@pytest.mark.parametrize(
    ("dialect", "written", "meant"),
    [
        ("postgres", "|/ a + b", "SQRT(a + b)"),
        ("postgres", "a ? b::text", "a ? CAST(b AS TEXT)"),
        ("postgres", "@ a", "ABS(a)"),
        ("postgres", "a ^@ 'x'", "STARTS_WITH(a, 'x')"),
        ("postgres", "1_000 + 0x10", "1000 + 16"),
        ("postgres", 'a::"char"', 'CAST(a AS "char")'),
        ("postgres", "U&'it''s'", "U&'it''s'"),
        ("postgres", "a IS NOT NULL IS TRUE", "a IS NOT NULL IS TRUE"),
        ("postgres", "a NOTNULL IS TRUE", "a IS NOT NULL IS TRUE"),
        ("postgres", "a = NOT b IS NULL", "a = (NOT b IS NULL)"),
        ("duckdb", "a ~ 'x'", "REGEXP_MATCHES(a, 'x')"),
        ("duckdb", "a <=> b", "LIST_COSINE_DISTANCE(a, b)"),
        ("duckdb", "a ->> 'b.c'", "a ->> '$.\"b.c\"'"),
    ],
)
def test_rare_syntax_keeps_its_meaning_or_is_refused(dialect, written, meant):
    try:
        result = written_back(parse_to_rewrite(written, dialect), dialect)
    except Misread:
        with pytest.raises(QueryError, match="needs a newer sqlglot"):
            Translator("trino", lambda table: [], is_vouched=True).translate(written, dialect)
    else:
        assert result == meant


@pytest.mark.parametrize(
    "value",
    [
        "INTERVAL '1 day 02:00'",
        "INTERVAL '1.5 days'",
        "[-(SELECT 1), 2]",
        r"e'\\n'",
        "[1.0, 2.0] <=> [2.0, 1.0]",
        "20 / mod(7, 4)",
        "regexp_replace('abc', '[a-z]', 'x', 'g'::text)",
        "TIMESTAMP '2027-01-10' - date_add(TIMESTAMP '2027-01-01', INTERVAL 2 DAY)",
    ],
)
def test_duckdb_s_own_sql_over_files_keeps_its_values_or_is_refused(value):
    query = f"SELECT *, {value} FROM files"
    connection = pytest.importorskip("duckdb").connect()  # Python 3.10 is tested without the lakehouse.
    translator = Translator("duckdb", lambda table: [], hidden={"files": ["_metadata"]})
    connection.execute("CREATE TABLE files AS SELECT 1 AS k, 'path' AS _metadata")
    [(k, _, expected)] = connection.execute(query).fetchall()
    if "<=>" in value and misreads("a <=> b", "duckdb", "LIST_COSINE_DISTANCE(a, b)"):
        with pytest.raises(QueryError, match="needs a newer sqlglot"):
            translator.translate(query, "duckdb")
    else:
        rewritten = translator.translate(query, "duckdb")
        assert connection.execute(rewritten).fetchall() == [(k, expected)]


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("2 * mod(a, 4)", "2 * (a % 4)"),
        ("b / mod(a, 4) % mod(c, 3)", "b / (a % 4) % (c % 3)"),
        ("b + mod(a, 4) * 2", "b + a % 4 * 2"),
    ],
)
def test_a_call_of_mod_keeps_its_grouping(written, meant):
    assert parse_sql(written, "postgres").sql("postgres") == meant


def test_the_zone_of_date_trunc_is_never_dropped():
    query = "SELECT date_trunc('day', date_trunc('hour', coalesce(a, (ARRAY[b, c])[1])), 'Europe/Paris') FROM t"
    tree = parse_sql(query, "postgres")
    assert "Europe/Paris" in tree.sql("postgres")
    assert "HOUR" in [it.text("unit") for it in tree.find_all(exp.TimestampTrunc)]
    with pytest.raises(QueryError, match="isn't known to keep the meaning"):
        Translator("duckdb", lambda table: []).translate("SELECT date_trunc('day', now(), 'UTC')", "postgres")


def test_mysql_s_other_dashes_are_left_alone():
    arrow, number = parse_sql("SELECT a->>'$.b', 1e-5 -- c", "mysql").expressions
    assert (arrow.key, number.name) == ("jsonextractscalar", "1e-5")


def test_a_distance_between_vectors_is_not_taken_for_equality():
    assert "<=>" in written_back(parse_to_rewrite("a <=> b", "postgres"), "postgres")


def test_an_empty_key_of_json_is_not_dropped():
    assert written_back(parse_to_rewrite("j ->> ''", "postgres"), "postgres") == "j OPERATOR(->>) ''"


def test_such_syntax_in_quotes_or_comments_is_not_refused():
    query = """SELECT 'a@b |/ 1_000' AS "@", $$@$$, a @> b /* @ */ FROM t"""
    assert len(parse_to_rewrite(query, "postgres").expressions) == 3


@pytest.mark.parametrize(
    ("dialect", "released"),
    [
        ("bigquery", "864f45"),
        ("drill", "333d50"),
        ("duckdb", "12a9de"),
        ("materialize", "12a9de"),
        ("mysql", "85dc11"),
        ("oracle", "b7d50c"),
        ("redshift", "4927d0"),
        ("snowflake", "afbdf9"),
        ("spark", "be10ae"),
        ("sqlite", "a50df5"),
        ("starrocks", "396dc4"),
        ("trino", "5c936d"),
        ("tsql", "08a0c5"),
    ],
)
def test_comments_and_quotes_are_those_that_stored_fingerprints_were_made_with(dialect, released):
    parts = [sorted(part) if isinstance(part, frozenset) else part for part in lexicon_of(dialect)]
    assert digest(parts, length=6) == released
