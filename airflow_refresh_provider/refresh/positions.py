"""Finding how far each of a streaming table's sources was read, after its definition may have been edited.

A checkpoint stores positions by the flow's name and the source's spelling, and an edit can change both. A stream that then
started over would double its rows. So a position is matched by what its source is, which only the source's reader knows.

    Stored:  the flow ``eu`` has read ``orders`` up to commit 7.

    Edit                                          Result
    ``eu`` reads ``orders`` by its path           The same table, so it goes on from commit 7.
    ``eu`` is renamed ``europe``                  ``europe`` takes the position, with a warning.
    ``eu`` stays, and ``us`` reads ``orders``     A doubt: ``us`` may be split off ``eu``, or want every row.
    ``eu`` reads ``orders_copy``                  A doubt: another table, which may hold the same rows.

A doubt stops the refresh until ``refresh.moved_source`` answers it with 'same' or 'new'.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from airflow_refresh_provider.engines.protocols import Reader, Since
from airflow_refresh_provider.model.pipeline import Flow, MovedSource
from airflow_refresh_provider.model.source import Source
from airflow_refresh_provider.refresh.checkpoint import Positions, Provenance
from airflow_refresh_provider.refresh.findings import Doubt
from airflow_refresh_provider.refresh.situation import Situation

RAN_ONCE = "(once)"
"""The key of a ``ONCE`` flow's only position, which is its query's fingerprint."""
_FILES_DIGEST = re.compile(r"#[0-9a-f]{6}$")
"""Ends the key of a source of files."""
_WILDCARD = re.compile(r"[*?[{]")


class _Stored(NamedTuple):
    """One position in the checkpoint, with the flow and the source's key that it is stored under."""

    flow: str
    key: str
    position: str

    @property
    def is_of_files(self) -> bool:
        return _FILES_DIGEST.search(self.key) is not None

    @property
    def source_name(self) -> str:
        return f"the rows of {_called(self.flow)}" if self.key == RAN_ONCE else _FILES_DIGEST.sub("", self.key)


