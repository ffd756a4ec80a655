"""A target in PostgreSQL: a plain table that is changed in place, so it keeps its indexes, grants and readers.

Its checkpoint is a row of ``_airflow_refresh`` in the same schema. A trigger on the target marks that row when anyone
writes, and our own transaction clears the mark. The trigger is also how we know the table for ours, and
the checkpoint's seal shows the changes that fire no trigger.
"""

from __future__ import annotations

import time
from contextlib import suppress

from airflow_refresh_provider.engines.cancellation import Cancellation
from airflow_refresh_provider.engines.postgres.database import Database, Denied, literal, name
from airflow_refresh_provider.engines.protocols import Counts, Replace, Target
from airflow_refresh_provider.engines.seals import seal_in, with_seal
from airflow_refresh_provider.errors import Conflict, InvalidValue, QueryError
from airflow_refresh_provider.model.pipeline import Pipeline
from airflow_refresh_provider.sql.fields import Field
from airflow_refresh_provider.stored import digest

GUARD = "airflow_refresh_guard"
_CHECKPOINTS = "_airflow_refresh"
_LONGEST_NAME = 63
_PATIENCE_WITH_SNAPSHOTS = 10
# A published table refuses deletes unless it has a replica identity.
_NEEDS_IDENTITY = """
    SELECT true FROM pg_class AS c WHERE oid = to_regclass(%s) AND relreplident = 'd'
        AND NOT EXISTS (SELECT FROM pg_index WHERE indrelid = c.oid AND indisprimary)
        AND EXISTS (SELECT FROM pg_publication_tables WHERE tablename = relname)"""
_STATE_OF_TABLE = f"""
    SELECT relkind::text, guard.tgenabled::text, md5(concat(guard.xmin, columns)), md5(stamps), relfilenode
    FROM pg_class AS c LEFT JOIN pg_trigger AS guard ON tgrelid = c.oid AND tgname = '{GUARD}', LATERAL (
        SELECT string_agg(concat_ws(' ', attnum, attname, atttypid, atttypmod), ',' ORDER BY attnum) AS columns,
            string_agg(xmin::text, ',' ORDER BY attnum) AS stamps
        FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped
    ) AS attributes WHERE c.oid = %s::oid"""
_OLDER_SNAPSHOTS = """
    SELECT pid, backend_xmin::text FROM pg_stat_activity, pg_stat_clear_snapshot()
    WHERE datname = current_database() AND backend_xmin IS NOT NULL AND usesysid IS NOT NULL
        AND application_name <> current_setting('application_name')"""


def is_ours(database: Database, table: int) -> bool:
    return bool(database.value("SELECT true FROM pg_trigger WHERE tgrelid = %s::oid AND tgname = %s", [table, GUARD]))


