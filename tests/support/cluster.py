import time
from datetime import datetime
from textwrap import dedent

import httpx

from airflow_refresh_provider.demo.local_airflow import LocalAirflow
from tests.support.lake import Lake
from tests.support.versions import REFRESH_COMMAND
from tests.support.warehouse import Warehouse

SQLITE_LOCK_TIMEOUT = 5
QUICK = {
    "dag_processor.refresh_interval": "2",
    "dag_processor.min_file_process_interval": "6",
    "triggerer.triggerer_health_check_threshold": "12",
    "triggerer.job_heartbeat_sec": "2",
    "scheduler.scheduler_idle_sleep_time": "0.4",
    "workers.min_heartbeat_interval": "2",
    "refresh.default_cooldown": "0",
    "refresh.fault_after": "8",
}


def moment(text):
    return datetime.fromisoformat(text.replace("Z", "+00:00")).timestamp()


class Cluster(LocalAirflow):
    """A real Airflow that tests add DAG files to."""

    def __init__(self, home, settings=None, database_server=None):
        if database_server:
            self.database = Warehouse(database_server)
            url = f"postgresql+psycopg2://{self.database.name}@127.0.0.1:{database_server.port}/{self.database.name}"
            settings = {"database.sql_alchemy_conn": url, **(settings or {})}
        super().__init__(home, settings={**QUICK, **(settings or {})})
        self.lake = Lake(self.lakehouse)

    def api(self, path, method="GET", body=None, **query):
        """On SQLite, a write to Airflow now and then waits out the lock timeout and is rolled back."""
        try:
            return super().api(path, method, body, **query)
        except httpx.HTTPStatusError as error:
            if error.response.status_code != 500 or error.response.elapsed.total_seconds() < SQLITE_LOCK_TIMEOUT:
                raise
        return super().api(path, method, body, **query)

    def backfill(self, dag_id, **options):
        """On SQLite, Airflow 3.1 can save a backfill, find the database locked, and leave it open with no runs. 3.4 says 503."""
        api = super().api

        def started():
            try:
                for earlier in api("backfills", dag_id=dag_id)["backfills"]:
                    if not earlier["completed_at"]:
                        api(f"backfills/{earlier['id']}/cancel", "PUT")
                return api("backfills", "POST", {"dag_id": dag_id, **options})
            except httpx.HTTPStatusError as error:
                if error.response.status_code not in (500, 503):
                    raise
                return None

        return self.wait_for(f"a backfill of {dag_id} to start", started, 60)

    def add(self, name, text):
        path = self.dags / name
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(".draft")
        draft.write_text(dedent(text))
        draft.rename(path)

    def add_sql(self, name, sql, arguments="", prelude=""):
        """A folder with one file of definitions, and a loader for it."""
        self.add(f"{name}/definitions.sql", sql)
        loader = f"load_dags({name!r}, is_paused_upon_creation=False, {arguments})"
        self.add(f"{name}.py", f"from airflow_refresh_provider import load_dags\n{dedent(prelude)}\n{loader}\n")

    def command(self, *arguments):
        """Of ``airflow refresh``."""
        return self.run(*REFRESH_COMMAND, *arguments)

    def clear_dags(self):
        """Leave the two cores to the next test."""
        for file in self.dags.glob("*.py"):
            file.unlink()
        self.api("dags", "PATCH", {"is_paused": True}, dag_id_pattern="~", paused=False, limit=100)

    def connect(self, conn_id, warehouse):
        server, name = warehouse.server, warehouse.name
        where = {"host": "127.0.0.1", "port": server.port, "login": name, "schema": name, "password": server.password}
        self.api("connections", "POST", {"connection_id": conn_id, "conn_type": "postgres", **where})

    def page(self, path, method="GET", user="admin"):
        headers = {} if user == "admin" else {"Authorization": f"Bearer {self.token(user)}"}
        return self._client.request(method, f"/refresh/{path}", headers=headers)

    def pause(self, dag_id, paused=True):
        self.api(f"dags/{dag_id}", "PATCH", {"is_paused": paused})

    def trigger(self, dag_id, **conf):
        self.parsed(dag_id)
        return self.api(f"dags/{dag_id}/dagRuns", "POST", {"logical_date": None, "conf": conf})

    def parsed(self, dag_id, again=False):
        """Waits for the DAG to be there, or for its next parse."""
        first = self.wait_for(f"the DAG {dag_id}", lambda: self.api(f"dags/{dag_id}"))["last_parsed_time"]
        if again:
            self.wait_for(f"a parse of {dag_id}", lambda: self.api(f"dags/{dag_id}")["last_parsed_time"] != first)

    def fresh(self, *dag_ids):
        """Waits until these watchers have stored that they have nothing left to do."""

        def are_fresh():
            return {row["name"] for row in self.page("api/pipelines").json() if row["state"] == "fresh"} >= {*dag_ids}

        self.wait_for(f"{', '.join(dag_ids)} to be fresh", are_fresh)

    def status(self, dag_id, state, saying=""):
        """Its description, once it has this state."""

        def has_state():
            last[:] = [found := self.page(f"api/pipelines/{dag_id}").json()]
            return found.get("state") == state and saying in found["why"] and found

        last = []
        try:
            return self.wait_for(f"{dag_id} to be {state}", has_state)
        finally:
            print(dag_id, *((found.get("state"), found.get("why")) for found in last))

    def finished(self, dag_id, count=1, timeout=120):
        """The DAG's runs, once it has this many and all have ended."""

        def ended():
            runs = self.runs(dag_id)
            return runs if len(runs) >= count and all(run["end_date"] for run in runs[:count]) else None

        return self.wait_for(f"{count} finished runs of {dag_id}", ended, timeout)

    def outcome(self, run, task_id="refresh"):
        return self.xcom(run, task_id)["outcome"]

    def states(self, run):
        tasks = self.api(f"dags/{run['dag_id']}/dagRuns/{run['dag_run_id']}/taskInstances")["task_instances"]
        return {task["task_id"]: task["state"] for task in tasks}

    def holds(self, name, ids, timeout=120):
        def is_fresh():
            return any(self.lake.path(name).glob("_delta_log/*.json")) and self.lake.column(name, "id") == ids

        self.wait_for(f"{name} to hold {ids}", is_fresh, timeout)

    def stays_quiet(self, *dag_ids, seconds=6):
        """Absence has no condition to wait on."""
        before = [len(self.runs(dag_id)) for dag_id in dag_ids]
        time.sleep(seconds)
        assert [len(self.runs(dag_id)) for dag_id in dag_ids] == before

    def restart(self, service, meanwhile=lambda: None):
        self.stop(service, kill=True)
        meanwhile()
        self.start(service)
