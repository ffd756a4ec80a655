"""Giving Spark the rows of what the worker has opened: files and foreign tables."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass

from airflow_refresh_provider.engines.delta.storable import stored_type
from airflow_refresh_provider.engines.duckdb.duck import URL, Duck, InPlace, literal
from airflow_refresh_provider.engines.duckdb.duck import name as duck_name
from airflow_refresh_provider.engines.protocols import Name
from airflow_refresh_provider.engines.spark.compute import SparkCompute, name
from airflow_refresh_provider.engines.spark.tables import as_spark_s
from airflow_refresh_provider.errors import QueryError
from airflow_refresh_provider.sql.fields import Field

_FILE_BYTES = 64 * 2**20
# Spark takes about as long to plan a group of files as the worker does to copy this much.
_GROUP_BYTES, _FEW_GROUPS = 4 * 2**20, 100
_GROUP = Field("_refresh_group", "BIGINT")


@dataclass
class Handover:
    compute: SparkCompute
    duck: Duck
    reads_metadata: bool
    warnings: list[str]

    def view_of(self, rows: Name) -> Name:
        """Spark's for one of DuckDB's."""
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

        compute.row_counts[handed := compute.lazy_view(as_spark_s(fields), query)] = row_count
        if hidden and self.reads_metadata:
            compute.with_metadata[handed] = [it.name for it in fields if it.name not in hidden]
        return (handed,)

    def _copied(self, view: str, fields: list[Field]) -> str:
        """By way of the target's folder."""
        duck, folder = self.duck, self.compute.folder
        local, subfolder, paths = duck.scratch / duck.new_name(), self.compute.new_subfolder(), []
        columns = ", ".join(f"CAST({duck_name(it.name)} AS {it.type}) AS {duck_name(it.name)}" for it in fields)
        duck.fetch(
            f"COPY (SELECT {columns} FROM {view}) TO {literal(str(local))} (FORMAT parquet, FILE_SIZE_BYTES {_FILE_BYTES})"
        )
        for file in local.iterdir():
            folder.write(f"{subfolder}/{file.name}", file.read_bytes())
            paths.append(f"{folder.location}/{subfolder}/{file.name}")
            file.unlink()
        return self.compute.rows_of(paths, as_spark_s(fields))

    def _in_place(self, files: InPlace, fields: list[Field], hidden: set[str]) -> str | None:
        """Files are read in groups that get the same values from their places. None where a copy is better."""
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
        """The files' rows with their groups' numbers, if Spark finds them all."""
        with suppress(QueryError):
            numbered = [(urls, {_GROUP.name: str(number)}) for urls, number in groups]
            sql = self.compute.rows_of_groups(numbered, [*as_spark_s(fields), _GROUP])
            # Spark passes over some names without a word, such as those that start with _.
            if self.compute.fetch(f"SELECT count(*) FROM ({sql}) AS _files") == [(rows,)]:
                return sql
        return None
