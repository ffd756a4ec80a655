"""What a system implements.

A probe tells watchers whether sources changed. An engine runs refreshes, in three roles: readers say what is new in
the sources, the compute runs SQL, and the writer commits the result. All SQL here is in the compute's dialect.
What a role may do beyond this is in ``abilities``.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol

from airflow_refresh_provider.engines.cancellation import Cancellation
from airflow_refresh_provider.engines.environment import Environment
from airflow_refresh_provider.model.pipeline import Pipeline
from airflow_refresh_provider.model.source import Source
from airflow_refresh_provider.sql.drift import Drift
from airflow_refresh_provider.sql.fields import Field
from airflow_refresh_provider.watching.dispatch.tallies import Count, Question
from airflow_refresh_provider.watching.readings import Reading

if TYPE_CHECKING:
    from airflow_refresh_provider.engines.exports.protocols import Exporter

Name = tuple[str, ...]
"""The parts of the name under which a query finds some rows."""
KnownColumns = Mapping[str, Sequence[Field]]
"""By name, the columns of tables that don't exist yet. For an expression, those that it reads are under ``""``."""


class Probe(Protocol):
    """Used by one thread at a time, and kept between polls, so it may remember what it saw."""

    interval: float
    """The default number of seconds between polls."""

    def read(self, sources: Sequence[Source], *, exact: bool = False) -> dict[str, Reading]:
        """Readings by ``Source.key``. A source may be left out until it is known, unless ``exact`` is set.

        With ``exact`` a version covers every commit so far; without, it may lag by a bounded time.
        """

    def close(self) -> None: ...


@dataclass(frozen=True)
class Capabilities:
    """What an engine can do. The contract suite tests all that is claimed."""

    appends: bool = False
    """Whether it can read new rows alone, and take an ``Append``. Streams and incremental views need this."""
    recognizes_sources: bool = False
    """Whether its readers know their positions by more than a source's name."""
    notices_edits: bool = False
    """Whether it can tell that someone else has written to a target."""
    compares_up_to: float = math.inf
    """The most rows that it compares with the target's, to count the difference and to cut off early."""
    keeps_type_sizes: bool = True
    """Whether a length or precision stays on a type through an expression, so that another one means other values."""


class Obstacle(NamedTuple):
    """Why something can't be done incrementally."""

    why: str


class Since(NamedTuple):
    """The stored positions that bear on one source. There are none in a first load or a full refresh."""

    own: tuple[str, ...] = ()
    """Where it was read up to, under its present spelling or under those that the query had before. Latest first."""
    shared: tuple[str, ...] = ()
    """For a source that is new to the query, the positions of other sources in it that may hold the same rows."""
    skip: Collection[str] = ()
    """What the user has told a stream to pass over: paths of files, or marks that ``Change.blocking`` gave."""
    flow: str = ""
    """The name of the flow that reads it. Several may, each at its own pace."""
    is_copy: bool = False
    """Whether ``own`` is another source's position, and the user has said that this one holds the rows read up to it."""

    @property
    def first(self) -> str | None:
        return next(iter(self.own + self.shared), None)


ChangeKind = Literal["none", "appended", "altered", "rewritten", "lost", "unknown"]
"""altered: other columns, but no row touched. rewritten: updates or deletes. lost: no way to tell what is new."""


class SignedRows(NamedTuple):
    """The rows that a source gained and lost. An update is one of each, and a row may be in both."""

    read: Callable[[], dict[int, Name]]
    """The inserted ones under 1, and the deleted ones under -1. Raises ``HistoryLost``."""
    estimate: Callable[[], tuple[float, float]]
    """How many there are to read, and how many the source has, without reading any."""


class Change(NamedTuple):
    """How a source differs from a stored position."""

    kind: ChangeKind
    position: str | None
    """What to store once the source is read. None if it has no version."""
    reason: str
    """A phrase that is printed after the source's name, such as "had deletes"."""
    new_rows: Callable[[], Name] | Obstacle
    """Reads the appended rows, or all rows if there was no position. An obstacle's phrase is like ``reason``."""
    skipped: tuple[str, ...] = ()
    """The paths or marks of what ``Since.skip`` has left out."""
    blocking: tuple[str, ...] = ()
    """Marks for what makes it ``rewritten`` or ``lost``. With these in ``Since.skip``, a stream can go on."""
    signed_rows: SignedRows | Obstacle | None = None
    """For a source that was ``appended`` to or ``rewritten``, in a system whose writer ``Patches``."""
    is_guess: bool = False
    """Whether a preview couldn't tell for certain, as when that would take a scan."""
    passed_over: str = ""
    """What ``new_rows`` leaves out although it may bring rows, as a phrase that follows "passed over"."""
    waiting: str = ""
    """What is left for later because it isn't ready, as ``Version.waiting`` says it."""
    is_erasure: bool = False
    """Whether only ``erase`` has made it ``rewritten``. A stream goes on past that."""


class Reader(Protocol):
    """One snapshot of one source."""

    def recognizes(self, position: str) -> bool:
        """Whether a stored position is of this source, whatever name it was stored under."""

    def compare(self, since: Since) -> Change: ...

    def rows(self) -> Name:
        """All of its rows, which are never older than the position that ``compare`` gives."""


class Compute(Protocol):
    """Runs SQL, and raises ``QueryError`` if that fails."""

    dialect: str

    def translate(self, sql: str, dialect: str, known: KnownColumns | None = None) -> str:
        """A query or an expression that is written in ``dialect``, in this compute's own."""

    def describe(self, sql: str) -> list[Field]:
        """A query's columns, without running it. The refresh can go on after an error from here."""

    def fetch(self, sql: str) -> list[tuple[Any, ...]]: ...

    def stage(self, sql: str) -> str:
        """Run a query once, and return what to write in FROM to read its result."""


