"""One CSV file as people save it. What is ambiguous is an error that names the file, never a guess."""

from __future__ import annotations

import csv
import re
from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice
from typing import TextIO

from airflow_refresh_provider.errors import SourceError
from airflow_refresh_provider.model.source import FileOptions

_SEPARATORS = ",;\t|"
_SAMPLE_LINES = 20

csv.field_size_limit(2**31 - 1)


def _widths(sample: list[str], separator: str) -> list[int]:
    return [len(row) for row in csv.reader(sample, delimiter=separator) if any(map(str.strip, row))]


def _choose_separator(sample: list[str], given: str | None, url: str) -> str:
    widths = {separator: _widths(sample, separator) or [1] for separator in {*_SEPARATORS, given or ","}}

    def fit(separator: str) -> tuple[bool, int]:
        # The sample may end inside a quoted value, so its last row doesn't count.
        first, *rest = widths[separator]
        return first > 1 and all(width == first for width in rest[:-1] or rest), first

    chosen = given or max(_SEPARATORS, key=fit)
    if widths[chosen][0] > 1:
        return chosen
    for other in _SEPARATORS:
        if other != chosen and widths[other][0] > 1:
            raise SourceError(f"{url} is separated by {other!r}, and sep is {chosen!r}. Change sep, or leave it out.")
        if not given and len(body := widths[other][1:]) > 1 and body[-1] > 1 and body[-1] == body[-2]:
            raise SourceError(
                f"The first line of {url} has one field and later ones have more. Remove the title, or set sep."
            )
    return chosen


class CsvFile:
    """``columns`` are the names, and iterating gives each row's values."""

    def __init__(self, text: TextIO, url: str, options: FileOptions, declared: list[str]) -> None:
        self._url = url
        sample, given = list(islice(text, _SAMPLE_LINES)), options.sep
        if sample and (excel_hint := re.fullmatch(r'"?sep=(.)"?\s*', sample[0])):
            sample[0], given = "\n", excel_hint[1]
        self._reader = csv.reader(chain(sample, text), delimiter=_choose_separator(sample, given, url), strict=True)
        self._rows = self._filled_rows()
        first = next(self._rows, [])
        self._header = first if options.header else None
        if options.header:
            self.columns = self._names(first)
            return
        if first and declared and len(declared) != len(first):
            raise SourceError(f"{url} has {len(first)} columns and the schema has {len(declared)}. Make them agree.")
        self.columns = declared or [f"_c{index}" for index in range(len(first))]
        self._rows = chain([first] if first else [], self._rows)

    def _filled_rows(self) -> Iterator[list[str]]:
        try:
            yield from (row for row in self._reader if "".join(row).strip())
        except csv.Error as error:
            raise SourceError(f"{self._url}, line {self._reader.line_num}: {error}. Mend the file's quotes.") from None

    def _names(self, header: list[str]) -> list[str]:
        names = [name.strip() for name in header]
        while names and not names[-1]:
            names.pop()
        if "" in names[1:]:  # A first column with no name is a data frame's index.
            raise SourceError(
                f"The header of {self._url} has a column with no name. Name it, or remove the extra header row."
            )
        names = [name or f"_c{index}" for index, name in enumerate(names)]
        if twice := [name for name, count in Counter(map(str.lower, names)).items() if count > 1]:
            raise SourceError(f"{self._url} has two columns named '{twice[0]}'. Rename one.")
        return names

    def __iter__(self) -> Iterator[list[str]]:
        size, header = len(self.columns), self._header
        for row in self._rows:
            if len(row) != size:
                if len(row) < size or "".join(row[size:]).strip():
                    raise SourceError(
                        f"{self._url}, line {self._reader.line_num}: {len(row)} fields where the file has {size} "
                        "columns. Quote values that hold the separator, and remove titles and notes."
                    )
                row = row[:size]
            if header and size > 1 and row == header[:size]:
                raise SourceError(f"{self._url}, line {self._reader.line_num} repeats the header. Remove that line.")
            yield row
