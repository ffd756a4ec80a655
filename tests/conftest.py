import os
import socket
import sys
import tempfile
from contextlib import nullcontext

import pytest
from hypothesis import HealthCheck, settings

# Before anything imports Airflow, so that no test touches a real installation.
_home = tempfile.TemporaryDirectory(prefix="airflow-refresh-tests-")
for name in [name for name in os.environ if name.startswith(("AIRFLOW_", "AWS_"))]:
    del os.environ[name]
os.environ.update(AIRFLOW_HOME=_home.name, AIRFLOW__CORE__LOAD_EXAMPLES="False", AWS_EC2_METADATA_DISABLED="true")
# gcsfs would ask Google's own host how a bucket is laid out, and Cosmos would report its use.
os.environ.update(GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT="false", NO_GCE_CHECK="true", DO_NOT_TRACK="1")

OWN_AIRFLOWS = ("deployments", "resilience")

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture
def lake(tmp_path):
    if sys.version_info < (3, 11):
        pytest.skip("The lakehouse needs Python 3.11")
    from tests.support.lake import Lake

    return Lake(tmp_path / "lakehouse")


@pytest.fixture
def as_if_large(monkeypatch):
    """Tiny tables go the way of large ones: deleted rows are masked, and a key's old versions are passed over."""
    from airflow_refresh_provider.engines.delta import deleting
    from airflow_refresh_provider.refresh.flows import event_store

    monkeypatch.setattr(deleting, "SMALL_FILE", 0)
    monkeypatch.setattr(deleting, "MOST_MASKED", 0.9)
    monkeypatch.setattr(event_store, "_FEW_EVENTS", 0)
    monkeypatch.setattr(event_store, "_FEW_FOR_EACH", 0)
    monkeypatch.setattr(event_store, "_LOOKING_BACK", 3)


@pytest.fixture(autouse=True)
def all_as_if_large(request, monkeypatch):
    """With ``AS_IF_LARGE=1``, for the random tests, that holds everywhere, and each target that can take vectors does."""
    if os.environ.get("AS_IF_LARGE"):
        from airflow_refresh_provider.model.pipeline import Pipeline

        request.getfixturevalue("as_if_large")
        monkeypatch.setattr(Pipeline, "asks_for_vectors", property(lambda it: not it.options.compute))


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


@pytest.fixture
def lake_on_spark(request, lake):
    """On Sail, unless ``SPARK_SERVER=spark`` asks for the real one."""
    return lake.on(request.getfixturevalue(os.environ.get("SPARK_SERVER", "sail")))


@pytest.fixture(
    params=["lake", "pg", pytest.param("lake_on_spark", marks=[pytest.mark.slow, pytest.mark.spark])],
    ids=["lakehouse", "postgres", "spark"],
)
def home(request):
    from tests.support.change_feeds import Home

    return Home(request.getfixturevalue(request.param))


def _server(name, kind):
    @pytest.fixture(scope="session", name=name)
    def start():
        from tests.support import servers

        with getattr(servers, kind)() as server:
            yield server

    return start


s3, mariadb, mysql = _server("s3", "S3"), _server("mariadb", "MariaDB"), _server("mysql", "MySQL")
sail, spark = _server("sail", "Sail"), _server("spark", "Spark")
trino, azurite = _server("trino", "Trino"), _server("azurite", "Azurite")


@pytest.fixture(autouse=True)
def only_loopback(request, monkeypatch):
    """Cloud clients look for hosts of their own unless they are told not to. A test in which one tries fails."""
    tried, look_up = [], socket.getaddrinfo

    def on_loopback(host, port, *arguments, **options):
        if host not in ("127.0.0.1", b"127.0.0.1", "localhost") or port in (80, 443):
            tried.append((host, port))
            raise socket.gaierror(f"{host}:{port} is no server of the tests")
        return look_up(host, port, *arguments, **options)

    if request.node.path.parent.name not in ("e2e", *OWN_AIRFLOWS) and not request.node.get_closest_marker(
        "own_account"
    ):
        monkeypatch.setattr(socket, "getaddrinfo", on_loopback)
    yield
    assert not tried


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
