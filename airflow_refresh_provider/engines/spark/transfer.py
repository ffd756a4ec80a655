"""Giving Spark the rows of the sources that the worker reads, and the worker those that it publishes.

Spark would read files by other rules, and has no way into a foreign system's snapshot.
"""

from __future__ import annotations

from contextlib import suppress
from urllib.parse import quote

from airflow_refresh_provider.engines.delta.data_files import DataFile, ParquetFiles
from airflow_refresh_provider.engines.delta.guards import in_duckdb_types
from airflow_refresh_provider.engines.duckdb.duck import URL, Duck, InPlace
from airflow_refresh_provider.engines.duckdb.duck import name as duck_name
from airflow_refresh_provider.engines.duckdb.reading import DuckReading
from airflow_refresh_provider.engines.duckdb.storable import stored_type
from airflow_refresh_provider.engines.protocols import Name
from airflow_refresh_provider.engines.spark.compute import SparkCompute, name
from airflow_refresh_provider.engines.spark.reading import in_spark_types
from airflow_refresh_provider.engines.spark.stars import names_metadata
from airflow_refresh_provider.errors import QueryError
from airflow_refresh_provider.model.pipeline import Pipeline
from airflow_refresh_provider.sql.fields import Field

_FILE_BYTES = 64 * 2**20
# Spark takes about as long to plan a group of files as the worker does to copy this much.
_GROUP_BYTES, _FEW_GROUPS = 4 * 2**20, 100
_GROUP = Field("_refresh_group", "BIGINT")


def _way_to_worker(type_: str) -> tuple[str, str]:
    """Return templates for a value as Spark writes it, and as DuckDB gets it back. They don't share intervals in Parquet."""
    if type_.startswith(("INTERVAL YEAR", "INTERVAL MONTH")):
        return "CAST(months_between(DATE '1970-01-01' + {}, DATE '1970-01-01') AS INT)", "to_months({})"
    if type_.startswith("INTERVAL"):
        return "unix_micros(timestamp_micros(0) + {})", "to_microseconds({})"
    return ("CAST({} AS STRING)", "CAST({} AS TIME)") if type_.startswith("TIME(") else ("{}", "{}")


class Transfer:
    def __init__(self, compute: SparkCompute, duck: Duck, pipeline: Pipeline, warnings: list[str]) -> None:
        self.compute, self.duck, self.warnings = compute, duck, warnings
        self.reads_metadata = names_metadata(pipeline)

    def view_of(self, rows: Name) -> Name:
        """Return the Spark view that holds a DuckDB view's rows."""
        compute, duck, [view] = self.compute, self.duck, rows
        hidden, files = duck.hidden_columns.get(view, set()), duck.left_in_place.get(view)
        fields = [
            it._replace(type=stored_type(it))
            for it in duck.fields(f"FROM {view}")
            if self.reads_metadata or it.name not in hidden
        ]

        def query() -> str:
            return (self._in_place(files, fields, hidden) if files else None) or self._copied(view, fields)

        def row_count() -> int | None:
            if duck.is_pending(view):
                return files.rows if files else None
            return int(duck.fetch(f"SELECT count(*) FROM {view}")[0][0])

        compute.row_counts[on_spark := compute.lazy_view(in_spark_types(fields), query)] = row_count
        if hidden and self.reads_metadata:
            compute.with_metadata[on_spark] = [it.name for it in fields if it.name not in hidden]
        return (on_spark,)

    def query_on_worker(self, sql: str) -> str:
        """Return a DuckDB query for the rows of one of Spark's, which go through the staging folder."""
        compute, fields = self.compute, self.compute.describe(sql)
        ways = [(it.name, _way_to_worker(it.type)) for it in fields]
        sent = ", ".join(f"{there.format(name(it))} AS {name(it)}" for it, (there, _) in ways)
        sql = f"SELECT {sent} FROM ({sql}) AS _sent"
        files = [DataFile(quote(path)) for path in compute.write(sql)]
        parquet = ParquetFiles(compute.folder, files, in_duckdb_types(compute.describe(sql), compute.dialect))
        received = ", ".join(f"{here.format(duck_name(it))} AS {duck_name(it)}" for it, (_, here) in ways)
        return f"SELECT {received} FROM {DuckReading(self.duck).rows_of(parquet)}"

    def _copied(self, view: str, fields: list[Field]) -> str:
        """Return Spark's query for a copy of a DuckDB view, which goes through the staging folder if there is one."""
        duck, folder = self.duck, self.compute.folder
        columns = ", ".join(f"CAST({duck_name(it.name)} AS {it.type}) AS {duck_name(it.name)}" for it in fields)
        if self.compute.staging is None:
            return self.compute.rows_sent(duck.arrow(f"SELECT {columns} FROM {view}"), in_spark_types(fields))
        subfolder, paths = self.compute.new_subfolder(), []
        for file in duck.to_parquet(f"SELECT {columns} FROM {view}", f"FILE_SIZE_BYTES {_FILE_BYTES}").iterdir():
            folder.write(f"{subfolder}/{file.name}", file.read_bytes())
            paths.append(f"{folder.location}/{subfolder}/{file.name}")
            file.unlink()
        return self.compute.rows_of(paths, in_spark_types(fields))

    def _in_place(self, files: InPlace, fields: list[Field], hidden: set[str]) -> str | None:
        """Return Spark's query for the files where they lie, in groups that get the same values from their folders.

        None where a copy is better.
        """
        duck = self.duck
        [counts] = duck.fetch(
            f"SELECT {', '.join(f'count({duck_name(it.name)})' for it in fields)} FROM {files.by_file}"
        )
        placed = [field for field, count in zip(fields, counts, strict=True) if count]
        columns = "".join(f", {duck_name(it.name)}" for it in placed)
        grouped = f"SELECT list({URL}) AS {URL}{columns} FROM {files.by_file} GROUP BY ALL"
        groups = duck.table(f"SELECT *, row_number() OVER () AS {_GROUP.name} FROM ({grouped})")
        found = duck.fetch(f"SELECT {URL}, {_GROUP.name} FROM {groups}")
        if len(found) > max(_FEW_GROUPS, files.size / _GROUP_BYTES):
            return None
        stored = [field for field in fields if field.name not in hidden]
        if (sql := self._opened(found, stored, files.rows)) is None:
            self.warnings.append(
                f"Spark can't open all of the files beside {found[0][0][0]}, so their rows went through the worker. "
                "To spare it that, keep them where both reach them under the same path."
            )
            return None

        def output(field: Field) -> str:
            given = (
                f"{side}.{name(field.name)}" for side, own in (("_files", stored), ("_places", placed)) if field in own
            )
            return f"coalesce({', '.join(given)}) AS {name(field.name)}"

        places = f" JOIN ({self._copied(groups, [*placed, _GROUP])}) AS _places USING ({_GROUP.name})" if placed else ""
        return f"SELECT {', '.join(map(output, fields))} FROM ({sql}) AS _files{places}"

    def _opened(self, groups: list[tuple[list[str], int]], fields: list[Field], rows: int) -> str | None:
        """Return a query for the files' rows with their groups' numbers, if Spark finds them all."""
        with suppress(QueryError):
            numbered = [(urls, {_GROUP.name: str(number)}) for urls, number in groups]
            sql = self.compute.rows_of_groups(numbered, [*in_spark_types(fields), _GROUP])
            # Spark passes over some names without a word, such as those that start with _.
            if self.compute.fetch(f"SELECT count(*) FROM ({sql}) AS _files") == [(rows,)]:
                return sql
        return None
