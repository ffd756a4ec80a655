"""BigQuery, through the client of ``BigQueryHook``. What its API tells for free is never asked with a query."""

from __future__ import annotations

from collections.abc import Generator
from typing import Any

from airflow_refresh_provider.engines.protocols import Name
from airflow_refresh_provider.engines.warehouses.adapters.base import (
    MOST_COMPARED,
    Adapter,
    Contents,
    Result,
    Row,
    Traits,
)
from airflow_refresh_provider.errors import InvalidValue, SourceError
from airflow_refresh_provider.sql.fields import Field

_PATIENCE = 20
"""For one call of the API, with its retries after a rate limit."""
_TYPES = {"FLOAT": "FLOAT64", "INTEGER": "INT64", "BOOLEAN": "BOOL"}


def _tagged(fields: Any) -> str | None:
    names = (field.name if field.policy_tags and field.policy_tags.names else _tagged(field.fields) for field in fields)
    return next(filter(None, names), None)


class BigQuery(Adapter):
    traits = Traits("swap", has_notes=True)
    _job: Any = None

    def _connect(self) -> Any:
        with self._connecting():
            return self.given.open_api() if self.given.open_api else None

    @property
    def _limits(self) -> dict[str, Any]:
        from google.cloud.bigquery import DEFAULT_RETRY

        return {"retry": DEFAULT_RETRY.with_timeout(_PATIENCE), "timeout": _PATIENCE}

    def qualify(self, table: Name) -> Name:
        if len(table) == 1 and not self.given.schema:
            raise SourceError(f"{table[0]} names no dataset. Write dataset.table, or set the connection's schema.")
        return (self.connection.project, self.given.schema or "")[: max(3 - len(table), 0)] + table

    def run(self, sql: str) -> Result:
        with self.translating():
            rows = self._start(sql).result()
            return Result([field.name for field in rows.schema], [row.values() for row in rows])

    def describe(self, sql: str) -> list[Field]:
        with self.translating():
            return [Field(field.name, self._type_of(field)) for field in self._start(sql, dry_run=True).schema]

    def stream(self, sql: str) -> Generator[Row]:
        with self.translating():
            yield from (row.values() for row in self._start(sql).result())

    def _start(self, sql: str, *, dry_run: bool = False) -> Any:
        client = self.connection
        from google.cloud.bigquery import QueryJobConfig

        config = QueryJobConfig(use_legacy_sql=False, dry_run=dry_run)
        if self.given.schema:
            config.default_dataset = f"{client.project}.{self.given.schema}"
        if self.timeout:
            config.job_timeout_ms = round(self.timeout * 1000)
        job = client.query(sql, job_config=config)
        self._job = None if dry_run else job
        return job

    def _type_of(self, field: Any) -> str:
        type_: str = _TYPES.get(field.field_type, field.field_type)
        if field.fields:
            type_ = f"STRUCT<{', '.join(f'{self.name(it.name)} {self._type_of(it)}' for it in field.fields)}>"
        if field.range_element_type:
            type_ = f"RANGE<{field.range_element_type.element_type}>"
        return f"ARRAY<{type_}>" if field.mode == "REPEATED" else type_

    def cancel(self) -> None:
        if self._job:
            self._job.cancel(**self._limits)

    def get_table(self, table: Name) -> Any:
        """None if there is none."""
        client = self.connection
        from google.api_core.exceptions import NotFound

        with self.translating():
            try:
                return client.get_table(".".join(self.qualify(table)), **self._limits)
            except NotFound:
                return None

    def note(self, table: Name) -> str | None:
        found = self.get_table(table)
        return None if found is None else found.description or ""

    def set_note(self, table: Name, note: str) -> None:
        self.fetch(f"ALTER TABLE {self.name(*table)} SET {self._options(note)}")

    def contents(self, rows: Name | str) -> Contents:
        if isinstance(rows, str) or (table := self.get_table(rows)) is None or table.table_type != "TABLE":
            return super().contents(rows)
        with self.translating():
            listed = self.connection.list_rows(table, **self._limits) if table.num_rows <= MOST_COMPARED else []
            return Contents(table.num_rows, [field.name for field in table.schema], [row.values() for row in listed])

    def tables_in(self, schema: Name) -> list[str]:
        dataset = ".".join(self.qualify((*schema, "table"))[:2])
        with self.translating():
            return [table.table_id for table in self.connection.list_tables(dataset, page_size=1000, **self._limits)]

    def create(self, table: Name, sql: str, note: str = "") -> None:
        self.fetch(f"CREATE TABLE {self.name(*table)} {self._options(note)} AS {sql}")

    def replace(self, table: Name, sql: str, note: str) -> None:
        old = self.get_table(table)
        if old and (tagged := _tagged(old.schema)):
            raise InvalidValue(
                f"Replacing {self.name(*table)} would take the policy tag off {tagged}, and show it to the whole dataset's "
                "readers. Protect the column with a view over the target instead."
            )
        layout = self._layout(old) if old else ""
        self.fetch(f"CREATE OR REPLACE TABLE {self.name(*table)} {layout}{self._options(note)} AS {sql}")

    def _layout(self, table: Any) -> str:
        """BigQuery replaces a table only by one with the same partitioning and clustering."""
        clauses = ""
        if (by_time := table.time_partitioning) and by_time.field:
            kind = next(field.field_type for field in table.schema if field.name == by_time.field)
            column, is_plain = self.name(by_time.field), (kind, by_time.type_) == ("DATE", "DAY")
            clauses = f"PARTITION BY {column if is_plain else f'{kind}_TRUNC({column}, {by_time.type_})'} "
        if by_range := table.range_partitioning:
            bounds = f"GENERATE_ARRAY({by_range.range_.start}, {by_range.range_.end}, {by_range.range_.interval})"
            clauses = f"PARTITION BY RANGE_BUCKET({self.name(by_range.field)}, {bounds}) "
        if table.clustering_fields:
            clauses += f"CLUSTER BY {', '.join(map(self.name, table.clustering_fields))} "
        return clauses

    def rename(self, table: Name, new: Name) -> None:
        super().rename(table, new[-1:])

    def _options(self, note: str) -> str:
        return f"OPTIONS (description = {self.literal(note)})"
