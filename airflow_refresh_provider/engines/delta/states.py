"""A target's two kinds of state. Each state is some Parquet files among its side files, which any compute can read."""

from __future__ import annotations

from collections.abc import Sequence

from airflow_refresh_provider.engines.delta.computing import WritesDelta
from airflow_refresh_provider.engines.delta.data_files import DataFile, ParquetFiles, check_row_count
from airflow_refresh_provider.engines.delta.side_files import CACHE, DURABLE, FilesByState, StateFile
from airflow_refresh_provider.engines.delta.target import DeltaTarget
from airflow_refresh_provider.errors import FULL_REFRESH, OutOfStep, StateLost
from airflow_refresh_provider.incremental.workbench import Types
from airflow_refresh_provider.sql.fields import Field

_SMALL_FILE = 2**18


class _ParquetStates:
    is_durable: bool

    def __init__(self, target: DeltaTarget, compute: WritesDelta, files: FilesByState) -> None:
        self._target, self._compute, self._files, self._folder = target, compute, files, target.log.folder
        self._views: dict[str, str] = {}
        self._created: set[str] = set()

    def names(self) -> set[str]:
        return set(self._files)

    def read(self, name: str, types: Types) -> str:
        if name not in self._views:
            try:
                self._views[name] = self._compute.rows_of(self._parquet(name, types))
            except FileNotFoundError:
                raise OutOfStep("a file of its state is gone") from None
        return self._views[name]

    def create(self, name: str, sql: str, keys: Sequence[str]) -> int:
        self._created.add(name)
        return self._write(name, sql, keys, kept=[])

    def patch(self, name: str, types: Types, keys: Sequence[str], inserted: str | None, deleted: str | None) -> None:
        self.read(name, types)  # Which tells of a file that is gone.
        compute, stored = self._compute, self._parquet(name, types)
        holders, others_in_them = compute.without(stored, deleted) if deleted else (stored.only(()), None)
        # Small files are written again too, so that they don't pile up.
        small = stored.only(it for it in stored.files if it.size < _SMALL_FILE and it not in holders.files)
        parts = [others_in_them, f"SELECT * FROM {compute.rows_of(small)}" if small.files else None, inserted]
        expected = holders.count_rows() + small.count_rows() + self._count(inserted) - self._count(deleted)
        replaced = {file.path for file in (*holders.files, *small.files)}
        kept = [file for file in self._files[name] if file.path not in replaced]
        check_row_count(self._write(name, " UNION ALL ".join(filter(None, parts)), keys, kept), expected)

    def _count(self, sql: str | None) -> int:
        return int(self._compute.bench.fetch(f"SELECT count(*) FROM ({sql}) AS _rows")[0][0]) if sql else 0

    def _parquet(self, name: str, types: Types) -> ParquetFiles:
        if name not in self._files:
            raise OutOfStep("its state wasn't kept")
        files = [DataFile(file.path, file.size) for file in self._files[name]]
        return ParquetFiles(self._folder, files, [Field(*it) for it in types.items()])

    def _write(self, name: str, sql: str, keys: Sequence[str], kept: list[StateFile]) -> int:
        """Make a state of the kept files and of new ones with a query's rows. Returns the number of those rows."""
        prefix = self._target.side_files.new_path(f"{DURABLE if self.is_durable else CACHE}{name}-")
        written = self._compute.write_state(sql, keys, self._folder, prefix)
        names = (file.path.rpartition("/")[2] for file in written)
        self._files[name] = kept + [StateFile.found(self._folder, it, self.is_durable) for it in names]
        self._views.pop(name, None)
        return sum(file.rows or 0 for file in written)


class DeltaCache(_ParquetStates):
    """A file that is gone or can't be read fails the statement that wanted it, and the refresh recomputes."""

    is_durable = False

    def keep_only_created(self) -> None:
        for name in self.names() - self._created:
            del self._files[name]


class DeltaDurableStates(_ParquetStates):
    """The durable states of one flow. Each is held against its checksums before it is first used."""

    is_durable = True

    def __init__(self, target: DeltaTarget, compute: WritesDelta, files: FilesByState) -> None:
        super().__init__(target, compute, files)
        self._checked: set[str] = set()

    def _parquet(self, name: str, types: Types) -> ParquetFiles:
        if name not in self._checked | self._created:
            if name not in self._files or not all(file.is_intact(self._folder) for file in self._files[name]):
                self._target.check_not_overtaken()
                raise StateLost(
                    f"The state '{name}' that {self._target.pipeline.name} keeps beside its rows is gone or damaged. Nothing "
                    f"was changed. Restore {self._folder.location} from a backup. Or: {FULL_REFRESH.lower()}."
                )
            self._checked.add(name)
        return super()._parquet(name, types)
