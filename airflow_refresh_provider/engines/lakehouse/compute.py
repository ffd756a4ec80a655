"""Running queries in DuckDB, which stages results and spills them to disk."""

from __future__ import annotations

from typing import Any

import sqlglot
from sqlglot import exp

from airflow_refresh_provider.engines.lakehouse.duck import DIALECT, Duck
from airflow_refresh_provider.engines.lakehouse.file_rows import METADATA
from airflow_refresh_provider.sql import spark
from airflow_refresh_provider.sql.fields import Field
from airflow_refresh_provider.sql.lexicon import SPARK_DIALECTS
from airflow_refresh_provider.sql.translation import translate


class DuckCompute:
    dialect = DIALECT

    def __init__(self, duck: Duck) -> None:
        self._duck = duck

    def translate(self, sql: str, dialect: str) -> str:
        file_views = self._duck.file_views

        def adjust(tree: exp.Expr) -> exp.Expr:
            spark.hide_from_stars(tree, METADATA, file_views)
            return spark.keep_spark_meaning(tree) if dialect in SPARK_DIALECTS else tree

        if dialect == DIALECT and file_views:
            return adjust(sqlglot.parse_one(sql, read=DIALECT)).sql(DIALECT)
        translated = translate(sql, dialect, DIALECT, adjust)
        for macro, body in spark.MACROS.items():
            if f"{macro}(" in translated.lower():
                self._duck.fetch(f"CREATE MACRO IF NOT EXISTS {macro}{body}")
        return translated

    def describe(self, sql: str) -> list[Field]:
        return self._duck.fields(sql)

    def fetch(self, sql: str) -> list[tuple[Any, ...]]:
        # Through Arrow, since DuckDB needs pytz to hand over a timestamp itself.
        return list(zip(*(column.to_pylist() for column in self._duck.arrow(sql).columns), strict=True))

    def stage(self, sql: str) -> str:
        return self._duck.table(sql)
