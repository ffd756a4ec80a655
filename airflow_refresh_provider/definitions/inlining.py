"""Declared views, which are written out in the queries that read them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping

from msgspec.structs import replace

from airflow_refresh_provider.definitions.parsed import PlainView
from airflow_refresh_provider.definitions.streams import map_references, mark_streams
from airflow_refresh_provider.errors import InvalidValue
from airflow_refresh_provider.model.pipeline import Place, Query, Reference
from airflow_refresh_provider.model.source import Source
from airflow_refresh_provider.stored import digest

_MOST_PIECES = 20_000


class DeclaredViews:
    """A project's views. ``places`` has them all by ``identity``. Those with no error are added, upstream first."""

    def __init__(self, places: Mapping[str, Place], identity: Callable[[str], str]) -> None:
        self._view_places, self._identity = places, identity
        self._views: dict[str, tuple[PlainView, set[str]]] = {}

    def add(self, view: PlainView) -> None:
        files = {view.place.file}
        self._views[self._identity(view.target.name)] = replace(view, query=self.inlined(view.query, files)), files

    def tables_behind(self, sources: Iterable[Source]) -> Iterator[Source]:
        for source in sources:
            view = self._views.get(self._identity(source.name))
            yield from [reference.source for reference in view[0].query.references] if view else [source]

    def inlined(self, query: Query, files: set[str]) -> Query:
        """Return the query with its views written out, and add the views' files to ``files``."""
        pieces: list[str | Reference] = []
        fingerprint, drift = query.fingerprint, query.drift
        for piece in query.pieces:
            identity = "" if isinstance(piece, str) else self._identity(piece.source.name)
            if isinstance(piece, str) or identity not in self._view_places:
                pieces.append(piece)
                continue
            if identity not in self._views:
                place = self._view_places[identity]
                raise InvalidValue(f"It reads the view {piece.source.name}, which has an error. Mend it at {place}.")
            view, view_files = self._views[identity]
            files |= view_files
            pieces += _view_pieces(view, piece)
            fingerprint = digest(fingerprint, view.query.fingerprint, view.columns)
            drift += view.query.drift
            if len(pieces) > _MOST_PIECES:
                raise InvalidValue(f"Its views expand past the limit of {_MOST_PIECES // 2} tables. Materialize one.")
        return replace(query, pieces=tuple(pieces), fingerprint=fingerprint, drift=drift)


def _view_pieces(view: PlainView, outer: Reference) -> list[str | Reference]:
    def through_view(inner: Reference) -> Reference:
        skips = inner.skip_change_commits or outer.skip_change_commits
        return replace(inner, view=outer.source.name, first=inner.first and outer.first, skip_change_commits=skips)

    body = map_references(mark_streams(view.query) if outer.stream else view.query, through_view).pieces
    if view.columns:
        body = ("SELECT * FROM (", *body, f") AS _view ({', '.join(view.columns)})")
    return ["(", *body, f") AS {outer.alias}" if outer.alias else ")"]
