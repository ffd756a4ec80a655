"""Reading in one engine what a reader finds in another."""

from __future__ import annotations

from collections.abc import Callable

from airflow_refresh_provider.engines.protocols import Change, Name, Obstacle, Reader, SignedRows, Since


class RelayedReader:
    """``view`` gives, for a name of the reader's, the name of the same rows here."""

    def __init__(self, reader: Reader, view: Callable[[Name], Name]) -> None:
        self._reader, self._view = reader, view

    def recognizes(self, position: str) -> bool:
        return self._reader.recognizes(position)

    def rows(self) -> Name:
        return self._view(self._reader.rows())

    def compare(self, since: Since) -> Change:
        change = self._reader.compare(since)
        if not isinstance(new_rows := change.new_rows, Obstacle):
            change = change._replace(new_rows=lambda: self._view(new_rows()))
        if isinstance(signed := change.signed_rows, SignedRows):
            here = signed._replace(read=lambda: {sign: self._view(rows) for sign, rows in signed.read().items()})
            change = change._replace(signed_rows=here)
        return change
