"""What keeps the provider working when Airflow changes, and what Airflow learns about it."""

import inspect
import json
import pkgutil
from importlib import import_module
from pathlib import Path

import airflow
import jsonschema
import pendulum
import pytest
from airflow.sdk import BaseOperator, BaseSensorOperator
from airflow.serialization.serialized_objects import decode_timetable
from airflow.timetables.assets import AssetOrTimeSchedule
from airflow.timetables.base import TimeRestriction
from airflow.triggers.base import BaseTrigger

from airflow_refresh_provider import EveryTimetable, compat
from airflow_refresh_provider.cli.script import main
from airflow_refresh_provider.performance import ManualFirst
from airflow_refresh_provider.provider import get_provider_info
from airflow_refresh_provider.timetables.triggered import TriggeredTimetable
from tests.matrix import MATRIX
from tests.support.dag_folder import dags_of, serialized

RELEASED = json.loads((Path(__file__).parents[1] / "upgrade/format_1/state.json").read_text())["timetables"][-1]


def classes_in(*packages):
    for package in (import_module(f"airflow_refresh_provider.{name}") for name in packages):
        for found in pkgutil.iter_modules(package.__path__, f"{package.__name__}."):
            members = inspect.getmembers(import_module(found.name), inspect.isclass)
            yield from (kind for _, kind in members if kind.__module__ == found.name)


def airflow_s_bases(kind):
    return [base for base in kind.__mro__ if base.__module__.startswith("airflow.")]


SUBCLASSES = [*filter(airflow_s_bases, classes_in("operators", "sensors", "timetables", "triggers")), ManualFirst]


def takes_any_argument(function):
    return any(it.kind is it.VAR_KEYWORD for it in inspect.signature(function).parameters.values())


def test_every_triggered_dag_takes_all_of_its_events_in_one_run(tmp_path):
    (tmp_path / "job.yml").write_text("name: job\ntrigger: {table_update: {table_names: [t]}}\ntasks: [{task_key: a}]")
    loader = """
        from airflow.providers.standard.operators.empty import EmptyOperator
        load_dags("sql")
        load_job("job.yml", tasks={"a": EmptyOperator})
        by_hand = DAG("by_hand", schedule=schedule_on("by_hand", TableUpdate("t")), max_active_runs=1)
    """
    view = (
        "CREATE MATERIALIZED VIEW v TRIGGER ON UPDATE TBLPROPERTIES ('refresh.expect_change_within' = '1h') AS FROM t"
    )
    dags = dags_of(tmp_path, loader, v=view)
    names = ("main.default.v", "job", "by_hand")
    assert set(dags) == {*names, *(f"refresh_health.{name}" for name in names)}
    for dag in dags.values():
        assert decode_timetable(serialized(dag).data["dag"]["timetable"]).batch_asset_events, dag.dag_id


@pytest.mark.parametrize("stored", [{}, {"batch_asset_events": False}])
def test_so_does_a_timetable_that_a_release_stored(stored):
    assert decode_timetable({**RELEASED, "__var": RELEASED["__var"] | stored}).batch_asset_events


def test_a_later_airflow_may_pass_its_timetable_another_argument(monkeypatch):
    today, timetable = AssetOrTimeSchedule.__init__, decode_timetable(RELEASED)

    def later(self, *, added, **arguments):
        today(self, **arguments)
        self.added = added

    def deserialize(cls, data):
        return cls(timetable=timetable.timetable, assets=timetable.asset_condition, added=data["added"])

    monkeypatch.setattr(AssetOrTimeSchedule, "__init__", later)
    monkeypatch.setattr(AssetOrTimeSchedule, "deserialize", classmethod(deserialize))
    opened = TriggeredTimetable.deserialize(RELEASED["__var"] | {"added": 1})
    assert (opened.added, opened.summary, opened.active_runs_limit) == (1, timetable.summary, 1)


def test_a_later_airflow_may_ask_for_ticks_with_another_argument():
    start = pendulum.datetime(2100, 1, 1)
    timetable = EveryTimetable.deserialize(EveryTimetable(60).serialize(), added=1)
    restriction = TimeRestriction(start, None, catchup=False)
    assert (
        timetable.next_dagrun_info(last_automated_data_interval=None, restriction=restriction, added=1).run_after
        == start
    )
    assert timetable.infer_manual_data_interval(run_after=start, added=1).end == start
    assert takes_any_argument(ManualFirst.get_weight)


@pytest.mark.parametrize("kind", SUBCLASSES, ids=lambda kind: kind.__name__)
def test_a_subclass_takes_every_argument_that_airflow_s_class_does(kind):
    if issubclass(kind, BaseOperator | BaseTrigger):
        assert takes_any_argument(kind.__init__)
    for name in vars(kind).keys() - {"__init__"}:
        ours, theirs = getattr(kind, name), getattr(airflow_s_bases(kind)[0], name, None)
        if inspect.isroutine(theirs) and not name.startswith("__") and not takes_any_argument(ours):
            assert inspect.signature(theirs).parameters.keys() <= inspect.signature(ours).parameters.keys(), name


@pytest.mark.parametrize(("installed", "notes"), [("3.4.9", 0), ("3.1.0", 0), ("3.10.0", 1), ("4.0.0b1", 1)])
def test_check_tells_once_of_an_untested_airflow(tmp_path, monkeypatch, capsys, installed, notes):
    for name in "ab":
        (tmp_path / f"{name}.sql").write_text(f"CREATE MATERIALIZED VIEW {name} AS SELECT 1")
    monkeypatch.setattr(airflow, "__version__", installed)
    monkeypatch.setattr("sys.argv", ["airflow-refresh", "check", str(tmp_path), "-o", "json"])
    main()
    printed = capsys.readouterr()
    assert len(json.loads(printed.out)["pipelines"]) == 2
    assert printed.err.count(f"Airflow {installed} is newer than any") == notes


def test_the_newest_tested_airflow_is_the_matrix_s():
    minors = [tuple(map(int, leg.airflow.split(".")[:2])) for leg in MATRIX.values() if leg.airflow]
    assert max(minors) == compat.NEWEST_TESTED


def test_the_provider_s_metadata_is_valid_and_lists_every_module():
    info = get_provider_info()
    jsonschema.validate(info, json.loads(Path(airflow.__file__).with_name("provider_info.schema.json").read_text()))

    def modules(base):
        return {kind.__module__ for kind in SUBCLASSES if issubclass(kind, base)}

    listed = {key: {*info[key][0]["python-modules"]} for key in ("operators", "sensors", "triggers")}
    assert listed == {
        "operators": modules(BaseOperator) - modules(BaseSensorOperator),
        "sensors": modules(BaseSensorOperator),
        "triggers": modules(BaseTrigger),
    }
