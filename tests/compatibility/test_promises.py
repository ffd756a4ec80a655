"""What users wrote and stored against a release keeps working."""

import inspect
import json
import re
import shutil
from pathlib import Path

import pytest

import airflow_refresh_provider
from airflow_refresh_provider.cli.commands import get_cli_commands
from airflow_refresh_provider.errors import RefreshError
from airflow_refresh_provider.provider import SETTINGS
from airflow_refresh_provider.refresh.checkpoint import Checkpoint
from airflow_refresh_provider.runtime.definition_folder import Published
from airflow_refresh_provider.runtime.delivery import Receipts
from airflow_refresh_provider.triggers.waiting import Wait
from airflow_refresh_provider.watching.decision import decide
from airflow_refresh_provider.watching.spec import WatcherState
from tests.support.lake import Lake

HERE = Path(__file__).parent
FORMATS = sorted(HERE.glob("format_*"))


def public_interface():
    for name in airflow_refresh_provider.__all__:
        thing = getattr(airflow_refresh_provider, name)
        yield name
        is_error = inspect.isclass(thing) and issubclass(thing, Exception)
        parameters = (
            []
            if is_error
            else inspect.signature(thing.__init__ if inspect.isclass(thing) else thing).parameters.values()
        )
        for position, parameter in enumerate(parameter for parameter in parameters if parameter.name != "self"):
            place = f" at {position}" if parameter.kind is parameter.POSITIONAL_OR_KEYWORD else ""
            yield f"{name}({parameter.replace(annotation=parameter.empty)}){place}"
    for command in get_cli_commands()[0].subcommands:
        yield from (f"airflow refresh {command.name} {flag}" for argument in command.args for flag in argument.flags)
    yield from (f"[refresh] {name}" for name in SETTINGS)


def test_the_public_interface_is_the_pinned_one():
    assert sorted(public_interface()) == (HERE / "public_interface.txt").read_text().splitlines()


def test_every_setting_is_documented_with_its_default():
    rows = re.findall(
        r"^\| `(\w+)` \| `?(.*?)`? \| (.*) \|$", (HERE.parents[1] / "docs/settings.md").read_text(), re.MULTILINE
    )
    assert {name: (default, meaning) for name, default, meaning in rows} == SETTINGS


@pytest.mark.parametrize("samples", FORMATS, ids=lambda path: path.name)
def test_stored_targets_go_on_from_their_checkpoints(samples, tmp_path):
    lake = Lake(shutil.copytree(samples / "lakehouse", tmp_path / "lakehouse"))
    view, stream = (samples / "definitions.sql").read_text().splitlines()
    lake.write("t", id=[3])
    assert [lake.refresh(sql).result for sql in (view, stream)] == ["incremental", "appended"]
    assert (lake.rows("v"), lake.column("s", "id")) == ([(2.0,)], [1, 2, 3])


@pytest.mark.parametrize("samples", FORMATS, ids=lambda path: path.name)
def test_stored_state_and_timetables_open(samples):
    from airflow.serialization.serialized_objects import decode_timetable

    stored = json.loads((samples / "state.json").read_text())
    state = WatcherState.from_data(stored["watcher"])
    assert (
        decide(state.spec.rules, state.watch, 150).why
        == "main.default.t changed at 00:01:40 UTC; cooling down until 00:05:02 UTC"
    )
    assert Wait.from_data(stored["wait"]).start.accepted == state.watch.accepted
    assert Receipts.from_data(stored["receipts"]).claimed_by == "manual__1"
    assert Published.from_data(stored["published"]).pipeline.source_names == ["main.default.t"]
    summaries = [decode_timetable(timetable).summary for timetable in stored["timetables"]]
    assert summaries == ["0 0 6 * * ? (Europe/Paris)", "Every 1 hour", "On update, at most every 5 minutes"]


def test_a_later_format_is_refused_with_the_remedy():
    with pytest.raises(RefreshError, match="Upgrade"):
        Checkpoint.from_json('{"format": 99}')
