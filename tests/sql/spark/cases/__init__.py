"""Queries whose answers from real Spark are kept in ``answers.jsonl``.

In a file of cases, ``-- rows (a, b): 1, 2 ; 3, 4`` makes the table ``t`` for the lines below it, with each row's number
in ``n``. A line is a query, or else expressions with `` ; `` between them, each of which is tried on each row.
"""

import hashlib
import json
import math
import re
from datetime import date, datetime, timedelta
from decimal import Decimal
from pathlib import Path
from typing import NamedTuple

ANSWERS = Path(__file__).with_name("answers.jsonl")


class Case(NamedTuple):
    family: str
    text: str
    columns: str
    rows: list

    @property
    def is_query(self):
        return self.text.startswith(("SELECT", "WITH", "(SELECT"))

    @property
    def key(self):
        return f"{self.text} -- {hashlib.sha256(repr((self.columns, self.rows)).encode()).hexdigest()[:6]}"

    def sql(self, only=None):
        values = ", ".join(f"({n}, {row})" for n, row in enumerate(self.rows))
        table = f"WITH t AS (SELECT * FROM VALUES {values} AS v(n, {self.columns}))"
        if self.text.startswith("WITH"):
            return self.text
        if self.is_query:
            return f"{table} {self.text}"
        where = "" if only is None else f" WHERE n IN ({', '.join(map(str, only)) or -1})"
        return f"{table} SELECT n, {self.text} AS r FROM t{where}"


def cases():
    found = []
    for file in sorted(Path(__file__).parent.glob("*.sql")):
        for line in filter(None, file.read_text().split("\n")):
            if table := re.fullmatch(r"-- rows \((.*?)\): (.*)", line):
                columns, rows = table[1], table[2].split(" ; ")
            elif not line.startswith("--"):
                found += [Case(file.stem, text, columns, rows) for text in line.split(" ; ")]
    return found


def recorded():
    return dict(map(json.loads, filter(None, ANSWERS.read_text().split("\n"))))


def plain(value):
    """A value in JSON's types."""
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, bytes | bytearray):
        return value.hex()
    if isinstance(value, datetime):
        return str(value.replace(tzinfo=None))
    if isinstance(value, date | Decimal | timedelta) or (isinstance(value, float) and not math.isfinite(value)):
        return str(value)
    return value
