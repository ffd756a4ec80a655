"""A pattern's files are found without listing the others."""

from urllib.parse import parse_qs, urlparse

import fsspec
import pytest

from airflow_refresh_provider.engines.environment import Environment
from airflow_refresh_provider.engines.files.listing import FileSet
from airflow_refresh_provider.model.triggers import FileArrival

PATHS = [
    f"{top}/{middle}{name}" for top in ("d1", "d12", "e") for middle in ("", "x/", "y/z/") for name in ("a.csv", "b")
]
PATTERNS = [
    "d1*/*.csv",
    "*/x/*.csv",
    "d?",
    "*/y/z/a*",
    "d*/**/a.csv",
    "{d1,e}/x/*",
    "{d1/x,e}/*",
    "[de]*/y",
    "d*//x/*",
    "*/b/a*",
]


class Store:
    def __init__(self, s3):
        self.client = fsspec.filesystem("s3", key="dummy", secret="dummy", endpoint_url=s3.endpoint)

    def filesystem(self, url):
        return self.client, url.removeprefix("s3://")


def listed(location, stores=None):
    [source] = FileArrival(location).sources
    files = FileSet(source, Environment(stores=stores, file_settle_time=0))
    return sorted(files.list().settled), files


@pytest.fixture(scope="module")
def bucket(s3):
    (store := Store(s3)).client.mkdir("narrow")
    store.client.pipe({f"narrow/in/{path}": b"1" for path in [*PATHS, "d1.csv"]})
    return store


@pytest.mark.parametrize("pattern", PATTERNS)
def test_each_file_that_matches_is_found(tmp_path, bucket, pattern):
    for path in (paths := [*PATHS, "d1.csv"]):
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text("1")
    for root, stores in ((tmp_path, None), ("s3://narrow/in", bucket)):
        found, files = listed(f"{root}/{pattern}", stores)
        assert found == sorted(filter(files.picks, paths))
        assert found or pattern == "*/b/a*"


@pytest.mark.parametrize(
    ("pattern", "prefixes"),
    [("d1*/*.csv", {"in/d1"}), ("d*/x/a*", {"in/", "in/d1/x/a", "in/d12/x/a", "in/d1.csv/x/a"})],
)
def test_an_object_store_is_asked_only_for_what_can_match(s3, bucket, pattern, prefixes):
    with s3.recording() as requests:
        listed(f"s3://narrow/in/{pattern}", bucket)
    asked = {it for request in requests for it in parse_qs(urlparse(request["url"]).query).get("prefix", ())}
    assert asked == prefixes


def test_a_folder_that_matches_under_two_names_is_listed_once(tmp_path):
    (tmp_path / "2027/x").mkdir(parents=True)
    (tmp_path / "2027/x/a.csv").write_text("1")
    (tmp_path / "latest").symlink_to(tmp_path / "2027")
    assert len(listed(f"{tmp_path}/*/x/*.csv")[0]) == 1
