"""Which of a query's references are streams."""

from __future__ import annotations

from collections.abc import Callable

from msgspec.structs import replace

from airflow_refresh_provider.model.pipeline import Query, Reference


def map_references(query: Query, change: Callable[[Reference], Reference]) -> Query:
    return replace(query, pieces=tuple(piece if isinstance(piece, str) else change(piece) for piece in query.pieces))


def mark_streams(query: Query) -> Query:
    """With no ``STREAM`` keyword, the first table in FROM is the stream."""
    if any(reference.stream for reference in query.references):
        return query
    return map_references(query, lambda reference: replace(reference, stream=reference.first))


def follow_every_file_change(reference: Reference) -> Reference:
    """Files that aren't streamed are read as they stand, so an overwrite or a removal changes the result."""
    source = reference.source
    if source.files is None or reference.stream:
        return reference
    return replace(reference, source=replace(source, files=replace(source.files, overwrites=True, removals=True)))


def without_streams(query: Query) -> Query:
    """Return the query with no reference marked as a stream, for a flow that runs once over all rows."""
    return map_references(query, lambda reference: replace(reference, stream=False, skip_change_commits=False))
