"""Writing a target in PostgreSQL. It is changed in place, so it keeps its indexes, grants and readers."""

from __future__ import annotations

import time

from airflow_refresh_provider.engines.cancellation import Cancellation
from airflow_refresh_provider.engines.postgres.database import Database, literal, name
from airflow_refresh_provider.engines.postgres.patching import INDEX_PREFIX, index_columns, replace_rows
from airflow_refresh_provider.engines.postgres.target_table import TargetTable, is_ours
from airflow_refresh_provider.engines.protocols import Counts, Patch, Replace
from airflow_refresh_provider.errors import QueryError
from airflow_refresh_provider.model.pipeline import Pipeline
from airflow_refresh_provider.sql.fields import Field

_PATIENCE_WITH_SNAPSHOTS = 10
_WORTH_A_CHECKSUM = 10_000
# A published table refuses deletes unless it has a replica identity.
_NEEDS_IDENTITY = """
    SELECT true FROM pg_class AS c WHERE oid = to_regclass(%s) AND relreplident = 'd'
        AND NOT EXISTS (SELECT FROM pg_index WHERE indrelid = c.oid AND indisprimary)
        AND EXISTS (SELECT FROM pg_publication_tables WHERE tablename = relname)"""
_OLDER_SNAPSHOTS = """
    SELECT pid, backend_xmin::text FROM pg_stat_activity, pg_stat_clear_snapshot()
    WHERE datname = current_database() AND backend_xmin IS NOT NULL AND usesysid IS NOT NULL
        AND application_name <> current_setting('application_name')"""


