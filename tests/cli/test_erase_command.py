"""``erase`` through the real ``airflow`` command."""

import json

import pytest

from tests.cli.test_file_commands import command
from tests.support.traces import traces

__all__ = ["command"]
STREAM = "CREATE STREAMING TABLE s AS SELECT * FROM STREAM(t) WITH (SKIPCHANGECOMMITS)"


@pytest.mark.slow
def test_it_asks_first_exits_with_1_while_a_source_has_the_rows_and_never_repeats_the_condition(command, lake):
    def erase(*arguments, answer=""):
        result = command("erase", ".", "--where", "name = 'SECRET'", "-o", "json", *arguments, answer=answer, s=STREAM)
        assert "SECRET" not in result.stdout + result.stderr
        return result

    lake.write("t", name=["Ann", "SECRET"])
    lake.refresh(STREAM)
    assert [it["matching"] for it in json.loads(erase("--dry-run").stdout)] == [1, 1]
    assert (erase(answer="n").returncode, len(lake.rows("s"))) == (1, 2)
    result = erase(answer="y")
    assert (result.returncode, [it["erased"] for it in json.loads(result.stdout)]) == (1, [0, 1])
    lake.table("t").delete("name <> 'Ann'")
    result = erase("--yes")
    assert (result.returncode, "backups" in result.stderr, lake.rows("s")) == (0, True, [("Ann",)])
    assert all("default/t/" in path for path in traces(lake, "SECRET"))
