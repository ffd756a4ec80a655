"""Checkpoints store fingerprints, so none may ever move. Those here are what 0.2.0 gave, with sqlparse 0.6."""

import subprocess
import sys

import pytest

from airflow_refresh_provider.sql.fingerprint import fingerprint_of
from airflow_refresh_provider.sql.keywords import KEYWORDS
from airflow_refresh_provider.sql.lexicon import lexicon_of
from airflow_refresh_provider.sql.tokens import tokenize


def fingerprint(query):
    return fingerprint_of(list(tokenize(query, lexicon_of("databricks"))))


@pytest.mark.parametrize(
    ("query", "stored"),
    [
        ("select sum(a) as total from t where b = 'x' group by all", "21511dad78a6c050"),
        ("select year, Value, data:level as Level, customer from Orders", "945a2d94534d508e"),
        ("select extension, attach, detach, materialized, row_format from t", "30db72b25ce2ffba"),
        ("select a from t qualify row_number() over (order by a) = 1", "f9eae7fb072cde07"),
    ],
)
def test_a_query_has_the_fingerprint_that_was_stored(query, stored):
    assert fingerprint(query) == stored


def test_no_keyword_has_come_or_gone():
    assert fingerprint(" ".join(sorted(KEYWORDS)).lower()) == "331b1289ede2c96d"


def test_definitions_are_read_without_sqlparse():
    program = """
import sys
sys.modules["sqlparse"] = None
from airflow_refresh_provider.definitions.loading import Parser
parsed = Parser("databricks", True, {}).parse("/v.sql", "CREATE MATERIALIZED VIEW v AS " + sys.argv[1])
print(parsed.pipelines[0].query.fingerprint)
"""
    query = "select extension from t"
    printed = subprocess.run([sys.executable, "-c", program, query], capture_output=True, text=True, check=True).stdout
    assert printed.strip() == fingerprint(query)
