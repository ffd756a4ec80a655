"""Random views under random inserts, updates and deletes. ``SEEDS="0 5000"`` runs more of them."""

import os
import random
from contextlib import suppress

import pytest

from airflow_refresh_provider.errors import QueryError
from tests.support.grammar import Grammar
from tests.support.tables import FromPostgres, OnLakehouse, OnPostgres

SEEDS = range(*map(int, os.environ.get("SEEDS", "0 2").split()))
VIEWS, STEPS = 4, 6


def change_and_check(tables, views, chance):
    for name, query in views.items():
        tables.refresh(query, name)
    for _ in range(STEPS):
        for _ in range(chance.randint(1, 5)):
            tables.change(chance)
        for name, query in views.items():
            tables.check(query, name)


@pytest.mark.parametrize(
    ("kind", "home"),
    [(OnLakehouse, "lake"), (OnPostgres, "pg"), pytest.param(FromPostgres, "lake pg", marks=pytest.mark.slow)],
)
@pytest.mark.parametrize("seed", SEEDS)
def test_each_step_is_incremental_and_equals_a_plain_recompute(request, kind, home, seed):
    chance = random.Random(f"{home} {seed}")
    tables = kind(*map(request.getfixturevalue, home.split()), chance)
    views = {f"v{n}": Grammar(chance, tables.dialect).query() for n in range(VIEWS)}
    change_and_check(tables, views, chance)


@pytest.mark.slow
@pytest.mark.spark
@pytest.mark.parametrize("seed", SEEDS)
def test_on_spark_each_step_equals_a_recompute_on_the_worker(lake_on_spark, seed):
    tables, views = OnLakehouse(lake_on_spark, chance := random.Random(f"spark {seed}")), {}
    while len(views) < 2:
        with suppress(QueryError):  # Each server fails on some queries, even as they are written.
            tables.refresh(query := Grammar(chance, tables.dialect).query(), "plain", "REFRESH POLICY FULL")
            views[f"v{len(views)}"] = query
    change_and_check(tables, views, chance)
