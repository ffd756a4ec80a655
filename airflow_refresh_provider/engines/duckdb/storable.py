"""DuckDB's types, as a Delta table can have them."""

from __future__ import annotations

import re

from airflow_refresh_provider.errors import QueryError
from airflow_refresh_provider.sql.fields import Field

_STORED_AS = {
    "HUGEINT": "BIGINT",
    "UHUGEINT": "DECIMAL(38,0)",
    "UBIGINT": "DECIMAL(20,0)",
    "UINTEGER": "BIGINT",
    "USMALLINT": "INTEGER",
    "UTINYINT": "SMALLINT",
    "TIMESTAMP_S": "TIMESTAMP",
    "TIMESTAMP_MS": "TIMESTAMP",
    "TIMESTAMP_NS": "TIMESTAMP",
    "UUID": "VARCHAR",
    "JSON": "VARCHAR",
    '"NULL"': "VARCHAR",
}
_TYPE_WORD = r'(?<![\w"])({})(?=$|[\[,)])'
_NOT_IN_DELTA = re.compile(_TYPE_WORD.format("INTERVAL|TIME|TIME WITH TIME ZONE|BIT|VARIANT"))


def stored_type(field: Field, *, in_delta: bool = True) -> str:
    if in_delta and (unfit := _NOT_IN_DELTA.search(field.type)):
        raise QueryError(
            f"Delta has no {unfit[1]} type for the column '{field.name}'. Cast it to a string or a number."
        )
    type_ = re.sub(_TYPE_WORD.format("|".join(_STORED_AS)), lambda found: _STORED_AS[found[1]], field.type)
    return "VARCHAR" if type_.startswith("ENUM") else type_
