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
    """Tell a job's file from a folder's other JSON or YAML, and from a bundle's other resources with schedules."""
    try:
        text = decode(read_bytes(file))
    except UnreadableFile:
        return False
    return bool(_SIGNS_OF_A_JOB.search(text)) and ("jobs:" in text or "resources:" not in text)


def read_document(file: str) -> Document:
    text, root = decode(read_bytes(file)), None
    try:
        if file.lower().endswith(".json"):  # An excerpt may lack the outer braces.
            values = json.loads(f"{{{text}}}" if text.lstrip().startswith('"') else text)
        else:
            root = yaml.compose(text, _Loader)
            values = (root and _Loader("").construct_document(root)) or {}
    except json.JSONDecodeError as error:
        raise UnreadableFile(f"This is not valid JSON: {error.msg}.", error.lineno, error.colno) from None
    except yaml.MarkedYAMLError as error:
        line, column = (error.problem_mark.line + 1, error.problem_mark.column + 1) if error.problem_mark else (1, 1)
        raise UnreadableFile(f"This is not valid YAML: {error.problem}.", line, column) from None
    except (yaml.YAMLError, RecursionError) as error:
        raise UnreadableFile(f"This file can't be parsed: {error}.") from None
    return Document(file, text, as_mapping(values, "the file"), root)


def as_mapping(value: object, what: str) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise InvalidValue(f"Expected keys and values for {what}, but found {str(value)[:40]!r}.")
    return value


class Document(NamedTuple):
    file: str
    text: str
    values: Mapping[str, Any]
    root: yaml.Node | None
    """The tree of a YAML file. JSON's parser keeps no positions, so there the text is searched."""

    def place(self, *words: str) -> Place:
        """Return the position of the last of these keys or values, each of which is looked for under the one before."""
        if self.root is None:
            lines = LINE_BREAK.split(self.text[: max(self.text.find(f'"{words[-1]}"'), 0) if words else 0])
            return Place(self.file, len(lines), len(lines[-1]) + 1)
        place, under = Place(self.file), self.root
        for word in words:
            if (found := _nearest(word, under)) is None:
                break
            node, under = found
            place = Place(self.file, node.start_mark.line + 1, node.start_mark.column + 1)
        return place


def _nearest(word: str, top: yaml.Node) -> tuple[yaml.Node, yaml.Node] | None:
    """Return the least nested key that is this word, with its value, or the least nested value, with its mapping."""
    nodes, seen = [top], {top}
    for node in nodes:
        if isinstance(node, yaml.ScalarNode):
            continue
        for key, value in node.value if isinstance(node, yaml.MappingNode) else ((it, it) for it in node.value):
            if word in (key.value, value.value):
                return (key, value) if key.value == word else (value, node)
            if value not in seen:  # An alias can lead back to a node.
                seen.add(value)
                nodes.append(value)
    return None


def section(values: Mapping[str, Any], *keys: str) -> Mapping[str, Any]:
    """Return the mapping that is nested under these keys, or an empty one."""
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
