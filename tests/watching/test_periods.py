"""A run for each period that changed, and changes that wait until they are ready. It is noon on 2027-03-10."""

import os
import random
from collections import Counter, defaultdict
from datetime import date, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest

from airflow_refresh_provider.model.triggers import Cron, TableUpdate
from airflow_refresh_provider.timing.periods import Calendar
from tests.support.daily import DAY, HOUR, NOON, Daily, utc

READY = "SELECT 1 FROM loads WHERE day = :ds"


def day(ago):
    return str(date(2027, 3, 10) - timedelta(days=ago))


def daily(*ago, trigger=None, **options):
    """A DAG whose table has a row on each of these days."""
    dag = Daily(TableUpdate("t", date_column="day", **trigger or {}), **options)
    dag.ids = {it: dag.write(day(it)) for it in ago}
    return dag


def settled(*ago, **options):
    (dag := daily(*ago, **options)).advance(HOUR)
    return dag


def test_at_first_only_the_latest_day_runs_and_today_waits_for_its_end():
    dag = daily(3, 2, 0)
    assert dag.advance(HOUR) == [day(2)]
    assert (dag.periods, dag.verdict.state) == ({day(0): "open"}, "open")
    assert dag.advance(11 * HOUR - 1) == []
    assert dag.advance(30) == [day(0)]
    tasks = dag.tasks
    assert dag.advance(40 * DAY) == []
    assert (dag.verdict.state, dag.tasks) == ("fresh", tasks)


def test_a_catch_up_runs_the_days_with_data_and_no_success_oldest_first():
    dag = daily(*range(1, 100), 120, catches_up=True, start=NOON - 110 * DAY)
    dag.add_run(day(50), "success", is_crons=True).logical_date += timedelta(hours=6)
    dag.add_run(day(40), "failed", is_crons=True)
    assert dag.advance(5 * HOUR) == [day(ago) for ago in range(99, 0, -1) if ago != 50]
    assert all(run.interval[0] != run.interval[1] for run in dag.runs.values() if run.run_id.startswith("changed"))


@pytest.mark.parametrize("has_log", [False, True])
def test_late_moved_and_deleted_rows_run_their_days_and_a_purge_runs_nothing(has_log):
    dag = settled(1, 2, 3, 4, 30, 45)
    dag.has_log = has_log
    dag.write(day(3))
    assert dag.advance(HOUR) == [day(3)]
    dag.write(day(1), id_=dag.ids[4])
    assert dag.advance(HOUR) == [day(4), day(1)]
    dag.delete(dag.ids[2])
    assert dag.advance(HOUR) == [day(2)]
    dag.delete(dag.ids[30])
    dag.delete(dag.ids[45])
    assert (dag.advance(HOUR), dag.state.sounding) == ([], {})


def test_an_old_change_is_told_with_its_backfill_until_that_has_run():
    dag = settled(1)
    dag.has_log = True
    dag.write(day(41))
    dag.write(day(40))
    assert dag.advance(HOUR) == []
    first = dag.state.sounding["old_change"]
    assert f"d --from-date {day(41)}T00:00Z --to-date {day(40)}T00:00Z --reprocess-behavior completed" in first.message
    dag.write(day(50))
    dag.advance(HOUR)
    assert dag.state.sounding["old_change"].since > first.since
    for ago in (50, 41, 40):
        dag.add_run(day(ago), "success", is_backfill=True)
    dag.advance(2 * HOUR)
    assert dag.state.sounding == {}


def test_a_pause_that_outlasts_the_look_back_loses_no_day():
    dag = settled(1, 20)
    dag.pause()
    dag.write(day(2))
    dag.delete(dag.ids[20])
    dag.advance(60 * DAY)
    dag.pause(False)
    assert dag.advance(HOUR) == [day(2)]


def test_a_date_that_can_t_be_read_counts_for_every_day_with_data():
    dag = settled(1, 5, 40)
    dag.write(None)
    assert dag.advance(HOUR) == []
    dag.write("3/9/2027")
    assert dag.advance(HOUR) == [day(5), day(1)]


