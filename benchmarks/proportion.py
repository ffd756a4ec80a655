"""Whether the cost follows the change, and not the source.

A grouped sum gets one new row, from a Delta table of 2 files and from one of 2,000: the median CPU time of nine refreshes.
A folder of 100,000 objects on moto is polled every 30 seconds for a simulated idle hour, with file events. Without them each poll
is a listing, so that figure is 120 times the requests of one. A listing that takes over 3 seconds is polled more seldom than that.
"""

import json
import logging
import statistics
import time
from types import SimpleNamespace
from unittest import mock

import boto3
import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
from deltalake.transaction import AddAction
from moto.s3.models import s3_backends
from moto.server import ThreadedMotoServer

from airflow_refresh_provider.engines.environment import Environment, EventQueue
from airflow_refresh_provider.engines.files import events
from airflow_refresh_provider.engines.files.probe import FileProbe
from airflow_refresh_provider.model.triggers import FileArrival
from benchmarks.report import figure
from tests.support.lake import Lake

SUMS = "CREATE MATERIALIZED VIEW v REFRESH POLICY INCREMENTAL AS SELECT id % 7 AS k, sum(id) AS total FROM t GROUP BY 1"
POLLS = 120


def with_files(lake, count):
    lake.write("t", id=[0])
    added = []
    for id_ in range(1, count):
        pq.write_table(pa.table({"id": [id_]}), file := lake.path("t") / f"{id_}.parquet")
        added.append(AddAction(file.name, file.stat().st_size, {}, 0, True, json.dumps({"numRecords": 1})))
    lake.table("t").create_write_transaction(added, "append", pa.schema([("id", pa.int64())]))
    lake.table("t").create_checkpoint()
    lake.refresh(SUMS)
    return lake


def one_new_row(folder):
    lakes, samples = [with_files(Lake(folder / str(count)), count) for count in (2, 2000)], [[], []]
    for _ in range(9):
        for lake, seconds in zip(lakes, samples, strict=True):
            lake.write("t", id=[5])
            started = time.process_time()
            assert lake.refresh(SUMS).method == "incremental"
            seconds.append(time.process_time() - started)
    few, many = map(statistics.median, samples)
    yield figure("One new row, from 2 files", 1000 * few, "ms")
    yield figure("One new row, from 2,000 files", 1000 * many, "ms")
    yield figure("One new row: the ratio", many / few, at_most=1.5)


def idle_hour():
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    (server := ThreadedMotoServer("127.0.0.1", 0, verbose=False)).start()
    endpoint, requests, clock = "http://{}:{}".format(*server.get_host_and_port()), [], [time.time()]
    keys = {"aws_access_key_id": "dummy", "aws_secret_access_key": "dummy", "region_name": "us-east-1"}
    sqs = boto3.client("sqs", endpoint_url=endpoint, **keys)
    queue = EventQueue(sqs, sqs.create_queue(QueueName="events")["QueueUrl"])
    store = fsspec.filesystem("s3", key="dummy", secret="dummy", endpoint_url=endpoint)
    store.mkdir("landing")
    for number in range(100_000):  # Through the server, this would take many minutes.
        s3_backends["123456789012"]["aws"].put_object("landing", f"in/{number}.csv", b"1")
    for client in (sqs, store.s3):
        client.meta.events.register("before-call", lambda **_: requests.append(1))
    stores = SimpleNamespace(filesystem=lambda url: (store, url.removeprefix("s3://")), event_queue=lambda url: queue)
    probe, sources = FileProbe(Environment(stores=stores)), FileArrival("s3://landing/in").sources
    with mock.patch.object(events, "time", SimpleNamespace(time=lambda: clock[0])):
        probe.read(sources)
        one_listing = len(requests) - 1
        requests.clear()
        for _ in range(POLLS):
            clock[0] += 3600 / POLLS
            probe.read(sources)
    server.stop()
    yield figure("An idle hour on 100,000 objects, by listing", POLLS * one_listing, "requests")
    yield figure("With file events, the queue's requests included", len(requests), "requests")
    yield figure("An idle hour: times fewer", POLLS * one_listing / len(requests), at_least=50)


def measure(folder):
    yield from one_new_row(folder)
    yield from idle_hour()
