"""A copy of a published view's rows among its caches, where the compute can read them.

An expectation with an aggregate judges it. And after a recompute it leaves only the difference to send, which PostgreSQL
would take several times as long to find. Without such an expectation, a first load makes no copy and an incremental
refresh drops it, so only a view that is recomputed again and again pays for one.
"""

from __future__ import annotations

from airflow_refresh_provider.engines.delta.computing import WritesDelta
from airflow_refresh_provider.engines.delta.states import DeltaCache
from airflow_refresh_provider.engines.protocols import Append, Patch, Replace, Write
from airflow_refresh_provider.engines.publishing.target import PublishedTarget
from airflow_refresh_provider.errors import OutOfStep, QueryError
from airflow_refresh_provider.incremental.changes import by_place, difference
from airflow_refresh_provider.sql.fields import Field
from airflow_refresh_provider.sql.quoting import quote_name

_NAME = "result"


class ResultCopy:
    def __init__(self, target: PublishedTarget, compute: WritesDelta) -> None:
        """Take the copy's files out of the stages' caches, since a view that has none of those may simply append."""
        side, self._bench = target.side_files, compute.bench
        self.files = {_NAME: side.cache.pop(_NAME)} if _NAME in side.cache else {}
        self._states = DeltaCache(target, compute, self.files, side.private)

    def _named(self, fields: list[Field]) -> list[str]:
        places = zip(by_place(fields)[0], fields, strict=True)
        return [f"{place} AS {quote_name(field.name, dialect=self._bench.dialect)}" for place, field in places]

    def rows(self, fields: list[Field]) -> str:
        """Return a query for its rows, or raise ``OutOfStep`` if there is no copy."""
        return f"SELECT {', '.join(self._named(fields))} FROM {self._states.read(_NAME, by_place(fields)[0])}"

    def narrowed(self, write: Replace, fields: list[Field]) -> Write | None:
        """Return the write that has the same effect with the fewest rows. None if the rows are the same."""
        try:
            types, sides = by_place(fields, write.sql, self.rows(fields))
            changes = difference(self._bench, types, *sides)
        except (OutOfStep, QueryError):  # There is no copy, or too little memory. PostgreSQL can compare the rows too.
            return write
        if changes is None:
            return None
        if changes.inserted + changes.deleted > write.rows:
            return write
        new, gone = (changes.rows(self._named(fields), sign) for sign in (1, -1))
        return Patch(new, changes.inserted, gone, changes.deleted) if changes.deleted else Append(new, changes.inserted)

    def follow(self, write: Write | None, fields: list[Field]) -> None:
        """Give the copy the table's write, or with None, drop it."""
        if write is None:
            self.files.clear()
            return
        types, [new, *gone] = by_place(fields, write.sql, *([write.deleted_sql] if isinstance(write, Patch) else ()))
        if isinstance(write, Replace):
            self._states.create(_NAME, new, [])
        else:
            self._states.patch(_NAME, types, [], new, next(iter(gone), None))
