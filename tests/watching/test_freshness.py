"""Stories of lag, target lag and silence, on a fake clock."""

import pytest

from airflow_refresh_provider.watching.lag import Lag
from airflow_refresh_provider.watching.readings import Fault
from tests.support.definitions import project_of
from tests.support.simulation import Simulation

AT_ONCE = "TRIGGER ON UPDATE AT MOST EVERY INTERVAL 1 SECOND"


def lag_of(time):
    return f"TBLPROPERTIES ('refresh.target_lag' = '{time}')"


def view(name, reads, clause=""):
    return f"CREATE MATERIALIZED VIEW {name} {clause} AS SELECT * FROM {reads};"


def chain(head=AT_ONCE, middle=AT_ONCE, tip=AT_ONCE):
    return view("head", "t", head) + view("middle", "head", middle) + view("tip", "middle", tip)


def settled(sql):
    airflow = Simulation().add_sql(sql)
    airflow.advance(200)
    airflow.requests.clear()
    return airflow


def feed(airflow, seconds, tip="tip", every=1):
    """Commit again and again. Returns the tip's true lags, and each pipeline's count of runs."""
    began, lags = airflow.now, []
    while airflow.now < began + seconds:
        airflow.commit("t")
        airflow.advance(every)
        lags.append(airflow.now - max(airflow.read_up_to[tip], began))
    return lags, {name: sum(start >= began for start in starts) for name, starts in airflow.starts.items()}


def test_a_hop_starts_as_soon_as_the_one_before_has_committed_and_then_all_is_quiet():
    airflow = settled(chain())
    airflow.commit("t")
    assert airflow.advance(100) == {"head": [0.25], "middle": [2.5], "tip": [4.75]}
    airflow.requests.clear()
    assert (airflow.advance(1000), airflow.requests, airflow.lag("tip")) == ({}, {}, Lag())


@pytest.mark.parametrize("holder", ["head", "middle", "tip"])
@pytest.mark.parametrize("trouble", ["failing", "paused"])
def test_the_lag_counts_from_the_root_and_names_who_holds_the_change(holder, trouble):
    airflow = settled(chain() + view("last", "tip", AT_ONCE))
    airflow.pause(holder) if trouble == "paused" else airflow.failing.add(holder)
    airflow.advance(20)
    assert airflow.lag("last") == Lag()
    committed = airflow.now
    feed(airflow, 500, "last", every=50)
    # Below a paused pipeline, a change counts from when it reached that one's sources.
    assert airflow.lag("last") == Lag(pytest.approx(committed, abs=5 * (trouble == "paused")), holder)
    airflow.failing.clear()
    airflow.restart(holder)
    airflow.advance(1000)
    assert airflow.lag("last") == Lag()


def test_a_change_keeps_its_age_through_a_pause_that_ends():
    airflow = settled(chain())
    airflow.pause("head")
    airflow.failing.add("middle")
    committed = airflow.now
    airflow.commit("t")
    airflow.advance(500)
    airflow.restart("head")
    airflow.advance(30)
    assert airflow.lag("tip") == Lag(committed, "middle")


def test_a_change_keeps_its_age_into_a_paused_pipeline():
    airflow = settled(chain())
    airflow.durations["head"], committed = 50, airflow.now
    airflow.pause("middle")
    airflow.commit("t")
    airflow.advance(100)
    assert airflow.lag("tip") == Lag(committed, "middle")


def test_a_change_that_upstream_filtered_out_ages_no_later_one():
    airflow = settled(chain())
    airflow.filtering.add("head")
    airflow.commit("t")
    assert airflow.advance(500) == {"head": [0.25]}
    airflow.filtering, airflow.failing, committed = set(), {"middle"}, airflow.now
    airflow.commit("t")
    airflow.advance(30)
    assert airflow.lag("tip") == Lag(committed, "middle")


def test_the_lag_is_unknown_where_nobody_can_see_the_sources():
    airflow = settled(chain())
    airflow.pause("head")
    airflow.tables["t"] = Fault("no SELECT on t")
    airflow.advance(20)
    assert airflow.lag("tip") == Lag(unwatched="head")
    airflow = settled(chain())
    airflow.pause("head")
    airflow.pause("middle")
    assert airflow.lag("tip").seconds(airflow.now) is None


@pytest.mark.parametrize("above", ["", "TRIGGER ON UPDATE", lag_of("downstream"), lag_of("1 minute"), lag_of("1 hour")])
@pytest.mark.parametrize("seconds", [1, 4])
def test_a_chain_meets_its_target_lag_with_at_most_two_runs_a_minute(above, seconds):
    airflow = Simulation().add_sql(chain(above, above, lag_of("1 minute")))
    airflow.durations.update(head=seconds, middle=seconds, tip=seconds)
    airflow.advance(200)
    lags, runs = feed(airflow, 600)
    assert 40 < max(lags) < 60
    assert all(10 <= count <= 20 for count in runs.values())
    assert airflow.state("tip").alarms == {}


def test_a_long_target_lag_is_used_up_and_runs_that_get_slower_start_earlier():
    airflow = settled(chain("", "", lag_of("1 hour")))
    lags, runs = feed(airflow, 7200, every=60)
    assert (runs, max(lags) < 3600) == (dict.fromkeys(runs, 2), True)
    airflow.durations["middle"] = 600
    feed(airflow, 3600, every=60)
    airflow.advance(3600)
    assert 2700 < max(feed(airflow, 7200, every=60)[0]) < 3600


