"""Loading definitions.

Medians of 5 imports of a DAG file, inside one process. The files hold one triggered view each, and haven't changed
since the last parse. "By hand" builds the same DAGs, with their watchers, assets, parameters and docs, from values
that are already in memory. The last row times the modules that `airflow version` imports only while the provider is
visible, and the listing of its settings and commands, in a process that has run that command with the provider hidden.
"""

import os
import statistics
import subprocess
import sys
from unittest.mock import patch

from airflow.sdk import DAG, Asset, AssetWatcher, BaseOperator, Param

from airflow_refresh_provider import load_dags
from airflow_refresh_provider.triggers.watcher import UpdateWatcher
from benchmarks.report import figure
from benchmarks.tools import in_turns, median_seconds, seconds

# Airflow finds providers through either library, by the version of Python.
HIDE_PROVIDER = """
import importlib.metadata, importlib_metadata
for library in importlib.metadata, importlib_metadata:
    def others(package, library=library, everything=library.Distribution.entry_points.fget):
        return library.EntryPoints(it for it in everything(package) if "airflow_refresh" not in it.value)
    library.Distribution.entry_points = property(others)
"""
AIRFLOW_VERSION = """
import sys
from airflow.__main__ import main
main()
"""
TIME_PROVIDER = """
import time
assert "airflow_refresh_provider" not in sys.modules
added = [module for module in {modules} if module not in sys.modules]
started = time.perf_counter()
for module in added:
    importlib.import_module(module)
sys.modules["airflow_refresh_provider.provider"].get_provider_info()
sys.modules["airflow_refresh_provider.cli.commands"].get_cli_commands()
print(time.perf_counter() - started)
"""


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


def last_line(script):
    return subprocess.check_output([sys.executable, "-c", script, "version"], text=True).splitlines()[-1]


def added_to_start_up():
    """Timed by itself, since a whole command varies by more than the provider adds."""
    modules = last_line(AIRFLOW_VERSION + "print(list(sys.modules))")
    script = HIDE_PROVIDER + AIRFLOW_VERSION + TIME_PROVIDER.format(modules=modules)
    return statistics.median(float(last_line(script)) for _ in range(5))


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
    yield figure("Added to `airflow version`", 1000 * added_to_start_up(), "ms", at_most=50)
