"""A view's states in the lakehouse: Parquet files beside the target, which its checkpoint names."""

from __future__ import annotations

import os
import re
import uuid
from collections.abc import Sequence

from airflow_refresh_provider.engines.delta.log import SIDE_FOLDER
from airflow_refresh_provider.engines.delta.snapshot import FILE, ROW, rows_elsewhere
from airflow_refresh_provider.engines.delta.target import DeltaTarget
from airflow_refresh_provider.engines.duckdb import patching
from airflow_refresh_provider.engines.duckdb.duck import Duck, literal, parquet_scan
from airflow_refresh_provider.errors import OutOfStep
from airflow_refresh_provider.incremental.workbench import Types, typed

PREFIX = "stage-"
_FILE_BYTES = 2 * 2**20
_GROUP_ROWS = 65_536
_CHANGED_BY_PARQUET = re.compile(r"\b(U?HUGEINT|INTERVAL|BIT|BIGNUM|VARINT|UNION|TIME WITH TIME ZONE)\b")


class AttachedStates:
    """Each state is some of the target's attachments."""

    def __init__(self, target: DeltaTarget) -> None:
        self._target = target
        self._created: set[str] = set()

    def names(self) -> set[str]:
        return {purpose.split("-")[1] for purpose in self._target.attachments if purpose.startswith(PREFIX)}

    def drop_others(self) -> None:
        """Those that this transaction hasn't created."""
        for name in self.names() - self._created:
            self._drop(name)

    def _drop(self, name: str) -> None:
        for purpose in self._purposes(name):
            del self._target.attachments[purpose]

    def _purposes(self, name: str) -> list[str]:
        return [purpose for purpose in self._target.attachments if purpose.startswith(f"{PREFIX}{name}-")]

    def _new_purpose(self, name: str) -> str:
        return f"{PREFIX}{name}-{uuid.uuid4().hex[:12]}.parquet"


class DeltaStates(AttachedStates):
    def __init__(self, duck: Duck, target: DeltaTarget) -> None:
        super().__init__(target)
        self._duck = duck
        self._paths: dict[str, str] = {}
        self._views: dict[str, str] = {}

    def read(self, name: str, types: Types) -> str:
        if name not in self._views:
            self._views[name] = self._duck.view(_rows(list(self._files(name)), types))
        return self._views[name]

    def create(self, name: str, sql: str, keys: Sequence[str]) -> int:
        self._drop(name)
        self._created.add(name)
        return self._write(name, sql, keys)

    def patch(self, name: str, types: Types, keys: Sequence[str], inserted: str | None, deleted: str | None) -> None:
        duck, files = self._duck, self._files(name)
        # Small files are written again too, so that they don't pile up.
        rewritten = {path for path in files if os.path.getsize(path) < _FILE_BYTES / 8}
        if deleted:
            stored, size = f"({_rows(list(files), types, with_places=True)})", sum(map(os.path.getsize, files))
            places, paths = patching.locate(duck, stored, deleted, size)
            rewritten.update(paths)
            kept = rows_elsewhere(f"({_rows(sorted(rewritten), types, with_places=True)})", places)
        else:
            kept = _rows(sorted(rewritten), types) if rewritten else ""
        self._write(name, " UNION ALL ".join(filter(None, [kept, inserted])), keys)
        for path in rewritten:
            del self._target.attachments[files[path]]

    def _files(self, name: str) -> dict[str, str]:
        """Their purposes, by their paths on this machine."""
        snapshot = self._target.snapshot
        for purpose in self._purposes(name):
            if purpose not in self._paths and snapshot:
                try:
                    self._paths[purpose] = snapshot.fetched(
                        self._duck, f"{SIDE_FOLDER}/{self._target.attachments[purpose]}"
                    )
                except FileNotFoundError:
                    raise OutOfStep("a file of its state is gone") from None
        return {self._paths[purpose]: purpose for purpose in self._purposes(name)}

    def _write(self, name: str, sql: str, keys: Sequence[str]) -> int:
        """In the order of its keys, so that changes to neighbouring ones rewrite few files."""
        duck = self._duck
        columns = ", ".join(f"{_storable(*field)} AS {field.name}" for field in duck.fields(sql))
        order, scratch = f" ORDER BY {keys[0]}" if keys else "", duck.scratch / duck.new_name()
        options = f"FORMAT parquet, ROW_GROUP_SIZE {_GROUP_ROWS}, FILE_SIZE_BYTES {_FILE_BYTES}"
        [(rows,)] = duck.fetch(f"COPY (SELECT {columns} FROM ({sql}){order}) TO {literal(str(scratch))} ({options})")
        for file in scratch.iterdir():
            self._target.attach(purpose := self._new_purpose(name), file.read_bytes())
            self._paths[purpose] = str(file)
        self._views.pop(name, None)
        return int(rows)


def _storable(column: str, type_: str) -> str:
    if type_ == "HUGEINT":
        return f"CAST({column} AS DECIMAL(38, 0))"
    return f"CAST({column} AS VARCHAR)" if _CHANGED_BY_PARQUET.search(type_) else column


def _rows(paths: list[str], types: Types, *, with_places: bool = False) -> str:
    columns = [f"{typed(column, type_)} AS {column}" for column, type_ in types.items()]
    columns += [FILE, f"file_row_number AS {ROW}"] * with_places
    return f"SELECT {', '.join(columns)} FROM {parquet_scan(paths, f'filename = {literal(FILE)}')}"
