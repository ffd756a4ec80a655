"""Run this against a real warehouse. It makes two small tables and a view in the schema given, and drops them.

REFRESH_TEST_CONNECTION is an Airflow connection as JSON or a URI, and REFRESH_TEST_SCHEMA a schema that it may write to.
"""

import os
import uuid
from contextlib import closing

import pytest

from airflow_refresh_provider.engines.registry import open_keeper
from airflow_refresh_provider.engines.warehouses.systems import open_adapter
from airflow_refresh_provider.errors import RefreshError
from airflow_refresh_provider.runtime import connections
from tests.support.probing import Watching
from tests.support.systems import System

pytestmark = [
    pytest.mark.warehouses,
    pytest.mark.own_account,
    pytest.mark.timeout(1800),
    pytest.mark.skipif(
        "REFRESH_TEST_CONNECTION" not in os.environ, reason="REFRESH_TEST_CONNECTION names no warehouse"
    ),
]


class OwnAccount(System):
    def set_up(self):
        self.setenv("AIRFLOW_CONN_UNDER_TEST", os.environ["REFRESH_TEST_CONNECTION"])
        self.adapter = open_adapter(connections.environment(self.conn_id))
        self.dialect = self.adapter.dialect

    def sql(self, statement):
        rows = self.adapter.fetch(statement)
        if self.adapter.traits.writing == "transaction":
            self.adapter.commit()
        return rows


def test_watching_and_refreshing(request):
    system, prefix = OwnAccount(request), f"{os.environ['REFRESH_TEST_SCHEMA']}.refresh_test_{uuid.uuid4().hex[:8]}"
    table, view, target = (f"{prefix}_{role}" for role in ("table", "view", "target"))
    sql = f"CREATE MATERIALIZED VIEW {target} (n, CONSTRAINT small EXPECT (n < 3) ON VIOLATION DROP ROW) AS SELECT id FROM {view}"
    with closing(system.adapter), open_keeper(system.environment) as keeper:
        try:
            system.sql(f"CREATE TABLE {table} AS SELECT 1 AS id")
            system.sql(f"CREATE VIEW {view} AS SELECT id FROM {table}")
            watching = Watching(system, table, view)
            assert [system.refresh(sql).reason for _ in range(2)] == ["first load", "no source changed"]
            assert watching.changed() == []
            system.sql(f"INSERT INTO {table} VALUES (2), (3)")
            assert watching.changed() == [table, view]
            assert system.refresh(sql).rows_inserted == 1
            assert system.sql(f"SELECT n FROM {target} ORDER BY n") == [(1,), (2,)]
            with pytest.raises(RefreshError, match="left alone"):
                system.refresh(f"CREATE MATERIALIZED VIEW {table} AS SELECT 1 AS id")
        finally:
            keeper.drop(system.source(target))
            system.sql(f"DROP VIEW IF EXISTS {view}")
            system.sql(f"DROP TABLE IF EXISTS {table}")
