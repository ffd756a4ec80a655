"""Names of tables: how each dialect writes and folds them."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Sequence
from contextlib import suppress

from airflow_refresh_provider.errors import InvalidValue, did_you_mean
from airflow_refresh_provider.sql.cursor import Cursor
from airflow_refresh_provider.sql.lexicon import SPARK_DIALECTS

LAKEHOUSE_DIALECT = "databricks"
Written = Sequence[tuple[str, bool]]
"""The parts of a name, each with whether it was quoted."""


DEFAULT_SCHEMAS = {"snowflake": "PUBLIC", "tsql": "dbo", "fabric": "dbo"}
"""What ``database..table`` leaves out, in the dialects that allow it."""


def check_dialect(conn_id: str | None, dialect: str | None) -> str:
    if dialect is None:
        if conn_id is not None:
            raise InvalidValue(
                "dialect is required with conn_id. Say what the queries are written in, such as 'postgres'."
            )
        return LAKEHOUSE_DIALECT
    dialect = {"postgresql": "postgres", "mariadb": "mysql"}.get(dialect.lower(), dialect.lower())
    if dialect not in (LAKEHOUSE_DIALECT, "postgres"):
        from sqlglot import Dialects

        known = [entry.value for entry in Dialects if entry.value]
        if dialect not in known:
            raise InvalidValue(
                f"Unknown dialect '{dialect}'.{did_you_mean(dialect, known)} Choose from: {', '.join(known)}."
            )
    return dialect


def fold(part: str, quoted: bool, dialect: str) -> str:
    if dialect in SPARK_DIALECTS:
        return unicodedata.normalize("NFC", part.lower())
    if dialect == "bigquery":  # Its tables keep their case, though its columns don't.
        return part
    if dialect == "postgres":
        return part if quoted else re.sub(r"[A-Z]+", lambda letters: letters[0].lower(), part)
    from sqlglot import Dialect, exp

    return Dialect.get_or_raise(dialect).normalize_identifier(exp.Identifier(this=part, quoted=quoted)).name


def quotes_keep_case(dialect: str) -> bool:
    """Whether ``"Total"`` and ``total`` are two names for a column or a CTE."""
    return dialect == "postgres"


def read_name(cursor: Cursor) -> list[tuple[str, bool]]:
    if cursor.at("IDENTIFIER ("):
        cursor.take()
        inner = cursor.group()
        with inner.blaming_next():
            text = inner.string("a name")
            while inner.accept("||"):
                text += inner.string("a name")
            inner.expect_end()
            return split_name(text, cursor.dialect)
    parts = _read_part(cursor, "a name")
    while cursor.accept("."):
        if cursor.dialect in DEFAULT_SCHEMAS and cursor.accept("."):
            parts.append((DEFAULT_SCHEMAS[cursor.dialect], False))
        parts += _read_part(cursor, "a name after the dot")
    return parts


def _read_part(cursor: Cursor, what: str) -> list[tuple[str, bool]]:
    """One part of a name. In BigQuery a bare one may hold dashes, and a quoted one may hold several parts."""
    text, quoted = cursor.identifier(what)
    if cursor.dialect != "bigquery":
        return [(text, quoted)]
    if quoted:
        return [(part, True) for part in text.split(".")]
    while (
        cursor.at("-") and cursor.peek(1).kind in ("word", "number") and cursor.peek(1).start == cursor.previous.end + 1
    ):
        text += cursor.take().text + cursor.take().text
    return [(text, False)]


def split_name(text: str, dialect: str) -> list[tuple[str, bool]]:
    cursor = Cursor(text, dialect)
    try:
        parts = read_name(cursor)
        cursor.expect_end()
    except InvalidValue:
        raise InvalidValue(
            f"'{text}' is not a table name. Write catalog.schema.table, and quote unusual parts."
        ) from None
    return parts


def check_name(text: str) -> None:
    """Raise unless this is a table's name in some dialect, for when a connection's own isn't known yet."""
    for dialect in ("postgres", "bigquery"):
        with suppress(InvalidValue):
            split_name(text, dialect)
            return
    split_name(text, "tsql")
