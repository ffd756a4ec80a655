"""The rows of some files as a view, with the columns that their folders give, their metadata and their rescued data."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import NamedTuple
from urllib.parse import unquote

import pyarrow as pa

from airflow_refresh_provider.engines.duckdb.duck import METADATA, URL, Duck, InPlace, literal, name
from airflow_refresh_provider.engines.files.ledger import Types
from airflow_refresh_provider.engines.files.listing import FileSet
from airflow_refresh_provider.engines.files.parsers.batches import BadFile
from airflow_refresh_provider.engines.files.parsers.columns import physical
from airflow_refresh_provider.engines.files.parsers.declared import DeclaredTypes
from airflow_refresh_provider.engines.files.parsers.parquet_footers import plain_footers
from airflow_refresh_provider.engines.files.parsers.parquet_rows import ParquetRows, is_unfit
from airflow_refresh_provider.engines.files.parsers.text_rows import RESCUED, TextRows
from airflow_refresh_provider.engines.folders import FileInfo
from airflow_refresh_provider.sql.spark import types
from airflow_refresh_provider.sql.spark.types import Type

_METADATA_VALUE = """struct_pack(file_path := data.url, file_name := parse_filename(data.url), file_size := data.size,
    file_modification_time := to_timestamp(data.changed))"""
_MOST_WARNINGS = 10


class FileRows(NamedTuple):
    view: str
    types: Types
    """The types of the files' own columns, for a stream to remember. Empty if no column is known yet."""
    rescued: int
    warnings: list[str]
    from_folders: frozenset[str] = frozenset()
    """Those of ``types`` that only the names of folders give."""


class _Columns(NamedTuple):
    listed: str
    """What to select from a reader's rows, as ``data``."""
    types: Types
    hidden: set[str]


class Loader:
    def __init__(
        self,
        duck: Duck,
        files: FileSet,
        entries: list[FileInfo],
        remembered: Types,
        in_list: DeclaredTypes | None = None,
    ) -> None:
        self._duck, self._files, self._entries, self._options = duck, files, entries, files.options
        declared = types.declared_in(files.options.schema) | types.declared_in(files.options.hints)
        by_path = {tuple(part.lower() for part in path): type_ for path, type_ in declared.items()}
        self._named = {path[0]: type_ for path, type_ in declared.items() if len(path) == 1}
        self._about, self._partitions = _about_files(files, entries)
        settled = {column: _recalled(type_) for column, type_ in remembered.items()}
        given = duck, files, entries, settled, by_path, list(self._named)
        self._rows = (
            ParquetRows(*given) if files.options.format == "parquet" else TextRows(*given, in_list or DeclaredTypes())
        )

    def load(self) -> FileRows:
        duck, rows = self._duck, self._rows
        source, warnings = rows.load(self._about), list(rows.warnings.values())[:_MOST_WARNINGS]
        if rows.dropped:
            warnings.append(f"DROPMALFORMED left out {rows.dropped:,} rows of {self._files.name}.")
        columns = self._columns()
        view = duck.view(
            f"SELECT {columns.listed} FROM {source or f'(FROM {self._row_for_each_file()} LIMIT 0)'} AS data"
        )
        duck.hidden_columns[view] = columns.hidden
        if isinstance(rows, TextRows):
            duck.spooled.add(view)
        return FileRows(view, columns.types, rows.rescued, warnings, self.folder_columns)

    @property
    def folder_columns(self) -> frozenset[str]:
        """The columns that folders give, and that no file is known to have itself."""
        return frozenset(it for it in self._partitions if _spelled(it, self._rows.types) not in self._rows.types)

    def by_file(self) -> str:
        """Return a query with a row for each file and its URL, without reading any. The files' own columns are NULL."""
        return f"SELECT {self._columns().listed}, data.url AS {URL} FROM {self._row_for_each_file()} AS data"

    def leave_in_place(self) -> FileRows | None:
        """Describe Parquet files from their footers, for Spark to read. None if any value must be checked."""
        duck, rows, entries = self._duck, self._rows, self._entries
        if not (entries and isinstance(rows, ParquetRows) and (footers := plain_footers(duck, self._files, entries))):
            return None
        rows.learn(footers.fields)
        columns, by_file = self._columns(), self.by_file()
        shown = {field.name.lower(): field for field in duck.fields(by_file)}
        minds_others = self._options.rescued_column or self._options.evolution == "failOnNewColumns"
        for field in footers.fields:
            is_left_out = field.name.lower() not in shown and not minds_others
            if not is_left_out and (field.name not in rows.types or field != shown.get(field.name.lower())):
                return None
        view = duck.lazy_view(f"SELECT * EXCLUDE ({URL}) FROM ({by_file}) LIMIT 0", lambda: f"FROM {self.load().view}")
        duck.hidden_columns[view] = columns.hidden
        duck.left_in_place[view] = InPlace(duck.view(by_file), footers.rows, sum(entry.size for entry in entries))
        return FileRows(view, columns.types, 0, [], self.folder_columns)

    def _row_for_each_file(self) -> str:
        """Return a subquery with a reader's columns and one row for each file, in which the files' own are NULL."""
        nulls = "".join(f", CAST(NULL AS {physical(it).sql}) AS c{n}" for n, it in enumerate(self._rows.types.values()))
        return f"(SELECT *, CAST(NULL AS VARCHAR) AS {RESCUED}{nulls} FROM {self._duck.register(self._about)})"

    def _columns(self) -> _Columns:
        options = self._options
        known = {column: _to_remember(type_) for column, type_ in self._rows.types.items()}
        shown = {column: physical(type_).sql for column, type_ in self._rows.types.items()}
        values = {column: f"data.c{index}" for index, column in enumerate(shown)}
        for column, value in self._partitions.items():
            if (column := _spelled(column, shown)) in shown:
                self._check_folders(column, value, shown[column])
                values[column] = f"coalesce({values[column]}, CAST({value} AS {shown[column]}))"
            elif not options.schema:
                values[column], known[column], shown[column] = value, "VARCHAR", "VARCHAR"
        for column, type_ in self._named.items():  # A hint may name a column that no file has yet, or a folder's.
            shown[column := _spelled(column, shown)] = physical(type_).sql
            values.setdefault(column, "NULL")
        outputs = {column: f"CAST({values[column]} AS {type_})" for column, type_ in shown.items()}
        if options.rescued_column:
            own = outputs.pop(_spelled(options.rescued_column, outputs), None)
            outputs[options.rescued_column] = _rescued(own, options.rescued_column)
        hidden = {} if _spelled(METADATA, outputs) in outputs else {METADATA: _METADATA_VALUE}
        listed = ", ".join(f"{value} AS {name(column)}" for column, value in (outputs | hidden).items())
        return _Columns(listed, known, set(hidden))

    def _check_folders(self, column: str, value: str, type_: str) -> None:
        numbered = self._duck.register(self._about.append_column("number", [pa.arange(0, len(self._entries))]))
        unfit = is_unfit(value, types.STRING, types.from_duckdb(type_), is_declared=True)
        for index, found in self._duck.fetch(f"SELECT number, {value} FROM {numbered} AS data WHERE {unfit} LIMIT 1"):
            entry = self._entries[index]
            cause = f"is in a folder that gives '{found}' for the column '{column}', which is {type_}"
            raise BadFile(entry, f"{self._files.url(entry)} {cause}. Rename it, or change that type in schemaHints.")


