"""Lakehouse pipelines over databases that are read whole."""

from dataclasses import replace
from datetime import date, datetime, timezone
from decimal import Decimal

import pytest

from airflow_refresh_provider.errors import QueryError, SourceError
from tests.support.cloud_systems import BigQuery, Databricks, MySQL, Snowflake, Trino, marked
from tests.support.systems import MariaDB, SQLite


def viewer(system, lake):
    """Refreshes a view whose query has ``{}`` for the foreign catalog and its schema."""
    schema = {SQLite: "main", Snowflake: "public", Databricks: "default"}.get(type(system)) or system.connection[
        "schema"
    ]
    lake.connect(under_test=system.environment.connection)
    return lambda query: lake.refresh(
        f"CREATE FOREIGN CATALOG far USING CONNECTION under_test; CREATE MATERIALIZED VIEW v AS {query.format(f'far.{schema}')}"
    )


@pytest.mark.parametrize("kind", [SQLite, MariaDB, *marked(MySQL, Trino, Snowflake, Databricks, BigQuery)])
def test_a_table_is_read_when_its_version_moves(request, lake, kind):
    (system := kind(request)).insert("t", *range(300))
    lake.write("names", id=[1, 250, 300], name=["a", "b", "c"])
    refresh, query = viewer(system, lake), "SELECT name FROM {}.t JOIN names ON t.id = names.id WHERE t.id > 1"
    refresh(query)
    assert (lake.rows("v"), refresh(query).method) == ([("b",)], "none")
    system.insert("t", 300)
    refresh(query)
    assert lake.rows("v") == [("b",), ("c",)]


def test_a_position_confirms_no_guess_without_the_secret_key(request, lake):
    (system := MariaDB(request)).insert("t", 1, 2)
    system.set_options(version_query="SELECT count(*) FROM {table}")
    refresh = viewer(system, lake)

    def refresh_with(key):
        lake.environment = replace(lake.environment, secret_key=lambda: key)
        return refresh("SELECT min(id) AS id FROM {}.t")

    guessable = refresh_with("").checkpoint.positions
    assert refresh_with("first").method == "none"
    lake.environment = replace(lake.environment, lakehouse=str(lake.root / "another"))
    signed = refresh_with("first").checkpoint.positions
    assert signed.keys() == guessable.keys()
    assert signed != guessable
    assert refresh_with("first").method == "none"


@pytest.mark.parametrize("kind", [MariaDB, *marked(MySQL)])
def test_mysql_s_values_arrive_exactly_or_are_refused_by_name(request, lake, kind):
    values = {
        "bigint unsigned": ("18446744073709551615", 2**64 - 1),
        "decimal(30, 10)": ("12345678901234567890.0000000001", Decimal("12345678901234567890.0000000001")),
        "float": ("16777216", 16777216.0),
        "date": ("'2020-01-02'", date(2020, 1, 2)),
        "datetime(6)": ("'2020-01-02 03:04:05.000006'", datetime(2020, 1, 2, 3, 4, 5, 6)),
        "timestamp NULL": ("from_unixtime(86400)", datetime(1970, 1, 2, tzinfo=timezone.utc)),
        "varchar(5)": ("'it''s'", "it's"),
        "enum('a', 'b')": ("'b'", "b"),
        "year": ("1999", 1999),
        "blob": ("x'00ff'", b"\0\xff"),
    }
    system = kind(request)
    system.sql(f"CREATE TABLE t ({', '.join(f'c{place} {type_}' for place, type_ in enumerate(values))}, odd time)")
    system.sql(f"INSERT INTO t VALUES ({', '.join(text for text, _ in values.values())}, '100:00:00')")
    refresh = viewer(system, lake)
    with pytest.raises(SourceError, match=r"The column 'odd' of .* is time"):
        refresh("SELECT * FROM {}.t")
    refresh(query := "SELECT * EXCEPT (odd), CAST(odd AS STRING) AS odd FROM {}.t WHERE c8 > 99")
    assert lake.rows("v") == [(*(value for _, value in values.values()), "100:00:00")]
    system.sql("UPDATE IGNORE t SET c3 = '0000-00-00'")
    with pytest.raises(QueryError, match=r"The column 'c3' .*0000-00-00"):
        refresh(query)
