"""Databricks' SQL as DuckDB's, with the answers of Spark in ANSI mode and UTC.

Spark's meanings depend on types, so this is a small compiler: it resolves each name, gives each expression Spark's
type, and writes DuckDB's SQL for it. What it has no tested translation for is ``Unchecked``.
"""