class PositionFinder:
    """Matches a checkpoint's positions to today's definition in two steps.

    Making it moves positions between flows, as after a rename, a split or a merge. ``match`` then pairs one flow's
    positions with its sources. A position that nothing takes stays stored, since its source or its flow may return.
    """

    def __init__(self, situation: Situation, readers_of: Callable[[Flow], Mapping[Source, Reader]]) -> None:
        self._situation, self._pipeline, self._readers_of = situation, situation.pipeline, readers_of
        self._flows = {flow.name: flow for flow in self._pipeline.all_flows}
        self._choice = self._pipeline.options.moved_source
        stored = situation.continued.positions_by_flow if situation.continued else {}
        self._stored = [_Stored(name, *item) for name, own in stored.items() for item in own.items()]
        self._provenance = situation.continued.provenance if situation.continued else Provenance()
        self.positions = {name: dict(own) for name, own in stored.items() if own}
        """By flow. A flow that has none is new."""
        self.warnings: list[str] = []
        self.doubts: list[Doubt] = []
        for flow in self._flows.values():
            for source in [None] if flow.once else flow.query.streams:
                self._hand_over(flow, source)
        for flow in self._flows.values():
            if flow.once and not flow.where and flow.name not in self.positions:  # REPLACE WHERE doubles no row.
                self._doubt_backfill(flow)

    def _is_of(self, flow: Flow, source: Source | None, stored: _Stored) -> bool:
        """Whether a position stands for one of a flow's streams, or with None, for its ``ONCE`` query."""
        if source is None or stored.key == RAN_ONCE:
            return source is None and (stored.key, stored.position) == (RAN_ONCE, flow.query.fingerprint)
        is_named = stored.key in (source.key, source.portable_key)
        return is_named or self._readers_of(flow)[source].recognizes(stored.position)

    def _is_in_use(self, stored: _Stored) -> bool:
        """Whether the flow that a position is stored under is still defined, and still reads that source."""
        if self._pipeline.follows_all_changes and not stored.flow:  # Such a flow's positions are stored under no name.
            return True
        holder = self._flows.get(stored.flow)
        return holder is not None and (
            holder.once or any(self._is_of(holder, it, stored) for it in holder.query.streams)
        )

    def _hand_over(self, flow: Flow, source: Source | None) -> None:
        """Give a stream that is new to its flow the positions that other flows have for it.

        They move if their flow no longer uses them. Otherwise they are copied, and only on the user's word.
        """
        own = [it for it in self._stored if it.flow == flow.name]
        if self._choice == "new" or (own and (source is None or any(it.key == source.portable_key for it in own))):
            return
        found = [it for it in self._stored if it.flow != flow.name and self._is_of(flow, source, it)]
        is_of_files = source is not None and source.files is not None
        if not found or (not is_of_files and any(self._is_of(flow, source, it) for it in own)):
            return
        name, left = source.name if source else "its query", [it for it in found if not self._is_in_use(it)]
        doubt = Doubt(
            f"{name} is new to {_called(flow.name)}, and {_called(found[0].flow)} has read rows of it and stays.",
            "If the one was split off the other, add {} to go on from where that is.",
            "To read those rows again, add {}.",
        )
        if not left and self._answer(doubt) != "same":
            return
        for stored in (left or found)[: None if is_of_files else 1]:  # Several lists of files add up.
            if left:
                self._take_away(stored)
            self._give(flow, stored.key, stored)
            self.warnings.append(f"For {name}, {_called(flow.name)} goes on from where {_called(stored.flow)} was.")

    def _give(self, flow: Flow, key: str, stored: _Stored) -> None:
        """Store a position under a flow. A second list of files for one key gets a key of its own, so that both count."""
        own = self.positions.setdefault(flow.name, {})
        is_taken = stored.is_of_files and own.get(key, stored.position) != stored.position
        own[f"{stored.flow}:{key}" if is_taken else key] = stored.position

    def _take_away(self, stored: _Stored) -> None:
        own = self.positions.get(stored.flow, {})
        own.pop(stored.key, None)
        if not own:
            self.positions.pop(stored.flow, None)

    def _left_behind(self, flow: Flow) -> Iterator[_Stored]:
        """Yield the other flows' positions that no flow reads from any more."""
        others = (it for it in self._stored if it.flow != flow.name and it.key in self.positions.get(it.flow, ()))
        return (it for it in others if not self._is_in_use(it))

    def _answer(self, doubt: Doubt) -> MovedSource | None:
        """Return the user's answer, and note the doubt if there is none.

        A table of changes has no doubts, since it passes over an event that comes again.
        """
        if self._choice is None and not self._pipeline.cdc:
            self.doubts.append(doubt)
        return self._choice

    def _doubt_backfill(self, flow: Flow) -> None:
        """Ask before a new flow runs ``ONCE``, if another has gone or has brought rows of one of its sources."""
        left = list(self._left_behind(flow))
        read = [(it.flow, it.key) for it in self._stored if it.key != RAN_ONCE]
        have_run = (it for it in self._flows.values() if it.once and it.name in self.positions)
        read += [(it.name, source.portable_key) for it in have_run for source in it.query.read_whole]
        others = [name for name, key in read if any(_may_overlap(source, key) for source in flow.query.read_whole)]
        if not left and not others:
            return
        other = left[-1].flow if left else others[0]
        doubt = Doubt(
            f"The flow {flow.name} is new and runs ONCE, and {_called(other)} has brought rows that it may bring again.",
            "If the table has its rows already, add {}.",
            "To run it, add {}.",
        )
        if self._answer(doubt) == "same":
            if left and left[-1].key == RAN_ONCE:
                self._take_away(left[-1])
            self.positions[flow.name] = {RAN_ONCE: flow.query.fingerprint}

    def match(self, flow: Flow) -> tuple[dict[Source, Since], Positions]:
        """Return each of a flow's streams with its positions, and the positions of sources that it no longer reads."""
        readers = self._readers_of(flow)
        stored = [_Stored(flow.name, *item) for item in self.positions.get(flow.name, {}).items()]
        departed = [it for it in reversed(stored) if it.key not in {source.portable_key for source in readers}]
        known = {source: _recognized(source, reader, stored, departed) for source, reader in readers.items()}
        claimed = {it for recognized in known.values() for it in recognized}

        # Each source gets the positions that its reader recognizes, under its own key or an earlier spelling.
        since = {}
        for source in readers:
            named = [it for it in stored if it.key == source.portable_key]
            own = [it for it in (*named, *departed) if it in known[source]]
            shared = [] if own[:1] == named != [] else [it for it in known[source] if it not in own]
            if source.files and not named and self._choice != "new":  # Its files may have moved along with a rename.
                shared += [it for it in self._left_behind(flow) if it.is_of_files]
            if self._choice == "new" and not source.files:
                shared = []
            if not own and not shared and not claimed.intersection(named):
                own = named  # Only the name matches. If another table has taken it, the reader will say so.
            since[source] = Since(tuple(it.position for it in own), tuple(it.position for it in shared))

        # A source that got none is new. Its rows may still have come before: as a lookup, or from a source that has left.
        unclaimed = [it for it in reversed(departed) if it not in claimed]
        arrived = [source for source, it in since.items() if not (it.own if source.files else it.first)]
        for source in arrived:
            if key := self._read_whole_as(source, readers[source]):
                since[source] = self._after_whole_read(flow, source, key) or since[source]
                continue
            gone = [it for it in (*self._left_behind(flow), *unclaimed) if not (source.files and it.is_of_files)]
            if gone and self._is_a_copy(source, gone[-1], arrived):
                unclaimed = [it for it in unclaimed if it != gone[-1]]
                self._take_away(gone[-1])
                self._give(flow, source.portable_key, gone[-1])
                since[source] = Since((gone[-1].position,), is_copy=True)
        return since, {it.key: it.position for it in unclaimed}

    def _read_whole_as(self, source: Source, reader: Reader) -> str | None:
        """Return the key under which the table has read a source whole: as a lookup, or by a flow that ran ``ONCE``."""
        for key, position in self._provenance.first_read.items():
            if _may_overlap(source, key) or (position and not source.files and reader.recognizes(position)):
                return key
        return None

    def _after_whole_read(self, flow: Flow, source: Source, key: str) -> Since | None:
        """Return where a stream of a source that was read whole starts. None if at the source's start.

        It goes on from a backfill if the source can tell its new rows since. A lookup was read at no one position.
        """
        reader = self._readers_of(flow)[source]
        position = None if source.files else self._provenance.backfilled.get(key)
        if position and reader.compare(Since((position,))).kind not in ("none", "appended"):
            position = None
        doubt = Doubt(
            f"{self._pipeline.name} has read {_FILES_DIGEST.sub('', key)} whole, as a lookup or in a flow that runs "
            f"ONCE, and now streams {source.name}, which may bring the same rows again.",
            "To go on from where that flow read it, add {}."
            if position
            else "To pass over all that it holds at the next refresh, even rows that weren't read, add {}.",
            "To read it from its start, add {}.",
        )
        if self._answer(doubt) != "same":
            return None
        position = position or ("" if source.files else reader.compare(Since()).position) or ""
        self.positions.setdefault(flow.name, {})[source.portable_key] = position
        return Since((position,), is_copy=source.files is not None)

    def _is_a_copy(self, source: Source, old: _Stored, arrived: list[Source]) -> bool:
        """Whether the user says that a source which is new to the table holds the rows of one that has left it."""
        cause = f"{self._pipeline.name} read {old.source_name} and now reads {source.name}"
        if self._situation.capabilities.recognizes_sources:
            doubt = Doubt(
                f"{cause}, which is another source and may hold the same rows. "
                "If it is a pipeline's target under a new name, use `airflow refresh rename` first.",
                "If it is a copy, add {} to pass over the rows that were read. Unless it is a Delta table, that is all "
                "that it holds at the next refresh.",
                "To read it from its start, add {}.",
            )
        else:
            doubt = Doubt(
                f"{cause}, and its system can't tell if they are one table.",
                "If they are, add {} to go on from where it was.",
                "To read it from its start, add {}.",
            )
        if self._choice == "same" and len(arrived) > 1:
            self.doubts.append(
                doubt._replace(if_same="Change one source at a time, since {} doesn't say which is which.")
            )
            return False
        return self._answer(doubt) == "same"


