"""The TPC-H queries as views, where the vectors are at hand."""

import pytest

from airflow_refresh_provider.engines.cancellation import Cancellation
from airflow_refresh_provider.refresh.reading import select
from tests.support import tpch
from tests.support.tables import comparable

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not tpch.views(), reason="needs shared/vectors/tpch.sql")]
OTHER_CHANGES = [
    ("customer", "c_acctbal", "c_acctbal + 900", "c_custkey % 7 = 0"),
    ("supplier", "s_nationkey", "(s_nationkey + 1) % 25", "s_suppkey % 3 = 0"),
    ("part", "p_size", "15", "p_partkey % 11 = 0"),
    ("partsupp", "ps_supplycost", "1.00", "ps_availqty % 13 = 0"),
]


@pytest.mark.parametrize(("kind", "fixture"), [(tpch.OnLakehouse, "lake"), (tpch.OnPostgres, "pg")])
def test_all_are_right_and_incremental(request, tmp_path, kind, fixture):
    data = kind(home := request.getfixturevalue(fixture), tmp_path / "data", 0.01)

    def check(method):
        for name, query in tpch.views().items():
            outcome = home.refresh(f"CREATE MATERIALIZED VIEW {name} REFRESH POLICY INCREMENTAL AS {query}")
            plain = select(home.environment, query, limit=10**6, cancellation=Cancellation(None)).rows
            assert comparable(home.rows(name)) == comparable(plain), name
            assert outcome.method in (method, "none" if not tpch.reads_orders(query) else method), (
                name,
                outcome.reason,
            )

    check("recompute")
    data.churn(0.1, is_recent=False)
    check("incremental")
    for change in OTHER_CHANGES:
        data.update(*change)
    data.churn(0.03, is_recent=True)
    check("incremental")
