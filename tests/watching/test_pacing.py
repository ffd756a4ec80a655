"""Stories of a watcher, with its state serialized at each second as if the triggerer had restarted."""

from itertools import pairwise

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from airflow_refresh_provider.timing.pacing import Pacing, due_at, retry_delay
from airflow_refresh_provider.timing.schedules import EverySchedule
from airflow_refresh_provider.watching.decision import decide
from airflow_refresh_provider.watching.readings import Fault, Version
from airflow_refresh_provider.watching.watch import DEFINITION, Rule, Runs, Watch


class World:
    """Two tables, a watcher, and a scheduler whose runs read the tables when they start."""

    def __init__(self, pacing=None, **rule):
        self.rules = [Rule("tables", {"a": ["a"], "b": ["b"]}, pacing or Pacing(), **rule)]
        self.readings = {"a": Version("0"), "b": Version("0")}
        self.now, self.watch, self.target, self.spans = 0, Watch(), None, []
        self.paused = self.failing = self.down = self.requested = False
        self.duration, self.queue_time, self.run, self.succeeded, self.failed = 2, 0, None, 0, 0

    def commit(self, table="a", token=None):
        self.readings[table] = Version(token or f"{self.now}")

    def advance(self, seconds):
        for _ in range(seconds):
            self._schedule()
            if not self.down:
                self._watch()
            self.now += 1
        return self

    def _schedule(self):
        if self.requested and not self.run:
            self.requested, self.run = False, {"start": self.now + self.queue_time}
        if self.run and self.run["start"] == self.now:
            self.run["read"] = dict(self.readings)
        if self.run and self.now >= self.run["start"] + self.duration:
            if self.failing or any(isinstance(reading, Fault) for reading in self.run["read"].values()):
                self.failed += 1
            else:
                self.succeeded, self.target = self.succeeded + 1, self.run["read"]
            self.spans.append((self.run["start"], self.now))
            self.run = None

    def _watch(self):
        watch = self.watch = msgspec.json.decode(msgspec.json.encode(self.watch), type=Watch)
        watch.observe(self.readings, self.now)
        runs = Runs(succeeded=self.succeeded, failed=self.failed)
        if self.run:
            runs = Runs(running=1) if "read" in self.run else Runs(queued=1)
        ending = watch.ending_in(runs)
        watch.count(runs, self.now, "park" if ending == "retry" and not self.rules[0].retry else ending)
        self.decision = decide(self.rules, watch, self.now, fault_after=300)
        if self.decision.state == "due":
            watch.request_run(list(self.decision.triggers), self.decision.fault, self.readings, runs, self.now)
            self.requested = not self.paused

    @property
    def starts(self):
        return [start for start, _ in self.spans]


def test_the_formula():
    pacing = Pacing(cooldown=120, debounce=60)
    assert due_at(pacing, 5, 115, -30, 0) == (175, "debounce")
    assert due_at(pacing, 5, 5, -30, 0) == (120, "cooldown")
    assert due_at(Pacing(120, "start"), 5, 5, -30, 0) == (90, "cooldown")
    assert due_at(Pacing(debounce=60, max_wait=100), 5, 115, None, None).at == 105


def test_retries_double_up_to_an_hour():
    assert [retry_delay(n) / 60 for n in (1, 2, 3, 6, 7, 5000)] == [1, 2, 4, 32, 60, 60]


def test_loads_at_once_and_then_stays_quiet():
    world = World(Pacing(60, debounce=30, condition="ALL_UPDATED")).advance(500)
    assert world.starts == [1]
    assert world.decision.state == "fresh"


def test_a_burst_becomes_one_run():
    world = World(Pacing(debounce=10)).advance(20)
    for _ in range(5):
        world.commit()
        world.advance(4)
    assert world.decision.why == "a changed at 00:00:36 UTC; waiting for more changes until 00:00:46 UTC"
    assert world.advance(100).starts == [1, 47]


def test_max_wait_ends_a_debounce_that_never_would():
    world = World(Pacing(debounce=10, max_wait=30)).advance(20)
    for _ in range(20):
        world.commit()
        world.advance(4)
    assert world.starts == [1, 51, 83]


