"""A whole Airflow on loopback, in a home of its own. The demo, the tests and the benchmarks run on it."""

from __future__ import annotations

import json
import os
import secrets
import signal
import socket
import subprocess
import sys
import time
from base64 import urlsafe_b64encode
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote

import httpx
import psutil

from airflow_refresh_provider.errors import RefreshError

T = TypeVar("T")
SERVICES = ("api-server", "scheduler", "dag-processor", "triggerer")
# With TERM as its parent's death signal, a service doesn't outlive a parent that is killed outright.
_LAUNCHER = """
import ctypes, sys
if sys.platform == "linux":
    ctypes.CDLL(None).prctl(1, 15)
from airflow.__main__ import main
if __name__ == "__main__":
    main()
"""


def free_port(wanted: int = 0) -> int:
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", wanted))
        return int(listener.getsockname()[1])


class LocalAirflow:
    def __init__(self, home: Path, *, port: int | None = None, settings: Mapping[str, str] | None = None) -> None:
        self.home, self.dags, self.lakehouse = home, home / "dags", home / "lakehouse"
        self.dags.mkdir(parents=True, exist_ok=True)
        self.url = f"http://127.0.0.1:{(port := port or free_port())}"
        self.passwords = {"admin": secrets.token_urlsafe(9), "viewer": secrets.token_urlsafe(9)}
        self.processes: dict[str, subprocess.Popen[bytes]] = {}
        self._client = httpx.Client(base_url=self.url, timeout=60, trust_env=False)
        configured = {
            "core.load_examples": "False",
            "core.parallelism": "4",
            "core.fernet_key": urlsafe_b64encode(secrets.token_bytes(32)).decode(),
            "core.simple_auth_manager_users": "admin:admin,viewer:viewer",
            "core.simple_auth_manager_passwords_file": str(home / "passwords.json"),
            "core.execution_api_server_url": f"{self.url}/execution/",
            "api.host": "127.0.0.1",
            "api.port": str(port),
            "api.base_url": self.url,
            "api.secret_key": secrets.token_hex(16),
            "api_auth.jwt_secret": secrets.token_hex(32),
            "dag_processor.refresh_interval": "5",
            **(settings or {}),
        }
        self.environ = {
            **{key: value for key, value in os.environ.items() if not key.startswith(("AIRFLOW_", "_AIRFLOW"))},
            **{f"AIRFLOW__{key.replace('.', '__').upper()}": value for key, value in configured.items()},
            "AIRFLOW_HOME": str(home),
            "NO_PROXY": "127.0.0.1",
            "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")]),
        }

    def __enter__(self) -> LocalAirflow:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop(*self.processes)
        self._client.close()

    def cli(self, *arguments: str) -> subprocess.CompletedProcess[str]:
        return self.run(sys.executable, "-m", "airflow", *arguments)

    def run(self, *command: str) -> subprocess.CompletedProcess[str]:
        return subprocess.run(command, env=self.environ, cwd=self.home, capture_output=True, text=True, check=False)

    def create_database(self) -> None:
        (self.home / "passwords.json").touch(0o600)
        (self.home / "passwords.json").write_text(json.dumps(self.passwords))
        if (migration := self.cli("db", "migrate")).returncode:
            raise RefreshError(f"Airflow couldn't create its database:\n{migration.stderr[-2000:]}")

    def start_all(self) -> None:
        self.create_database()
        for service in SERVICES:
            self.start(service)
        self.wait_for("Airflow to start", self.log_in, 180)

    def start(self, name: str, *arguments: str) -> None:
        """``name`` is the ``airflow`` command, unless ``arguments`` give one."""
        command = list(arguments or [name])
        if {"scheduler", "triggerer", "worker"} & set(command):  # Their log servers listen on every interface.
            command.append("--skip-serve-logs")
        if not (launcher := self.home / "airflow_service.py").exists():
            launcher.write_text(_LAUNCHER)
        with open(self.home / f"{name}.log", "ab") as log:
            self.processes[name] = subprocess.Popen(
                [sys.executable, str(launcher), *command],
                env=self.environ,
                cwd=self.home,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def stop(self, *names: str, kill: bool = False) -> None:
        """End these services and all that they started."""
        stopping = [self.processes.pop(name) for name in names]
        family = []
        for process in stopping:
            with suppress(psutil.Error):
                family += [*psutil.Process(process.pid).children(recursive=True), psutil.Process(process.pid)]
            process.send_signal(signal.SIGKILL if kill else signal.SIGTERM)
        for survivor in psutil.wait_procs(family, timeout=0 if kill else 5)[1]:
            with suppress(psutil.Error):
                survivor.kill()
        for process in stopping:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()

    def token(self, user: str = "admin") -> str:
        response = self._client.post("/auth/token", json={"username": user, "password": self.passwords[user]})
        return str(response.raise_for_status().json()["access_token"])

    def log_in(self) -> bool:
        with suppress(httpx.HTTPError):
            self._client.headers["Authorization"] = f"Bearer {self.token()}"
        return "Authorization" in self._client.headers

    def api(self, path: str, method: str = "GET", body: object = None, **query: Any) -> Any:
        """A call to Airflow's REST API. None if the thing isn't there."""
        response = self._client.request(method, f"/api/v2/{path}", json=body, params=query)
        return None if response.status_code in (204, 404) else response.raise_for_status().json()

    def runs(self, dag_id: str) -> list[dict[str, Any]]:
        """The latest hundred, oldest first."""
        page = self.api(f"dags/{quote(dag_id)}/dagRuns", order_by="-id", limit=100)
        return list(reversed(page["dag_runs"])) if page else []

    def task(self, run: Mapping[str, Any], task_id: str, detail: str = "") -> Any:
        return self.api(
            f"dags/{quote(run['dag_id'])}/dagRuns/{quote(run['dag_run_id'])}/taskInstances/{task_id}{detail}"
        )

    def xcom(self, run: Mapping[str, Any], task_id: str, key: str = "return_value") -> Any:
        entry = self.task(run, task_id, f"/xcomEntries/{key}")
        return entry["value"] if entry else None

    def wait_for(self, what: str, condition: Callable[[], T | None], timeout: float = 120) -> T:
        deadline = time.monotonic() + timeout
        while not (result := condition()):
            for name, process in self.processes.items():
                if process.poll() is not None:
                    tail = (self.home / f"{name}.log").read_text(errors="replace")[-2000:]
                    raise RefreshError(f"Airflow's {name} stopped while waiting for {what}. Its log ends:\n{tail}")
            if time.monotonic() > deadline:
                raise RefreshError(f"Waited {timeout:g} seconds for {what}. The logs are in {self.home}.")
            time.sleep(0.4)
        return result
