-- The tables of airflow-refresh-provider's trigger log. Rows are keyed by the table, or by a partition's root.
CREATE SCHEMA IF NOT EXISTS airflow_refresh;
GRANT USAGE ON SCHEMA airflow_refresh TO PUBLIC;

-- The partitions, and the state of their triggers, that `track` last vouched for.
CREATE TABLE airflow_refresh.tracked (relid oid, member oid, seal text NOT NULL, PRIMARY KEY (relid, member));
COMMENT ON TABLE airflow_refresh.tracked IS 'format 3';

-- A row for each statement, so writers never wait for each other. Read as sums: a maximum would miss late commits.
CREATE TABLE airflow_refresh.changes (
    relid oid NOT NULL, inserts bigint, rewrites bigint, gaps bigint, bytes bigint, rewritten_bytes bigint
);
CREATE INDEX ON airflow_refresh.changes (relid);

-- Who reads a table's new rows, and how far each has read: a snapshot, and the sum of changes.bytes in it.
-- One with more than most_bytes unread stops holding rows, and dropped_at says when.
-- One that is signed reads updated and deleted rows too, and counts changes.rewritten_bytes as well.
CREATE TABLE airflow_refresh.all_consumers (
    relid oid,
    target text,
    target_oid oid,
    snapshot pg_snapshot,
    role name NOT NULL DEFAULT current_user,
    since timestamptz NOT NULL DEFAULT now(),
    holds boolean DEFAULT true,
    read_bytes bigint DEFAULT 0,
    most_bytes bigint DEFAULT 10737418240,
    dropped_at timestamptz,
    signed boolean DEFAULT false,
    PRIMARY KEY (relid, target)
);

-- Changed rows in their text form, which every type survives, until all consumers have read them.
-- With them go their columns' names, numbers and catalog rows at the time, and the partitions that they may have gone to.
-- The sign is NULL for an insert, -1 for rows as they were and 1 for rows as updated. Each statement has one first array.
CREATE TABLE airflow_refresh.all_captured (
    relid oid NOT NULL, xid xid8 NOT NULL, columns name[], rows text[], numbers smallint[], partitions oid[], stamps text[],
    sign smallint, size int, is_first boolean
);
-- Compressing the rows would double what they cost their writer.
ALTER TABLE airflow_refresh.all_captured ALTER rows SET STORAGE EXTERNAL;
-- The planner's samples would outlast the rows, even erased ones.
ALTER TABLE airflow_refresh.all_captured ALTER rows SET STATISTICS 0;
CREATE INDEX ON airflow_refresh.all_captured (relid, xid);
CREATE INDEX all_captured_rewrites ON airflow_refresh.all_captured (relid, xid) WHERE sign IS NOT NULL;

-- When writers may next trim each table's log.
CREATE TABLE airflow_refresh.upkeep (relid oid PRIMARY KEY, rests_until timestamptz);

-- A publication FOR ALL TABLES refuses deletes from a table that has no replica identity.
ALTER TABLE airflow_refresh.changes REPLICA IDENTITY FULL;
ALTER TABLE airflow_refresh.all_captured REPLICA IDENTITY FULL;

GRANT SELECT ON airflow_refresh.tracked, airflow_refresh.changes TO PUBLIC;