def test_all_updated_waits_for_each_table():
    world = World(Pacing(condition="ALL_UPDATED")).advance(10)
    world.commit("a")
    assert "waiting for b (ALL_UPDATED)" in world.advance(100).decision.why
    world.commit("b")
    assert world.advance(100).starts == [1, 111]


def test_an_edit_starts_a_run_whatever_the_condition():
    world = World(Pacing(condition="ALL_UPDATED"))
    world.commit(DEFINITION, "first")
    world.advance(10).commit(DEFINITION, "second")
    assert world.advance(10).starts == [1, 11]


def test_failures_back_off_until_one_succeeds():
    world = World()
    world.failing = True
    world.advance(300).failing = False
    assert world.advance(2000).starts == [1, 64, 187, 430]


def test_without_retry_a_failure_waits_for_a_new_change():
    world = World(retry=False)
    world.failing = True
    assert world.advance(500).decision.state == "parked"
    world.commit()
    assert world.advance(10).starts == [1, 501]


def test_a_manual_run_deals_with_a_change_that_is_cooling_down():
    world = World(Pacing(100)).advance(10)
    world.commit()
    world.advance(5).requested = True
    assert world.advance(500).starts == [1, 15]


def test_a_change_that_is_undone_during_a_run_still_counts():
    world = World().advance(10)
    world.duration = 10
    world.commit("a", "other")
    world.advance(3).commit("a", "0")
    assert world.advance(100).target == world.readings


def test_a_tick_starts_a_run_only_after_a_change():
    world = World(at=EverySchedule(100)).advance(250)
    world.commit()
    assert world.advance(1).decision.state == "tick"
    assert world.advance(500).starts == [1, 301]


def test_a_lasting_fault_fails_one_run_and_recovers_by_itself():
    world = World().advance(10)
    world.readings["a"] = Fault("no SELECT on a")
    assert world.advance(299).decision == ("fault", "no SELECT on a", 310, (), None)
    assert (world.advance(5000).starts, world.failed) == ([1, 311], 1)
    world.commit()
    assert world.advance(5).target == world.readings


def test_removing_files_is_no_change_and_their_return_is():
    world = World().advance(10)
    world.readings["a"] = Version("empty", same_as=("0",))
    assert world.advance(10).starts == [1]
    world.commit("a", "0")
    assert world.advance(10).starts == [1, 21]


def test_continuous_keeps_one_run_going():
    assert World(continuous=True).advance(12).starts == [1, 4, 7]


pacings = st.builds(
    Pacing,
    st.integers(0, 40),
    st.sampled_from(["start", "end"]),
    st.integers(0, 20),
    st.none() | st.integers(0, 30),
)


def histories(*events):
    return st.lists(st.tuples(st.sampled_from(["a", "a", "b", *events]), st.integers(1, 25)), max_size=25)


def play(world, history):
    for event, seconds in history:
        if event in ("a", "b"):
            world.commit(event)
        elif event == "manual":
            world.requested = True
        elif event == "wipe":
            world.watch = Watch()
        elif event == "purge":
            world.succeeded = world.failed = 0
        else:
            setattr(world, event, not getattr(world, event))
        world.advance(seconds)
    world.paused = world.failing = world.down = False


@settings(max_examples=150)
@given(
    pacings, histories("paused", "failing", "down", "manual", "wipe", "purge"), st.integers(1, 12), st.integers(0, 9)
)
def test_no_pending_change_goes_without_a_run(pacing, history, duration, queue_time):
    world = World(pacing)
    world.duration, world.queue_time = duration, queue_time
    play(world, history)
    assert world.advance(900).target == world.readings
    runs = len(world.spans)
    assert len(world.advance(200).spans) == runs


@settings(max_examples=150)
@given(pacings, histories("paused", "failing", "down"), st.integers(1, 12), st.integers(0, 9))
def test_no_two_runs_come_closer_than_the_cooldown(pacing, history, duration, queue_time):
    world = World(pacing)
    world.duration, world.queue_time = duration, queue_time
    play(world, history)
    for (start, end), (next_start, _) in pairwise(world.advance(300).spans):
        assert next_start - (start if pacing.cooldown_from == "start" else end) >= pacing.cooldown


@pytest.mark.parametrize("outage", ["paused", "down"])
def test_a_change_during_an_outage_is_not_lost(outage):
    world = World().advance(10)
    play(world, [(outage, 1), ("a", 60)])
    assert world.advance(120).target == world.readings
