"""The arguments of ``read_files``."""

from __future__ import annotations

import codecs
from collections.abc import Callable
from typing import Any

from airflow_refresh_provider.definitions.properties import parse_flag
from airflow_refresh_provider.errors import InvalidValue, did_you_mean
from airflow_refresh_provider.model.naming import Naming
from airflow_refresh_provider.model.source import FileOptions, Source
from airflow_refresh_provider.sql.cursor import Cursor

FORMATS = ("csv", "json", "parquet")
_SUFFIXES = {"jsonl": "json", "ndjson": "json", "tsv": "csv"}


def _format(text: str) -> str:
    if text.lower() not in FORMATS:
        raise InvalidValue(f"The format '{text}' can't be read. Choose from: {', '.join(FORMATS)}.")
    return text.lower()


def _separator(text: str) -> str:
    if len(text := text.replace("\\t", "\t")) != 1 or not text.isascii():
        raise InvalidValue(f"sep must be one ASCII character, not '{text}'.")
    return text


def _encoding(text: str) -> str:
    try:
        return codecs.lookup(text).name
    except LookupError:
        raise InvalidValue(f"Unknown encoding '{text}'. Write one such as 'UTF-8' or 'windows-1252'.") from None


_OPTIONS: dict[str, tuple[str, Callable[[str], object]]] = {
    "format": ("format", _format),
    "header": ("header", parse_flag),
    "sep": ("sep", _separator),
    "delimiter": ("sep", _separator),
    "encoding": ("encoding", _encoding),
    "schema": ("schema", str),
    "pathGlobFilter": ("glob", str),
    "fileNamePattern": ("glob", str),
    "allowOverwrites": ("overwrites", parse_flag),
}


def read_files_call(arguments: Cursor, naming: Naming) -> Source:
    with arguments.blaming_next():
        path = arguments.string("a path")
        location = naming.location(path)
    given: dict[str, Any] = {}
    while not arguments.done:
        arguments.expect(",")
        with arguments.blaming_next():
            name = arguments.identifier("an option")[0].removeprefix("cloudFiles.")
            known = next((option for option in _OPTIONS if option.lower() == name.lower()), None)
            if known is None:
                remedy = did_you_mean(name, _OPTIONS) or f" Choose from: {', '.join(_OPTIONS)}."
                raise InvalidValue(f"read_files has no option '{name}'.{remedy}")
        arguments.expect("=>")
        with arguments.blaming_next():
            field, parse = _OPTIONS[known]
            given[field] = parse(arguments.value("a value"))
    if "format" not in given:
        suffix = given.get("glob", location).lower().removesuffix(".gz").rpartition(".")[2]
        given["format"] = _SUFFIXES.get(suffix, suffix)
        if given["format"] not in FORMATS:
            raise InvalidValue(
                "read_files can't tell the format from this path. Add format => 'csv', 'json' or 'parquet'."
            )
    return naming.files(path, FileOptions(**given))
