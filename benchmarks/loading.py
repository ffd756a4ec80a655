"""Loading definitions.

Medians of 5 imports of a DAG file, inside one process. The files hold one triggered view each, and haven't changed
since the last parse. "By hand" builds the same DAGs, with their watchers, assets, parameters and docs, from values
that are already in memory. The last row is the difference of `airflow version` with the provider visible and hidden.
That can move by 0.1 s between runs, which is more than the provider adds, so it may come out negative.
"""

import os
import subprocess
import sys
from unittest.mock import patch

from airflow.sdk import DAG, Asset, AssetWatcher, BaseOperator, Param

from airflow_refresh_provider import load_dags
from airflow_refresh_provider.triggers.watcher import UpdateWatcher
from benchmarks.report import figure
from benchmarks.tools import in_turns, median_seconds, seconds

TIME_AIRFLOW_VERSION = """
import importlib.metadata as metadata, sys
if sys.argv.pop() == "hidden":
    everything = metadata.Distribution.entry_points.fget
    others = lambda package: metadata.EntryPoints(e for e in everything(package) if "airflow_refresh" not in e.value)
    metadata.Distribution.entry_points = property(others)
from airflow.__main__ import main
main()"""


def write_views(folder, count, header="TRIGGER ON UPDATE"):
    folder.mkdir(parents=True)
    for n in range(count):
        (folder / f"v{n}.sql").write_text(
            f"CREATE MATERIALIZED VIEW b.s.v{n} {header} AS SELECT count(*) FROM b.s.t{n}"
        )
    return folder


def by_hand(values):
    for dag_id, docs, tags, source, target, definition in values:
        watched = Asset(f"x-refresh://_dags/{dag_id}", watchers=[AssetWatcher("refresh", UpdateWatcher(definition))])
        params = {"full": Param(False, type="boolean", title="Full refresh")}
        with DAG(
            dag_id, schedule=[watched], max_active_runs=1, catchup=False, doc_md=docs, tags=tags, params=params
        ) as dag:
            BaseOperator(task_id="refresh", inlets=[Asset(source)], outlets=[Asset(target)], doc_json=definition)
        yield dag


def measure(folder):
    many, few = write_views(folder / "many", 1000), write_views(folder / "few", 10)
    yield figure("1,000 new files", seconds(lambda: load_dags(many)), "s")
    tasks = [(dag, dag.tasks[0]) for dag in load_dags(many).values()]
    values = [
        (dag.dag_id, dag.doc_md, dag.tags, task.inlets[0].uri, task.outlets[0].uri, task.doc_json)
        for dag, task in tasks
    ]
    del tasks
    ours, theirs = in_turns(lambda: load_dags(many), lambda: list(by_hand(values)))
    yield figure("1,000 unchanged files", ours, "s")
    yield figure("Over the same DAGs by hand", ours / theirs, "times", at_most=1.5)
    load_dags(few)
    with patch.dict(os.environ, _AIRFLOW_PARSING_CONTEXT_DAG_ID="b.s.v1"):
        for count, path in (("10", few), ("1,000", many)):
            yield figure(
                f"In a task, among {count} pipelines", 1000 * median_seconds(lambda path=path: load_dags(path)), "ms"
            )

    def version(mode):
        return seconds(
            lambda: subprocess.run(
                [sys.executable, "-c", TIME_AIRFLOW_VERSION, "version", mode], check=True, capture_output=True
            )
        )

    visible, hidden = map(min, zip(*((version("visible"), version("hidden")) for _ in range(7)), strict=True))
    yield figure("Added to `airflow version` (fastest of 7 each)", 1000 * (visible - hidden), "ms", at_most=50)
