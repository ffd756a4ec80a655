import asyncio

import pytest

from airflow_refresh_provider import compat
from airflow_refresh_provider.triggers.completeness import IncompleteLoad, LoadTrigger


@pytest.mark.parametrize(("version", "is_held"), [((3, 1), True), ((3, 3), True), ((3, 4), False)])
def test_a_task_is_not_resumed_at_once_where_airflow_would_fail_it(monkeypatch, version, is_held):
    sleeps, trigger = [], LoadTrigger(IncompleteLoad("its time is up", {}, expires_at=0).to_json())

    async def sleep(seconds):
        sleeps.append(seconds)

    async def events():
        return [event.payload async for event in trigger.run()]

    monkeypatch.setattr(compat, "_minor_version", lambda: version)
    monkeypatch.setattr(compat, "_SHORTEST_DEFERRAL", 1000)
    monkeypatch.setattr(asyncio, "sleep", sleep)
    assert asyncio.run(events()) == ["look again"]
    assert (sum(sleeps) > 500) == is_held