class Target(NamedTuple):
    """A pipeline's table as the refresh finds it."""

    exists: bool = False
    ours: bool = False
    checkpoint: str | None = None
    edited: bool = False
    """Whether someone else has changed its rows since the checkpoint."""
    fields: Callable[[], list[Field]] = list
    """Reads its columns. By default it has none."""
    corrected_rows: Callable[[], int] | None = None
    """Counts its rows, if the edits only inserted, updated or deleted some. A stream can go on after those."""
    as_stored: Callable[[str], str] = str
    """A query with its columns in the types that a first load would give them. By default, the same query."""
    can_widen: Callable[[Field, Field], bool] | None = None
    """Whether a stored column can take another's type in an ``Append``, with none of its values changed."""
    doubt: str | None = None
    """Why its rows can't be built on, although nobody is known to have changed them."""
    is_outdated: bool = False
    """Whether its checkpoint should be stored again even if nothing changed, since it is in an earlier form."""
    is_inherited: bool = False
    """Whether an earlier release stored its checkpoint."""
    was_stream: bool = False
    """Whether a table whose checkpoint is lost is known to have been a streaming table."""


class Replace(NamedTuple):
    """Make a query's rows the target's contents."""

    sql: str
    rows: int
    compare: bool
    """Whether to compare them with the target's, and leave it alone if they are equal."""


class Append(NamedTuple):
    """Add a query's rows by column name. The target gains the columns that it lacks."""

    sql: str
    rows: int
    widened: Sequence[Field] = ()
    """Stored columns with the types that they get first."""


class Patch(NamedTuple):
    """Remove one query's rows, each once, and add another's. Raises ``OutOfStep`` if the target lacks one."""

    sql: str
    rows: int
    deleted_sql: str
    deleted_rows: int
    widened: Sequence[Field] = ()
    """As in ``Append``. A table whose flow replaces rows also gains the columns that it lacks."""


Write = Replace | Append | Patch


class Counts(NamedTuple):
    """The rows by which a write changed the target. Where nothing was compared, every old row counts as deleted."""

    inserted: int
    deleted: int


MakeCheckpoint = Callable[[Counts | None], str]
"""Gives the checkpoint to store, once it is known how the target changes. None stands for no change."""


class Writer(Protocol):
    def inspect(self) -> Target: ...

    def commit(self, write: Write | None, checkpoint: MakeCheckpoint) -> None:
        """Publish the write and the checkpoint together, or raise ``Conflict`` and publish nothing."""


@dataclass
class Workspace:
    """All that it takes to run a query."""

    compute: Compute
    rows: Callable[[Source], Name]
    """Names a source's rows as they stand, for one whose position isn't kept."""
    warnings: Sequence[str] = field(default=(), kw_only=True)
    """What reading the sources has found so far, outside a refresh."""


class Session(NamedTuple):
    """The clock as a query there reads it."""

    zone: str = "UTC"
    now: float | None = None
    """The time that its queries will read, or one before it. By default the worker's clock tells."""
    is_paid: bool = False


class Dependencies(NamedTuple):
    """What a query's result depends on beside its sources, such as functions, types and settings."""

    version: str = ""
    unsteady: str | None = None
    """Something that it uses and that has no version, such as a function that reads a table."""
    drift: Drift = Drift()
    """That of the views and functions below it, with each grain in a zone of its own. The query's own text is examined apart."""
    session: Session = Session()
    unwatched: str | None = None
    """Something of the user's that it uses and whose changes no probe shows, such as a table that a function reads."""
    function: str | None = None
    """A function of the user's that the query itself calls, and whose definition is part of ``version``."""


class Transaction(NamedTuple):
    """One refresh: a consistent view of the sources, and one atomic write."""

    workspace: Workspace
    reader: Callable[[Source], Reader]
    writer: Writer
    warnings: list[str]
    """What the roles want the user to know, which they add to as they work."""
    dependencies: Callable[[str], Dependencies] | None = None
    """Examines a view's query, in a system where its result can change while its text and its sources don't."""


class Engine(Protocol):
    capabilities: Capabilities

    def transaction(self, pipeline: Pipeline, cancellation: Cancellation) -> AbstractContextManager[Transaction]:
        """Leaving it without a commit changes nothing."""

    def workspace(self, cancellation: Cancellation) -> AbstractContextManager[Workspace]:
        """For looking at data."""


class Keeper(Protocol):
    """Looks after targets outside a refresh. Only ``rename`` and ``drop`` write."""

    def qualify(self, table: Source) -> Source:
        """The table under the one name that all of its spellings have."""

    def targets(self, near: Sequence[Source]) -> list[Source]:
        """Those that are ours, qualified. Where listing all of them costs money, only those beside these tables."""

    def missing(self, targets: Sequence[Source]) -> list[Source]:
        """Those that are certain not to exist. The status page asks often, so this must wake no paid compute."""

    def inspect(self, target: Source) -> Target: ...

    def rename(self, target: Source, new: Source) -> None:
        """With its rows, its checkpoint and its place in its sources. The caller has checked that ``new`` is free."""

    def drop(self, target: Source) -> None:
        """With all that is kept for it. The caller has checked that it is ours."""

    def close(self) -> None: ...


CountDates = Callable[[Environment, Source, Question, Cancellation], Count]
"""Counts a source's rows by period. It runs in a task, and may read rows."""


class System(NamedTuple):
    """What an entry point in ``airflow_refresh_provider.systems`` names, under its connection type."""

    probe: Callable[[Environment], Probe]
    engine: Callable[[Environment], Engine] | None = None
    keeper: Callable[[Environment], Keeper] | None = None
    exporter: Callable[[Environment], Exporter] | None = None
    dates: CountDates | None = None
