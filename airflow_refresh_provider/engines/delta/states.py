"""A target's two kinds of state. Each state is some Parquet files, which are held against their checksums before their first use."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Protocol

from airflow_refresh_provider.engines.delta.computing import WritesDelta
from airflow_refresh_provider.engines.delta.data_files import DataFile, ParquetFiles, check_row_count
from airflow_refresh_provider.engines.delta.side_files import CACHE, DURABLE, FilesByState, SideFiles, StateFile
from airflow_refresh_provider.engines.delta.target import DeltaTarget
from airflow_refresh_provider.engines.folders import Folder
from airflow_refresh_provider.errors import FULL_REFRESH, OutOfStep, StateLost
from airflow_refresh_provider.incremental.workbench import Types
from airflow_refresh_provider.sql.fields import Field

_SMALL_FILE = 2**18


class _HasSideFiles(Protocol):
    side_files: SideFiles


class _ParquetStates(ABC):
    kind: str

    def __init__(self, target: _HasSideFiles, compute: WritesDelta, files: FilesByState, folder: Folder) -> None:
        self._target, self._compute, self._files, self._folder = target, compute, files, folder
        self._checked: set[str] = set()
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
        kept = [file for file in self._files[name] if file.name not in replaced]
        check_row_count(self._write(name, " UNION ALL ".join(filter(None, parts)), keys, kept), expected)

    def _count(self, sql: str | None) -> int:
        return int(self._compute.bench.fetch(f"SELECT count(*) FROM ({sql}) AS _rows")[0][0]) if sql else 0

    def _parquet(self, name: str, types: Types) -> ParquetFiles:
        if name not in self._checked | self._created:
            if name not in self._files or not all(file.is_intact(self._folder) for file in self._files[name]):
                raise self._lost(name)
            self._checked.add(name)
        files = [DataFile(file.name, file.size) for file in self._files[name]]
        return ParquetFiles(self._folder, files, [Field(*it) for it in types.items()])

    @abstractmethod
    def _lost(self, name: str) -> Exception:
        """Return the error for a state that is gone or damaged."""

    def _write(self, name: str, sql: str, keys: Sequence[str], kept: list[StateFile]) -> int:
        """Make a state of the kept files and of new ones with a query's rows. Returns the number of those rows."""
        prefix = f"{self._target.side_files.id}{self.kind}{name}-"
        written = self._compute.write_state(sql, keys, self._folder, prefix)
        is_cache = self.kind == CACHE
        self._files[name] = kept + [StateFile.found(self._folder, it.path, is_cache=is_cache) for it in written]
        self._views.pop(name, None)
        return sum(file.rows or 0 for file in written)


class DeltaCache(_ParquetStates):
    kind = CACHE

    def _lost(self, name: str) -> Exception:
        return OutOfStep("a file of its state is gone or damaged" if name in self._files else "its state wasn't kept")

    def keep_only_created(self) -> None:
        for name in self.names() - self._created:
            del self._files[name]


class DeltaDurableStates(_ParquetStates):
    """The durable states of one flow."""

    kind = DURABLE
    _target: DeltaTarget

    def _lost(self, name: str) -> Exception:
        self._target.check_not_overtaken()
        return StateLost(
            f"The state '{name}' that {self._target.pipeline.name} keeps beside its rows is gone or damaged. Nothing "
            f"was changed. Restore {self._target.log.folder.location} from a backup. Or: {FULL_REFRESH.lower()}."
        )
