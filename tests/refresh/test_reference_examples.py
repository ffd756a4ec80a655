"""The statements in Databricks' page on scheduled refreshes."""

import re
from datetime import datetime, timezone

from airflow_refresh_provider.timing.schedules import CronSchedule, EverySchedule, OnUpdate
from tests.support.definitions import pipeline_of, shared_file


def test_every_example_gives_its_schedule_and_refreshes(lake):
    page = shared_file("reference/sql-schedules.txt").read_text()
    *creates, add, alter, drop, timeout, last = re.findall(
        r"^(?:CREATE|ALTER|SET) .*?;", page, re.DOTALL | re.MULTILINE
    )
    creates.append(f"{timeout}\n{last}")
    assert [(pipeline.schedule, pipeline.timeout) for pipeline in map(pipeline_of, creates)] == [
        (OnUpdate(), None),
        (OnUpdate(300), None),
        (EverySchedule(3600), None),
        (CronSchedule("0 */15 * * * ?", "UTC"), None),
        (EverySchedule(43_200), 21_600),
    ]
    existing = "CREATE STREAMING TABLE catalog.schema.my_table TRIGGER ON UPDATE AS SELECT * FROM t"
    assert pipeline_of("CREATE STREAMING TABLE sales AS SELECT * FROM t", add).schedule == OnUpdate()
    assert pipeline_of(existing, alter).schedule == EverySchedule(300)
    assert pipeline_of(existing, drop).schedule is None

    lake.write("catalog.schema.orders", customer_id=[1], name=["a"], order_id=[2])
    lake.write("catalog.schema.raw_events", event_time=[datetime.now(timezone.utc)] * 3)
    lake.write("large_source_table", id=[1])
    for sql in creates:
        assert lake.refresh(sql).checkpoint.rows == 1
    assert lake.column("catalog.schema.regular_metrics", "events") == [3]