def test_a_change_during_a_run_repeats_it_and_one_before_it_begins_does_not():
    dag = settled(1)
    dag.duration = 600
    dag.write(day(3))
    dag.write(day(2))
    assert dag.advance(100) == [day(3)]
    dag.write(day(3))
    dag.write(day(2))
    assert sorted(dag.advance(HOUR)) == [day(3), day(2)]


def test_a_failing_day_is_tried_ever_more_rarely_and_holds_up_no_other():
    dag = settled(1)
    dag.failing = {day(5)}
    dag.write(day(5))
    dag.write(day(4))
    assert Counter(dag.advance(HOUR)) == {day(5): 6, day(4): 1}
    assert (dag.periods, dag.verdict.state) == ({day(5): "failed"}, "retry")
    dag.failing = set()
    assert dag.advance(2 * HOUR) == [day(5)]


def test_a_dag_that_depends_on_its_past_gets_one_day_at_a_time():
    dag = daily(3, 2, 1, slots=16, catches_up=True, start=NOON - 9 * DAY, depends_on_past=True)
    in_the_way = dag.add_run(day(3), "failed", is_crons=True)
    dag.failing = {day(2)}
    assert set(dag.advance(HOUR)) == {day(3), day(2)}
    assert (dag.periods, in_the_way.state) == ({day(2): "failed", day(1): "pending"}, "success")
    dag.failing = set()
    assert dag.advance(2 * HOUR) == [day(2), day(1)]


def test_a_cron_s_last_run_counts_only_if_its_day_was_over():
    """In Airflow 3 a cron runs as ``ds`` begins, so the rest of that day is left to the next run."""
    dag = daily(3, 2, 1, catches_up=True, start=NOON - 9 * DAY)
    for ago in (3, 2, 1):
        run = dag.add_run(day(ago), "success", is_crons=True)
        run.started = run.logical_date.timestamp()
    assert dag.advance(HOUR) == [day(1)]


@pytest.mark.parametrize("hour", [-1, 0, 6])
def test_a_cron_s_failed_run_is_redone_before_a_dag_that_depends_on_its_past_goes_on(hour):
    dag = daily(2, 1, zone="Europe/Paris", catches_up=True, start=NOON - 9 * DAY, depends_on_past=True)
    crons = dag.add_run(day(2), "failed", is_crons=True)
    crons.logical_date += timedelta(hours=hour)
    dag.failing = {day(2)}
    assert dag.advance(HOUR) == [day(2)] * 6
    dag.failing = set()
    dag.advance(2 * HOUR)
    own = [run for run in dag.runs.values() if run is not crons]
    assert (crons.state, dag.periods) == ("success", {})
    assert [(str(run.logical_date.date()), run.state) for run in own] == [(day(2), "success"), (day(1), "success")]


@pytest.mark.parametrize("tables", [{"t": "day"}, {"t": "day", "lookup": None}])
def test_a_first_count_that_fails_is_still_the_first(tables):
    dag = Daily(TableUpdate(list(tables), date_column=tables))
    for ago in (9, 5, 2):
        dag.write(day(ago))
    dag.broken = {"table"}
    assert dag.advance(600) == []
    dag.broken = set()
    assert dag.advance(HOUR) == [day(2)]
    dag.write(None, "lookup")
    assert dag.advance(HOUR) == ([day(9), day(5), day(2)] if "lookup" in tables else [])


def test_a_lookup_table_that_changes_in_a_long_pause_loses_no_day():
    dag = Daily(TableUpdate(["t", "lookup"], date_column={"t": "day", "lookup": None}))
    dag.write(day(2))
    dag.advance(HOUR)
    dag.pause()
    dag.write(None, "lookup")
    dag.advance(60 * DAY)
    dag.pause(False)
    assert dag.advance(HOUR) == [day(2)]


def test_at_first_only_the_latest_day_of_all_sources_runs():
    dag = Daily(TableUpdate(["t", "u"], date_column="day"))
    dag.write(day(1))
    dag.write(day(9), "u")
    assert dag.advance(HOUR) == [day(1)]


