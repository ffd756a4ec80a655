"""``check`` and ``apply`` through the real ``airflow`` command, with no database."""

import json
import os
import subprocess

import pytest
import yaml

from tests.support.versions import REFRESH_COMMAND, SCRIPT


@pytest.fixture
def command(tmp_path, lake):
    def run(*arguments, answer="", **files):
        for name, text in files.items():
            (tmp_path / f"{name}.sql").write_text(text)
        environ = {**os.environ, "AIRFLOW__REFRESH__LAKEHOUSE": str(lake.root)}
        full = [*REFRESH_COMMAND, *arguments]
        return subprocess.run(
            full, cwd=tmp_path, env=environ, input=answer, capture_output=True, text=True, check=False
        )

    return run


def test_check_reports_pipelines_errors_and_warnings(command):
    good = "SELECT 1;\nCREATE MATERIALIZED VIEW ${c}.s.v TRIGGER ON UPDATE AS SELECT * FROM t"
    result = command("check", ".", "--var", "c=shop", "-o", "json", a=good, b="\nCREATE STREAMING TABLE s AS")
    report = json.loads(result.stdout)
    assert result.returncode == 1
    assert report["pipelines"] == [
        {
            "name": "shop.s.v",
            "kind": "materialized_view",
            "schedule": {"type": "on_update", "at_most_every_seconds": None},
            "sources": ["main.default.t"],
            "timeout_seconds": 172_800,
            "file": "a.sql",
            "line": 2,
        }
    ]
    assert [(error["file"], error["line"], error["column"]) for error in report["errors"]] == [("b.sql", 2, 28)]
    assert "never run" in report["warnings"][0]["message"]


def test_check_reads_jobs_and_passes_over_other_files(command, tmp_path):
    (tmp_path / "job.yml").write_text(
        "name: j\ntrigger: {periodic: {interval: 1, unit: HOURS}}\ntasks: [{task_key: a}]"
    )
    (tmp_path / "other.json").write_text("[]")
    report = json.loads(command("check", ".", "-o", "json").stdout)
    assert [(job["name"], job["triggers"], job["needs_operators"]) for job in report["jobs"]] == [
        ("j", [{"type": "every", "seconds": 3600, "paused": False}], ["a"])
    ]
    assert report["errors"] == []


def test_apply_goes_upstream_first_and_past_failures(command, lake):
    lake.write("t", id=[1, 2])
    reads = {"tip": "middle", "middle": "t", "after_bad": "bad", "bad": "nowhere"}
    sql = "".join(f"CREATE MATERIALIZED VIEW {name} AS SELECT * FROM {source};" for name, source in reads.items())
    result = command("apply", "a.sql", "-o", "json", a=sql)
    outcomes = {
        row["name"].rpartition(".")[2]: (row["outcome"], row["rows_written"]) for row in json.loads(result.stdout)
    }
    assert result.returncode == 1
    assert outcomes == {
        "middle": ("recomputed", 2),
        "tip": ("recomputed", 2),
        "bad": ("failed", 0),
        "after_bad": ("failed", 0),
    }

    work = [(row["method"], row["rows_inserted"], row["rows_deleted"]) for row in json.loads(result.stdout)]
    assert sorted(work) == [("none", 0, 0)] * 2 + [("recompute", 2, 0)] * 2

    again = command("apply", "a.sql", "--select", "tip", "--output", "yaml")
    assert (again.returncode, [row["outcome"] for row in yaml.safe_load(again.stdout)]) == (0, ["no_change"])


def test_a_mistake_is_one_line_on_stderr(command):
    result = command("apply", ".", "--select", "tpi", a="CREATE MATERIALIZED VIEW tip AS SELECT 1")
    assert (result.returncode, result.stdout) == (1, "")
    assert result.stderr.splitlines()[-1] == "Error: No pipeline is named 'tpi'. Did you mean 'tip'?"


@pytest.mark.slow
def test_the_script_has_the_same_commands(command, tmp_path):
    expected = command("check", ".", "-o", "json", a="CREATE MATERIALIZED VIEW v SCHEDULE NEVER AS SELECT 1")
    result = subprocess.run([*SCRIPT, "check", ".", "-o", "json"], cwd=tmp_path, capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (1, expected.stdout)
    assert "  airflow-refresh why daily_revenue" in subprocess.check_output([*SCRIPT, "why", "--help"], text=True)


@pytest.mark.slow
def test_a_rename_from_its_plan_to_the_drop(command, lake):
    def plan(**files):
        return {
            row["name"].split(".")[-1]: row["action"]
            for row in json.loads(command("plan", ".", "-o", "json", **files).stdout)
        }

    lake.write("t", id=[1])
    stream, view = (
        "CREATE STREAMING TABLE {} AS SELECT * FROM STREAM t;",
        "CREATE MATERIALIZED VIEW v AS SELECT * FROM {};",
    )
    command("apply", ".", a=stream.format("old"), b=view.format("old"))
    assert plan(a=stream.format("new")) == {"new": "create", "v": "break", "old": "orphan"}
    assert "It reads main.default.old, which was a pipeline's target" in command("check", ".").stdout
    assert "not created by this provider" in command("rename", "t", "new").stderr
    assert "exists already" in command("rename", "old", "t").stderr
    assert "has that name already" in command("rename", "old", "old").stderr
    lake.refresh(view.format("t").replace(" v ", " c.s.v "))
    assert "could be c.s.v or main.default.v" in command("drop", "v", "--yes").stderr
    command("drop", "s.v", "--yes")
    assert command("rename", "old", "new").returncode == 0
    assert plan(b=view.format("new")) == {"new": "keep", "v": "rebuild"}
    lake.write("t", id=[2])
    command("apply", ".", "--select", "new+")
    assert lake.column("v", "id") == [1, 2]
    declined = command("drop", "new")
    assert (declined.returncode, "main.default.new and its 2 rows?" in declined.stderr, lake.path("new").exists()) == (
        1,
        True,
        True,
    )
    assert (command("drop", "new", answer="y\n").returncode, lake.path("new").exists()) == (0, False)
