"""States that Spark reads and writes. They lie where the worker's own do, so change events outlast a move."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from airflow_refresh_provider.engines.delta.log import SIDE_FOLDER
from airflow_refresh_provider.engines.delta.states import AttachedStates
from airflow_refresh_provider.engines.delta.target import DeltaTarget
from airflow_refresh_provider.engines.duckdb.duck import Duck, literal
from airflow_refresh_provider.engines.spark.compute import FILE_NAME, SparkCompute, nothing
from airflow_refresh_provider.engines.spark.tables import like, rows_in_file
from airflow_refresh_provider.engines.spark.workbench import WITH_FILE_NAME, holders, rows_without
from airflow_refresh_provider.errors import OutOfStep
from airflow_refresh_provider.incremental.workbench import Types
from airflow_refresh_provider.sql.fields import Field

_SMALL_FILE = 2**20


class SparkStates(AttachedStates):
    def __init__(self, compute: SparkCompute, duck: Duck, target: DeltaTarget) -> None:
        super().__init__(target)
        self._compute, self._duck, self._folder = compute, duck, target.log.folder
        self._views: dict[str, str] = {}

    def read(self, name: str, types: Types) -> str:
        if name not in self._views:
            paths, fields = list(self._files(name)), [Field(*it) for it in types.items()]
            self._views[name] = self._compute.lazy_view(fields, lambda: self._rows(paths, fields))
        return self._views[name]

    def create(self, name: str, sql: str, keys: Sequence[str]) -> int:
        self._drop(name)
        self._created.add(name)
        return self._write(name, sql)

    def patch(self, name: str, types: Types, keys: Sequence[str], inserted: str | None, deleted: str | None) -> None:
        compute, files, fields = self._compute, self._files(name), [Field(*it) for it in types.items()]
        # Small files are written again too, so that they don't pile up.
        rewritten = [path for path, (_, size) in files.items() if size < _SMALL_FILE]
        if deleted and len(rewritten) < len(files):
            read = partial(self._rows, list(files), [*fields, Field(FILE_NAME, "STRING")], WITH_FILE_NAME)
            rewritten = sorted({*rewritten, *holders(compute, list(files), fields, deleted, read)})
        kept = rows_without(fields, self._rows(rewritten, fields), deleted or nothing(fields))
        counts = (f"(SELECT count(*) FROM ({it or nothing(fields)}) AS _rows)" for it in (inserted, deleted))
        [(gained,)] = compute.fetch(f"SELECT {' - '.join(counts)}")
        expected = gained + sum(rows_in_file(self._folder, path) for path in rewritten)
        if self._write(name, " UNION ALL ".join(filter(None, [kept, inserted]))) != expected:
            raise OutOfStep("some of the rows to delete weren't stored as they are computed now")
        for path in rewritten:
            del self._target.attachments[files[path][0]]

    def _files(self, name: str) -> dict[str, tuple[str, int]]:
        """Each one's purpose and size, by its path in the target's folder."""
        files = {}
        for purpose in self._purposes(name):
            if (entry := self._folder.entry(f"{SIDE_FOLDER}/{self._target.attachments[purpose]}")) is None:
                raise OutOfStep("a file of its state is gone")
            files[entry.path] = purpose, entry.size
        return files

    def _rows(self, paths: Sequence[str], fields: Sequence[Field], given: dict[str, str] | None = None) -> str:
        return self._compute.rows_of([f"{self._folder.location}/{path}" for path in paths], fields, given)

    def _write(self, name: str, sql: str) -> int:
        files, rows = self._compute.staged[self._compute.stage(sql)], 0
        for file in files:
            rows += rows_in_file(self._folder, file)
            self._folder.move(file, self._target.name_attachment(self._new_purpose(name)))
        if not files:  # A state is known by its files.
            self._target.attach(self._new_purpose(name), self._empty_file(sql))
        self._views.pop(name, None)
        return rows

    def _empty_file(self, sql: str) -> bytes:
        file = self._duck.scratch / f"{self._duck.new_name()}.parquet"
        self._duck.fetch(f"COPY ({like(self._compute.describe(sql))}) TO {literal(str(file))} (FORMAT parquet)")
        return file.read_bytes()