def test_two_date_columns_of_one_table_both_count():
    dag = Daily(TableUpdate("t", date_column="day"), TableUpdate("t", date_column="shipped"))
    dag.advance(HOUR)
    dag.write({"day": day(5), "shipped": day(2)})
    assert dag.advance(HOUR) == [day(5), day(2)]


def test_slow_failing_days_don_t_keep_the_only_slot_from_a_new_day():
    dag = settled(1)
    dag.duration, dag.failing = 600, {day(ago) for ago in range(10, 20)}
    for period in dag.failing:
        dag.write(period)
    dag.advance(HOUR)
    for ago in (3, 2):
        dag.write(day(ago))
    ran = dag.advance(5 * HOUR)
    assert (ran.count(day(3)), ran.count(day(2))) == (1, 1)
    assert set(ran) >= dag.failing


def test_a_run_whose_failed_tasks_alone_were_cleared_doesn_t_use_up_a_new_change():
    dag = daily(1, trigger={"retry": False})
    dag.failing = {day(1)}
    dag.advance(HOUR)
    dag.failing, dag.slots = set(), 0
    dag.clear(*dag.runs.values())
    dag.advance(60)
    dag.write(day(1))
    dag.advance(60)
    dag.slots = 1
    assert dag.advance(HOUR) == [day(1), day(1)]


@pytest.mark.parametrize("state", ["success", "queued"])
@pytest.mark.parametrize(("conf", "hours"), [({"dry_run": True}, 0), (None, -1)])
def test_a_user_s_run_with_a_conf_or_another_ds_doesn_t_serve_for_a_change(state, conf, hours):
    dag = settled(1, zone="Europe/Paris")
    dag.slots, users = 0, dag.add_run(day(2), state)
    users.conf, users.logical_date = conf, users.logical_date + timedelta(hours=hours)
    dag.write(day(2))
    dag.advance(60)
    dag.slots = 1
    dag.advance(HOUR)
    assert (users.clears, dag.history[-1][2][:19]) == (0, f"changed__{day(2)}")


@pytest.mark.parametrize(("catches_up", "ran"), [(True, [4, 3, 1]), (False, [1])])
def test_a_later_end_date_runs_the_days_that_it_lets_in(catches_up, ran):
    dag = settled(6, 4, 3, catches_up=catches_up, start=NOON - 9 * DAY, end=NOON - 5 * DAY)
    dag.write(day(1))
    assert dag.advance(HOUR) == []
    dag.edit(end=None)
    assert dag.advance(HOUR) == list(map(day, ran))


def test_a_later_end_date_catches_up_beyond_the_look_back():
    dag = settled(70, 50, 2, catches_up=True, start=NOON - 90 * DAY, end=NOON - 60 * DAY)
    dag.write(day(1))
    dag.advance(HOUR)
    dag.edit(end=None)
    assert dag.advance(HOUR) == [day(50), day(2), day(1)]


def test_after_a_switch_or_a_later_end_date_no_run_starts_until_airflow_has_stored_the_edit():
    dag = daily(3, 1, end=NOON - 2 * DAY)
    dag.add_run(day(4), "success", is_crons=True)
    assert (dag.advance(59), dag.advance(HOUR)) == ([], [day(3)])
    dag.edit(end=None)
    assert (dag.advance(59), dag.advance(HOUR)) == ([], [day(1)])


def test_a_later_start_date_drops_the_days_before_it():
    dag = daily(3, 1, catches_up=True, start=NOON - 9 * DAY)
    dag.failing = {day(3)}
    dag.advance(HOUR)
    dag.edit(start=NOON - 2 * DAY)
    assert (dag.advance(3 * HOUR), dag.periods) == ([], {})


def test_an_old_change_after_the_end_date_is_no_alarm():
    dag = settled(1, end=NOON - 50 * DAY)
    dag.has_log = True
    dag.write(day(40))
    assert (dag.advance(HOUR), dag.state.sounding) == ([], {})


