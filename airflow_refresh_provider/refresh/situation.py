"""What is known of a pipeline before any of its sources is looked at."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property

from airflow_refresh_provider.engines.protocols import Capabilities, Target
from airflow_refresh_provider.errors import NeedsFullRefresh, NeedsOldRows, OutOfStep, RefreshError, how_to_allow_loss
from airflow_refresh_provider.model.owner import Owner
from airflow_refresh_provider.model.pipeline import RESET_ALLOWED, Pipeline
from airflow_refresh_provider.refresh.checkpoint import Checkpoint, Costs
from airflow_refresh_provider.refresh.decision import Why


@dataclass(frozen=True)
class Situation:
    pipeline: Pipeline
    checkpoint: Checkpoint | None
    target: Target
    capabilities: Capabilities
    can_patch: bool = False
    full: bool = False
    """Whether a full refresh was asked for."""
    owner: Owner | None = None
    """The owner to store with the target."""
    setback: OutOfStep | None = None
    """What ended an earlier attempt from the same checkpoint."""
    allow_loss: bool = False
    """Whether the user has given their word, for this refresh of this table, that it may lose what only the table holds."""
    losses: Callable[[], Sequence[str]] = tuple
    """Asks the sources why starting over may lose something."""

    @cached_property
    def is_same_definition(self) -> bool:
        return self.checkpoint is not None and self.checkpoint.fingerprint == self.pipeline.fingerprint

    @property
    def starts_over(self) -> bool:
        """Whether nothing that the target holds will stay, not even a streaming table's history."""
        is_another_kind = self.checkpoint is None or self.checkpoint.kind != self.pipeline.kind
        return self.full or is_another_kind or self.why_old_rows is not None

    @property
    def why_old_rows(self) -> str | None:
        """Why a streaming table that has or gets totals can go on only by reading all of its rows again."""
        if isinstance(self.setback, NeedsOldRows):
            return str(self.setback)
        if self.checkpoint is None or self.checkpoint.kind != self.pipeline.kind:
            return None
        if bool(self.checkpoint.totals) == (self.pipeline.flow_kind == "totals"):
            return None
        return "it no longer aggregates its stream" if self.checkpoint.totals else "it now aggregates its stream"

    @property
    def continued(self) -> Checkpoint | None:
        """The checkpoint, unless the table starts over."""
        return None if self.starts_over else self.checkpoint

    @property
    def may_lose(self) -> bool:
        """Whether starting over needs no proof that the sources can give the rows back."""
        return self.allow_loss or self.pipeline.allows_reset is True

    @property
    def undoes_edits(self) -> bool:
        """Whether a table is made again from its events or totals, whatever someone has done to its rows."""
        return self.allow_loss and self.pipeline.has_durable_state

    @property
    def is_corrected(self) -> bool:
        """Whether someone has mended or erased rows of a table that only appends, which goes on from where it was."""
        only_appends = self.pipeline.kind == "streaming_table" and not self.pipeline.has_durable_state
        was_a_stream = self.checkpoint is not None and self.checkpoint.kind == "streaming_table"
        return only_appends and was_a_stream and self.target.edited and self.target.corrected_rows is not None

    @property
    def is_edited(self) -> bool:
        """Whether someone else has changed the target in a way that its checkpoint doesn't outlast."""
        return self.target.ours and self.target.edited and not self.is_corrected

    @property
    def costs(self) -> Costs:
        return self.checkpoint.costs if self.checkpoint and self.is_same_definition else Costs()

    @property
    def move(self) -> str | None:
        """Where the pipeline has moved, if going between the worker and Spark is all that has changed in it."""
        compute = self.pipeline.options.compute
        if self.checkpoint is None or self.is_same_definition:
            return None
        if self.checkpoint.fingerprint != self.pipeline.fingerprint_if(on_spark=not compute):
            return None
        return f"it moved to the Spark server '{compute}'" if compute else "it moved to the worker"

    @property
    def why_rewrite(self) -> Why | None:
        """Why the target's rows can't be built on, whatever the sources hold. Rows that were appended outlast some of this."""
        if self.full:
            return Why("request", "a full refresh was asked for")
        if self.why_old_rows:
            return Why("definition", self.why_old_rows)
        if self.is_edited:
            return Why("target", "someone else changed the target")
        if self.checkpoint is None:
            return Why("target", "first load")
        if self.target.doubt:
            return Why("target", self.target.doubt)
        if not self.is_same_definition:
            return Why("definition", self.move or "the definition changed")
        kept = self.checkpoint.events.fields if self.checkpoint.events and self.pipeline.cdc else ()
        if any(self.pipeline.leaves_out(field.name) for field in kept):
            return Why("target", "its events keep a column that the definition leaves out")
        return None

    @contextmanager
    def naming_the_cost(self) -> Iterator[None]:
        """Add to an error that names a full refresh what that would drop, which the code that raises it doesn't know."""
        try:
            yield
        except NeedsFullRefresh as error:
            if self.target.ours and self.pipeline.kind == "streaming_table" and not self.full:
                error.args = (f"{error} {self._cost_of_a_full_refresh()}",)
            raise

    def _cost_of_a_full_refresh(self) -> str:
        rows = f"{self.checkpoint.rows:,} rows" if self.checkpoint else "rows"
        cost = f"A full refresh drops the {rows} that it has streamed"
        if self.pipeline.allows_reset is False:
            return f"{cost}, and '{RESET_ALLOWED}' forbids it."
        try:
            needs_a_word = not self.pipeline.allows_reset and bool(self.losses())
        except RefreshError:  # As when the error has ended the transaction.
            needs_a_word = True
        remedy = f" Its sources may not give them all back, so also {how_to_allow_loss(self.pipeline.name)}."
        return f"{cost}.{remedy * needs_a_word}"
