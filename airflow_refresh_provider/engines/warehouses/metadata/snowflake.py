"""Snowflake's token for a table's last commit, which follows views. Nothing here needs a running warehouse."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from functools import cache

from airflow_refresh_provider.engines.protocols import Name
from airflow_refresh_provider.engines.warehouses.adapters.base import NoSuchTable, StatementRefused
from airflow_refresh_provider.engines.warehouses.adapters.snowflake import Snowflake
from airflow_refresh_provider.engines.warehouses.metadata.base import (
    Findings,
    Found,
    Metadata,
    NoVersion,
    in_batches,
    missing,
)
from airflow_refresh_provider.engines.warehouses.metadata.views import definitions_from
from airflow_refresh_provider.errors import QueryError, RefreshError, SourceError

_TABLES_IN_A_QUERY = 200


class SnowflakeMetadata(Metadata[Snowflake]):
    def look_up(self, tables: Collection[Name], *, exact: bool) -> Findings:
        views_in = cache(self._views_in)
        findings: Findings = {}
        for table, token in in_batches(sorted(tables), self._tokens, _TABLES_IN_A_QUERY).items():
            if isinstance(token, RefreshError):
                findings[table] = missing(table) if isinstance(token, NoSuchTable) else token
            elif token is None:
                findings[table] = NoVersion(table, self._adapter, "has no time of a last commit")
            else:
                queries = definitions_from(table, "snowflake", lambda name: views_in(name[:-1]).get(name[-1]))
                findings[table] = Found(str(token), queries=queries)
        return findings

    def _tokens(self, tables: Sequence[Name]) -> dict[Name, object]:
        adapter = self._adapter
        calls = (f"SYSTEM$LAST_CHANGE_COMMIT_TIME({adapter.literal(adapter.name(*table))})" for table in tables)
        try:
            [tokens] = adapter.fetch(f"SELECT {', '.join(calls)}")
        except StatementRefused:
            raise
        except QueryError as error:  # The session is at fault, and no table.
            raise SourceError(str(error)) from None
        return dict(zip(tables, tokens, strict=True))

    def _views_in(self, schema: Name) -> dict[str, str]:
        """Only a secure view's owner sees its text, but one that is replaced has a new time."""
        try:
            found = self._adapter.run(f"SHOW VIEWS IN SCHEMA {self._adapter.name(*schema)}").named()
        except NoSuchTable:  # A view may read from a schema that this role can't use.
            return {}
        return {row["name"]: row["text"] or f"SELECT '{row['created_on']}'" for row in found}
