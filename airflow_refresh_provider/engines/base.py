"""What a system implements. A probe says whether sources changed; an engine rebuilds targets."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

from airflow_refresh_provider.engines.cancellation import Cancellation
from airflow_refresh_provider.model.pipeline import Pipeline
from airflow_refresh_provider.model.source import Source
from airflow_refresh_provider.watching.readings import Reading


@dataclass(frozen=True)
class Connection:
    """An Airflow connection, without Airflow."""

    conn_id: str
    conn_type: str
    host: str | None = None
    port: int | None = None
    schema: str | None = None
    login: str | None = None
    password: str | None = field(default=None, repr=False)
    extra: Mapping[str, Any] = field(default_factory=dict, repr=False)
    connect: Callable[[], Any] | None = None
    """Opens a DB-API connection through the connection's hook."""


class Stores(Protocol):
    """Credentials for object stores."""

    def filesystem(self, url: str) -> tuple[Any, str]:
        """An fsspec filesystem, and the URL's path in it."""

    def delta_options(self, url: str) -> dict[str, str]:
        """The ``storage_options`` that deltalake needs for this URL."""


@dataclass(frozen=True)
class Environment:
    """What a probe or an engine is built from. The ``[refresh]`` settings describe the fields."""

    lakehouse: str = ""
    connection: Connection | None = None
    stores: Stores | None = None
    threads: int | None = None
    memory_limit: str = "400MB"
    file_settle_time: float = 2
    exact_check_interval: float = 300
    retention: float = 7 * 86_400


class Probe(Protocol):
    """Used by one thread at a time, and kept between polls, so it may remember what it saw."""

    interval: float
    """The default number of seconds between polls."""

    def read(self, sources: Sequence[Source], *, exact: bool = False) -> dict[str, Reading]:
        """Readings by ``Source.key``. A source may be left out until it is known, unless ``exact`` is set.

        With ``exact`` a version covers every commit so far; without, it may lag by a bounded time.
        """

    def close(self) -> None: ...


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


class Field(NamedTuple):
    name: str
    type: str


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


class System(NamedTuple):
    """What an entry point in ``airflow_refresh_provider.systems`` names, under its connection type."""

    probe: Callable[[Environment], Probe]
    engine: Callable[[Environment], Engine] | None = None