def _recognized(source: Source, reader: Reader, stored: list[_Stored], departed: list[_Stored]) -> list[_Stored]:
    """Return a flow's positions that may be a source's. Any list of files may have some of its files, if they have moved."""
    if source.files:
        return [it for it in stored if it.is_of_files]
    named = [it for it in stored if it.key == source.portable_key and reader.recognizes(it.position)]
    return named + [it for it in (departed if named else stored) if reader.recognizes(it.position)]


def _may_overlap(source: Source, key: str) -> bool:
    """Whether a key names a table, or files that may be among a source's: ``in/2026/*.csv`` and ``in``, but not ``in2``."""
    if not source.files or not _FILES_DIGEST.search(key):
        return key == source.portable_key
    paths = (_FILES_DIGEST.sub("", it).rstrip("/") + "/" for it in (source.portable_key, key))
    shorter, longer = sorted((_WILDCARD.split(path)[0] for path in paths), key=len)
    return longer.startswith(shorter)


def _called(name: str) -> str:
    return f"the flow {name}" if name else "the query with no name"


def skip_entry(source: Source, mark: str) -> str:
    """Spell a reader's mark as the property ``refresh.skip`` does."""
    return mark if source.files else f"{source.name}@{mark}"


def marks_to_skip(situation: Situation, source: Source) -> list[str]:
    """Return the entries of ``refresh.skip`` that are for a source, as its reader spells them.

    A table's mark counts only once, since a table that is created again would use it for other commits.
    """
    entries, used = situation.pipeline.options.skip, situation.checkpoint.skipped if situation.checkpoint else ()
    if source.files:
        return list(entries)
    named = (entry.rpartition("@") for entry in entries)
    marks = [mark for name, _, mark in named if f".{source.name}".lower().endswith(f".{name}".lower())]
    return [mark for mark in marks if skip_entry(source, mark) not in used]
