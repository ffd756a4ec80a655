"""The probe and the refresh are one identity in each cloud's store."""

import json

import pytest

from airflow_refresh_provider import FileArrival
from airflow_refresh_provider.errors import RefreshError
from airflow_refresh_provider.runtime import connections
from tests.support.cloud_systems import LakehouseOnAzure, LakehouseOnGCS
from tests.support.probing import Watching

pytestmark = pytest.mark.warehouses
STREAM = "CREATE STREAMING TABLE s AS SELECT id FROM STREAM t"


def test_on_gcs_every_request_is_the_connection_s_service_account(request):
    (system := LakehouseOnGCS(request)).insert("t", 1)
    system.service.requests.clear()
    assert not Watching(system, "t").faults()
    system.refresh(STREAM)
    assert system.service.identities() == {"airflow@example.invalid"}


def test_an_identity_that_deltalake_can_t_take_is_refused(request):
    system = LakehouseOnGCS(request)
    system.define(
        conn_type="google_cloud_platform", extra={**system.extra, "impersonation_chain": "other@example.invalid"}
    )
    with pytest.raises(RefreshError, match="impersonation_chain of 'under_test'"):
        connections.environment(None).stores.delta_options(system.root)


@pytest.mark.slow
def test_azure_s_files_under_each_form_of_url(request):
    system = LakehouseOnAzure(request)
    container = system.client.get_container_client(f"{system.prefix}-t")
    container.upload_blob("in/1.csv", b"id\n1\n")
    system.refresh(f"CREATE STREAMING TABLE s AS SELECT id FROM STREAM read_files('{system.url('t')}/in/*.csv')")
    assert system.ids("s") == [1]
    system.setenv("AIRFLOW__REFRESH__CONNECTIONS", "{}")
    for url in (f"{system.url('t')}/in", f"abfs://{container.container_name}/in"):
        system.source = lambda _, url=url: FileArrival(url, conn_id="under_test").sources[0]
        [version] = Watching(system, "t").last.values()
        assert len(version.arrivals) == 1
    with pytest.raises(RefreshError, match="is for the account acme"):
        connections.environment(None).stores.filesystem("abfss://under_test@c@other.dfs.core.windows.net/t")


@pytest.mark.parametrize(
    ("connection", "expected"),
    [
        ({"login": "acme", "password": "ZHVtbXk="}, {"azure_storage_account_key": "ZHVtbXk="}),
        (
            {"host": "acme.blob.core.windows.net", "extra": {"sas_token": "sig=dummy"}},
            {"azure_storage_sas_key": "sig=dummy"},
        ),
    ],
)
@pytest.mark.parametrize("url", ["abfss://lake@raw@acme.dfs.core.windows.net/t", "abfs://lake@raw/t"])
def test_azure_s_keys_reach_deltalake(monkeypatch, connection, expected, url):
    """Making the client sends nothing."""
    monkeypatch.setenv("AIRFLOW_CONN_LAKE", json.dumps({"conn_type": "wasb", **connection}))
    account = {"azure_storage_account_name": "acme", "azure_storage_endpoint": "https://acme.blob.core.windows.net"}
    assert connections.environment(None).stores.delta_options(url) == account | expected
