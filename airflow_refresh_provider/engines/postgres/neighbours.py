"""Who else in a database is affected by the trigger log's tables."""

from __future__ import annotations

from airflow_refresh_provider.engines.postgres.database import Database, name
from airflow_refresh_provider.engines.postgres.relations import SCHEMA
from airflow_refresh_provider.errors import InvalidValue

_FEEDS = """
    SELECT pubname, slot_name FROM pg_publication, pg_replication_slots
    WHERE puballtables AND plugin = 'pgoutput' AND database = current_database() LIMIT 1"""
_DUMPERS = f"""
    SELECT rolname FROM pg_roles AS r WHERE rolcanlogin AND NOT has_table_privilege(r.oid, '{SCHEMA}.all_captured', 'SELECT')
        AND NOT EXISTS (
            SELECT FROM pg_class AS c WHERE relkind = 'r' AND relpersistence <> 't' AND c.oid > 16383
                AND relnamespace <> '{SCHEMA}'::regnamespace AND NOT has_table_privilege(r.oid, c.oid, 'SELECT'))
    ORDER BY 1"""


def check_subscribers(database: Database) -> None:
    """Raise if new tables in the log would reach a subscriber, which stops at the first row of a table that it lacks."""
    for publication, slot in database.fetch(_FEEDS):
        raise InvalidValue(
            f"The publication {publication} would also send the trigger log, and a subscriber behind the slot {slot} would "
            "stop for lack of its tables. Create them there first (--dry-run prints the SQL), then pass --subscribers-ready."
        )


def advice_on_backups(database: Database) -> str | None:
    """Return the grant that backup roles need. Only the log's owner may decide who else sees its copies."""
    if not (roles := ", ".join(name(role) for (role,) in database.fetch(_DUMPERS))):
        return None
    return (
        f"{roles} may read every table but the log's, which pg_dump needs too. If that is how you back up, run: "
        f"GRANT SELECT ON ALL TABLES IN SCHEMA {SCHEMA} TO {roles}"
    )
