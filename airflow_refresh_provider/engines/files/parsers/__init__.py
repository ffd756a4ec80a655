"""From CSV, JSON and Parquet files to typed rows that DuckDB can query."""
