"""Cascades that users write by hand, as triggers. Deleting a row only to insert it again must not set one off.

A trigger's text doesn't tell what it does, so a write looks at what was done, and is rolled back.
"""

from __future__ import annotations

from collections.abc import Sequence

POSTGRES_REMOVALS_ELSEWHERE = """
    WITH RECURSIVE family (oid) AS (SELECT {table}::oid UNION SELECT inhrelid FROM pg_inherits, family WHERE inhparent = family.oid),
    others AS (
        SELECT pg_class.oid, mode FROM pg_locks JOIN pg_class ON pg_class.oid = relation
        WHERE pid = pg_backend_pid() AND relkind = 'r' AND relpersistence <> 't' AND relation NOT IN (TABLE family))
    SELECT CASE WHEN current_setting('track_counts')::boolean THEN count(*) FILTER (WHERE mode = 'AccessExclusiveLock')
        + coalesce(sum(pg_stat_get_xact_tuples_deleted(oid)) FILTER (WHERE mode = 'RowExclusiveLock'), 0) END
    FROM others"""
"""A number that rises when this transaction deletes from another table, or truncates one. NULL if the server doesn't count."""


def cascade_of(triggers: Sequence[str]) -> str:
    culprit = f"the trigger {' or '.join(triggers)}" if triggers else "a trigger or a rule"
    return f"fire {culprit}, which deletes other rows, for rows that stay"


def needs_a_key(table: str, harm: str) -> str:
    return (
        f"Replacing rows of {table} would {harm}. Nothing was changed. Add a unique index on the query's own key, and "
        "rows are updated in place."
    )
