"""Looking after published views, each of which is a table in PostgreSQL and a ``Home`` in the lakehouse."""

from __future__ import annotations

import logging
from contextlib import AbstractContextManager

from airflow_refresh_provider.engines.environment import Environment
from airflow_refresh_provider.engines.protocols import Keeper, Target
from airflow_refresh_provider.engines.publishing.home import Home, published_tables
from airflow_refresh_provider.engines.publishing.publication import Publication, database_of
from airflow_refresh_provider.engines.registry import open_keeper
from airflow_refresh_provider.model.source import Source

log = logging.getLogger(__name__)


class PublishedKeeper:
    """The table is changed first. If a command is cut short after that, the next refresh or ``drop`` tidies the rest."""

    def __init__(self, environment: Environment) -> None:
        self._environment = environment

    def _database(self, target: Source) -> AbstractContextManager[Keeper]:
        return open_keeper(database_of(target, self._environment))

    def inspect(self, target: Source) -> Target:
        """Under a name that was once published, a table that is now someone else's counts as gone."""
        with self._database(target) as database:
            found = database.inspect(target)
        is_published = found.ours and (found.checkpoint is None or Publication.in_checkpoint(found.checkpoint))
        return found if is_published or target not in published_tables(self._environment) else Target()

    def rename(self, target: Source, new: Source) -> None:
        with self._database(target) as database:
            database.rename(target, new)
        Home(target, self._environment).move_to(new)

    def drop(self, target: Source) -> None:
        if self.inspect(target).exists:
            with self._database(target) as database:
                database.drop(target)
        for warning in Home(target, self._environment).remove():
            log.warning("%s", warning)
