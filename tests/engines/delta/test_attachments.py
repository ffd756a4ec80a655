"""What users and their other tools do to a Delta target survives each write and each round of upkeep."""

import json
import os
import re
import string
import time
from datetime import date, datetime, timezone
from urllib.parse import unquote

import pyarrow as pa
import pytest
from deltalake import Field
from deltalake.transaction import RemoveAction

from airflow_refresh_provider.engines.delta import own_commits, upkeep
from airflow_refresh_provider.engines.delta.data_files import DataFile
from airflow_refresh_provider.engines.duckdb.writing import DuckWriting
from airflow_refresh_provider.engines.folders import open_folder
from airflow_refresh_provider.errors import RefreshError
from tests.support.cloud_systems import LakehouseOnAzure, LakehouseOnGCS, marked
from tests.support.definitions import project_of
from tests.support.lake import Lake, deletion_vector_file
from tests.support.systems import Lakehouse, LakehouseOnS3

VIEW = "CREATE MATERIALIZED VIEW v {} AS SELECT {} FROM t"
BY_CITY = VIEW.format("PARTITIONED BY (city)", "*")
MINUTE, DAY = 60, 86_400


@pytest.fixture(params=["lake", pytest.param("lake_on_spark", marks=[pytest.mark.slow, pytest.mark.spark])])
def anywhere(request):
    return request.getfixturevalue(request.param)


def commits(lake, table="v"):
    files = sorted(lake.path(table).glob("_delta_log/*.json"))
    return {file: [json.loads(line) for line in file.read_text().splitlines()] for file in files}


def actions(lake, kind):
    return [action[kind] for commit in commits(lake).values() for action in commit if kind in action]


def commit(lake, *new_actions):
    file = lake.path("v") / f"_delta_log/{lake.table('v').version() + 1:020}.json"
    file.write_text("\n".join(json.dumps(action, ensure_ascii=False) for action in new_actions))


def compact_as_another_tool(lake, folder):
    """Moves each file to a path that the log spells as ``folder`` does."""
    steps = [{"commitInfo": {"operation": "OPTIMIZE"}}]
    live = set(pa.table(lake.table("v").get_add_actions())["path"].to_pylist())
    for number, add in enumerate(it for it in actions(lake, "add") if it["path"] in live):
        path = f"{folder}/compacted-{len(commits(lake))}-{number}.parquet"
        os.renames(lake.path("v") / unquote(add["path"]), lake.path("v") / unquote(path))
        steps += [{"remove": {"path": add["path"], "dataChange": False, "deletionTimestamp": 1}}]
        steps += [{"add": {**add, "path": path, "dataChange": False}}]
    commit(lake, *steps)


@pytest.mark.parametrize("folder", ["city=Zürich", "city=Z%C3%BCrich", "city=a%2Bb", "a b", "Xy"])
@pytest.mark.parametrize("full", [False, True])
def test_a_file_is_removed_under_the_path_and_partition_that_the_log_has(anywhere, folder, full):
    lake = anywhere
    lake.write("t", id=[1, 2], city=["Zürich"] * 2)
    lake.refresh(BY_CITY)
    lake.refresh(below := "CREATE MATERIALIZED VIEW below AS SELECT * FROM v")
    compact_as_another_tool(lake, folder)
    [compacted] = pa.table(lake.table("v").get_add_actions())["path"].to_pylist()
    lake.table("t").delete("id = 1")
    assert lake.refresh(BY_CITY, full=full).method == ("recompute" if full else "incremental")
    assert (lake.refresh(below).method, lake.rows("v"), lake.rows("below")) == ("incremental", *[[(2, "Zürich")]] * 2)
    assert [it["partitionValues"] for it in actions(lake, "remove") if it["path"] == compacted] == [{"city": "Zürich"}]


def test_our_compaction_doubles_no_file_of_another_tool(lake, monkeypatch):
    monkeypatch.setattr(upkeep, "ROUND", 4)
    monkeypatch.setattr(upkeep, "_MANY_FILES", 3)
    sql = "CREATE STREAMING TABLE v PARTITIONED BY (city) AS SELECT * FROM STREAM t"
    for id_ in range(5):
        lake.write("t", id=[id_], city=["Zürich"])
        assert lake.refresh(sql).warnings == []
        compact_as_another_tool(lake, "city=Zürich")
    assert (lake.column("v", "id"), len(lake.table("v").file_uris()) < 5) == (list(range(5)), True)


def test_we_know_how_deltalake_spells_each_character_of_a_path(lake):
    lake.write("v", id=[1])
    table, paths = lake.table("v"), [f"a{character}b" for character in f"{string.punctuation} ü"]
    table.create_write_transaction([RemoveAction(path, True, 1) for path in paths], "append", table.schema())
    assert [it["path"] for it in actions(lake, "remove")] == list(map(own_commits.as_deltalake_logs, paths))


