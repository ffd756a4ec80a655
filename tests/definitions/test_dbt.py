import json

import pytest

from airflow_refresh_provider.definitions.dbt import read_manifest, sources_in
from airflow_refresh_provider.errors import InvalidValue
from airflow_refresh_provider.model.dbt import DbtSelection
from airflow_refresh_provider.model.triggers import TableUpdate


def source(name):
    named = {"name": name, "source_name": "raw", "relation_name": f'"db"."raw"."{name}"'}
    return {**named, "resource_type": "source", "package_name": "shop"}


def model(name, folder, *parents, tags=()):
    placed = {"fqn": ["shop", folder, name], "original_file_path": f"models/{folder}/{name}.sql", "tags": tags}
    return {"name": name, "resource_type": "model", "package_name": "shop", "depends_on": {"nodes": parents}, **placed}


MANIFEST = {
    "sources": {name: source(name) for name in ("orders", "visits", "unread")},
    "nodes": {
        "paid": model("paid", "staging", "orders"),
        "revenue": model("revenue", "marts", "paid", tags=["finance"]),
        "traffic": model("traffic", "marts", "visits"),
        "days": model("days", "staging"),
    },
}


def found(select):
    return sources_in(read_manifest(MANIFEST), select)


@pytest.mark.parametrize(
    ("select", "tables"),
    [
        (None, "orders unread visits"),
        ("revenue", "orders"),
        ("marts", "orders visits"),
        ("marts,tag:finance", "orders"),
        ("models/staging/ traffic.sql", "orders visits"),
        ("source:raw.visits+", "visits"),
    ],
)
def test_select_gives_the_sources_above_what_it_selects(select, tables):
    assert found(select) == [f'"db"."raw"."{table}"' for table in tables.split()]


@pytest.mark.parametrize(
    ("select", "says"),
    [
        ("revenue trafic", "'trafic' in select matches nothing"),
        ("state:modified", "can't use dbt's method 'state'"),
        ("marts, tag:finance", "no space"),
        ("days", "reads no source"),
    ],
)
def test_a_select_that_would_leave_sources_unwatched_is_refused(select, says):
    with pytest.raises(InvalidValue, match=says):
        found(select)


def test_a_manifest_is_read_however_it_was_saved_and_any_other_file_is_named(tmp_path):
    with pytest.raises(InvalidValue, match=r"No such file.*dbt parse"):
        read_manifest(path := tmp_path / "manifest.json")
    for encoding in ("utf-8-sig", "utf-16"):
        path.write_text(json.dumps(MANIFEST), encoding)
        assert len(read_manifest(path).sources) == 3
    for text in ("", '{"results": []}', json.dumps(MANIFEST)[:-9]):
        path.write_text(text)
        with pytest.raises(InvalidValue, match="is no dbt manifest"):
            read_manifest(path)


@pytest.mark.parametrize(
    ("select", "changed", "selector"),
    [
        (None, ["orders"], "source:shop.raw.orders+"),
        (None, ["orders", "by_hand"], "fqn:*"),
        (None, [], "fqn:*"),
        ("+revenue traffic", ["visits"], "source:shop.raw.visits+,+revenue source:shop.raw.visits+,traffic"),
        ("+revenue traffic", [], "+revenue traffic"),
    ],
)
def test_the_selector_builds_what_is_below_the_change_and_within_the_select(select, changed, selector):
    selection = DbtSelection(TableUpdate(found(select), conn_id="warehouse").dbt_sources)
    assert selection.below([f'"db"."raw"."{table}"' for table in changed]) == selector
