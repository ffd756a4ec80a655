"""A job's or a bundle's file, as keys and values."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import yaml

from airflow_refresh_provider.definitions.text import LINE_BREAK, UnreadableFile, decode, read_bytes
from airflow_refresh_provider.errors import InvalidValue
from airflow_refresh_provider.model.pipeline import Place

SUFFIXES = (".json", ".yml", ".yaml")
_SIGNS_OF_A_JOB = re.compile(r"\b(task_key|quartz_cron_expression|table_update|file_arrival|pause_status)\b")


def looks_like_a_job(file: str) -> bool:
    """A folder may hold any other JSON or YAML, and a bundle other resources with schedules."""
    try:
        text = decode(read_bytes(file))
    except UnreadableFile:
        return False
    return bool(_SIGNS_OF_A_JOB.search(text)) and ("jobs:" in text or "resources:" not in text)


def _parse(text: str, *, is_json: bool) -> Mapping[str, Any]:
    try:
        if is_json:  # An excerpt may lack the outer braces.
            return as_mapping(json.loads(f"{{{text}}}" if text.lstrip().startswith('"') else text), "the file")
        return as_mapping(yaml.load(text, _Loader) or {}, "the file")
    except json.JSONDecodeError as error:
        raise UnreadableFile(f"This is not valid JSON: {error.msg}.", error.lineno, error.colno) from None
    except yaml.MarkedYAMLError as error:
        line, column = (error.problem_mark.line + 1, error.problem_mark.column + 1) if error.problem_mark else (1, 1)
        raise UnreadableFile(f"This is not valid YAML: {error.problem}.", line, column) from None
    except (yaml.YAMLError, RecursionError) as error:
        raise UnreadableFile(f"This file can't be parsed: {error}.") from None


def as_mapping(value: object, what: str) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise InvalidValue(f"Expected keys and values for {what}, but found {str(value)[:40]!r}.")
    return value


class Document(NamedTuple):
    file: str
    text: str
    values: Mapping[str, Any]

    def place(self, word: str, after: str = "") -> Place:
        start = max(self.text.find(after), 0)
        lines = LINE_BREAK.split(self.text[: max(self.text.find(word, start), start)])
        return Place(self.file, len(lines), len(lines[-1]) + 1)


def read_document(file: str) -> Document:
    text = decode(read_bytes(file))
    return Document(file, text, _parse(text, is_json=file.lower().endswith(".json")))


def section(values: Mapping[str, Any], *keys: str) -> Mapping[str, Any]:
    """What is nested under these keys, which may be nothing."""
    for key in keys:
        values = as_mapping(values.get(key) or {}, key)
    return values


class _Loader(yaml.SafeLoader):
    """PyYAML reads ``12:30`` as 750 and ``NO`` as false. Here a scalar is text, unless nothing of it is lost."""


def _text_or_value(loader: _Loader, node: yaml.ScalarNode) -> object:
    text = loader.construct_scalar(node)
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    for number in (int, float):
        with suppress(ValueError):
            if str(number(text)) == text:
                return number(text)
    return text


for _tag in ("bool", "int", "float", "timestamp", "value"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_tag}", _text_or_value)
