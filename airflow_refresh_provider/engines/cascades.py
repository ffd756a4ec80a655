"""Cascades that users write by hand, as triggers. Deleting a row only to insert it again must not set one off."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence

POSTGRES_CALLED_CODE = """
    SELECT proname::text, concat(prosrc, pg_get_functiondef(oid)) FROM pg_proc WHERE oid >= 16384 AND prokind IN ('f', 'p')
    UNION ALL SELECT relname::text, proname::text
    FROM pg_trigger JOIN pg_class ON pg_class.oid = tgrelid JOIN pg_proc ON pg_proc.oid = tgfoid
    WHERE NOT tgisinternal AND strpos(tgname, 'airflow_refresh') = 0"""
"""Each of the users' routines with its text, and each table with the routines of its triggers."""
CalledCode = Sequence[tuple[str, str | None]]
"""The name that sets off some code, and its text, or None if that is hidden."""
_REMOVES_ROWS = re.compile(
    r"\b(DELETE\s+(\S+\s+)?FROM\b|THEN\s+DELETE\b|TRUNCATE\s+(?!ON\b|OR\b)[\w\"`%'])", re.IGNORECASE
)


def cascade_of(delete_triggers: Mapping[str, str], called_code: Callable[[], CalledCode]) -> str | None:
    """Say which of these triggers, whose bodies are given by name, deletes rows itself or through code that it names."""
    others = called_code() if delete_triggers else ()
    for trigger, body in delete_triggers.items():
        if _removes_rows(body, others):
            return f"fire the trigger {trigger}, which deletes other rows, for rows that stay"
    return None


def _removes_rows(body: str, called_code: CalledCode) -> bool:
    reached, unreached = [body], list(called_code)
    for text in reached:
        words = set(re.findall(r"\w+", text.lower()))
        named = [(name, code) for name, code in unreached if words.issuperset(re.findall(r"\w+", name.lower()))]
        if _REMOVES_ROWS.search(text) or any(code is None for _, code in named):
            return True
        reached += [code for _, code in named if code]
        unreached = [it for it in unreached if it not in named]
    return False


def needs_a_key(table: str, harm: str) -> str:
    return (
        f"Replacing rows of {table} would {harm}. Nothing was changed. Add a unique index on the query's own key, and "
        "rows are updated in place."
    )
