"""What a target was last built from."""

from __future__ import annotations

from typing import Literal

from msgspec import Struct

from airflow_refresh_provider.model.pipeline import Kind, Pipeline
from airflow_refresh_provider.model.source import Source
from airflow_refresh_provider.sql.fields import Field
from airflow_refresh_provider.stored import Data, Stored

Result = Literal["no_change", "recomputed", "incremental", "appended", "failed"]


def _from_format_1(data: Data) -> Data:
    """Its positions and its fingerprint are still understood, and the next refresh stores them in today's form."""
    positions = dict(data["versions"])
    for key, position in positions.items():
        if position.startswith("files-"):  # A ledger of that format doesn't say which folder it lists.
            positions[key] = f"{position.partition(':')[0]}:{key.rpartition('#')[0]}"
    return {**data, "positions": positions, "is_from_format_1": True, "began_in_format_1": True}


class Costs(Struct, frozen=True, omit_defaults=True):
    """What a view's last refreshes of each kind took."""

    recompute_seconds: float = 0
    incremental_seconds: float = 0
    incremental_share: float = 0
    """Of the sources' rows that had changed then."""
    state_rows: dict[str, int] = {}


class EventLayout(Struct, frozen=True):
    """How the change events that a target is made from are stored."""

    shape: str
    """``Cdc.shape``."""
    fields: list[Field]
    dialect: str
    """Of their types."""


class Checkpoint(Stored):
    MIGRATIONS = (_from_format_1,)

    kind: Kind
    fingerprint: str
    positions: dict[str, str]
    """How far each source was read, by ``Source.portable_key``. Only the source's reader knows what is in one."""
    life_id: str
    """The same for as long as the target exists."""
    data_id: str
    """New whenever the target's rows are written."""
    rows: int
    rows_ever_written: int
    at: float
    result: Result
    violations: dict[str, int] = {}
    dependencies: str = ""
    """``Dependencies.version``."""
    server: str = ""
    """``Transaction.server``, when a view's rows were last computed."""
    skipped: list[str] = []
    """What a stream has passed over on the user's word, as ``refresh.skip`` names it."""
    costs: Costs = Costs()
    flows: dict[str, dict[str, str]] = {}
    """The positions of each flow that has a name, and of those that are gone from the definition."""
    events: EventLayout | None = None
    is_from_format_1: bool = False
    began_in_format_1: bool = False
    """Whether the target hasn't been replaced since a release of that format wrote it."""

    def is_of(self, pipeline: Pipeline) -> bool:
        """Whether the target was built from this very definition."""
        return self.fingerprint == (pipeline.fingerprint_in_format_1 if self.is_from_format_1 else pipeline.fingerprint)

    @property
    def positions_by_flow(self) -> dict[str, dict[str, str]]:
        return {"": self.positions, **self.flows} if self.positions else self.flows

    def key_of(self, source: Source) -> str:
        return source.key if self.is_from_format_1 else source.portable_key
