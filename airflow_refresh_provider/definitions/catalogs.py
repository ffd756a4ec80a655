"""``CREATE FOREIGN CATALOG``, which puts the tables under one name behind an Airflow connection."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from airflow_refresh_provider.definitions.parsed import ForeignCatalog, PlainView, Problem
from airflow_refresh_provider.errors import InvalidValue
from airflow_refresh_provider.model.naming import foreign_table
from airflow_refresh_provider.model.pipeline import Pipeline, Reference
from airflow_refresh_provider.model.source import Catalog, Source
from airflow_refresh_provider.sql.cursor import Cursor


def read_catalog(cursor: Cursor) -> Catalog:
    """Read a ``CREATE FOREIGN CATALOG`` statement, from after the catalog's name."""
    cursor.expect("USING CONNECTION")
    conn_id, database = cursor.string("") if cursor.peek().kind == "string" else cursor.identifier("a conn_id")[0], ""
    while not cursor.done:
        if cursor.expect("OPTIONS", "COMMENT") == "COMMENT":
            cursor.string("a comment")
            continue
        for option in cursor.group().items():
            with option.blaming_next():
                if (key := option.value("an option")).lower() not in ("database", "catalog"):
                    raise InvalidValue(f"The only option is database. Put '{key}' in the Airflow connection.")
            option.accept("=")
            database = option.string("a database's name")
    return Catalog(conn_id, database)


class ForeignCatalogs:
    """The foreign catalogs of a loader's files. Declaring one twice is fine, as long as both say the same."""

    def __init__(self, declared: Iterable[ForeignCatalog]) -> None:
        self.errors: list[Problem] = []
        self._by_name: dict[str, ForeignCatalog] = {}
        self._published: dict[tuple[Catalog | None, tuple[str, ...]], Pipeline] = {}
        for it in declared:
            first = self._by_name.setdefault(it.name, it)
            if first.catalog and it.catalog != first.catalog:
                self._by_name[it.name] = replace(it, catalog=None)
                if it.catalog:
                    message = f"The foreign catalog {it.name} is declared otherwise at {first.place}. Keep one."
                    self.errors.append(Problem(it.place, message))

    def of(self, source: Source) -> ForeignCatalog | None:
        return self._by_name.get(source.parts[0]) if len(source.parts) == 3 else None

    def resolved(self, reference: Reference) -> Reference:
        if (found := self.of(reference.source)) is None:
            return reference
        return replace(reference, source=foreign_table(reference.source, reference.spelling, _sound(found, "reads")))

    def published(
        self, item: Pipeline | PlainView, found: ForeignCatalog, spelling: Sequence[str], privacy: str | None
    ) -> Pipeline:
        """Return a definition whose name is in a foreign catalog with its table there, or raise if it can't have one."""
        if not isinstance(item, Pipeline) or item.kind != "materialized_view":
            kind = "a streaming table" if isinstance(item, Pipeline) else "a plain view"
            raise InvalidValue(
                f"{item.target.name} is {kind}, and only a materialized view can be published in the foreign catalog "
                f"{found.name}. Give it a name in another catalog, and publish a materialized view that reads it."
            )
        if privacy:
            raise InvalidValue(
                f"{item.target.name} is published as an ordinary table, which its schema's readers may see. "
                f"Remove {privacy}, or give it a name in another catalog than {found.name}."
            )
        target = foreign_table(item.target, spelling, _sound(found, "is published in"))
        if (first := self._published.setdefault((target.catalog, target.parts), item)) is not item:
            raise InvalidValue(f"{target.name} is the same table as {first.name} at {first.place}. Keep one.")
        return replace(item, target=target, files=(*item.files, found.place.file))


def _sound(declared: ForeignCatalog, verb: str) -> Catalog:
    if declared.catalog is None:
        raise InvalidValue(
            f"It {verb} the foreign catalog {declared.name}, which has an error. Mend it at {declared.place}."
        )
    return declared.catalog
