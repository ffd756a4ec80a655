"""Running queries in DuckDB, which stages results and spills them to disk."""

from __future__ import annotations

from typing import Any

from sqlglot import exp
from sqlglot.errors import SqlglotError

from airflow_refresh_provider.engines.abilities import Size
from airflow_refresh_provider.engines.duckdb.duck import DIALECT, Duck
from airflow_refresh_provider.engines.protocols import KnownColumns, Name
from airflow_refresh_provider.sql.char_columns import CharColumns
from airflow_refresh_provider.sql.fields import Field
from airflow_refresh_provider.sql.parsing import parse_to_rewrite
from airflow_refresh_provider.sql.quoting import quote_name
from airflow_refresh_provider.sql.spark.translator import DUCKDB
from airflow_refresh_provider.sql.translation import Translator

_PICKING = (
    *(exp.Select, exp.From, exp.Table, exp.TableAlias, exp.Alias, exp.Column, exp.Identifier),
    *(exp.Literal, exp.Anonymous, exp.Cast, exp.DataType),
)


class DuckCompute:
    dialect = DIALECT

    def __init__(self, duck: Duck, chars: CharColumns | None = None, *, is_vouched: bool = False) -> None:
        self._duck, self.char_columns = duck, chars or CharColumns()
        self._translator = Translator(DIALECT, self._table_columns, is_vouched, DUCKDB, duck.hidden_columns)

    def translate(self, sql: str, dialect: str, known: KnownColumns | None = None) -> str:
        sql = self.char_columns.edited(sql, dialect, self.describe, known or {})
        return self._translator.translate(sql, dialect, known)

    def _table_columns(self, table: Name) -> list[Field]:
        return self.describe(f"FROM {quote_name(*table, dialect=DIALECT)}")

    def describe(self, sql: str) -> list[Field]:
        return self._duck.fields(sql)

    def fetch(self, sql: str) -> list[tuple[Any, ...]]:
        # Through Arrow, since DuckDB needs pytz to hand over a timestamp itself.
        return list(zip(*(column.to_pylist() for column in self._duck.arrow(sql).columns), strict=True))

    def stage(self, sql: str) -> str:
        return self._duck.view(sql) if self._only_picks_from_files(sql) else self._duck.table(sql)

    def size(self, rows: Name) -> Size | None:
        """Count a view's rows without a scan: they are a whole Delta table, or Parquet files with footers, or loaded already."""
        [view], duck = rows, self._duck
        if duck.is_pending(view) and view not in duck.row_counts:
            return None
        count = duck.row_counts[view]() if view in duck.row_counts else duck.fetch(f"SELECT count(*) FROM {view}")[0][0]
        return None if count is None else Size(count)

    def _only_picks_from_files(self, sql: str) -> bool:
        """Whether a query only picks columns of rows in the scratch folder, so that staging a copy would only cost time."""
        if not any(view in sql for view in self._duck.spooled):
            return False
        try:
            nodes = list(parse_to_rewrite(sql, DIALECT).walk())
        except SqlglotError:
            return False
        tables = [node.name for node in nodes if isinstance(node, exp.Table)]
        calls = {node.name.lower() for node in nodes if isinstance(node, exp.Anonymous)}
        is_plain = all(isinstance(node, _PICKING) for node in nodes) and calls <= {"struct_extract", "now"}
        return is_plain and len(tables) == 1 and tables[0] in self._duck.spooled