def test_a_stopped_day_waits_for_a_change_and_a_later_failure_is_tried_again():
    dag = daily(1)
    assert dag.advance(30) == [day(1)]
    dag.stop()
    assert (dag.advance(3 * HOUR), dag.verdict.state) == ([], "parked")
    dag.failing = {day(1)}
    dag.write(day(1))
    assert len(dag.advance(HOUR)) > 1


def test_without_retry_a_failed_day_waits_for_the_user():
    dag = daily(1, trigger={"retry": False})
    dag.failing = {day(1)}
    assert dag.advance(3 * HOUR) == [day(1)]
    [run] = dag.runs.values()
    run.state = "success"
    assert (dag.advance(HOUR), dag.periods) == ([], {})


def test_a_backfill_s_run_is_waited_for_or_relied_on_and_never_cleared():
    dag = settled(1)
    dag.duration = 600
    running, queued = (dag.add_run(day(ago), state, is_backfill=True) for ago, state in ((3, "running"), (2, "queued")))
    dag.write(day(3))
    dag.write(day(2))
    assert dag.advance(500) == []
    assert dag.advance(HOUR) == [day(3)]
    queued.state = "failed"  # The backfill is cancelled.
    assert dag.advance(HOUR) == [day(2)]
    assert (running.clears, queued.clears) == (0, 0)


@pytest.mark.parametrize("lost", [["state_json"], ["report_json"], ["state_json", "report_json"]])
def test_lost_state_costs_runs_and_no_day(lost):
    dag = settled(1, 3)
    dag.pause()
    dag.write(day(3))
    for name in lost:
        setattr(dag, name, None)
    dag.pause(False)
    assert day(3) in dag.advance(HOUR)


def test_a_source_that_can_t_be_counted_is_a_fault_that_loses_nothing():
    dag = settled(1)
    dag.broken = {"table"}
    dag.write(day(2))
    assert dag.advance(HOUR) == []
    assert (dag.verdict.state, len(dag.state.watch.outages)) == ("fault", 1)
    dag.broken = set()
    assert (dag.advance(HOUR + 100), dag.state.watch.outages) == ([day(2)], {})


def test_rows_all_day_long_cost_few_tasks_and_one_run():
    dag, ran = settled(1), []
    for _ in range(11 * 60):
        dag.write(day(0))
        ran += dag.advance(60)
    assert ran + dag.advance(HOUR) == [day(0)]
    assert dag.tasks < 60


@pytest.mark.parametrize(("trigger", "scans"), [({}, 3), ({"min_time_between_triggers": 0}, 18)])
def test_a_paid_warehouse_is_scanned_hourly_unless_told_otherwise(trigger, scans):
    dag = daily(1, trigger=trigger)
    dag.is_paid = True
    for _ in range(18):
        dag.write(day(2))
        dag.advance(599)
    assert dag.scans == scans


def test_with_a_tick_a_day_runs_at_the_first_after_its_end():
    dag = settled(1, trigger={"at": Cron("0 6 * * *")})
    dag.write(day(0))
    dag.write(day(3))
    assert dag.advance(17 * HOUR - 1) == []
    assert dag.advance(HOUR) == [day(3), day(0)]


def test_an_open_day_runs_at_each_change_if_asked():
    dag = daily(1, 0, run_open=True)
    assert dag.advance(HOUR) == [day(0)]
    dag.write(day(0))
    assert dag.advance(DAY) == [day(0)]


def test_with_all_updated_a_day_waits_until_each_table_has_it():
    dag = Daily(TableUpdate(["t", "u"], date_column="day", condition="ALL_UPDATED"))
    dag.write(day(1))
    assert dag.advance(HOUR) == []
    assert dag.verdict.why == f"{day(1)}: waiting for rows in main.default.u (ALL_UPDATED)"
    dag.write(day(1), "u")
    assert dag.advance(HOUR) == [day(1)]
    dag.write(day(1))
    assert dag.advance(HOUR) == [day(1)]


