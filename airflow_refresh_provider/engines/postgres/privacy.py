"""Keeping our side tables from the roles that may not read the sources that they are made from.

The trigger log's copies and a pipeline's states hold source values that no target shows, such as each ``ssn`` under
``count(DISTINCT ssn)``. They get grants like any table, from default privileges or ``GRANT ... ON ALL TABLES``. Row
security on all of them would make ``pg_dump`` fail, so each refresh takes back the grants that show too much.
"""

from __future__ import annotations

from importlib.resources import files

from airflow_refresh_provider.engines.postgres.database import literal
from airflow_refresh_provider.engines.postgres.relations import SCHEMA
from airflow_refresh_provider.engines.postgres.target_table import CHECKPOINTS

USERS_TABLES = f"""pg_class WHERE relkind IN ('r', 'p') AND relpersistence <> 't' AND oid > 16383 AND NOT relispartition
    AND NOT starts_with(relname, '{CHECKPOINTS}') AND relnamespace IS DISTINCT FROM to_regnamespace('{SCHEMA}')"""
"""What to write after FROM for all tables of the database but ours."""


def passes_row_security(role: str, table: str) -> str:
    """Return the condition that the role sees every row of the table, which is a row of ``pg_class``. For a group, so do its members."""
    is_open = "pg_get_expr(polqual, polrelid) = 'true'"
    policies = f"FROM pg_policy, unnest(polroles) AS bound WHERE polrelid = {table}.oid AND polcmd IN ('r', '*')"
    return f"""(NOT {table}.relrowsecurity
        OR EXISTS (SELECT FROM pg_roles AS it WHERE it.oid = {role} AND (rolsuper OR rolbypassrls))
        OR (NOT {table}.relforcerowsecurity AND pg_has_role({role}, {table}.relowner, 'USAGE'))
        OR (EXISTS (SELECT {policies} AND polpermissive AND {is_open} AND (bound = 0 OR pg_has_role({role}, bound, 'USAGE')))
            AND NOT EXISTS (SELECT {policies} AND NOT polpermissive AND NOT {is_open} AND (0 IN (bound, {role}) OR EXISTS (
                SELECT FROM pg_roles AS member
                WHERE NOT rolsuper AND pg_has_role(member.oid, {role}, 'USAGE') AND pg_has_role(member.oid, bound, 'USAGE'))))))"""


def _reads_sources(role: str) -> str:
    return f"""(NOT EXISTS (SELECT FROM source WHERE NOT (
        has_table_privilege({role}, source.oid, 'SELECT') AND has_schema_privilege({role}, source.relnamespace, 'USAGE')
        AND {passes_row_security(role, "source")})))"""


def hiding_statements(side_tables: str, sources: str, neighbour: str, *, may_open: bool = True) -> str:
    """Return a query for the statements that hide the side tables. The tables and the sources are arrays of OIDs, in SQL.

    ``neighbour`` names a table of ours that keeps its grants, and so shows who was meant to read the side tables. A caller
    that may not know all of the sources turns ``may_open`` off, so that no row security is lifted.
    """
    template = files(__package__).joinpath("privacy.sql").read_text().strip()
    return template.format(
        side_tables=side_tables,
        sources=sources,
        neighbour=literal(neighbour),
        users_tables=USERS_TABLES,
        may_open=may_open,
        grantee_reads_sources=_reads_sources("grantee"),
        person_reads_sources=_reads_sources("person.oid"),
    )