@pytest.mark.parametrize(
    "value",
    ["a b", 7, True, None, date(2027, 1, 2), datetime(2027, 1, 2, 3), datetime(2027, 1, 2, 3, tzinfo=timezone.utc)],
)
def test_partition_values_are_spelt_as_in_the_log(lake, value):
    lake.write(
        "v", options={"partition_by": ["p"]}, id=[1], p=pa.array([value], pa.string() if value is None else None)
    )
    [listed], [logged] = pa.table(lake.table("v").get_add_actions()).to_pylist(), actions(lake, "add")
    assert DataFile.listed(listed).partition == logged["partitionValues"]


@pytest.mark.parametrize("system", [Lakehouse, LakehouseOnS3, *marked(LakehouseOnGCS, LakehouseOnAzure)])
def test_a_commit_of_our_own_never_replaces_another_writer_s(request, system):
    environment = system(request).environment
    folder = open_folder(environment.lakehouse, environment.stores)
    folder.create("_delta_log/1.json", b"first")
    with pytest.raises(FileExistsError):
        folder.create("_delta_log/1.json", b"second")
    folder.copy("_delta_log/1.json", "copy")
    assert (folder.names("_delta_log"), folder.read("copy")) == (["1.json"], b"first")


def test_an_s3fs_that_would_replace_a_commit_is_refused(request, monkeypatch):
    environment = LakehouseOnS3(request).environment
    folder = open_folder(environment.lakehouse, environment.stores)
    monkeypatch.setattr(folder.filesystem, "pipe_file", lambda path, data, **ignored: None)
    with pytest.raises(RefreshError, match=r"Install s3fs 2024\.12"):
        folder.create("_delta_log/1.json", b"first")


@pytest.mark.parametrize("store", ["folder", "s3"])
def test_a_walk_below_a_prefix_skips_only_the_names_below_it(request, tmp_path, store):
    environment = LakehouseOnS3(request).environment if store == "s3" else Lake(tmp_path).environment
    folder, hidden = open_folder(environment.lakehouse, environment.stores), re.compile("^_")
    for name in ("_staging/1/day=1/a", "_staging/1/_SUCCESS", "_staging/10/b", "c"):
        folder.write(name, b"x")
    assert [file.path for file in folder.walk(hidden, ["_staging/1/"])] == ["_staging/1/day=1/a"]
    assert [file.path for file in folder.walk(hidden)] == ["c"]
    assert not list(folder.walk(hidden, ["_staging/2/"]))


def attached(lake):
    table = lake.table("v")
    metadata, fields = table.metadata(), {it["name"]: it for it in json.loads(table.schema().to_json())["fields"]}
    [inner] = fields["nested"]["type"]["fields"]
    columns = [(it["nullable"], it["metadata"]) for it in (fields["id"], inner)]
    return metadata.id, metadata.name, metadata.description, metadata.configuration, columns


@pytest.mark.parametrize("is_large", [False, True])
def test_names_comments_tags_and_properties_outlast_every_write(anywhere, monkeypatch, is_large):
    lake, columns = anywhere, "id, city, named_struct('n', id) AS nested"
    monkeypatch.setattr(DuckWriting, "is_large", lambda *_: is_large)
    lake.write("t", id=[1, 2, 3], city=["A", "B", "B"])
    lake.refresh(VIEW.format("", columns))
    metadata = actions(lake, "metaData")[-1]
    schema = json.loads(metadata["schemaString"])
    schema["fields"][0] |= {"nullable": bool(lake.compute), "metadata": {"comment": "The key", "pii": "no"}}
    schema["fields"][2]["type"]["fields"][0]["metadata"] = {"comment": "Inside"}
    metadata |= {"name": "Ours", "description": "By hand", "schemaString": json.dumps(schema)}
    metadata["configuration"] = {"team": "sales", "delta.logRetentionDuration": "interval 90 days"}
    commit(lake, {"commitInfo": {"operation": "SET TBLPROPERTIES"}}, {"metaData": metadata})
    before = attached(lake)
    lake.table("t").delete("id = 3")
    for clause, more in [("", ""), ("", ", 1 AS more"), ("PARTITIONED BY (city)", ", 'x' AS more"), ("", "")]:
        for full in (False, True):
            assert lake.refresh(VIEW.format(clause, columns + more), full=full).warnings == []
            assert (attached(lake), lake.column("v", "id")) == (before, [1, 2])
        assert lake.table("v").metadata().partition_columns == ["city"] * bool(clause)


