"""The interface that 0.1.0 gave third parties, in which one ``Session`` has every role. It stays as it is.

``sessions`` runs an engine of this kind. A new system implements ``protocols`` instead.
"""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any, Literal, NamedTuple, Protocol

from airflow_refresh_provider.engines.cancellation import Cancellation as Cancellation
from airflow_refresh_provider.engines.environment import Connection as Connection
from airflow_refresh_provider.engines.environment import Environment as Environment
from airflow_refresh_provider.engines.environment import Stores as Stores
from airflow_refresh_provider.engines.protocols import Probe as Probe
from airflow_refresh_provider.engines.protocols import System as System
from airflow_refresh_provider.model.pipeline import Pipeline as Pipeline
from airflow_refresh_provider.model.source import Source as Source
from airflow_refresh_provider.sql.fields import Field as Field
from airflow_refresh_provider.watching.readings import Reading as Reading


class Target(NamedTuple):
    exists: bool = False
    ours: bool = False
    checkpoint: str | None = None
    edited: bool = False
    """Whether someone else has changed its rows since the checkpoint."""


class Change(NamedTuple):
    """How a source differs from a version in a checkpoint."""

    kind: Literal["none", "appended", "altered", "rewritten", "lost", "unknown"]
    """altered: other columns, but no row touched. rewritten: updates or deletes. lost: no way to tell what is new."""
    version: str | None
    reason: str = ""
    """Follows the source's name: "had deletes"."""
    no_new_rows: str | None = None
    """Why this source's new rows can't be read on their own, with the remedy."""


class Session(Protocol):
    """One refresh: a consistent view of the sources, and one atomic write. SQL is in the engine's dialect."""

    dialect: str
    warnings: list[str]

    def target(self) -> Target: ...

    def target_fields(self) -> list[Field]: ...

    def change(self, source: Source, since: str | None, *, stream: bool) -> Change:
        """Called for each source before any is read. What is read later is never older than the version."""

    def relation(self, source: Source, *, stream: bool) -> tuple[str, ...]:
        """The name under which a query finds all of the source's rows."""

    def new_rows(self, source: Source, since: str) -> tuple[str, ...]:
        """The name under which a query finds the rows appended after ``since``."""

    def translate(self, sql: str, dialect: str) -> str:
        """A query or an expression in the engine's dialect."""

    def fields(self, sql: str) -> list[Field]:
        """A query's columns, without running it. The session stays usable after a ``QueryError`` from here."""

    def fetch(self, sql: str) -> list[tuple[Any, ...]]: ...

    def stage(self, sql: str) -> str:
        """Run a query once, and return what to write in FROM to read its result."""

    def replace(self, sql: str, rows: int, *, compare: bool) -> bool:
        """Make these ``rows`` rows the target's contents. With ``compare``, return False if they already are."""

    def append(self, sql: str, rows: int) -> None:
        """Add rows by column name. The target gains the columns that it lacks."""

    def state(self) -> str | None:
        """What to write in FROM to read the rows last given to ``keep_state``."""

    def keep_state(self, staged: str | None) -> None:
        """Store partial aggregates with the checkpoint."""

    def commit(self, checkpoint: str) -> None:
        """Publish the writes and the checkpoint together, or raise ``Conflict`` and publish nothing."""


class Engine(Protocol):
    def session(self, pipeline: Pipeline, cancellation: Cancellation) -> AbstractContextManager[Session]:
        """Leaving it without ``commit`` changes nothing."""

    def reader(self, cancellation: Cancellation) -> AbstractContextManager[Session]:
        """A session with no target, for looking at data."""
