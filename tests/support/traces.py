"""Searching all that is stored for a marked value, with no knowledge of what is stored where."""

import io
import os
import re
from urllib.parse import unquote

import pyarrow.parquet as pq

from airflow_refresh_provider.engines.folders import open_folder

_TABLES = """
    SELECT oid::regclass::text FROM pg_class
    WHERE relkind IN ('r', 'm') AND relnamespace::regnamespace::text NOT IN ('pg_catalog', 'information_schema')"""


def _text_of(data):
    """The bytes as they are, and for Parquet also its values, which may be compressed or binary."""
    is_parquet = data[:4] == data[-4:] == b"PAR1"
    return data.decode("latin-1") + (str(pq.ParquetFile(io.BytesIO(data)).read().to_pylist()) if is_parquet else "")


def traces_in_files(environment, *marks):
    """Return the paths in a lakehouse, local or not, whose name or content has a mark. Empty folders count too."""
    folder = open_folder(environment.lakehouse, environment.stores)
    texts = {file.path: _text_of(folder.read(file.path)) for file in folder.walk(re.compile("^$"))}
    if folder.filesystem is None:
        texts |= {os.path.relpath(path, folder.location): "" for path, _, _ in os.walk(folder.location)}
    return sorted(path for path, text in texts.items() if any(str(it) in f"{unquote(path)} {text}" for it in marks))


def traces_in_tables(pg, *marks):
    """Return the tables of a database that have a mark, as a superuser sees them, with the planner's samples and comments."""
    with pg.server.connect(pg.name) as admin:
        tables = [table for (table,) in admin.execute(_TABLES)] + ["pg_description"]
        tables += ["(SELECT * FROM pg_stats WHERE schemaname <> 'pg_catalog')"]
        texts = {table: str(admin.execute(f"SELECT _row::text FROM {table} AS _row").fetchall()) for table in tables}
    return sorted(table for table, text in texts.items() if any(str(it) in text for it in marks))


def traces(system, *marks):
    """Search a ``Lake`` or a ``Warehouse``."""
    return traces_in_files(system.environment, *marks) if hasattr(system, "root") else traces_in_tables(system, *marks)
