"""Definitions and their files, deployed from git. Each commit runs in a folder of its own."""

import pytest

LOADER = "from airflow_refresh_provider import load_dags\nload_dags('sql', is_paused_upon_creation=False)\n"
STREAM = "CREATE STREAMING TABLE g.s.seeds TRIGGER ON UPDATE AS SELECT * FROM STREAM read_files('{}/*.csv')"


@pytest.mark.slow
def test_a_stream_with_a_relative_path_takes_each_row_once_through_several_commits(airflow, repository):
    commits = [
        {"shop.py": LOADER, "sql/seeds.sql": STREAM.format("../data"), "data/1.csv": "id\n1\n"},
        {"data/2.csv": "id\n2\n"},
        {"sql/seeds.sql": None, "sql/raw/seeds.sql": STREAM.format("../../data"), "data/3.csv": "id\n3\n"},
    ]
    try:
        for number, files in enumerate(commits, start=1):
            commit = repository.commit(files)
            airflow.holds("g.s.seeds", list(range(1, number + 1)))
            assert (airflow.home / "bundles/git/versions" / commit).is_dir()

        commit = repository.commit({"README.md": "No data in this commit"})
        airflow.wait_for("the commit", lambda: airflow.api("dags/g.s.seeds")["bundle_version"] == commit)
        airflow.trigger("g.s.seeds")
        runs = airflow.finished("g.s.seeds", 4)
        assert [airflow.outcome(run) for run in runs] == ["appended"] * 3 + ["no_change"]
        assert (runs[-1]["bundle_version"], airflow.lake.column("g.s.seeds", "id")) == (commit, [1, 2, 3])
    finally:
        repository.commit({"shop.py": None})