def test_with_all_updated_a_day_that_waits_beyond_the_look_back_is_told_of_and_not_run():
    dag = Daily(TableUpdate(["t", "u"], date_column="day", condition="ALL_UPDATED"))
    dag.write(day(1))
    dag.advance(40 * DAY)
    dag.write(day(-39), "u")
    dag.advance(HOUR)
    dag.write(day(-39))
    assert (dag.advance(HOUR), dag.periods) == ([day(-39)], {})
    assert day(1) in dag.state.sounding["old_change"].message


@pytest.mark.parametrize("unit", ["day", None])
def test_a_day_that_isn_t_ready_waits_and_is_asked_about_only_when_the_condition_s_tables_change(unit):
    dag = daily(2, 1, trigger={"ready_when": READY}, unit=unit, catches_up=True, start=NOON - 9 * DAY)
    assert dag.advance(HOUR) == []
    asked = dag.questions
    assert (dag.advance(DAY), dag.questions, dag.verdict.state) == ([], asked, "unready")
    assert READY in dag.verdict.why
    dag.restart()
    dag.write(day(1), "loads")
    assert dag.advance(60) == [day(1) if unit else [day(1)]]
    dag.write(day(2), "loads")
    assert dag.advance(HOUR) == [day(2) if unit else [day(2)]]


def test_a_condition_that_fails_is_a_fault():
    dag = daily(1, trigger={"ready_when": READY})
    dag.broken = {"condition"}
    dag.write(day(1), "loads")
    assert dag.advance(600) == []
    assert [it.message for it in dag.state.watch.outages.values()] == ["Can't ask ready_when: no such column"]
    dag.broken = set()
    assert (dag.advance(HOUR), dag.verdict.state) == ([day(1)], "fresh")


def test_another_trigger_s_run_doesn_t_use_up_a_change_that_waits():
    dag = Daily(TableUpdate("t", ready_when="SELECT 1 FROM loads"), TableUpdate("u"), unit=None)
    assert len(dag.advance(HOUR)) == 1
    dag.write(day(1), "u")
    assert dag.advance(HOUR) == [["main.default.u"]]
    dag.write(day(1), "loads")
    assert dag.advance(HOUR) == [["main.default.t"]]


def test_one_run_gets_the_dates_since_the_last_success():
    dag = daily(40, 2, 0, unit=None)
    assert dag.advance(HOUR) == [[day(2), day(0)]]
    dag.failing = {"any"}
    dag.write(day(5))
    assert dag.advance(100) == [[day(5)]]
    dag.failing = set()
    dag.write(day(7))
    assert dag.advance(HOUR) == [[day(7), day(5)]]
    dag.delete(dag.ids[40])
    assert dag.advance(HOUR) == []


def test_a_day_with_no_data_is_told_of_until_it_has_some():
    dag = settled(1, trigger={"expect_date_within": 6 * HOUR})
    dag.advance(17 * HOUR - 10)
    assert dag.state.sounding == {}
    dag.advance(20)
    assert f"has none for {day(0)}" in dag.state.sounding["expect_date_within"].message
    dag.write(day(0))
    dag.advance(60)
    assert dag.state.sounding == {}


def test_both_hours_run_when_the_clocks_go_back():
    dag = Daily(
        TableUpdate("t", date_column="at"), unit="hour", zone="Europe/Paris", now=1824984000
    )  # 2027-10-31, noon.
    dag.advance(60)
    dag.write("2027-10-31 02:30")
    dag.write("2027-10-31 05:30:00+01")
    assert dag.advance(HOUR) == ["2027-10-31T00:00Z", "2027-10-31T01:00Z", "2027-10-31T04:00Z"]


@pytest.mark.parametrize("zone", ["UTC", "Europe/Paris", "America/Santiago", "Asia/Kathmandu", "Pacific/Kiritimati"])
def test_each_day_has_its_own_ds_and_its_local_interval(zone):
    calendar = Calendar("day", zone)
    days = list(calendar.between(NOON, NOON + 366 * DAY))
    assert len(days) == len(set(days)) == 367
    for period in days:
        assert str(utc(logical_date := calendar.logical_date(period)).date()) == period
        assert calendar.start(period) <= logical_date < calendar.end(period)
        edges = (calendar.start(period), calendar.end(period) - 1)
        assert {str(datetime.fromtimestamp(edge, ZoneInfo(zone)).date()) for edge in edges} == {period}


