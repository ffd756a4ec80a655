"""``RefreshOperator(select=...)``, executed in this process. Only Airflow's record of runs is a stand-in."""

from types import SimpleNamespace

import pytest
from airflow.sdk.execution_time.context import OutletEventAccessors

from airflow_refresh_provider import compat
from airflow_refresh_provider.assets import name_in
from airflow_refresh_provider.errors import RefreshError
from tests.support.dag_folder import dags_of, import_error, serialized

SQL = """
CREATE MATERIALIZED VIEW total AS SELECT sum(id) AS id FROM clean;
CREATE STREAMING TABLE clean (EXPECT (id > 0) ON VIOLATION FAIL UPDATE) AS SELECT * FROM STREAM orders;
CREATE MATERIALIZED VIEW names AS SELECT * FROM people;
"""


def short_names(assets):
    return [name_in(asset.uri).removeprefix("main.default.") for asset in assets]


class Runs:
    def __init__(self, folder):
        self.folder, self.succeeded, self.count, self.schedule = folder, set(), 0, None

    def task(self, arguments="select='*'", **files):
        loader = f"with DAG('d', schedule={self.schedule}, max_active_runs=1): RefreshOperator(task_id='t', path='sql', {arguments})"
        return dags_of(self.folder, f"from datetime import datetime\n{loader}", **{"a": SQL, **files})["d"].tasks[0]

    def run(self, *arguments, **files):
        """Return the task's report, and the targets that it sends events for."""
        task, self.count = self.task(*arguments, **files), self.count + 1
        run = {"run_id": str(self.count), "run_type": "manual", "clear_number": 0}
        instance = {"dag_id": "d", "task_id": "t", "map_index": -1, "task": task, "xcom_push": lambda *_: None}
        context = {
            "run_id": run["run_id"],
            "dag": task.dag,
            "dag_run": SimpleNamespace(**run, data_interval_start=None, data_interval_end=None),
            "ti": SimpleNamespace(**instance),
            "outlet_events": OutletEventAccessors(),
        }
        report = task.execute(context)
        self.succeeded.add(run["run_id"])
        return report, sorted(short_names(task.outlets))


@pytest.fixture
def runs(tmp_path, lake, monkeypatch):
    runs, state = Runs(tmp_path), {}
    monkeypatch.setenv("AIRFLOW__REFRESH__LAKEHOUSE", str(lake.root))
    monkeypatch.setattr(compat, "read_state", lambda *key: state.get(key))
    monkeypatch.setattr(compat, "write_state", lambda asset, key, value: state.update({(asset, key): value}))
    monkeypatch.setattr(compat, "count_runs", lambda dag_id, state, among: among[0] in runs.succeeded)
    monkeypatch.setattr(compat, "count_tasks", lambda *_: 1)
    lake.write("orders", id=[1, 2])
    lake.write("people", id=[7])
    return runs


@pytest.mark.parametrize(
    ("select", "inlets", "outlets"),
    [
        ("'*'", "orders people", "clean names total"),
        ("'+total'", "orders", "clean total"),
        ("['total', 'names']", "clean people", "names total"),
    ],
)
def test_a_selection_declares_its_assets_the_same_at_each_parse(runs, select, inlets, outlets):
    task = runs.task(f"select={select}")
    assert (sorted(short_names(task.inlets)), sorted(short_names(task.outlets))) == (inlets.split(), outlets.split())
    assert serialized(task.dag).data == serialized(runs.task(f"select={select}").dag).data


def test_only_the_targets_that_changed_are_told_of_and_no_change_is_a_skip(runs, lake):
    report, told = runs.run()
    assert (report["new_rows"], told, lake.rows("total")) == (4, ["clean", "names", "total"], [(3,)])
    with pytest.raises(compat.exception("AirflowSkipException"), match="0 of 3 targets changed"):
        runs.run()
    lake.write("people", id=[8])
    report, told = runs.run()
    assert (report["new_rows"], report["pipelines"]["main.default.total"]["method"], told) == (1, "none", ["names"])


def test_a_failure_names_each_pipeline_and_the_next_success_tells_of_the_others(runs, lake):
    runs.run()
    lake.write("people", id=[8])
    lake.write("orders", id=[-1])
    with pytest.raises(RefreshError, match=r"clean: 1 row broke.*\n.*total: Not run, since main.default.clean failed"):
        runs.run()
    assert lake.column("names", "id") == [7, 8]
    report, told = runs.run(a=SQL.replace("FAIL UPDATE", "DROP ROW"))
    assert (report["new_rows"], told) == (1, ["names"])


