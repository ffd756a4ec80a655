"""DuckDB as a compute: it runs the lakehouse's queries on the worker."""