def test_a_comment_goes_with_its_clause(lake):
    lake.write("t", id=[1])
    lake.refresh(VIEW.format("(id COMMENT 'The key') COMMENT 'Ours'", "*"))
    lake.refresh(VIEW.format("", "*"))
    table = lake.table("v")
    assert (table.metadata().description, table.schema().fields[0].metadata["comment"]) == ("", "")


def test_partitions_that_a_user_made_stay_until_the_definition_names_others(anywhere):
    lake, adopt = anywhere, "TBLPROPERTIES ('refresh.adopt' = 'true')"
    for table in ("t", "v"):
        lake.write(table, options={"partition_by": ["city"]}, id=[1, 2], city=["A", "B"])
    for id_ in (3, 4):
        lake.write("t", id=[id_], city=["A"])
        lake.refresh(VIEW.format(adopt, "*"))
        assert (lake.table("v").metadata().partition_columns, lake.rows("v")) == (["city"], lake.rows("t"))
    with pytest.raises(RefreshError, match=r"Someone has partitioned main\.default\.v by city"):
        lake.refresh(VIEW.format("", "id, 1 AS one"))
    lake.refresh(VIEW.format("PARTITIONED BY (one)", "id, 1 AS one"))
    assert lake.table("v").metadata().partition_columns == ["one"]


def test_a_column_that_loses_its_tag_may_go_with_its_comment(lake):
    lake.write("t", id=[1], n=[1])
    lake.refresh(VIEW.format("", "*"))
    lake.table("v").alter.set_column_metadata("n", {"comment": "Secret", "pii": "yes"})
    with pytest.raises(RefreshError, match="has the tag 'pii'"):
        lake.refresh(VIEW.format("", "id, n AS renamed"))
    lake.table("v").alter.set_column_metadata("n", {"pii": ""})
    lake.refresh(VIEW.format("", "id"))
    assert lake.rows("v") == [(1,)]


def test_a_column_under_a_constraint_stays(lake):
    lake.write("t", id=[1], n=[1])
    lake.refresh(VIEW.format("", "*"))
    lake.table("v").alter.add_constraint({"positive": "n > 0"})
    with pytest.raises(RefreshError, match=r"delta\.constraints\.positive"):
        lake.refresh(VIEW.format("", "id"))
    assert lake.rows("v") == [(1, 1)]


def test_a_stream_goes_on_under_a_new_not_null_and_refuses_a_null(lake):
    lake.write("t", id=[1])
    lake.refresh(sql := "CREATE STREAMING TABLE v AS SELECT * FROM STREAM t")
    metadata = actions(lake, "metaData")[-1]
    metadata["schemaString"] = metadata["schemaString"].replace('"nullable":true', '"nullable":false')
    commit(lake, {"commitInfo": {"operation": "CHANGE COLUMN"}}, {"metaData": metadata})
    lake.write("t", id=[2])
    lake.refresh(sql)
    lake.write("t", id=[3, None])
    with pytest.raises(RefreshError, match=r"'id' of main\.default\.v is NOT NULL"):
        lake.refresh(sql)
    assert lake.column("v", "id") == [1, 2]


def test_a_column_of_the_user_s_is_dropped_only_while_it_is_empty(anywhere):
    lake, sql = anywhere, VIEW.format("", "*")
    lake.write("t", id=[1])
    lake.refresh(sql)
    lake.table("v").alter.add_columns(Field("remark", "string"))
    lake.table("v").update({"remark": "'checked'"})
    with pytest.raises(RefreshError, match="added the column 'remark'"):
        lake.refresh(sql)
    lake.table("v").update({"remark": "NULL"})
    lake.refresh(sql)
    assert lake.rows("v") == [(1,)]


def test_a_definition_may_set_the_retention(lake):
    retention = {"delta.deletedFileRetentionDuration": "interval 365 days", "delta.logRetentionDuration": "400 days"}
    lake.write("t", id=[1])
    sql = VIEW.format(f"TBLPROPERTIES ({', '.join(f'{key!r} = {value!r}' for key, value in retention.items())})", "*")
    assert (project_of(sql).warnings, lake.refresh(sql).warnings) == ([], [])
    assert lake.table("v").metadata().configuration == retention


def age(lake, seconds):
    """Moves all that has happened to the target so far into the past."""
    for file, logged in commits(lake).items():
        for removal in (action["remove"] for action in logged if "remove" in action):
            removal["deletionTimestamp"] -= seconds * 1000
        written = file.stat().st_mtime
        file.write_text("\n".join(map(json.dumps, logged)))
        os.utime(file, (written, written))
    for file in lake.path("v").rglob("*"):
        os.utime(file, (file.stat().st_mtime - seconds,) * 2)


