"""Runs an earlier release's own code, from the repository's history."""

import json
import os
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import pytest

RELEASES = [RELEASE_0_1 := "625edb6", RELEASE_0_2 := "31cddc2"]
# Each server reads one request from each line, and uses only what that release's own tests used.
_SERVERS = {}
_SERVERS[RELEASE_0_1] = """
import json, os, sys
import airflow_refresh_provider
from airflow_refresh_provider.definitions.loading import Context
from airflow_refresh_provider.definitions.names import named_source
from airflow_refresh_provider.definitions.project import assemble
from airflow_refresh_provider.engines.base import Connection, Environment
from airflow_refresh_provider.engines.postgres import tracking
from airflow_refresh_provider.engines.postgres.database import Database
from airflow_refresh_provider.engines.registry import open_engine
from airflow_refresh_provider.refresh.run import refresh

assert airflow_refresh_provider.__file__.startswith(os.getcwd())
for given, sql, folder in map(json.loads, sys.stdin):
    connection = given["connection"] and Connection(*list(given["connection"].values())[:7])
    environment = Environment(given["lakehouse"], connection, file_settle_time=0)
    dialect, answer = "postgres" if environment.connection else "databricks", "tracked"
    if connection and connection.conn_type == "trino":
        import dataclasses, trino
        from airflow_refresh_provider.engines.generic import SYSTEM
        connect = lambda: trino.dbapi.connect(connection.host, connection.port, "old", catalog="lake", schema=connection.schema)
        connection = dataclasses.replace(connection, extra=given["connection"]["extra"], connect=connect)
        environment, dialect, open_engine = Environment(connection=connection), "trino", SYSTEM.engine
    try:
        if folder is None:
            with Database(environment) as database:
                tracking.carry_out(database, tracking.plan_track(database, [named_source(sql, "pg")]))
        else:
            parsed = Context(dialect, not environment.connection, {}).parse(f"{folder}/0.sql", sql)
            [pipeline] = assemble([parsed], dialect).pipelines.values()
            answer = refresh(pipeline, open_engine(environment)).result
    except airflow_refresh_provider.RefreshError as error:
        answer = str(error)
    print(json.dumps(answer), flush=True)
"""
_SERVERS[RELEASE_0_2] = """
import json, os, sys
import airflow_refresh_provider
from airflow_refresh_provider.definitions.loading import Parser
from airflow_refresh_provider.definitions.project import assemble
from airflow_refresh_provider.engines.environment import Connection, Environment
from airflow_refresh_provider.engines.postgres import tracking
from airflow_refresh_provider.engines.postgres.database import Database
from airflow_refresh_provider.engines.registry import open_engine
from airflow_refresh_provider.model.naming import named_source
from airflow_refresh_provider.refresh.run import refresh

assert airflow_refresh_provider.__file__.startswith(os.getcwd())
for given, sql, folder in map(json.loads, sys.stdin):
    connection, foreign = (given[it] and Connection(*list(given[it].values())[:7]) for it in ("connection", "foreign"))
    environment = Environment(given["lakehouse"], connection, file_settle_time=0, connections=lambda conn_id: foreign)
    dialect, answer = given["dialect"] or ("postgres" if connection else "databricks"), "tracked"
    try:
        if folder is None:
            with Database(environment) as database:
                tracking.carry_out(database, tracking.plan_track(database, [named_source(sql, "pg")]))
        else:
            parsed = Parser(dialect, not connection, {}).parse(f"{folder}/0.sql", sql)
            [pipeline] = assemble([parsed], dialect).pipelines.values()
            answer = refresh(pipeline, open_engine(environment)).result
    except airflow_refresh_provider.RefreshError as error:
        answer = str(error)
    print(json.dumps(answer), flush=True)
"""


def _fields_of(connection):
    return connection and {field.name: getattr(connection, field.name) for field in fields(connection)}


def unpack(commit, folder, *further_paths):
    pytest.importorskip("sqlglot", minversion="30.41", reason="The releases need a newer sqlglot")
    command = ["git", "archive", commit, "airflow_refresh_provider", *further_paths]
    archive = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True)
    if archive.returncode:
        pytest.skip(f"{commit} isn't in this clone's history")
    subprocess.run(["tar", "-x"], cwd=folder, input=archive.stdout, check=True)


class Release:
    def __init__(self, commit, folder):
        unpack(commit, folder)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self._process = subprocess.Popen(
            [sys.executable, "-c", _SERVERS[commit]], cwd=folder, env={**os.environ, "PYTHONPATH": str(folder)}, **pipes
        )

    def close(self):
        self._process.communicate()

    def refresh(self, system, sql, folder="/defs", foreign=None, dialect=None):
        """The outcome, or the error. ``foreign`` is the system behind the definition's foreign catalog."""
        environment = {
            "lakehouse": system.environment.lakehouse,
            "dialect": dialect,
            "connection": _fields_of(system.environment.connection),
            "foreign": foreign and _fields_of(foreign.environment.connection),
        }
        print(json.dumps([environment, sql, folder], default=str), file=self._process.stdin, flush=True)
        return json.loads(self._process.stdout.readline())

    def track(self, pg, table):
        assert self.refresh(pg, table, None) == "tracked"
