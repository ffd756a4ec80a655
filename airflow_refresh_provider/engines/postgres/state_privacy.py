"""Who may read a pipeline's states: only the roles that may read all of its sources."""

from __future__ import annotations

import json
from collections.abc import Mapping
from contextlib import suppress

from airflow_refresh_provider.engines.postgres.database import Database, Denied, literal
from airflow_refresh_provider.engines.postgres.locks import try_lock
from airflow_refresh_provider.engines.postgres.privacy import USERS_TABLES, hiding_statements
from airflow_refresh_provider.engines.postgres.relations import ResolvedSource, resolve
from airflow_refresh_provider.engines.postgres.target_table import TargetTable, stored_checkpoints
from airflow_refresh_provider.model import naming
from airflow_refresh_provider.model.pipeline import Pipeline

_NAMES = """
    SELECT current_database(), (SELECT nspname FROM pg_namespace WHERE oid = relnamespace), relname
    FROM pg_class WHERE oid > 16383 AND relkind IN ('r', 'p', 'v', 'm', 'f')"""


class StatePrivacy:
    """Hides one pipeline's states as it is refreshed."""

    def __init__(self, database: Database, pipeline: Pipeline, target: TargetTable, warnings: list[str]) -> None:
        self._database, self._pipeline, self._target, self._warnings = database, pipeline, target, warnings

    def hide_stored(self) -> None:
        """Before the refresh's transaction, which commits nothing if it fails or finds no change."""
        if not (states := self._target.state_tables()):
            return
        with self._database.transaction():
            if try_lock(self._database, self._target.sql):  # Otherwise another refresh has just done this.
                self._target.describe()
                self._hide(states)

    def hide_created(self) -> None:
        """Before the commit that shows new states."""
        if states := self._target.state_tables():
            self._hide(states)

    def _hide(self, states: list[str]) -> None:
        database, pipeline = self._database, self._pipeline
        remembered = [naming.table(parts) for parts in self._target.state_sources]
        database.fetch("SET LOCAL jit = off")
        found = resolve(database, [*remembered, *(source for source in pipeline.sources if source.kind == "table")])
        missing = {key for key, source in found.items() if not isinstance(source, ResolvedSource)}
        # A source that the pipeline can't do without will be back. Any other is gone, but its events are kept.
        has_lost_a_source = pipeline.cdc and missing and not any(it.key in missing for it in pipeline.lasting_sources)
        reads_a_function = any(source.kind == "unknown" for source in pipeline.sources)
        tables = _tables_behind(found)
        if has_lost_a_source or reads_a_function:  # Nobody can tell who may see those values.
            tables += f" || ARRAY(SELECT oid FROM {USERS_TABLES})"
        query = _query(self._target, states, tables, may_open=bool(remembered) and not missing)
        self._warnings += _carry_out(database, self._target, query)


def hide_all_states(database: Database) -> list[str]:
    """For ``track``, which knows each target's sources only by the names in its checkpoint. Gives warnings."""
    spellings = (naming.table(parts[start:]) for parts in database.fetch(_NAMES) for start in range(3))
    by_key, warnings = {source.key: source for source in spellings}, []
    for target, text in stored_checkpoints(database).items():
        table, checkpoint = TargetTable(database, target), json.loads(text)
        positions = [checkpoint.get("positions", checkpoint.get("versions", {})), *checkpoint.get("flows", {}).values()]
        with database.transaction():
            if (states := table.state_tables()) and try_lock(database, table.sql):
                database.fetch("SET LOCAL jit = off")
                found = resolve(database, [by_key[key] for keys in positions for key in keys if key in by_key])
                query = _query(table, states, _tables_behind(found), may_open=False)
                warnings += _carry_out(database, table, query)
    return warnings


def _carry_out(database: Database, target: TargetTable, query: str) -> list[str]:
    """Run the statements that the query gives. Gives a warning if this role can't."""
    if not (statements := database.fetch(query)):
        return []
    with suppress(Denied), database.transaction():
        database.fetch("; ".join(statement for (statement,) in statements))
    # For a role that doesn't own a table, REVOKE does nothing and succeeds.
    if not (left := database.fetch(query)):
        return []
    return [
        f"The grants on the states of {target.sql} don't match those on its sources, and another role owns the states. "
        f"Have that role run: {'; '.join(statement for (statement,) in left)}"
    ]


def _tables_behind(sources: Mapping[str, object]) -> str:
    found = [source for source in sources.values() if isinstance(source, ResolvedSource)]
    return f"ARRAY{sorted({relation.base for source in found for relation in source.relations})}::oid[]"


def _query(target: TargetTable, states: list[str], sources: str, *, may_open: bool) -> str:
    oids = ", ".join(f"to_regclass({literal(table)})" for table in states)
    return hiding_statements(f"ARRAY[{oids}]::oid[]", sources, target.checkpoints, may_open=may_open)
