"""What a streaming table holds that its sources may be unable to give back, and so would lose by starting over.

A stream's position moves on with each refresh, so it shows only the losses since the last one. Earlier ones, such as a
delete that ``SKIPCHANGECOMMITS`` passed over, are noted in the checkpoint when they are met.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress

from airflow_refresh_provider.engines.abilities import lost_since
from airflow_refresh_provider.engines.protocols import Change, Since, Transaction
from airflow_refresh_provider.errors import SourceError
from airflow_refresh_provider.model.source import Source
from airflow_refresh_provider.refresh.checkpoint import Provenance
from airflow_refresh_provider.refresh.decision import Decision
from airflow_refresh_provider.refresh.findings import Findings, StreamingTableFindings
from airflow_refresh_provider.refresh.positions import RAN_ONCE
from airflow_refresh_provider.refresh.situation import Situation

_BY_HAND = "someone has deleted or changed rows of it, which would come back as they were"
_VERSIONS = "it holds versions that only it has seen"
_OUTSIDE = "it keeps the rows that REPLACE WHERE no longer matches"


def losses_of_starting_over(transaction: Transaction, situation: Situation) -> list[str]:
    """Return the reasons why the target may differ from what its sources give now. There are none for a view."""
    checkpoint, target = situation.checkpoint, situation.target
    if checkpoint is None:
        is_unknown = target.was_stream or (target.ours and situation.pipeline.kind == "streaming_table")
        return ["its checkpoint is gone, so nothing shows that its sources still hold its rows"] * is_unknown
    if checkpoint.kind != "streaming_table":
        return []
    losses = [*checkpoint.provenance.losses.values(), *[_BY_HAND] * target.edited]
    if checkpoint.rows or checkpoint.totals:  # HAVING may hide all of its groups so far.
        losses += _losses_of_sources(transaction, situation)
    return list(dict.fromkeys(losses))


def _losses_of_sources(transaction: Transaction, situation: Situation) -> Iterator[str]:
    checkpoint, pipeline = situation.checkpoint, situation.pipeline
    assert checkpoint is not None
    layout = checkpoint.events
    is_snapshot = layout is not None and layout.is_of_snapshots
    if layout and is_snapshot and not layout.keeps_history:
        return  # Like a view, it only mirrors its sources.
    by_flow = [*checkpoint.positions_by_flow.values(), checkpoint.provenance.first_read]
    for key, position in dict.fromkeys(item for positions in by_flow for item in positions.items()):
        if key == RAN_ONCE or key in checkpoint.provenance.losses:
            continue
        if (source := _source_of(transaction, pipeline.sources, key, position)) is None:
            yield f"it has rows from {key.partition('#')[0]}, which its definition no longer reads"
        elif is_snapshot:  # Even a new row may change what the query gives for a key.
            if transaction.reader(source).compare(Since((position,))).kind != "none":
                yield _VERSIONS
        elif source.files and not source.files.includes_existing:
            yield f"includeExistingFiles is false, so the files of {source.name} wouldn't be read again"
        elif loss := lost_since(transaction.reader(source), position):
            yield f"{source.name} {loss}"


def _source_of(transaction: Transaction, sources: list[Source], key: str, position: str) -> Source | None:
    """Find the source of a position: the table that recognizes it, the source of its name, or any source of files."""
    for source in sources:
        with suppress(SourceError):
            if source.kind in ("table", "delta") and transaction.reader(source).recognizes(position):
                return source
    named = (it for it in sources if it.portable_key.partition("#")[0] == key.partition("#")[0])
    return next(named, None) or next((it for it in sources if it.files and "#" in key), None)


def provenance_after(
    transaction: Transaction, situation: Situation, findings: Findings, decision: Decision, *, adds_events: bool
) -> Provenance:
    """Return what the checkpoint must remember once a decision has been carried out."""
    pipeline, continued = situation.pipeline, situation.continued
    if pipeline.kind != "streaming_table":
        return Provenance()
    before = continued.provenance if continued else Provenance()
    losses, first_read, backfilled = dict(before.losses), dict(before.first_read), dict(before.backfilled)
    if continued and situation.target.edited and not situation.undoes_edits:
        losses["(edits)"] = _BY_HAND
    if isinstance(findings, StreamingTableFindings):
        for found in findings.flows:
            for source, change in found.changes.items():
                position, key = found.since[source].first, source.portable_key
                is_in_doubt = key not in losses and _may_pass_over_a_loss(source, change)
                if position and is_in_doubt and (loss := lost_since(transaction.reader(source), position)):
                    losses[key] = f"{source.name} {loss}"
    elif continued and pipeline.cdc and pipeline.cdc.keeps_history and adds_events:
        losses["(versions)"] = _VERSIONS
    elif (where := pipeline.main_flow.where) and (
        where.drift.clock or (continued and not situation.is_same_definition)
    ):
        losses["(outside)"] = _OUTSIDE
    for flow in (step.flow for step in decision.steps if step.flow.once or not pipeline.follows_all_changes):
        for source in flow.query.read_whole:
            if flow.once or source.portable_key not in first_read:
                position = transaction.reader(source).compare(Since()).position or ""
                first_read.setdefault(source.portable_key, position)
                if flow.once:
                    backfilled[source.portable_key] = position
    return Provenance(losses, first_read, backfilled)


def _may_pass_over_a_loss(source: Source, change: Change) -> bool:
    """A ledger remembers all that was read of files, and they may be put back before a full refresh."""
    return not source.files and (change.kind not in ("none", "appended") or bool(change.skipped))
