"""PostgreSQL's trigger log in format 1, which 0.1.0 installed, and in format 2, which 0.2.0 did.

``trigger_log_<n>.sql`` turns the tables of the format before ``n`` into those of ``n``. Format 2 has today's tables, so it
can be read as it is. In format 1, only ``tracked``, the sums of ``changes``, ``tidy`` and the names of claims are as today.
"""

from __future__ import annotations

import re
from importlib.resources import files
from typing import TYPE_CHECKING, NamedTuple

from airflow_refresh_provider.stored import NewerFormat

if TYPE_CHECKING:
    from airflow_refresh_provider.engines.postgres.database import Database

LOG_FORMAT = 3
_FORMAT = """
    SELECT (SELECT description FROM pg_description WHERE objoid = tracked.oid AND classoid = tracked.tableoid AND objsubid = 0),
        1 + EXISTS (SELECT FROM pg_class WHERE relname = 'upkeep' AND relnamespace = tracked.relnamespace)::int
            + EXISTS (SELECT FROM pg_proc WHERE proname = 'hide_copies' AND pronamespace = tracked.relnamespace)::int,
        pg_has_role(relowner, 'USAGE')
    FROM pg_class AS tracked
    WHERE relname = 'tracked' AND relnamespace = (SELECT oid FROM pg_namespace WHERE nspname = 'airflow_refresh')
        AND has_schema_privilege(relnamespace, 'USAGE')"""
_WITHOUT_OLD_ROWS = "SELECT tgrelid FROM pg_trigger WHERE tgname = 'airflow_refresh_log_update' AND tgnargs = 0"


class InstalledLog(NamedTuple):
    format: int
    is_owned: bool
    """Whether this role owns it, and so may upgrade it."""

    @property
    def is_usable(self) -> bool:
        """Whether its rows can be claimed and read before an upgrade. If not, the upgrade gives it new tables."""
        return self.format > 1

    @property
    def migrations(self) -> list[str]:
        """The scripts that bring its tables to today's format."""
        scripts = (files(__package__) / f"trigger_log_{n + 1}.sql" for n in range(self.format, LOG_FORMAT))
        return [script.read_text().strip().rstrip(";") for script in scripts]

    def tables_with_outdated_triggers(self, database: Database) -> set[int]:
        """Return the tables that 0.1.0 tracked, whose updates aren't captured. Only their owners can replace the triggers."""
        return {table for (table,) in database.fetch(_WITHOUT_OLD_ROWS)}


def find_log(database: Database) -> InstalledLog | None:
    """Return None if the log isn't installed, or this role may not use it."""
    if not (rows := database.fetch(_FORMAT)):
        return None
    [(comment, by_its_parts, is_owned)] = rows
    number = re.fullmatch(r"format (\d+)", comment or "")  # A restore with --no-comments loses it.
    found = int(number[1]) if number else by_its_parts
    if found > LOG_FORMAT:
        raise NewerFormat("The trigger log in the schema airflow_refresh", found, LOG_FORMAT)
    return InstalledLog(found, is_owned)
