"""An observable source asset and an eager view for each table."""

import json
import os
import time

import dagster as dg
import psycopg

TABLES, IS_TUNED = os.environ["BENCH_TABLES"].split(), os.environ["BENCH_TUNED"] == "True"


def run_sql(sql):
    with psycopg.connect(os.environ["BENCH_SOURCE"], autocommit=True) as connection:
        cursor = connection.execute(sql)
        return cursor.fetchone()[0] if cursor.description else None


def version(table):
    return str(run_sql(f"SELECT count(*) FROM {table}"))


def assets_of(table):
    each_minute = dg.AutomationCondition.cron_tick_passed("* * * * *") | dg.AutomationCondition.initial_evaluation()

    @dg.observable_source_asset(name=table, automation_condition=None if IS_TUNED else each_minute)
    def source():
        return dg.DataVersion(version(table))

    @dg.asset(name=f"{table}_view", deps=[source], automation_condition=dg.AutomationCondition.eager())
    def view(context: dg.AssetExecutionContext):
        run_sql(f"UPDATE {table}_by_hand SET n = (SELECT count(*) FROM {table})")
        started = context.instance.get_run_record_by_id(context.run.run_id).start_time
        with open(os.environ["BENCH_LOG"], "a") as log:
            print(json.dumps([table, started, time.time(), context.run.run_id]), file=log)

    return [source, view]


@dg.sensor(minimum_interval_seconds=1, default_status=dg.DefaultSensorStatus.RUNNING)
def observe(context):
    """A cron can't observe more often than each minute, and a sensor needs no run to do it."""
    known, current = json.loads(context.cursor or "{}"), {table: version(table) for table in TABLES}
    changed = [
        dg.AssetObservation(table, tags={"dagster/data_version": n})
        for table, n in current.items()
        if known.get(table) != n
    ]
    return dg.SensorResult(asset_events=changed, cursor=json.dumps(current))


automation = dg.AutomationConditionSensorDefinition(
    "automation",
    target=dg.AssetSelection.all(include_sources=True),
    default_status=dg.DefaultSensorStatus.RUNNING,
    minimum_interval_seconds=1 if IS_TUNED else None,
)
definitions = dg.Definitions(
    assets=[asset for table in TABLES for asset in assets_of(table)],
    sensors=[automation, observe] if IS_TUNED else [automation],
    executor=dg.in_process_executor if IS_TUNED else None,
)
