"""``CREATE FOREIGN CATALOG``, which puts the tables under one name behind an Airflow connection."""

from __future__ import annotations

from collections.abc import Iterable

from msgspec.structs import replace

from airflow_refresh_provider.definitions.parsed import ForeignCatalog, Problem
from airflow_refresh_provider.errors import InvalidValue
from airflow_refresh_provider.model.naming import table
from airflow_refresh_provider.model.pipeline import Reference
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
        if found.catalog is None:
            raise InvalidValue(
                f"It reads the foreign catalog {found.name}, which has an error. Mend it at {found.place}."
            )
        parts = (*reference.source.parts, *reference.spelling)[-1:]
        schema = reference.spelling[-2] if len(reference.spelling) > 1 else reference.source.parts[1]
        source = replace(table([found.name, schema, *parts]), parts=(schema, *parts), catalog=found.catalog)
        return replace(reference, source=source)
