import pytest

from tests.support.cluster import Cluster


@pytest.fixture(scope="package")
def running_airflow(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("airflow")) as cluster:
        cluster.start_all()
        yield cluster


@pytest.fixture(scope="module")
def airflow(running_airflow):
    yield running_airflow
    running_airflow.clear_dags()
