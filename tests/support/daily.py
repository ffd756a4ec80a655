"""One DAG with a dispatch, in an Airflow on a fake clock. The watcher and the task's work are the real ones.

The clock jumps from one event to the next, so months pass in a second.
"""

from collections import defaultdict
from dataclasses import dataclass
from datetime import datetime, timezone
from math import inf

from msgspec.structs import replace

from airflow_refresh_provider.engines.dating import periods_in
from airflow_refresh_provider.model.source import Source
from airflow_refresh_provider.stored import digest
from airflow_refresh_provider.timing.periods import Calendar
from airflow_refresh_provider.watching.decision import decide
from airflow_refresh_provider.watching.dispatch.dated_runs import DatedRun
from airflow_refresh_provider.watching.dispatch.errand import Answer, Errand
from airflow_refresh_provider.watching.dispatch.spec import Life
from airflow_refresh_provider.watching.dispatch.state import Report, last_release_in
from airflow_refresh_provider.watching.dispatch.tallies import Count, Tally, summed
from airflow_refresh_provider.watching.dispatch.verdicts import combined, standings, verdict_on
from airflow_refresh_provider.watching.loop import Watcher
from airflow_refresh_provider.watching.readings import Version, Watched
from airflow_refresh_provider.watching.spec import Halt, WatcherState, watch_spec
from airflow_refresh_provider.watching.surroundings import Patience
from airflow_refresh_provider.watching.watch import Runs

DAY, HOUR = 86_400, 3600
NOON = datetime(2027, 3, 10, 12, tzinfo=timezone.utc).timestamp()
TASK_SECONDS = 3


def utc(moment):
    return datetime.fromtimestamp(moment, timezone.utc)


@dataclass
class Run:
    run_id: str
    logical_date: datetime | None
    interval: tuple = (None, None)
    state: str = "queued"
    started: float | None = None
    is_backfill: bool = False
    clears: int = 0
    dates: list | None = None
    conf: dict | None = None


class _Wait:
    def __await__(self):
        yield


