"""What one file of definitions holds, before it is put together with the others."""

from __future__ import annotations

from msgspec import Struct

from airflow_refresh_provider.model.pipeline import Clause, Flow, Kind, Pipeline, Place, Query, VariableValues
from airflow_refresh_provider.model.source import Catalog, Source
from airflow_refresh_provider.timing.schedules import Schedule


class Problem(Struct, frozen=True, order=True):
    place: Place
    message: str

    @classmethod
    def at(cls, file: object, message: str) -> Problem:
        return cls(Place(str(file)), message)

    def __str__(self) -> str:
        return f"{self.place}: {self.message}"


class PlainView(Struct, frozen=True):
    """A view that stores no rows. Its query is written into each query that reads it."""

    target: Source
    query: Query
    place: Place
    columns: tuple[str, ...] = ()
    """The names in its column list, quoted in the file's dialect."""


class Alteration(Struct, frozen=True):
    target: Source
    kind: Kind
    verb: str
    schedule: Schedule | None
    place: Place
    clause: Clause


class FlowInto(Struct, frozen=True):
    target: Source
    flow: Flow


class ForeignCatalog(Struct, frozen=True):
    name: str
    place: Place
    catalog: Catalog | None = None
    """None if its statement has an error."""


class Unrun(Struct, frozen=True, omit_defaults=True):
    """A statement that is never run, with the subjects that it bears on."""

    opening: str
    place: Place
    targets: tuple[str, ...] = ()
    """It bears on the pipelines that write these tables."""
    sources: tuple[str, ...] = ()
    """It bears on the pipelines that read these tables."""
    holders: tuple[str, ...] = ()
    """It bears on the targets in these schemas or catalogs."""
    words: tuple[str, ...] = ()
    """It bears on the pipelines that use these functions, types or variables."""
    whole_file: bool = False


class ParsedFile(Struct, omit_defaults=True):
    pipelines: list[Pipeline] = []
    views: list[PlainView] = []
    alterations: list[Alteration] = []
    flows: list[FlowInto] = []
    catalogs: list[ForeignCatalog] = []
    spellings: dict[str, tuple[str, ...]] = {}
    """By a target's name, its parts if capitals in backticks were folded. A foreign catalog may need them."""
    privacies: dict[str, str] = {}
    """By a pipeline's or a view's name, its word for privacy, such as PRIVATE. Those are never published."""
    unrun: list[Unrun] = []
    variables: VariableValues = {}
    broken: dict[str, Problem] = {}
    """Names whose statement has an error, or follows a bad USE or SET."""
    broken_views: dict[str, Place] = {}
    errors: list[Problem] = []
    warnings: list[Problem] = []