def waiting_view(name, condition):
    return f"CREATE MATERIALIZED VIEW {name} TBLPROPERTIES ('refresh.ready_when' = '{condition}') AS FROM orders;"


def test_a_condition_s_pipeline_comes_first_and_those_below_a_wait_wait_too(runs, lake):
    sql = waiting_view("a", "SELECT 1 FROM z WHERE id = 8")
    sql += "CREATE MATERIALIZED VIEW b AS FROM a; CREATE MATERIALIZED VIEW z AS FROM people"
    report, told = runs.run(a=sql)
    assert (told, report["pipelines"]["main.default.b"]["reason"]) == (
        ["z"],
        "waiting for the first load of main.default.a",
    )
    lake.write("people", id=[8])
    assert runs.run(a=sql)[1] == ["a", "b", "z"]
    sql = sql.replace("FROM z WHERE id = 8", "FROM a, b")
    lake.write("orders", id=[3])
    assert runs.run(a=sql)[1] == ["a", "b"]


def test_a_wait_uses_up_no_change_of_the_dag_s_trigger(runs):
    sql = waiting_view("a", "SELECT 1 FROM people WHERE id = 8")
    with pytest.raises(compat.exception("AirflowSkipException")):
        runs.run(a=sql)
    runs.schedule = "schedule_on('d', TableUpdate('orders'))"
    with pytest.raises(RefreshError, match="give the DAG's trigger that query"):
        runs.run(a=sql)


def test_an_interval_that_counts_is_not_done_without_its_load(runs, lake):
    runs.schedule = "'@daily', start_date=datetime(2026, 1, 1), catchup=True"
    sql = waiting_view("a", "SELECT 1 FROM people HAVING max(id) = 7")
    runs.run(a=sql)
    lake.write("people", id=[8])
    lake.write("orders", id=[3])
    with pytest.raises(RefreshError, match="its interval isn't done without that load"):
        runs.run(a=sql)
    assert lake.column("a", "id") == [1, 2]


def test_a_full_refresh_needs_the_word_for_just_the_table_that_loses_rows(runs, lake):
    runs.run()
    lake.table("orders").delete("id = 1")
    with pytest.raises(RefreshError, match="allow_loss"):
        runs.run("select='*', full=True, allow_loss=['names']")
    runs.run("select='*', full=True, allow_loss='names, clean'")
    assert lake.rows("total") == [(2,)]


def test_a_broken_definition_fails_only_a_selection_that_it_may_belong_to(runs, lake):
    broken = {"b": "CREATE MATERIALIZED VIEW later AS SELEC 1"}
    assert runs.run("select='names'", **broken)[1] == ["names"]
    with pytest.raises(RefreshError, match=r"b\.sql:1"):
        runs.run("select='clean+'")
    assert lake.rows("total") == [(3,)]
    with pytest.raises(RefreshError, match="Did you mean 'names'"):
        runs.run("select=['total', 'nmes']")


def test_a_secret_is_used_and_stays_out_of_the_dag_and_the_error(runs, lake):
    arguments = "select='*', variables={'api_token': 'hunter2hunter2'}"
    views = {"good": "length(:api_token)", "bad": "CAST(:api_token AS INT)"}
    sql = ";".join(f"CREATE MATERIALIZED VIEW {name} AS SELECT {it} AS n FROM people" for name, it in views.items())
    with pytest.raises(RefreshError, match="bad: ") as raised:
        runs.run(arguments, a=sql)
    assert "hunter2" not in f"{raised.value}{serialized(runs.task(arguments, a=sql).dag).data}"
    assert lake.rows("good") == [(14,)]


def test_a_selection_is_one_job_for_openlineage(runs):
    lineage = runs.task().get_openlineage_facets_on_start()
    names = [sorted(it.name.rpartition("/")[2] for it in side) for side in (lineage.inputs, lineage.outputs)]
    assert names == [["orders", "people"], ["clean", "names", "total"]]


@pytest.mark.parametrize("arguments", ["select=[]", "select=''", "select=[1]", "select='*', name='a'"])
def test_a_selection_that_says_nothing_clear_is_refused(tmp_path, arguments):
    assert (
        "select" in import_error(tmp_path, f"with DAG('d'): RefreshOperator(task_id='t', {arguments})").split("\n")[-2]
    )