class Daily:
    """A table's rows are ``{id: (date, value)}``. A condition is met once the table ``loads`` has a row of its period.

    In place of one date, a row may have a mapping of dates by column.
    """

    def __init__(self, *triggers, unit="day", zone="UTC", run_open=False, now=NOON, slots=1, **life):
        self.now, self.calendar, self.slots = now, Calendar(unit or "day", zone), slots
        self.spec = watch_spec("d", triggers, unit)
        self.spec.dispatch.calendar, self.spec.dispatch.life = self.calendar, Life(**life)
        self.spec.dispatch.dispatcher, self.spec.dispatch.runs_open = "dispatch", run_open
        self.tables, self.logs = defaultdict(dict), defaultdict(list)
        self.runs, self.history, self.failing, self.duration = {}, [], set(), 60
        self.state_json = self.report_json = self.halt = self._task_at = self._loop = None
        self.tasks = self.scans = self.questions = self._next_id = 0
        self.is_paused = self.kills_next_task = self.is_paid = self.has_log = False
        self.broken, self.kills = set(), []
        self.restart()

    # What a test does.

    def write(self, date, table="t", id_=None):
        """Insert a row or, with ``id_``, change or move one. Returns its id."""
        self._next_id += 1
        self._change(table, id_ or self._next_id, (date, self._next_id))
        return id_ or self._next_id

    def delete(self, id_, table="t"):
        self._change(table, id_, None)

    def put_back(self, id_, row, table="t"):
        self._change(table, id_, row)

    def _change(self, table, id_, row):
        rows, log = self.tables[f"main.default.{table}"], self.logs[f"main.default.{table}"]
        if id_ in rows:
            log.append((-1, rows.pop(id_)))
        if row:
            rows[id_] = row
            log.append((1, row))

    def restart(self):
        if self._loop:
            self._loop.close()
        self._loop, self._wake_at, self._seen, self._followed = self._watch(), self.now, None, {}

    def edit(self, **life):
        self.spec.dispatch.life = replace(self.spec.dispatch.life, **life)
        self.restart()

    def pause(self, is_paused=True):
        self.is_paused = is_paused
        self.restart()

    def add_run(self, period, state, *, is_backfill=False, is_crons=False):
        """One that we didn't start. A cron's has an interval of no length."""
        date = utc(self.calendar.logical_date(period))
        run_id = f"{'backfill' if is_backfill else 'scheduled'}__{period}"
        interval = (date, date) if is_crons else self._interval(date)
        self.runs[run_id] = Run(run_id, date, interval, state, self.now, is_backfill)
        return self.runs[run_id]

    def stop(self):
        stopped = [run for run in self.runs.values() if run.state == "running"]
        self.halt = Halt(0, [run.run_id for run in stopped], self.now)
        for run in stopped:
            run.state = "failed"

    def advance(self, seconds):
        """Returns the periods whose runs began meanwhile, or each ordinary run's dates."""
        end, began = self.now + seconds, len(self.history)
        for _ in range(1_000_000):
            self._step()
            ends = [run.started + self.duration for run in self._running()]
            if (moment := min(end, self._task_at or inf, inf if self.is_paused else self._wake_at, *ends)) >= end:
                self.now = end
                return [what for what, *_ in self.history[began:]]
            self.now = max(moment, self.now + 0.01)
        raise AssertionError("The watcher never rests.")

    @property
    def state(self):
        return WatcherState.from_json(self.state_json)

    @property
    def verdict(self):
        state = self.state
        held = verdict_on(self.spec.dispatch, state.dispatch, self.now)
        return combined(decide(self.spec.rules, state.watch, self.now), held) if self.spec.rules else held

    @property
    def periods(self):
        return {it.period: it.state for it in standings(self.spec.dispatch, self.state.dispatch, self.now)}

    # Airflow.

    def _running(self):
        return [run for run in self.runs.values() if run.state == "running"]

    def _period_of(self, run):
        return self.calendar.containing(run.logical_date.timestamp())

    def _step(self):
        for run in (run for run in self._running() if self.now >= run.started + self.duration):
            what = self._period_of(run) if run.logical_date else "any"
            run.state = "failed" if what in self.failing else "success"
            [entry] = [it for it in self.history if it[1:] == [run.started, run.run_id, None]] or [[None] * 4]
            entry[3] = run.state
        if self._task_at and self.now >= self._task_at:
            self._task_at = None
            self._run_task()
        if not self.is_paused and (self.now >= self._wake_at or self._seen != self._versions()):
            self._loop.send(None)
        if self.state_json and '"order":null' not in self.state_json and not self._task_at:
            order, report = self.state.dispatch.order, self._report()
            self._task_at = self.now + TASK_SECONDS if not report or report.order_at != order.at else None
        queued = [run for run in self.runs.values() if run.state == "queued" and not run.is_backfill]
        for run in sorted(queued, key=lambda run: run.logical_date or utc(0)):
            if not self.is_paused and sum(not it.is_backfill for it in self._running()) < self.slots:
                run.state, run.started = "running", self.now
                self.history.append(
                    [self._period_of(run) if run.logical_date else run.dates, self.now, run.run_id, None]
                )

    def _report(self):
        return self.report_json and Report.from_json(self.report_json)

    def _run_task(self):
        state, self.tasks = self.state, self.tasks + 1
        errand = Errand(state.spec.dispatch, state.dispatch, self._report(), self, self, lambda: self.now)
        report = errand.run(last_release_in(state.watch.accepted))
        if self.kills_next_task:
            self.kills.append(self.now)
        else:
            self.report_json = report.to_json()
        self.kills_next_task = False

    async def _watch(self):
        watcher = Watcher(self.spec, self.state_json and self.state, self, self, lambda: self.now, Patience(300, 600))
        while True:
            signal = await watcher.next_signal()
            self.runs[f"{self.now}"] = Run(f"{self.now}", None, dates=signal.dates or signal.tables)

    def _interval(self, date):
        period = self.calendar.containing(date.timestamp())
        return utc(self.calendar.start(period)), utc(self.calendar.end(period))

    def latest_before(self, logical_date, state=None):
        runs = [it for it in self.runs.values() if it.logical_date < logical_date and state in (None, it.state)]
        if run := max(runs, key=lambda run: run.logical_date, default=None):
            started = run.started and utc(run.started)
            kind = {"is_backfill": run.is_backfill, "was_cleared": run.clears > 0, "has_conf": bool(run.conf)}
            return DatedRun(run.run_id, run.logical_date, run.interval, run.state, started, **kind)
        return None

    def seconds_to_store_an_edit(self):
        return 60

    def create(self, run_id, logical_date):
        assert all(run.logical_date != logical_date for run in self.runs.values())
        self.runs[run_id] = Run(run_id, logical_date, self._interval(logical_date))

    def clear(self, run):
        found = self.runs[run.run_id]
        assert found.state in ("success", "failed")
        found.state, found.started, found.clears = "queued", None, found.clears + 1

    async def states_unless(self, dag_id, run_ids, usual):
        states = {run_id: self.runs[run_id].state if run_id in self.runs else None for run_id in run_ids}
        return {run_id: state for run_id, state in states.items() if state not in usual}

    async def count_runs(self, dag_id, *, is_known_to_run, among=()):
        states = [run.state for run in self.runs.values()] if dag_id == "d" else []
        if "queued" in states or "running" in states:
            return Runs(states.count("queued"), states.count("running"))
        return Runs(succeeded=states.count("success"), failed=states.count("failed"))

    async def count_ended(self, dag_id):
        states = [run.state for run in self.runs.values()]
        return Runs(succeeded=states.count("success"), failed=states.count("failed"))

    async def has_failed_since(self, dag_id, moment):
        return False

    async def save_state(self, state):
        self.state_json = state.to_json()

    async def load_report(self, dag_id):
        return self._report()

    async def load_halt(self, dag_id):
        return self.halt

    # The probes.

    def _versions(self):
        return {
            key: Version(str(len(self.logs[it.source.name])))
            for key, it in (self.spec.sources | self._followed).items()
        }

    def readings(self):
        self._seen = self._versions()
        return dict(self._seen)

    def follow(self, tables):
        self._followed = tables

    async def poll_now(self, *, exact=False):
        pass

    async def changed(self, timeout):
        timeout = timeout if self._seen == self._versions() else 0
        self._wake_at = self.now + (inf if timeout is None else timeout)
        await _Wait()

    # The user's systems.

    def tells_dates(self, key):
        return True

    def describe(self, error):
        if isinstance(error, AssertionError):
            raise error
        return str(error)

    def count(self, key, question):
        if "table" in self.broken:
            raise OSError("the table is away")
        name, column = self.spec.sources[key].source.name, question.dating.column
        log, self.scans = self.logs[name], self.scans + 1
        is_difference = self.has_log and question.position is not None
        signed = log[int(question.position) :] if is_difference else [(1, row) for row in self.tables[name].values()]
        net = defaultdict(int)
        for sign, (date, value) in signed:
            net[date[column] if isinstance(date, dict) else date, value] += sign
        rows = [(period, n, row) for row, n in net.items() if n for period in periods_in(row[0], self.calendar)]
        tallies = summed((period, Tally(n, n * int(digest(row), 16))) for period, n, row in rows)
        gaining = {period for period, n, _ in rows if n > 0} if is_difference else None
        touched = {period for date, _ in net for period in periods_in(date, self.calendar)} if is_difference else ()
        return Count(tallies, str(len(log)), gaining, touched, is_paid=self.is_paid)

    def ask(self, condition, period, tables):
        self.questions += 1
        tables["main.default.loads"] = Watched(Source("table", "main.default.loads"))
        if "condition" in self.broken:
            raise OSError("no such column")
        return Answer(any(period in (None, day) for day, _ in self.tables["main.default.loads"].values()))
