"""A published view as a refresh finds it: its table in PostgreSQL, and the files that its checkpoint names."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from msgspec.structs import replace

from airflow_refresh_provider.engines.cancellation import Cancellation
from airflow_refresh_provider.engines.delta.places import private_path
from airflow_refresh_provider.engines.delta.side_files import NO_RECORD, STAGING, SideFiles
from airflow_refresh_provider.engines.delta.target import char_columns_of
from airflow_refresh_provider.engines.environment import Environment
from airflow_refresh_provider.engines.postgres.receiver import Receiver
from airflow_refresh_provider.engines.publishing.home import Home, published_tables
from airflow_refresh_provider.engines.publishing.keeper import PublishedKeeper
from airflow_refresh_provider.engines.publishing.publication import Publication, database_of
from airflow_refresh_provider.errors import InvalidValue, OutOfStep, QueryError, RefreshError
from airflow_refresh_provider.model import naming
from airflow_refresh_provider.model.pipeline import Pipeline
from airflow_refresh_provider.model.source import Source
from airflow_refresh_provider.model.urls import without_connection
from airflow_refresh_provider.stored import digest


def _left_behind(table: Source) -> Source:
    """Return a published table under a name of its own, such as ``bi_3f9a1c.sales.daily``."""
    assert table.catalog, "Only a published view has its target in a foreign catalog."
    mark = digest(table.catalog.conn_id, table.catalog.database, *table.parts, length=6)
    return replace(table, name=naming.table([f"{naming.parts_of(table.name)[0]}_{mark}", *table.parts]).name)


class PublishedTarget:
    def __init__(self, pipeline: Pipeline, environment: Environment, cancellation: Cancellation) -> None:
        self.pipeline, self.environment, self.char_columns = pipeline, environment, char_columns_of(pipeline)
        self.table = Receiver(database_of(pipeline.target, environment), pipeline, cancellation)
        self.publication = Publication.in_checkpoint(self.table.found.checkpoint)
        self._home, self._last_id = Home(pipeline.target, environment), self.publication.id if self.publication else 0
        self.record = self._home.record(self._last_id)
        self.side_files = SideFiles(self._home.folder, self._home.folder, self.record or NO_RECORD, self._last_id)
        self.committed = False
        self.lakehouse = digest(without_connection(environment.lakehouse).rstrip("/"))
        self._check_not_anothers()

    def _check_not_anothers(self) -> None:
        """Raise if another lakehouse publishes the table, whose rows would differ. One that has moved has the record."""
        is_from_elsewhere = self.publication and self.publication.lakehouse != self.lakehouse
        if is_from_elsewhere and not self.record and not self.pipeline.options.adopt:
            self.table.check_not_overtaken()
            raise InvalidValue(
                f"{self.pipeline.name} was published from another lakehouse, so its rows are left alone. Give this one "
                "a database or a schema of its own. If this one takes the other's place, set the property "
                "'refresh.adopt' = 'true' for one refresh."
            )

    @contextmanager
    def refreshing(self, warnings: list[str]) -> Iterator[None]:
        """Surround a refresh, so that only the files of the last commit stay."""
        if not self.record:
            warnings += self._keep_earlier_table_listed()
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

    def _keep_earlier_table_listed(self) -> list[str]:
        """If the view's name now means another table, as after an edit of its catalog, make the earlier one an orphan."""
        target, environment = self.pipeline.target, self.environment
        Home(_left_behind(target), environment).folder.remove_all()  # The view may have come back to it.
        listed = published_tables(environment) if self._home.folder.names() else []
        earlier = next((it for it in listed if private_path(it) == private_path(target)), target)
        if earlier == target:
            return []
        try:
            found = PublishedKeeper(environment).inspect(earlier)
        except RefreshError as error:
            return [f"{target.name} may have left a table in its earlier database, which nothing refreshes: {error}"]
        if found.checkpoint in (None, self.table.found.checkpoint):  # Two connections may reach one table.
            return []
        Home(orphan := _left_behind(earlier), environment).note_address()
        return [f"The earlier table of {target.name} stays. `airflow refresh drop {orphan.name}` removes it."]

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