class PostgresTarget(TargetTable):
    def __init__(self, database: Database, pipeline: Pipeline, cancellation: Cancellation) -> None:
        super().__init__(database, pipeline.target)
        self._pipeline, self._cancellation = pipeline, cancellation

    def prepare(self) -> None:
        """What comes before the refresh's transaction, since it would hold a lock for too long in there."""
        [(has_checkpoints, publishes)] = self._database.fetch(
            "SELECT to_regclass(%s) IS NOT NULL, EXISTS (SELECT FROM pg_publication)", [self._checkpoints]
        )
        needs_identity = publishes and self._database.value(_NEEDS_IDENTITY, [self.sql])
        if not has_checkpoints:
            self._create_checkpoints()
        if needs_identity and (self._pipeline.options.adopt or is_ours(self._database, self._oid(self.sql) or 0)):
            with self._database.transaction():
                self._database.fetch(f"ALTER TABLE {self.sql} REPLICA IDENTITY FULL")

    def _has_checkpoints(self) -> bool:
        """``prepare`` has seen to it."""
        return True

    def misplaces_columns(self, sql: str) -> bool:
        """PostgreSQL can't move a column, and making the table again would lose its indexes and grants."""
        may_be_dropped = not self._pipeline.options.adopt and not self._pipeline.cdc
        return may_be_dropped and self.fields() != self._database.fields(sql)

    def replace(self, write: Replace) -> Counts | None:
        """Write only the difference. None if there was none, and the write asks to compare."""
        database, sql = self._database, write.sql
        if not self._oid(self.sql):
            database.fetch(f"CREATE TABLE {self.sql} AS {sql}")
            return Counts(write.rows, 0)
        wanted, current = database.fields(sql), self.fields()
        columns = ", ".join(name(field.name) for field in wanted)
        if set(wanted) != set(current):
            if any(dict(current).get(column, type_) != type_ for column, type_ in wanted):
                self._wait_for_older_snapshots()
            deleted = database.value(f"WITH _gone AS (DELETE FROM {self.sql} RETURNING 1) SELECT count(*) FROM _gone")
            database.fetch(f"DROP INDEX IF EXISTS {name(self._schema, f'{INDEX_PREFIX}{self._oid(self.sql)}')}")
            self._alter(current, wanted)
            database.fetch(f"INSERT INTO {self.sql} ({columns}) {sql}")
            return Counts(write.rows, deleted)
        if write.compare and write.rows > _WORTH_A_CHECKSUM and self._holds(write, wanted):
            return None
        # By each row's text, since some types have no equality, and 1.0 and 1.00 don't look the same.
        line = f'ROW({columns})::text COLLATE "C"'
        # The insert waits for the delete's count, or a unique index would meet both versions of a row.
        [(inserted, deleted)] = database.fetch(f"""
                WITH _new AS MATERIALIZED (SELECT *, {line} AS _line FROM ({sql}) AS _result),
                _old AS MATERIALIZED (SELECT tableoid AS _table, ctid AS _place, {line} AS _line FROM {self.sql}),
                _differing AS MATERIALIZED (
                    SELECT _line, sum(_n) AS _net, max(_n) > 0 AS _is_new, min(_n) < 0 AS _is_old
                    FROM (SELECT _line, 1 AS _n FROM _new UNION ALL SELECT _line, -1 FROM _old) AS _both
                    GROUP BY _line HAVING sum(_n) <> 0),
                _deleted AS (
                    DELETE FROM {self.sql} AS _target USING (
                        SELECT _table, _place FROM _old JOIN _differing USING (_line) WHERE _is_old OFFSET 0) AS _gone
                    WHERE _target.tableoid = _gone._table AND _target.ctid = _gone._place RETURNING 1),
                _inserted AS (
                    INSERT INTO {self.sql} ({columns}) SELECT {columns} FROM _new JOIN _differing USING (_line)
                    WHERE _is_new AND (SELECT count(*) FROM _deleted) >= 0)
                SELECT coalesce(sum(greatest(_net, 0)), 0)::bigint, coalesce(sum(greatest(-_net, 0)), 0)::bigint
                FROM _differing""")
        if not write.compare:
            return Counts(write.rows, write.rows - inserted + deleted)
        return Counts(inserted, deleted) if inserted or deleted else None

    def _holds(self, write: Replace, fields: list[Field]) -> bool:
        """Whether the target has these very rows, by a checksum, which takes a quarter of the time of pairing them."""
        if self._count() != write.rows:
            return False
        row_hash = "0"
        for value in (name(field.name) for field in fields):
            row_hash = f"hashtextextended(coalesce({value}::text, '') COLLATE \"C\", {row_hash} # num_nulls({value}))"
        new, old = (
            self._database.value(f"SELECT sum({row_hash}) FROM {rows} AS _rows")
            for rows in (f"({write.sql})", self.sql)
        )
        return bool(new == old)

    def _wait_for_older_snapshots(self) -> None:
        """Changing a column's type rewrites the table, which then looks empty to any snapshot from before."""
        deadline = time.monotonic() + _PATIENCE_WITH_SNAPSHOTS
        older = set(self._database.fetch(_OLDER_SNAPSHOTS))
        while older:
            self._cancellation.check()
            if time.monotonic() > deadline:
                raise QueryError(
                    f"A column of {self._pipeline.name} changes its type, which would show an empty table to the open "
                    f"transactions of the processes {', '.join(str(pid) for pid, _ in sorted(older))}. Nothing was "
                    "changed. Refresh again once they have ended, or drop the table first."
                )
            time.sleep(0.05)
            older &= set(self._database.fetch(_OLDER_SNAPSHOTS))

    def append(self, sql: str) -> None:
        wanted, current = self._database.fields(sql), self.fields()
        known = {field.name for field in current}
        self._alter([], [field for field in wanted if field.name not in known])
        self._database.fetch(f"INSERT INTO {self.sql} ({', '.join(name(field.name) for field in wanted)}) {sql}")

    def patch(self, write: Patch) -> None:
        database, names = self._database, [field.name for field in self._database.fields(write.sql)]
        lookup = index_columns(database, self.sql, names)
        replace_rows(database, self.sql, list(map(name, names)), write.deleted_sql, write.sql, lookup)

    def _alter(self, current: list[Field], wanted: list[Field]) -> None:
        have, want = dict(current), dict(wanted)
        steps = [f"DROP COLUMN {name(column)}" for column in have if column not in want]
        for column, type_ in wanted:
            if column not in have:
                steps.append(f"ADD COLUMN {name(column)} {type_}")
            elif have[column] != type_:
                steps.append(f"ALTER COLUMN {name(column)} TYPE {type_} USING NULL")
        if steps:
            self._database.fetch(f"ALTER TABLE {self.sql} {', '.join(steps)}")

    def keep_state(self, staged: str | None) -> None:
        self._database.fetch(f"DROP TABLE IF EXISTS {self._state}")
        if staged:
            self._database.fetch(f"CREATE TABLE {self._state} AS SELECT * FROM {staged}")

    def record(self, checkpoint: str) -> int:
        """Returns the table's OID."""
        database, pipeline = self._database, self._pipeline
        comments = {f"COLUMN {self.sql}.{name(column.name)}": column.comment for column in pipeline.columns}
        for subject, comment in {f"TABLE {self.sql}": pipeline.comment, **comments}.items():
            if comment:
                database.fetch(f"COMMENT ON {subject} IS {literal(comment)}")
        return self.store(checkpoint)
