"""The rows of CSV, JSON lines and Parquet files, as a typed table in DuckDB."""

from __future__ import annotations

import gzip
import io
import json
import re
import shutil
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, TextIO, cast
from urllib.parse import unquote

import pyarrow as pa
from sqlglot import exp

from airflow_refresh_provider.definitions.text import detect_encoding
from airflow_refresh_provider.engines.files.ledger import Types
from airflow_refresh_provider.engines.files.listing import FileSet
from airflow_refresh_provider.engines.folders import FileInfo
from airflow_refresh_provider.engines.lakehouse.csv_text import CsvFile
from airflow_refresh_provider.engines.lakehouse.duck import BATCH_ROWS, Duck, literal, name, parquet_scan
from airflow_refresh_provider.errors import InvalidValue, QueryError, SourceError
from airflow_refresh_provider.sql.parsing import parse_sql

METADATA = "_metadata"
_FILE = "_refresh_file"
_WHOLE = r"[+-]?\d+(\.0*)?"
# Tried in order. A leading zero marks a code, and a long run of digits an id, which a number would damage.
_INFERRED = {
    "BIGINT": r"-?(0|[1-9]\d{0,17})",
    "DOUBLE": r"-?(0|[1-9]\d{0,14}|(0|[1-9]\d*)?\.\d+)([eE][+-]\d{1,3})?",
    "BOOLEAN": r"(?i)true|false",
    "DATE": r"\d{4}-\d\d-\d\d",
    "TIMESTAMP WITH TIME ZONE": r"\d{4}-\d\d-\d\d([ T]\d\d:\d\d(:\d\d(\.\d{1,6})?)?(Z|[+-]\d\d(:?\d\d)?)?)?",
}
_FIGURE = r"\W{0,2}\pN[\pN\pZ.,/:-]*\W?"


def _is_integer(type_: str) -> bool:
    return re.fullmatch(r"\w*INT(EGER)?", type_) is not None


def declared_types(schema: str | None) -> Types:
    """From ``'id BIGINT, name STRING'``."""
    if schema is None:
        return {}
    try:
        fields = parse_sql(f"STRUCT<{schema}>", "databricks", into=exp.DataType).expressions
        return {field.name: field.args["kind"].sql("duckdb") for field in fields}
    except (InvalidValue, KeyError):
        raise InvalidValue(f"Bad schema '{schema}' in read_files. Write it as 'id BIGINT, name STRING'.") from None