def _rescued(own: str | None, column: str) -> str:
    """Return SQL for the rescued data. If the files have that column too, as exports do, their value is kept in it."""
    if own is None:
        return f"data.{RESCUED}"
    both = f"json_merge_patch(data.{RESCUED}, json_object({literal(column)}, {own}))"
    return f"CASE WHEN data.{RESCUED} IS NULL THEN CAST({own} AS VARCHAR) ELSE CAST({both} AS VARCHAR) END"


def _spelled(column: str, known: Mapping[str, object]) -> str:
    return column if column in known else next((it for it in known if it.lower() == column.lower()), column)


def _to_remember(type_: Type) -> str:
    """Return a type as a stream's ledger stores it: DuckDB's name, with NULL for a part that has had no value."""
    if type_ == types.VOID or (type_.kind == "struct" and not type_.parts):
        return "NULL"
    if type_.kind == "struct":
        return f"STRUCT({', '.join(f'{name(field)} {_to_remember(part)}' for field, part in type_.fields)})"
    return f"{_to_remember(type_.element)}[]" if type_.kind == "array" else physical(type_).sql


def _recalled(text: str) -> Type:
    """Return the type that a ledger names. It may say JSON for values of several kinds, which are read as text."""
    return types.from_duckdb(re.sub(r"\bJSON(?=$|[,)\[])", "VARCHAR", text))


def _about_files(files: FileSet, entries: list[FileInfo]) -> tuple[pa.Table, dict[str, str]]:
    """Return a table of the files' metadata, and SQL over it for each column that a folder such as ``day=5`` gives."""
    folders = [dict(re.findall(r"(?:^|/)([^/=]+)=([^/]*)(?=/)", entry.path)) for entry in entries]
    keys = list(dict.fromkeys(key for found in folders for key in found))
    about = {
        "url": pa.array(map(files.url, entries), pa.string()),
        "size": pa.array((entry.size for entry in entries), pa.int64()),
        "changed": pa.array((entry.changed for entry in entries), pa.float64()),
        **{f"p{n}": [unquote(found[key]) if key in found else None for found in folders] for n, key in enumerate(keys)},
    }
    return pa.table(about), {key: f"nullif(data.p{n}, '__HIVE_DEFAULT_PARTITION__')" for n, key in enumerate(keys)}
