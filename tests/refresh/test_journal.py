"""What a refresh says of itself in the task's log."""

from airflow_refresh_provider.engines.registry import open_engine
from airflow_refresh_provider.refresh.journal import Journal
from airflow_refresh_provider.refresh.run import refresh
from tests.support.definitions import project_of


def test_the_journal_tells_of_changes_the_plan_rows_expectations_and_time(lake):
    sql = """CREATE STREAMING TABLE s (CONSTRAINT small EXPECT (id < 5) ON VIOLATION DROP ROW)
        AS SELECT id FROM STREAM t LEFT JOIN u USING (id)"""
    [pipeline], lines = project_of(sql).pipelines.values(), []
    lake.write("t", id=[1])
    lake.write("u", id=[1, 2])
    lake.refresh(sql)
    lake.write("t", id=[2, 3, 9])
    refresh(pipeline, open_engine(lake.environment), journal=Journal(lines.append))
    assert [line.replace("main.default.", "") for line in lines[:-1]] == [
        "Source: t has new rows.",
        "Plan: incremental. Why: t has new rows.",
        "Rows in: 3 new from t.",
        "Rows in: 2 from u.",
        "Expectation small: 1 of the rows broke it, and those were dropped.",
        "Rows out: 2 inserted and 0 deleted. The target has 3.",
    ]
    assert all(
        f" s {activity}" in lines[-1] for activity in ("opening", "finding what changed", "computing", "writing")
    )
