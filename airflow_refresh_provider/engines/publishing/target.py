"""A published view as a refresh finds it: its table in PostgreSQL, and the files that its checkpoint names."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from airflow_refresh_provider.engines.cancellation import Cancellation
from airflow_refresh_provider.engines.delta.places import private_path
from airflow_refresh_provider.engines.delta.side_files import NO_RECORD, STAGING, SideFiles
from airflow_refresh_provider.engines.delta.target import char_columns_of
from airflow_refresh_provider.engines.environment import Environment
from airflow_refresh_provider.engines.postgres.receiver import Receiver
from airflow_refresh_provider.engines.publishing.home import Home, published_tables
from airflow_refresh_provider.engines.publishing.publication import Publication, database_of
from airflow_refresh_provider.errors import OutOfStep, QueryError
from airflow_refresh_provider.model.pipeline import Pipeline


class PublishedTarget:
    def __init__(self, pipeline: Pipeline, environment: Environment, cancellation: Cancellation) -> None:
        self.pipeline, self.environment, self.char_columns = pipeline, environment, char_columns_of(pipeline)
        self.table = Receiver(database_of(pipeline.target, environment), pipeline, cancellation)
        self.publication = Publication.in_checkpoint(self.table.found.checkpoint)
        self._home, self._last_id = Home(pipeline.target, environment), self.publication.id if self.publication else 0
        self.record = self._home.record(self._last_id)
        self.side_files = SideFiles(self._home.folder, self._home.folder, self.record or NO_RECORD, self._last_id)
        self.committed = False

    @contextmanager
    def refreshing(self, warnings: list[str]) -> Iterator[None]:
        """Surround a refresh, so that only the files of the last commit stay."""
        self._home.note_address()
        try:
            yield
        except (QueryError, OutOfStep, FileNotFoundError):  # Another refresh may have swept the files that it read.
            self.table.check_not_overtaken()
            raise
        finally:
            try:
                warnings += self._tidy()
            except OSError as error:  # The next refresh does the same work.
                warnings.append(f"Upkeep of {self.pipeline.name} failed: {error}")

    def _tidy(self) -> list[str]:
        if not self.committed:
            self._home.discard(self.side_files.id)
            self._home.sweep(self._last_id)
            return []
        self._home.sweep(self.side_files.id)
        if self.record or not self.publication:
            return []
        # The last commit's files may lie under another name, as when the catalog was renamed.
        homes = (Home(table, self.environment) for table in published_tables(self.environment))
        return [warning for home in homes if home.record(self._last_id) for warning in home.remove()]

    @contextmanager
    def staging_folder(self) -> Iterator[str]:
        """Give a path in the lakehouse for the files of a compute that isn't on the worker, and remove it afterwards."""
        own = f"{self.side_files.id}{STAGING}"
        try:
            yield f"{private_path(self.pipeline.target)}/{own}"
        finally:
            with suppress(OSError):  # The next commit sweeps it.
                self._home.folder.remove_all(own)
