import pytest

from airflow_refresh_provider.definitions.editing import plan_edit, read_alter
from airflow_refresh_provider.definitions.loading import Parser, load_project
from airflow_refresh_provider.errors import RefreshError
from airflow_refresh_provider.sql.cursor import Cursor

HEAD, TAIL = "-- é ${x}\r\ncreate materialized view ${s}.v", "as select 1 from t; -- schedule every 9 days"
HOURLY = "ALTER SCHEDULE EVERY 1 HOUR"


def edit(tmp_path, text, change, kind="MATERIALIZED VIEW"):
    (file := tmp_path / "a.sql").write_bytes(text.encode("utf-16"))
    parser = Parser("databricks", True, {"s": "a_long_schema"})
    [pipeline] = load_project([file], parser).pipelines.values()
    return plan_edit(pipeline, parser, read_alter(Cursor(f"{kind} v {change}", "databricks")))


@pytest.mark.parametrize(
    ("before", "change", "after"),
    [
        ("{} trigger /* x */ on update /* y */ {}", HOURLY, "{} SCHEDULE EVERY 1 HOUR /* y */ {}"),
        ("{}\r\n{}", "ADD TRIGGER ON UPDATE", "{}\r\n  TRIGGER ON UPDATE\r\n{}"),
        ("{} (a){}", HOURLY, "{} (a) SCHEDULE EVERY 1 HOUR {}"),
        ("{}\r\n  schedule every 1 day\r\n{}", "DROP SCHEDULE", "{}\r\n{}"),
        ("{} schedule every 60 minutes {}", HOURLY, "{} schedule every 60 minutes {}"),
        (
            "{} {}\nalter live table ${{s}}.v add trigger on update",
            HOURLY,
            "{} {}\nalter live table ${{s}}.v add SCHEDULE EVERY 1 HOUR",
        ),
        (
            "{} {}\nalter live table ${{s}}.v drop schedule;",
            HOURLY,
            "{} {}\nalter live table ${{s}}.v ALTER SCHEDULE EVERY 1 HOUR;",
        ),
    ],
)
def test_only_the_clause_in_force_changes(tmp_path, before, change, after):
    assert edit(tmp_path, before.format(HEAD, TAIL), change).data == after.format(HEAD, TAIL).encode("utf-16")


def test_an_edit_that_would_break_the_definition_is_refused(tmp_path):
    with pytest.raises(RefreshError, match="reads no table"):
        edit(tmp_path, f"{HEAD} as select 1", "ADD TRIGGER ON UPDATE")
    with pytest.raises(RefreshError, match="Write ALTER MATERIALIZED VIEW"):
        edit(tmp_path, f"{HEAD} {TAIL}", HOURLY, "STREAMING TABLE")
