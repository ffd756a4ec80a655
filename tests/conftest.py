import os
import tempfile
from contextlib import nullcontext

import pytest
from hypothesis import HealthCheck, settings

# Before anything imports Airflow, so that no test touches a real installation.
_home = tempfile.TemporaryDirectory(prefix="airflow-refresh-tests-")
for name in [name for name in os.environ if name.startswith(("AIRFLOW_", "AWS_"))]:
    del os.environ[name]
os.environ.update(AIRFLOW_HOME=_home.name, AIRFLOW__CORE__LOAD_EXAMPLES="False", AWS_EC2_METADATA_DISABLED="true")

OWN_AIRFLOWS = ("deployments", "resilience")

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture
def lake(tmp_path):
    from tests.support.lake import Lake

    return Lake(tmp_path / "lakehouse")


@pytest.fixture(scope="session")
def postgres():
    from tests.support.servers import PgBouncer, Postgres

    with (
        Postgres(options=["-c", "wal_level=logical"]) as server,
        PgBouncer(server) if os.environ.get("THROUGH_PGBOUNCER") else nullcontext() as pooler,
    ):
        server.pooler = pooler
        yield server


@pytest.fixture
def pg(postgres):
    from tests.support.warehouse import Warehouse

    warehouse = Warehouse(postgres)
    yield warehouse
    warehouse.close()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent.name in ("e2e", *OWN_AIRFLOWS):
            item.add_marker(pytest.mark.xdist_group("airflow"))
        elif {"postgres", "pg"} & {*item.fixturenames} or "postgres" in item.name.lower():
            item.add_marker(pytest.mark.postgres)
        if item.path.parent.name in OWN_AIRFLOWS:
            item.add_marker(pytest.mark.slow)


def pytest_unconfigure():
    _home.cleanup()