def replace_rows(lake, id_):
    lake.write("t", "overwrite", id=[id_], city=["Zürich 100%"])
    assert lake.refresh(BY_CITY, full=True).warnings == []
    return {unquote(it) for it in pa.table(lake.table("v").get_add_actions())["path"].to_pylist()}


def clean_up_at_each_commit(monkeypatch):
    monkeypatch.setattr(upkeep, "ROUND", 1)
    monkeypatch.setattr(upkeep.expiry, "_is_due", lambda target, now: True)


@pytest.mark.parametrize(
    ("setting", "on_the_table", "holds"),
    [
        (7 * DAY, "interval 365 days", 365 * DAY),
        (7 * DAY, "365 days", 365 * DAY),
        (7 * DAY, "INTERVAL 2 WEEKS 1 DAY", 15 * DAY),
        (20 * DAY, "interval 1 day", 20 * DAY),
        (90 * DAY, None, 90 * DAY),
        (30 * MINUTE, None, 30 * MINUTE),
        (MINUTE, "interval 90 minutes", 90 * MINUTE),
    ],
)
def test_replaced_files_stay_for_the_longer_of_the_two_retentions(tmp_path, monkeypatch, setting, on_the_table, holds):
    lake = Lake(tmp_path, retention=setting)
    expired = replace_rows(lake, 1)
    if on_the_table:
        lake.table("v").alter.set_table_properties({"delta.deletedFileRetentionDuration": on_the_table})
    age(lake, 400 * DAY)  # A file's own age says nothing of when it was replaced.
    replace_rows(lake, 2)
    retained = replace_rows(lake, 3)
    age(lake, 2 * 3_600 if holds > DAY else 2 * MINUTE)
    replace_rows(lake, 4)
    age(lake, holds - MINUTE)
    clean_up_at_each_commit(monkeypatch)
    for id_ in (5, 6):  # The second round finds the log as the first has left it.
        replace_rows(lake, id_)
    assert [(lake.path("v") / path).exists() for path in (*expired, *retained)] == [False, True]


def test_a_file_that_another_writer_has_yet_to_commit_outlasts_any_retention(tmp_path, monkeypatch):
    lake = Lake(tmp_path, retention=0)
    clean_up_at_each_commit(monkeypatch)
    [replaced] = replace_rows(lake, 1)
    for name, seconds in (("new.parquet", MINUTE), ("abandoned.parquet", DAY)):
        (file := (lake.path("v") / replaced).with_name(name)).write_bytes(b"")
        os.utime(file, (time.time() - seconds,) * 2)
    [live] = replace_rows(lake, 2)
    assert set(os.listdir(file.parent)) == {"new.parquet", os.path.basename(live)}


@pytest.mark.parametrize(
    ("properties", "is_kept"),
    [
        ({"delta.logRetentionDuration": "interval 30 days"}, False),
        ({"delta.logRetentionDuration": "interval 365 days"}, True),
        ({"delta.logRetentionDuration": "365 days"}, True),
        ({"delta.enableExpiredLogCleanup": "false"}, True),
    ],
)
def test_old_commits_stay_as_the_table_s_properties_say(lake, monkeypatch, properties, is_kept):
    replace_rows(lake, 1)
    lake.table("v").alter.set_table_properties(properties)
    lake.table("v").create_checkpoint()
    replace_rows(lake, 3)
    age(lake, 100 * DAY)
    clean_up_at_each_commit(monkeypatch)
    replace_rows(lake, 2)
    assert (lake.path("v") / f"_delta_log/{0:020}.json").exists() == is_kept


def test_upkeep_keeps_a_deletion_vector_s_file(tmp_path, monkeypatch):
    lake, sql = Lake(tmp_path, retention=0), "CREATE STREAMING TABLE v AS SELECT * FROM STREAM t"
    lake.write("t", id=[1, 2, 3])
    lake.refresh(sql)
    lake.table("v").alter.set_table_properties({"delta.enableDeletionVectors": "true"})
    [add] = actions(lake, "add")
    vector = deletion_vector_file(lake.path("v"), 1)
    removal = {"path": add["path"], "dataChange": True, "deletionTimestamp": 1}
    commit(
        lake, {"commitInfo": {"operation": "DELETE"}}, {"remove": removal}, {"add": {**add, "deletionVector": vector}}
    )
    age(lake, 400 * DAY)
    clean_up_at_each_commit(monkeypatch)
    lake.write("t", id=[4])
    assert not [it for it in lake.refresh(sql).warnings if "Upkeep" in it]
    assert lake.column("v", "id") == [1, 3, 4]
