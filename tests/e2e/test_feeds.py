"""A feed with bad rows and a bad file, in a real Airflow."""

import json

import pytest

FEED = """
CREATE STREAMING TABLE f.s.orders TRIGGER ON UPDATE TBLPROPERTIES ('refresh.skip' = 'broken.csv')
AS SELECT * FROM STREAM read_files('{}', format => 'csv', schemaHints => 'id INT', mode => 'PERMISSIVE')
"""


@pytest.mark.slow
def test_rescued_rows_are_counted_and_a_skipped_file_is_recorded(airflow):
    (inbox := airflow.home / "orders").mkdir()
    (inbox / "good.csv").write_text("id\n1\nN/A\n")
    (inbox / "broken.csv").write_text("id,id\n2,3\n")
    airflow.add_sql("feeds", FEED.format(inbox))
    [run] = airflow.finished("f.s.orders")
    assert (airflow.outcome(run), airflow.lake.table("f.s.orders").count()) == ("appended", 2)
    described = json.loads(airflow.command("describe", "f.s.orders", "-o", "json").stdout)
    assert [(rule["name"], rule["violations"]) for rule in described["expectations"]] == [("_rescued_data", 1)]
    assert "passed over broken.csv" in airflow.command("history", "f.s.orders", "-o", "json").stdout