class FileRows:
    """``remembered`` are the columns of earlier batches, so that a stream's types don't vary with its values."""

    def __init__(
        self, duck: Duck, files: FileSet, entries: list[FileInfo], remembered: Types, warnings: list[str]
    ) -> None:
        self._duck, self._files, self._entries, self._warnings = duck, files, entries, warnings
        self._declared = declared_types(files.options.schema)
        self.types = dict(self._declared or remembered)

    def load(self) -> str:
        read = {"csv": self._csv, "json": self._json, "parquet": self._parquet}[self._files.options.format or "csv"]
        table, values = read() if self._entries else (f"(SELECT 0 AS {_FILE} WHERE false)", {})
        about, partitions = self._about_files()
        values = {**partitions, **values}
        known = {column.lower() for column in self.types}
        if not self._declared:
            self.types |= {column: "VARCHAR" for column in partitions if column.lower() not in known}
        values = {column.lower(): value for column, value in values.items()}
        columns = [
            f"CAST({values.get(column.lower(), 'NULL')} AS {type_}) AS {name(column)}"
            for column, type_ in self.types.items()
        ]
        columns.append(f"about.{METADATA}")
        return self._duck.view(
            f"SELECT {', '.join(columns)} FROM {table} AS data JOIN {about} AS about USING ({_FILE})"
        )

    def _about_files(self) -> tuple[str, dict[str, str]]:
        """Each file's metadata, and the columns that folders such as ``day=2027-01-05`` give."""
        folders = [dict(re.findall(r"(?:^|/)([^/=]+)=([^/]*)(?=/)", entry.path)) for entry in self._entries]
        keys = list(dict.fromkeys(key for found in folders for key in found))
        about = {
            _FILE: pa.array(range(len(self._entries)), pa.int64()),
            "path": pa.array(map(self._files.url, self._entries), pa.string()),
            "size": pa.array((entry.size for entry in self._entries), pa.int64()),
            "changed": pa.array((entry.changed for entry in self._entries), pa.float64()),
            **{
                f"p{n}": [unquote(found[key]) if key in found else None for found in folders]
                for n, key in enumerate(keys)
            },
        }
        fields = "file_path := path, file_name := parse_filename(path), file_size := size, file_modification_time := to_timestamp(changed)"
        view = self._duck.view(
            f"SELECT *, struct_pack({fields}) AS {METADATA} FROM {self._duck.register(pa.table(about))}"
        )
        return view, {key: f"nullif(about.p{n}, '__HIVE_DEFAULT_PARTITION__')" for n, key in enumerate(keys)}

    @contextmanager
    def _text(self, entry: FileInfo) -> Iterator[TextIO]:
        self._duck.cancellation.check()
        url, encoding = self._files.url(entry), self._files.options.encoding or "utf-8"
        try:
            with self._open(entry) as raw:
                stream = cast("IO[bytes]", gzip.GzipFile(fileobj=raw)) if entry.path.lower().endswith(".gz") else raw
                start = stream.read(4)
                mark, marked = detect_encoding(start)
                if not mark and b"\0" in start and not self._files.options.encoding:
                    raise UnicodeError
                stream.seek(len(mark))
                yield io.TextIOWrapper(stream, encoding := marked if mark else encoding, newline="")
        except UnicodeError:
            raise SourceError(
                f"{url} is not {encoding} text. Save it as UTF-8, or set encoding or pathGlobFilter."
            ) from None
        except (OSError, EOFError, zlib.error) as error:
            raise SourceError(f"Can't read {url}: {error}. Mend or remove the file.") from None

    def _open(self, entry: FileInfo) -> IO[bytes]:
        if not entry.is_growing:
            return self._files.folder.open(entry.path)
        copy = (self._duck.scratch / self._duck.new_name()).open("w+b")
        with self._files.folder.open(entry.path) as source:
            while copy.tell() < entry.size and (line := source.readline()).endswith(b"\n"):
                copy.write(line)
        copy.seek(0)
        return copy

    def _insert(self, table: str, columns: list[str], rows: list[list[str]], files: list[int]) -> None:
        if rows:
            arrays = [
                pa.array(files, pa.int64()),
                *(pa.array(values, pa.string()) for values in zip(*rows, strict=True)),
            ]
            self._duck.insert(table, pa.table(arrays, names=[_FILE, *columns]))
        rows.clear()
        files.clear()

    def _csv(self) -> tuple[str, dict[str, str]]:
        table = self._duck.table(f"SELECT 0::BIGINT AS {_FILE} WHERE false")
        # Staged under names of our own, since a header may hold anything.
        slots: dict[str, str] = {}
        spellings = {column.lower(): column for column in self.types}
        buffers: dict[tuple[str, ...], tuple[list[list[str]], list[int]]] = {}
        for index, entry in enumerate(self._entries):
            with self._text(entry) as text:
                file = CsvFile(text, self._files.url(entry), self._files.options, list(self._declared))
                if (header := tuple(column.lower() for column in file.columns)) not in buffers:
                    self._admit_columns(entry, file.columns, spellings)
                    for column in [column for column in header if column not in slots]:
                        slots[column] = f"c{len(slots)}"
                        self._duck.fetch(f"ALTER TABLE {table} ADD COLUMN {slots[column]} VARCHAR")
                rows, files = buffers.setdefault(header, ([], []))
                for row in file:
                    rows.append(row)
                    files.append(index)
                    if len(rows) == BATCH_ROWS:
                        self._insert(table, [slots[column] for column in header], rows, files)
        for header, (rows, files) in buffers.items():
            self._insert(table, [slots[column] for column in header], rows, files)
        texts = {spellings[column]: f"nullif(data.{slot}, '')" for column, slot in slots.items() if column in spellings}
        for column, text_value in texts.items():
            if column not in self.types:
                self.types[column] = self._infer(table, text_value)
                if self.types[column] == "VARCHAR":
                    self._warn_if_not_quite_text(table, column, text_value)
        return table, {column: self._checked(table, column, text_value) for column, text_value in texts.items()}

    def _admit_columns(self, entry: FileInfo, columns: list[str], spellings: dict[str, str]) -> None:
        have = {column.lower() for column in columns} | set(re.findall(r"([^/=]+)=", entry.path.lower()))
        lacking = ", ".join(spelling for column, spelling in spellings.items() if column not in have)
        unknown = [column for column in columns if column.lower() not in spellings]
        if lacking and unknown:
            raise SourceError(
                f"{self._files.url(entry)} lacks the columns {lacking}, and has {', '.join(unknown)} instead. "
                "Mend its header, or leave it out with pathGlobFilter."
            )
        if lacking and columns:
            self._warnings.append(f"{self._files.url(entry)} lacks the columns {lacking}, which are read as NULL.")
        if not self._declared:
            spellings |= {column.lower(): column for column in unknown}

    def _infer(self, table: str, text: str) -> str:
        tests = (
            f"bool_and(regexp_full_match(trim({text}), '{pattern}') AND TRY_CAST({text} AS {type_}) IS NOT NULL)"
            for type_, pattern in _INFERRED.items()
        )
        [fits] = self._duck.fetch(f"SELECT {', '.join(tests)} FROM {table} AS data WHERE trim({text}) <> ''")
        return next((type_ for type_, fit in zip(_INFERRED, fits, strict=True) if fit), "VARCHAR")

    def _warn_if_not_quite_text(self, table: str, column: str, text: str) -> None:
        """``1,5`` and ``01/02/2027`` have two readings, so they stay as they are. A total row spoils a column too."""
        is_figure = f"regexp_full_match({text}, '{_FIGURE}')"
        is_plain = f"regexp_full_match({text}, '[0-9]+|{_INFERRED['DOUBLE']}|{_INFERRED['DATE']}')"
        odd = f"arg_min(({_FILE}, {text}), {_FILE}) FILTER (NOT {is_plain})"
        query = f"SELECT ({odd})[1], ({odd})[2] FROM {table} AS data HAVING avg({is_figure}::INT) >= 0.5"
        for index, value in self._duck.fetch(query):
            if value is not None:
                self._warnings.append(
                    f"The column '{column}' is read as text, since {self._files.url(self._entries[index])} has "
                    f"'{value[:80]}' in it. Convert it in the query, or give read_files a schema."
                )

    def _checked(self, table: str, column: str, text: str) -> str:
        """``text``, once each of its values is known to be of the column's type."""
        if (type_ := self.types[column]) in ("VARCHAR", "TEXT"):
            return text
        text = f"nullif(trim({text}), '')"
        is_nested = re.search(r"\[\]$|^(STRUCT|MAP)", type_)
        value = f"TRY_CAST({text} AS JSON)" if is_nested else text
        if is_nested:  # Unlike a cast, this passes over keys that the type doesn't have.
            value = f"json_transform({value}, {literal(json.dumps(self._json_shape(type_)))})"
        # A cast would round 1.5 to an integer, drop a time from a date, and the zeros from a code.
        pattern = _WHOLE if _is_integer(type_) else _INFERRED["DATE"] if type_ == "DATE" else None
        pattern = pattern if self._declared else _INFERRED.get(type_)
        damaged = f" OR NOT regexp_full_match({text}, '{pattern}')" if pattern else ""
        unfit = f"{text} IS NOT NULL AND (TRY_CAST({value} AS {type_}) IS NULL{damaged})"
        for index, found in self._duck.fetch(f"SELECT {_FILE}, {text} FROM {table} AS data WHERE {unfit} LIMIT 1"):
            raise SourceError(
                f"{self._files.url(self._entries[index])} has '{found[:80]}' in the column '{column}', which is {type_}. "
                "Mend the file, or give read_files a schema with another type."
            )
        return value

    def _json_shape(self, type_: str) -> object:
        kind = exp.DataType.build(type_, dialect="duckdb")
        if kind.is_type("struct"):
            return {field.name: self._json_shape(field.args["kind"].sql("duckdb")) for field in kind.expressions}
        return [self._json_shape(kind.expressions[0].sql("duckdb"))] if kind.is_type("array") else type_

    def _json(self) -> tuple[str, dict[str, str]]:
        table = self._duck.table(f"SELECT 0::BIGINT AS {_FILE}, '' AS line, '' AS number WHERE false")
        rows: list[list[str]] = []
        files: list[int] = []
        for index, entry in enumerate(self._entries):
            with self._text(entry) as text:
                for number, line in enumerate(text, start=1):
                    if line := line.strip():
                        rows.append([line, str(number)])
                        files.append(index)
                    if len(rows) == BATCH_ROWS:
                        self._insert(table, ["line", "number"], rows, files)
        self._insert(table, ["line", "number"], rows, files)
        broken = f"SELECT {_FILE}, number FROM {table} WHERE NOT (json_valid(line) AND line LIKE '{{%') ORDER BY 1, number::BIGINT"
        for index, number in self._duck.fetch(f"{broken} LIMIT 1"):
            url = self._files.url(self._entries[index])
            raise SourceError(f"{url}, line {number} is not a JSON object. Write one whole object on each line.")
        if not self._declared:
            self._refuse_what_has_no_type(table)
        [(structure,)] = self._duck.fetch(f"SELECT json_group_structure(line::JSON) FROM {table}")
        shapes = json.loads(re.sub(r'(?<=[:\[])"(UBIGINT|HUGEINT)"', '"BIGINT"', structure or "{}"))
        if not isinstance(shapes, dict):  # No line has a key.
            return table, {}
        wanted = {column.lower(): column for column in self._declared}
        values: dict[str, str] = {}
        for key, shape in shapes.items():
            pointer = literal("/" + key.replace("~", "~0").replace("/", "~1"))
            if twin := next((column for column in values if column.lower() == key.lower()), None):
                raise SourceError(
                    f"The files in {self._files.name} have both '{twin}' and '{key}'. Spell the key one way."
                )
            if key.lower() in wanted:
                values[key] = self._checked(table, wanted[key.lower()], f"(data.line ->> {pointer})")
            elif not self._declared:
                is_text = shape in ("NULL", "JSON", "VARCHAR")
                typed = f"json_transform_strict(data.line -> {pointer}, {literal(json.dumps(shape))})"
                values[key] = f"(data.line ->> {pointer})" if is_text else typed
                if shape != "NULL" or key not in self.types:
                    self._learn(key, self._duck.fields(f"SELECT {values[key]} FROM {table} AS data")[0].type)
        return table, values

    def _refuse_what_has_no_type(self, table: str) -> None:
        suspects = f"""SELECT * FROM {table} WHERE regexp_matches(line, '""\\s*:|\\d{{19}}')"""
        is_unfit = "key = '' OR (type = 'UBIGINT' AND TRY_CAST(atom AS BIGINT) IS NULL)"
        query = f"SELECT {_FILE}, number, key, atom FROM ({suspects}), json_tree(line) WHERE {is_unfit} LIMIT 1"
        for index, number, key, value in self._duck.fetch(query):
            cause = "a key with no name" if key == "" else f"{value}, which is too large for BIGINT"
            raise SourceError(
                f"{self._files.url(self._entries[index])}, line {number} has {cause}. "
                "Mend the file, or give read_files a schema."
            )

    def _parquet(self) -> tuple[str, dict[str, str]]:
        paths = [self._local_copy(entry) for entry in self._entries]
        scan = parquet_scan(paths)
        try:
            fields = self._duck.fields(f"FROM {scan}")
        except QueryError as error:
            raise SourceError(f"{error}. Mend the file, or leave it out with pathGlobFilter.") from None
        if not self._declared:
            for field in fields:
                self._learn(field.name, field.type)
        table = f"(SELECT *, CAST(file_index AS BIGINT) AS {_FILE} FROM {scan})"
        values = {field.name.lower(): f"data.{name(field.name)}" for field in fields}
        for column, type_ in self._declared.items():
            if _is_integer(type_) and column.lower() in values:
                self._checked(table, column, f"CAST({values[column.lower()]} AS VARCHAR)")
        return table, values

    def _learn(self, column: str, type_: str) -> None:
        """These formats carry their types. Whether they fit the target is checked when the rows are appended."""
        self.types[next((known for known in self.types if known.lower() == column.lower()), column)] = type_

    def _local_copy(self, entry: FileInfo) -> str:
        if self._files.folder.filesystem is None:
            return self._files.url(entry)
        self._duck.cancellation.check()
        copy = self._duck.scratch / f"{self._duck.new_name()}-{entry.path.rpartition('/')[2][-200:]}"
        with self._files.folder.open(entry.path) as source, open(copy, "wb") as sink:
            shutil.copyfileobj(source, sink)
        return str(copy)
