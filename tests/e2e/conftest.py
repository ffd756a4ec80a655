import json

import pytest

from tests.support.cluster import Cluster
from tests.support.repository import Repository


@pytest.fixture(scope="package")
def repository(tmp_path_factory):
    return Repository(tmp_path_factory.mktemp("repository"))


@pytest.fixture(scope="package")
def running_airflow(tmp_path_factory, repository):
    home = tmp_path_factory.mktemp("airflow")
    from_git = {"repo_url": str(repository.folder), "tracking_ref": "main", "refresh_interval": 3}
    bundles = [  # Airflow 3.1 loses a new bundle that comes before one of git.
        {"name": "git", "classpath": "airflow.providers.git.bundles.git.GitDagBundle", "kwargs": from_git},
        {"name": "dags-folder", "classpath": "airflow.dag_processing.bundles.local.LocalDagBundle", "kwargs": {}},
    ]
    settings = {
        "dag_processor.dag_bundle_config_list": json.dumps(bundles),
        "dag_processor.dag_bundle_storage_path": str(home / "bundles"),
        "dag_processor.bundle_refresh_check_interval": "1",
    }
    with Cluster(home, settings) as cluster:
        cluster.start_all()
        yield cluster


@pytest.fixture(scope="module")
def airflow(running_airflow):
    yield running_airflow
    running_airflow.clear_dags()
