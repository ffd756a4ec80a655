"""Who may read a pipeline's states: only the roles that may read all of its sources."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from airflow_refresh_provider.engines.postgres.database import Database, literal
from airflow_refresh_provider.engines.postgres.failures import Denied
from airflow_refresh_provider.engines.postgres.privacy import USERS_TABLES, hiding_statements
from airflow_refresh_provider.engines.postgres.relations import ResolvedSource, resolve
from airflow_refresh_provider.engines.postgres.snapshot import SourcesInSnapshot
from airflow_refresh_provider.engines.postgres.target_table import TargetTable
from airflow_refresh_provider.model import naming
from airflow_refresh_provider.model.source import Source

_NAMES = """
    SELECT current_database(), (SELECT nspname FROM pg_namespace WHERE oid = relnamespace), relname
    FROM pg_class WHERE oid > 16383 AND relkind IN ('r', 'p', 'v', 'm', 'f')"""


class Hiding(NamedTuple):
    """What came of hiding a target's states."""

    has_changed_grants: bool = False
    warnings: list[str] = []


def hide_states(sources: SourcesInSnapshot, target: TargetTable, states: set[str]) -> Hiding:
    """Hide a pipeline's states, in its refresh's transaction and once the target is described."""
    if not states:
        return Hiding()
    pipeline, known = sources.pipeline, list(sources.resolved.values())
    earlier = set(target.state_sources) - {source.head.parts for source in known}
    if earlier:
        known += _resolve(sources.database, [naming.table(parts) for parts in earlier])
    is_earlier_one_missing = len(known) < len(sources.resolved) + len(earlier)
    is_one_missing = is_earlier_one_missing or any(
        it.kind == "table" and it.key not in sources.resolved for it in pipeline.sources
    )
    # A source that the pipeline can't do without will be back. Any other is gone, but its events or totals are kept.
    has_lost_a_source = pipeline.has_durable_state and is_one_missing and not sources.error
    reads_a_function = any(source.kind == "unknown" for source in pipeline.sources)
    tables = _tables_behind(known)
    if has_lost_a_source or reads_a_function:  # Nobody can tell who may see those values.
        tables += f" || ARRAY(SELECT oid FROM {USERS_TABLES})"
    return _hide(sources.database, target, states, tables, may_open=bool(target.state_sources) and not is_one_missing)


def hide_all_states(
    database: Database, source_keys: Mapping[Source, Iterable[str]], announce: Callable[[str], None]
) -> list[str]:
    """Hide these targets' states for ``track``, which knows their sources only by key. Returns warnings."""
    spellings = (naming.table(parts[start:]) for parts in database.fetch(_NAMES) for start in range(3))
    by_key, warnings = {source.key: source for source in spellings}, []
    for target, keys in source_keys.items():
        table = TargetTable(database, target)
        with database.transaction():
            if not (states := table.states.names()):
                continue
            tables = _tables_behind(_resolve(database, [by_key[key] for key in keys if key in by_key]))
            # A running refresh is waited for only if its states show too much.
            if _needed(database, table, states, tables, may_open=False):
                if not database.try_lock(table.sql):
                    announce(f"Waiting for the running refresh of {table.sql}, to take back grants on its states.")
                    database.wait_for_lock(table.sql)
                warnings += _hide(database, table, table.states.names(), tables, may_open=False).warnings
    return warnings


def _resolve(database: Database, sources: list[Source]) -> list[ResolvedSource]:
    with database.without_jit():
        return [it for it in resolve(database, sources).values() if isinstance(it, ResolvedSource)]


def _tables_behind(sources: list[ResolvedSource]) -> str:
    return f"ARRAY{sorted({relation.base for source in sources for relation in source.relations})}::oid[]"


def _needed(database: Database, target: TargetTable, states: set[str], tables: str, *, may_open: bool) -> str:
    """Return the statements that would make the states' grants match the tables'."""
    oids = ", ".join(f"to_regclass({literal(target.states.sql(state))})" for state in states)
    query = hiding_statements(f"ARRAY[{oids}]::oid[]", tables, target.checkpoints, may_open=may_open)
    with database.without_jit():
        return "; ".join(statement for (statement,) in database.fetch(query))


def _hide(database: Database, target: TargetTable, states: set[str], tables: str, *, may_open: bool) -> Hiding:
    needed = partial(_needed, database, target, states, tables, may_open=may_open)
    if not (statements := needed()):
        return Hiding()
    with suppress(Denied), database.transaction():
        database.fetch(statements)
    # For a role that doesn't own a table, REVOKE does nothing and succeeds.
    if not (left := needed()):
        return Hiding(has_changed_grants=True)
    warning = (
        f"The grants on the states of {target.sql} don't match those on its sources, and another role owns the states. "
        f"Have that role run: {left}"
    )
    return Hiding(left != statements, [warning])
