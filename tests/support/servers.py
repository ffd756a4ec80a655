"""Throwaway servers on loopback. A missing program skips a test, except in CI, where it fails."""

import glob
import importlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from pathlib import Path

import psycopg
import pytest

from airflow_refresh_provider.demo.local_airflow import free_port
from airflow_refresh_provider.engines.environment import Connection

IS_ROOT = os.geteuid() == 0


def program(name):
    folders = [os.environ["PATH"], *sorted(glob.glob("/usr/lib/postgresql/*/bin"), reverse=True), "/usr/sbin"]
    if not (found := shutil.which(name, path=os.pathsep.join(folders))):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed; .ci/run lists the packages")
    return found


def module(name):
    return importlib.import_module(name) if os.environ.get("CI") else pytest.importorskip(name)


def until(condition, what, timeout=60):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"Waited {timeout} s for {what}"
        time.sleep(0.05)
    return result


class Server:
    stop_signal = signal.SIGTERM

    def __init__(self):
        self.port, self.folder = free_port(), Path(tempfile.mkdtemp(prefix="refresh-server-"))
        # Database servers refuse to run as root.
        self.owner = {"user": "nobody"} if IS_ROOT else {}
        if IS_ROOT:
            shutil.chown(self.folder, "nobody")

    def __enter__(self):
        self.set_up()
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self.folder)

    def set_up(self):
        pass

    def run(self, *command):
        subprocess.run(command, cwd=self.folder, check=True, capture_output=True, **self.owner)

    def start(self):
        with open(self.folder / "log", "ab") as log:
            self.process = subprocess.Popen(self.command(), cwd=self.folder, stdout=log, stderr=log, **self.owner)
        until(self.is_ready, type(self).__name__)

    def is_ready(self):
        assert self.process.poll() is None, (self.folder / "log").read_text()
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", self.port)) == 0

    def stop(self):
        self.process.send_signal(self.stop_signal)
        self.process.wait()


class Postgres(Server):
    stop_signal = signal.SIGQUIT  # No clean shutdown, so that starting again is a crash recovery.
    password, pooler = "s3cret-of-the-tests", None

    def __init__(self, options=()):
        super().__init__()
        self.options = options

    def set_up(self):
        self.run(program("initdb"), "-D", "data", "-U", "postgres", "-A", "trust", "-E", "UTF8", "--locale=C", "-N")

    def command(self):
        where = ["-h", "127.0.0.1", "-p", str(self.port), "-k", ""]
        return [program("postgres"), "-D", "data", *where, "-F", "-N", "200", *self.options]

    def is_ready(self):
        try:
            return super().is_ready() and self.connect().close() is None
        except psycopg.OperationalError:
            return False

    def connect(self, database="postgres", user="postgres", autocommit=True):
        return psycopg.connect(
            host="127.0.0.1", port=self.port, dbname=database, user=user, autocommit=autocommit, prepare_threshold=None
        )

    def new_database(self):
        """Owned by a role of the same name, which is no superuser."""
        name = f"db_{uuid.uuid4().hex[:8]}"
        with self.connect() as admin:
            admin.execute(f"CREATE ROLE {name} LOGIN")
            admin.execute(f"CREATE DATABASE {name} OWNER {name}")
        return name

    def connection(self, database, user=None):
        """The provider's own, which goes through the pooler if there is one."""
        return Connection(
            "pg",
            "postgres",
            "127.0.0.1",
            self.pooler.admit(user or database) if self.pooler else self.port,
            database,
            user or database,
            self.password,
        )

    def url(self, database, scheme="postgres"):
        return f"{scheme}://{database}:{self.password}@127.0.0.1:{self.port}/{database}"


class PgBouncer(Server):
    """In transaction mode, with server sessions used in turn, so that nothing may rely on keeping one."""

    def __init__(self, postgres):
        super().__init__()
        self.postgres, self.users = postgres, {"postgres"}

    def set_up(self):
        (self.folder / "users").write_text('"postgres" ""\n')
        (self.folder / "pgbouncer.ini").write_text(
            f"[databases]\n* = host=127.0.0.1 port={self.postgres.port}\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {self.port}\nunix_socket_dir =\nauth_type = trust\n"
            "auth_file = users\nadmin_users = postgres\npool_mode = transaction\nserver_round_robin = 1\nserver_idle_timeout = 5\n"
        )

    def command(self):
        return [program("pgbouncer"), "pgbouncer.ini"]

    def admit(self, user):
        """Returns the port."""
        if user not in self.users:
            self.users.add(user)
            (self.folder / "users").write_text("".join(f'"{name}" ""\n' for name in self.users))
            self.tell("RELOAD")
        return self.port

    def tell(self, command):
        with psycopg.connect(
            host="127.0.0.1", port=self.port, dbname="pgbouncer", user="postgres", autocommit=True
        ) as admin:
            admin.execute(command)


class MariaDB(Server):
    stop_signal = signal.SIGKILL

    def set_up(self):
        self.options = ["--no-defaults", f"--datadir={self.folder}/data", "--innodb-log-file-size=8M"]
        self.run(program("mariadb-install-db"), *self.options, "--auth-root-authentication-method=normal")

    def command(self):
        where = [f"--port={self.port}", "--bind-address=127.0.0.1", f"--socket={self.folder}/socket"]
        return [program("mariadbd"), *self.options, *where, "--character-set-server=utf8mb4"]


class Redis(Server):
    def command(self):
        return [program("redis-server"), "--port", str(self.port), "--bind", "127.0.0.1", "--save", ""]


class S3(Server):
    def set_up(self):
        self.owner, self.endpoint = {}, f"http://127.0.0.1:{self.port}"

    def command(self):
        return [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(self.port)]
