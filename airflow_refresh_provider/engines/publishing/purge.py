"""Removing the files in a published view's ``Home`` that its last commit doesn't need, such as a killed refresh's.

A refresh that runs meanwhile has files that no record names yet. So the files are listed first, and then comes a fence, as
for a Delta table: the checkpoint gets a new mark, after which no refresh that began before can commit.
"""

from __future__ import annotations

import json
import uuid

from airflow_refresh_provider.engines.environment import Environment
from airflow_refresh_provider.engines.postgres import tracking
from airflow_refresh_provider.engines.postgres.database import Database
from airflow_refresh_provider.engines.postgres.target_table import TargetTable
from airflow_refresh_provider.engines.publishing.home import Home
from airflow_refresh_provider.engines.publishing.publication import Publication, database_of
from airflow_refresh_provider.model.source import Source


class HomePurge:
    def __init__(self, target: Source, environment: Environment) -> None:
        self._target, self._environment = target, environment

    def is_awaited_at(self, position: str) -> bool:
        """No other pipeline reads a view's ``Home``."""
        return False

    def run(self) -> list[str]:
        home = Home(self._target, self._environment)
        if not (listed := home.commits_files()):
            return []
        if (last := self._fence()) is None:
            return ["A first load that was cut short has left files. Remove them with `airflow refresh drop`."]
        home.remove_unneeded(listed, last.id)
        return []

    def _fence(self) -> Publication | None:
        """Return the last commit, if there is one."""
        behind = database_of(self._target, self._environment)
        with Database(behind, lock_timeout=tracking.LOCK_TIMEOUT) as database, database.transaction():
            table = TargetTable(database, self._target)
            database.wait_for_lock(table.sql)
            if checkpoint := table.describe().checkpoint:
                marked = json.dumps({**json.loads(checkpoint), "purge": uuid.uuid4().hex})
                update = f"UPDATE {table.checkpoints} SET checkpoint = %s WHERE relation = %s::regclass"
                database.fetch(update, [marked, table.sql])
            return Publication.in_checkpoint(checkpoint)
