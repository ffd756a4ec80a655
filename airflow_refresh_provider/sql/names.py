"""Names of tables: how each dialect writes and folds them."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Sequence

from airflow_refresh_provider.errors import InvalidValue, did_you_mean
from airflow_refresh_provider.sql.cursor import Cursor
from airflow_refresh_provider.sql.tokens import SPARK_DIALECTS

LAKEHOUSE_DIALECT = "databricks"
Written = Sequence[tuple[str, bool]]
"""The parts of a name, each with whether it was quoted."""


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
    if dialect == "postgres":
        return part if quoted else re.sub(r"[A-Z]+", lambda letters: letters[0].lower(), part)
    from sqlglot import Dialect, exp

    return Dialect.get_or_raise(dialect).normalize_identifier(exp.Identifier(this=part, quoted=quoted)).name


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
    parts = [cursor.identifier("a name")]
    while cursor.accept("."):
        parts.append(cursor.identifier("a name after the dot"))
    return parts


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