class PostgresTarget:
    def __init__(self, database: Database, pipeline: Pipeline, cancellation: Cancellation) -> None:
        self._database, self._pipeline, self._cancellation = database, pipeline, cancellation
        schema, self._name = database.locate(pipeline.target)
        self._schema: str = schema or database.value("SELECT current_schema()") or "public"
        if max(len(self._name.encode()), len(self._schema.encode())) > _LONGEST_NAME:
            raise InvalidValue(
                f"PostgreSQL would cut {pipeline.name} off at {_LONGEST_NAME} bytes. Choose a shorter name."
            )
        self.sql = name(self._schema, self._name)
        self._checkpoints = name(self._schema, _CHECKPOINTS)
        self._state = name(self._schema, f"{_CHECKPOINTS}_state_{digest(self._name, length=12)}")

    def try_lock(self) -> bool:
        """Keep other refreshes of this target out until the transaction ends."""
        return bool(self._database.value(f"SELECT pg_try_advisory_xact_lock({self._lock_key})"))

    def wait_for_lock(self) -> None:
        with self._database.transaction():
            self._database.fetch(f"SELECT pg_advisory_xact_lock({self._lock_key})")

    @property
    def _lock_key(self) -> str:
        return f"hashtextextended({literal(f'airflow_refresh {self.sql}')}, 0)"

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

    def _create_checkpoints(self) -> None:
        database = self._database
        with database.transaction():
            database.fetch(
                "SELECT pg_advisory_xact_lock(hashtextextended(%s, 0))", [f"airflow_refresh {self._checkpoints}"]
            )
            if not database.value("SELECT true FROM pg_namespace WHERE nspname = %s", [self._schema]):
                database.fetch(f"CREATE SCHEMA {name(self._schema)}")
            columns = (
                "target name PRIMARY KEY, relation regclass NOT NULL, checkpoint text NOT NULL, edited boolean NOT NULL"
            )
            database.fetch(f"CREATE TABLE IF NOT EXISTS {self._checkpoints} ({columns})")
            body = f"BEGIN UPDATE {self._checkpoints} SET edited = true WHERE relation = TG_RELID AND NOT edited; RETURN NULL; END"
            database.fetch(
                f"CREATE OR REPLACE FUNCTION {name(self._schema, GUARD)}() RETURNS trigger LANGUAGE plpgsql "
                f"SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS {literal(body)}"
            )

    def _oid(self, table: str) -> int | None:
        oid: int | None = self._database.value("SELECT to_regclass(%s)::oid", [table])
        return oid

    def describe(self) -> Target:
        if (oid := self._oid(self.sql)) is None:
            return Target()
        if not (found := self._database.fetch(_STATE_OF_TABLE, [oid])):
            raise Conflict(f"{self._pipeline.name} was created as the refresh began.")
        [(kind, guard, *seal)] = found
        if kind not in ("r", "p"):
            raise InvalidValue(f"{self._pipeline.name} exists and is not a table. Drop it, or choose another name.")
        ours = guard is not None
        rows = self._database.fetch(
            f"SELECT checkpoint, edited FROM {self._checkpoints.replace('%', '%%')} WHERE target = %s AND relation = %s::oid",
            [self._name, oid],
        )
        checkpoint, edited = rows[0] if rows and ours else (None, True)
        # A streaming table's columns are the user's to widen or add to. A view would be recomputed without them.
        if checkpoint and self._pipeline.kind == "materialized_view" and (sealed := seal_in(checkpoint)):
            was_rewritten = sealed[1] != seal[1] and sealed[2] != seal[2]
            edited = edited or guard == "D" or sealed[0] != seal[0] or was_rewritten
        return Target(True, ours, checkpoint, edited, self.fields, self.state)

    def fields(self) -> list[Field]:
        return self._database.fields(f"SELECT * FROM {self.sql}")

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
            self._alter(current, wanted)
            database.fetch(f"INSERT INTO {self.sql} ({columns}) {sql}")
            return Counts(write.rows, deleted)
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

    def state(self) -> str | None:
        return self._state if self._oid(self._state) else None

    def keep_state(self, staged: str | None) -> None:
        self._database.fetch(f"DROP TABLE IF EXISTS {self._state}")
        if staged:
            self._database.fetch(f"CREATE TABLE {self._state} AS SELECT * FROM {staged}")

    def record(self, checkpoint: str) -> None:
        database, pipeline = self._database, self._pipeline
        oid = self._oid(self.sql)
        [(_, guard, *seal)] = database.fetch(_STATE_OF_TABLE, [oid])
        if guard is None:
            database.fetch(
                f"CREATE TRIGGER {GUARD} AFTER INSERT OR UPDATE OR DELETE OR TRUNCATE ON {self.sql} "
                f"FOR EACH STATEMENT EXECUTE FUNCTION {name(self._schema, GUARD)}()"
            )
        if guard in (None, "D"):
            with suppress(Denied), database.transaction():  # Only the table's owner may.
                database.fetch(f"ALTER TABLE {self.sql} ENABLE ALWAYS TRIGGER {GUARD}")
            [(_, _, *seal)] = database.fetch(_STATE_OF_TABLE, [oid])
        checkpoint = with_seal(checkpoint, seal)
        comments = {f"COLUMN {self.sql}.{name(column.name)}": column.comment for column in pipeline.columns}
        for subject, comment in {f"TABLE {self.sql}": pipeline.comment, **comments}.items():
            if comment:
                database.fetch(f"COMMENT ON {subject} IS {literal(comment)}")
        database.fetch(
            f"INSERT INTO {self._checkpoints} VALUES ({literal(self._name)}, {literal(self.sql)}, {literal(checkpoint)}, false) "
            "ON CONFLICT (target) DO UPDATE SET relation = excluded.relation, checkpoint = excluded.checkpoint, edited = false"
        )