@pytest.mark.parametrize("seed", range(*map(int, os.environ.get("SEEDS", "0 5").split())))
def test_story(seed):
    """In the end each day's last success began after its last change, and each other run has a cause."""
    draw = random.Random(seed)
    dag = Daily(
        TableUpdate("t", date_column="day"),
        zone=draw.choice(["UTC", "Asia/Tokyo", "America/New_York"]),
        slots=draw.choice([1, 16]),
        catches_up=True,
        start=NOON - 50 * DAY,
        depends_on_past=draw.random() < 0.2,
    )
    dag.has_log, dag.duration = draw.random() < 0.5, draw.choice([5, 40, 300])
    changes, rows, upsets = defaultdict(list), {}, []

    def recent_day():
        return dag.calendar.containing(dag.now - draw.randrange(10) * DAY)

    def write(period=None, id_=None):
        period = period or recent_day()
        rows[dag.write(period, id_=id_)] = period
        changes[period].append(dag.now)

    def take_out(id_, *, moves):
        """A scan can't see a row that came and went between two counts, so there another takes its place."""
        changes[rows.pop(id_)].append(dag.now) if dag.has_log else write(rows.pop(id_))
        write(id_=id_) if moves else dag.delete(id_)

    def reload(id_):
        """Delete a row and put it back, in two transactions, while its day runs for a change just before."""
        row = dag.tables["main.default.t"][id_]
        write(rows[id_])
        dag.advance(draw.choice([5, 10, 30]))
        dag.delete(id_)
        changes[rows[id_]].append(dag.now)
        dag.advance(draw.choice([0.5, 2]))
        dag.put_back(id_, row)
        changes[rows[id_]].append(dag.now)

    write()
    for _ in range(80):
        fresh = [id_ for id_, period in rows.items() if dag.calendar.start(period) > dag.now - 12 * DAY]
        weights = {"write": 8, "move": 3, "delete": 2, "reload": 3, "fail": 2, "pause": 1, "restart": 2, "kill": 1}
        match draw.choices(list(weights), list(weights.values()))[0]:
            case "reload" if fresh and dag.has_log:
                reload(draw.choice(fresh))
            case "move" if fresh:
                take_out(draw.choice(fresh), moves=True)
            case "delete" if fresh:
                take_out(draw.choice(fresh), moves=False)
            case "fail":
                dag.failing = {recent_day()}
            case "pause":
                dag.pause(not dag.is_paused)
                upsets.append(dag.now)
            case "restart":
                dag.restart()
            case "kill":
                dag.kills_next_task = True
            case _:
                write()
        dag.advance(draw.choice([0.5, 2, 2, 20, 20, 400, HOUR, 9 * HOUR]))
    dag.failing = set()
    dag.pause(False)
    upsets.append(dag.now)
    dag.advance(4 * DAY)
    upsets += dag.kills

    assert (dag.periods, dag.verdict.state) == ({}, "fresh")
    assert {period for period, *_ in dag.history} == changes.keys()
    for period, times in changes.items():
        runs = [(began, state) for ran, began, _, state in dag.history if ran == period]
        assert runs[-1][1] == "success"
        assert runs[-1][0] >= times[-1]
        assert all(began >= dag.calendar.end(period) for began, _ in runs)
        assert sum(state == "success" for _, state in runs) <= len(times) + len(dag.kills)
        # A run may begin between a change and its count, which comes within a rest. A killed task may cost a run too.
        for before, (earlier, state), (later, _) in zip([(0, None), *runs], runs, runs[1:], strict=False):
            has_changed = any(earlier - 1000 <= at <= later for at in times)
            assert state == "failed" or has_changed or any(before[0] <= at <= later for at in upsets)