def test_upstream_suits_the_tightest_consumer_and_the_other_runs_at_its_own_pace():
    airflow = settled(view("head", "t") + view("tip", "head", lag_of("1m")) + view("slow", "head", lag_of("10m")))
    lags, runs = feed(airflow, 1200, "slow")
    assert (runs["head"] == runs["tip"] > 20, runs["slow"], max(lags) < 600) == (True, 2, True)


def test_a_consumer_without_a_target_lag_is_not_slowed_down_by_one_with():
    airflow = settled(view("head", "t") + view("tip", "head", lag_of("1h")) + view("prompt", "head", AT_ONCE))
    airflow.commit("t")
    assert airflow.advance(100) == {"head": [0.25], "prompt": [2.5]}


def test_a_pipeline_that_no_consumer_needs_is_only_loaded():
    airflow = settled(view("head", "t", lag_of("downstream")))
    airflow.commit("t")
    assert (len(airflow.starts["head"]), airflow.advance(5000)) == (1, {})


@pytest.mark.parametrize("trouble", ["failing", "paused"])
def test_a_miss_is_one_alarm_and_ends_with_the_recovery(trouble):
    airflow = settled(chain("", "", lag_of("1 minute")))
    airflow.pause("head") if trouble == "paused" else airflow.failing.add("head")
    committed = airflow.now
    feed(airflow, 300, every=10)
    airflow.restart("tip")
    feed(airflow, 300, every=10)
    alarm = airflow.state("tip").alarms["target_lag"]
    assert (alarm.since, alarm.ended, "head upstream" in alarm.message) == (committed + 60, None, True)
    airflow.failing.clear()
    airflow.restart("head")
    airflow.advance(600)
    alarm = airflow.state("tip").alarms["target_lag"]
    assert (alarm.since, alarm.ended is not None) == (committed + 60, True)
    airflow.requests.clear()
    assert (airflow.advance(1000), airflow.requests) == ({}, {})


@pytest.mark.parametrize("later", [0, 5000])
def test_a_miss_is_told_when_another_loader_s_pipeline_holds_the_change(later):
    airflow = Simulation().add_sql(view("head", "t", AT_ONCE) + view("middle", "head", AT_ONCE))
    airflow.advance(later)
    airflow.add_sql(view("tip", "middle", lag_of("1 minute"))).advance(200)
    assert max(feed(airflow, 300)[0]) < 60
    airflow.advance(200)
    airflow.failing, committed = {"head"}, airflow.now
    airflow.commit("t")
    airflow.advance(100)
    assert airflow.state("tip").alarms["target_lag"].since == committed + 60
    airflow.failing.clear()
    airflow.advance(300)
    assert airflow.state("tip").alarms["target_lag"].ended


def test_a_target_that_cannot_be_met_is_one_alarm_and_not_one_for_each_run():
    airflow = settled(view("tip", "t", lag_of("1 minute")))
    airflow.durations["tip"] = 40
    began = airflow.now
    feed(airflow, 1000)
    alarm = airflow.state("tip").alarms["target_lag"]
    assert (alarm.since, alarm.ended) == (began + 60, None)


@pytest.mark.parametrize(("condition", "silent"), [("ANY_UPDATED", None), ("ALL_UPDATED", "u")])
def test_silence_is_of_all_sources_unless_the_trigger_waits_for_each(condition, silent):
    properties = f"TBLPROPERTIES ('refresh.expect_change_within' = '1h', 'refresh.condition' = '{condition}')"
    airflow = settled(view("tip", "t, u", f"TRIGGER ON UPDATE {properties}"))
    feed(airflow, 4000, every=500)
    alarm = airflow.state("tip").alarms.get("expect_change_within")
    assert (alarm and alarm.message.split(" none in ")[1].split()[0]) == silent


def test_silence_outlasts_a_restart_and_ends_with_a_change():
    airflow = settled(view("tip", "t", "TRIGGER ON UPDATE TBLPROPERTIES ('refresh.expect_change_within' = '1h')"))
    airflow.commit("t")
    committed = airflow.now
    airflow.advance(3000)
    airflow.restart("tip")
    airflow.advance(5000)
    assert airflow.state("tip").alarms["expect_change_within"].since == committed + 3600
    airflow.commit("t")
    airflow.advance(10)
    assert airflow.state("tip").alarms["expect_change_within"].ended == committed + 8000


@pytest.mark.parametrize(
    ("sql", "message"),
    [
        (view("v", "t", lag_of("downstream")), "No consumer needs v"),
        (view("v", "t", lag_of("0")), "must be above 0"),
        (view("v", "t", lag_of("soon")), "or 'downstream'"),
        (view("v", "t", f"SCHEDULE EVERY 1 HOUR {lag_of('1m')}"), "Keep one of them"),
        (view("v", "t", "SCHEDULE EVERY 1 HOUR") + view("w", "v", lag_of("1m")), "reads v, which is SCHEDULE EVERY"),
        (
            view("v", "t", "TRIGGER ON UPDATE AT MOST EVERY INTERVAL 5 MINUTES") + view("w", "v", lag_of("1m")),
            "v may wait 5 minutes before a run, which misses a target lag of 1 minute",
        ),
        (view("v", "t", "TBLPROPERTIES ('refresh.expect_change_within' = '1h')"), "no effect without TRIGGER"),
    ],
)
def test_what_cannot_be_met_is_said_when_the_definitions_are_read(sql, message):
    project = project_of(sql, dialect="postgres")
    [problem] = project.errors + project.warnings
    assert message in problem.message
