"""Finding each stream's position in a checkpoint. A position belongs to what a source is, not to its spelling."""

from __future__ import annotations

from airflow_refresh_provider.engines.protocols import Since
from airflow_refresh_provider.errors import SourceError
from airflow_refresh_provider.model.source import Source
from airflow_refresh_provider.refresh.checkpoint import Checkpoint
from airflow_refresh_provider.refresh.plan import Refresh


def match_positions(refresh: Refresh, checkpoint: Checkpoint) -> tuple[dict[Source, Since], dict[str, str]]:
    """Each stream's positions, and the positions of sources that the query no longer reads, by key."""
    stored, readers = checkpoint.positions, refresh.readers
    keys = {source: checkpoint.key_of(source) for source in readers}
    departed = [key for key in reversed(stored) if key not in keys.values()]
    known = {source: [key for key in stored if reader.recognizes(stored[key])] for source, reader in readers.items()}
    claimed = {key for recognized in known.values() for key in recognized}

    since = {}
    for source, key in keys.items():
        own = [other for other in (key, *departed) if other in known[source]]
        shared = [] if key in own else [other for other in known[source] if other not in own]
        if refresh.pipeline.options.moved_source == "new" and not source.files:
            shared = []
        if not own and not shared and key in stored and key not in claimed:
            own = [key]  # Its name is all there is to go by. If another table has taken that, the reader will say so.
        since[source] = Since(tuple(stored[other] for other in own), tuple(stored[other] for other in shared))

    unclaimed = {key: stored[key] for key in reversed(departed) if key not in claimed}
    arrived = [source for source in readers if since[source].first is None]
    if arrived and unclaimed and _continues_the_last(refresh, arrived, list(unclaimed)):
        since[arrived[0]] = Since((unclaimed.popitem()[1],))
    return since, unclaimed


def _continues_the_last(refresh: Refresh, arrived: list[Source], departed: list[str]) -> bool:
    """Whether a source that is new to the query is the one that last left it, under another name."""
    new, old = arrived[0].name, departed[-1].partition("#")[0]
    if refresh.capabilities.recognizes_sources:
        refresh.transaction.warnings.append(
            f"{new} is not {old}, which {refresh.pipeline.name} read before, so all of its rows are new. "
            "If it is a copy, they now come twice: run a full refresh."
        )
        return False
    choice = refresh.pipeline.options.moved_source
    if choice is None or (choice == "same" and len(arrived) > 1):
        raise SourceError(
            f"{refresh.pipeline.name} read {old} and now reads {new}, and its system can't tell if they are one table. "
            "Rename one source at a time, and set the property 'refresh.moved_source' to 'same' to go on from where "
            "it was, or to 'new' to read it from its start."
        )
    return choice == "same"
