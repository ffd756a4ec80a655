"""The trigger log's own tables and functions, and their format.

``install.sql`` makes today's tables, ``upgrade_<n>.sql`` turns those of the format before ``n`` into those of ``n``, and
``functions.sql`` follows either. A refresh may lack the right to upgrade, so it works with every format, and only ``track`` upgrades.
"""

from __future__ import annotations

import re
from importlib.resources import files

from airflow_refresh_provider.engines.postgres.database import Database
from airflow_refresh_provider.engines.postgres.relations import SCHEMA
from airflow_refresh_provider.stored import NewerFormat

LOG_FORMAT = 2
_FORMAT = f"""
    SELECT (SELECT description FROM pg_description WHERE objoid = tracked.oid AND classoid = tracked.tableoid AND objsubid = 0),
        EXISTS (SELECT FROM pg_class WHERE relname = 'upkeep' AND relnamespace = tracked.relnamespace)
    FROM pg_class AS tracked
    WHERE relname = 'tracked' AND relnamespace = (SELECT oid FROM pg_namespace WHERE nspname = '{SCHEMA}')
        AND has_schema_privilege(relnamespace, 'USAGE')"""


def log_format(database: Database) -> int | None:
    """None if the log isn't installed, or this role may not use it."""
    if not (rows := database.fetch(_FORMAT)):
        return None
    [(comment, is_past_format_1)] = rows
    number = re.fullmatch(r"format (\d+)", comment or "")  # A restore with --no-comments loses it.
    found = int(number[1]) if number else 1 + bool(is_past_format_1)
    if found > LOG_FORMAT:
        raise NewerFormat(f"The trigger log in the schema {SCHEMA}", found, LOG_FORMAT)
    return found


def install_scripts() -> list[str]:
    return [_script("install"), _script("functions")]


def upgrade_scripts(database: Database) -> list[str]:
    """What brings an installed log to today's format."""
    upgrades = [_script(f"upgrade_{n + 1}") for n in range(log_format(database) or LOG_FORMAT, LOG_FORMAT)]
    return [*upgrades, _script("functions")] if upgrades else []


def _script(name: str) -> str:
    return files(__name__).joinpath(f"{name}.sql").read_text().strip().rstrip(";")
