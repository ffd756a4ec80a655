"""Printing results, so that a script can read them."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout, suppress
from typing import Any, TextIO

_results: list[TextIO] = []


@contextmanager
def only_results_on_stdout() -> Iterator[None]:
    """Airflow and the libraries under it log to stdout. Send all of that to stderr."""
    stdout = sys.stdout
    stdout.flush()
    if stdout is not sys.__stdout__:  # Already replaced by a caller in this process.
        _results.append(stdout)
        with redirect_stdout(sys.stderr):
            try:
                yield
            finally:
                _results.pop()
        return
    _results.append(open(os.dup(1), "w", encoding=sys.stdout.encoding, errors="backslashreplace"))  # noqa: SIM115
    os.dup2(2, 1)
    yield


def say(text: str = "") -> None:
    print(text, file=_results[-1] if _results else sys.stdout, flush=True)


def note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def agrees(question: str) -> bool:
    print(f"{question} [y/N] ", end="", file=sys.stderr, flush=True)
    with suppress(KeyboardInterrupt):
        return sys.stdin.readline().strip().lower() in ("y", "yes")
    return False


def show(data: Any, output: str, rows: Sequence[Mapping[str, Any]] | None = None) -> None:
    """``rows`` stands in for ``data`` in a table. A mapping is shown a key to a line."""
    if output == "json":
        say(json.dumps(data, indent=2, ensure_ascii=False, default=str))
    elif output == "yaml":
        import yaml

        say(yaml.safe_dump(json.loads(json.dumps(data, default=str)), sort_keys=False, allow_unicode=True).rstrip())
    elif rows is None and isinstance(data, Mapping):
        _table([[key, value] for key, value in data.items()], ())
    elif rows := data if rows is None else rows:
        _table([list(row.values()) for row in rows], list(rows[0]))


def _table(rows: list[list[Any]], headers: Sequence[str]) -> None:
    from tabulate import tabulate

    cells = [[_cell(value) for value in row] for row in rows]
    say(tabulate(cells, headers, tablefmt="simple" if headers else "plain", disable_numparse=True))


def _cell(value: Any) -> str:
    if isinstance(value, Mapping):
        value = [f"{key}: {item}" for key, item in value.items()]
    text = ", ".join(map(str, value)) if isinstance(value, list | tuple) else "" if value is None else str(value)
    return printable(text)


def printable(text: str) -> str:
    """Data must not drive the terminal."""
    return "".join(char if char.isprintable() or char == "\n" else repr(char)[1:-1] for char in text)
