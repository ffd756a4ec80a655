-- The trigger log of airflow-refresh-provider, format 2. Rows are keyed by the table, or by a partition's root.
CREATE SCHEMA IF NOT EXISTS airflow_refresh;
GRANT USAGE ON SCHEMA airflow_refresh TO PUBLIC;

-- The partitions, and the state of their triggers, that `track` last vouched for.
CREATE TABLE airflow_refresh.tracked (relid oid, member oid, seal text NOT NULL, PRIMARY KEY (relid, member));
COMMENT ON TABLE airflow_refresh.tracked IS 'format 2';

-- A row for each statement, so writers never wait for each other. Read as sums: a maximum would miss late commits.
CREATE TABLE airflow_refresh.changes (relid oid NOT NULL, inserts bigint, rewrites bigint, gaps bigint);
CREATE INDEX ON airflow_refresh.changes (relid);

-- Who reads a table's new rows, and the snapshot that each has read up to.
CREATE TABLE airflow_refresh.consumers (
    relid oid,
    target text,
    target_oid oid,
    snapshot pg_snapshot,
    role name NOT NULL DEFAULT current_user,
    since timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (relid, target)
);

-- Inserted rows in their text form, which every type survives, until all consumers have read them.
CREATE TABLE airflow_refresh.captured (relid oid NOT NULL, xid xid8 NOT NULL, columns name[], rows text[]);
CREATE INDEX ON airflow_refresh.captured (relid, xid);

-- A publication FOR ALL TABLES refuses deletes from a table that has no replica identity.
ALTER TABLE airflow_refresh.changes REPLICA IDENTITY FULL;
ALTER TABLE airflow_refresh.captured REPLICA IDENTITY FULL;

GRANT SELECT ON airflow_refresh.tracked, airflow_refresh.changes, airflow_refresh.captured TO PUBLIC;
GRANT SELECT, INSERT, UPDATE, DELETE ON airflow_refresh.consumers TO PUBLIC;
ALTER TABLE airflow_refresh.captured ENABLE ROW LEVEL SECURITY;
CREATE POLICY readers ON airflow_refresh.captured
    USING (has_table_privilege(relid, 'SELECT') AND NOT row_security_active(relid));
ALTER TABLE airflow_refresh.consumers ENABLE ROW LEVEL SECURITY;
CREATE POLICY own ON airflow_refresh.consumers
    USING (pg_has_role(role, 'USAGE') AND has_table_privilege(relid, 'SELECT'));

CREATE FUNCTION airflow_refresh.log_change() RETURNS trigger LANGUAGE plpgsql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp SET DateStyle = ISO SET IntervalStyle = postgres SET extra_float_digits = 3 AS $$
#variable_conflict use_variable
DECLARE
    root oid := coalesce(pg_partition_root(TG_RELID), TG_RELID);
    capture boolean;
BEGIN
    IF TG_OP <> 'TRUNCATE' THEN
        IF NOT EXISTS (SELECT FROM touched) THEN
            RETURN NULL;
        END IF;
    END IF;
    IF TG_OP <> 'INSERT' THEN
        INSERT INTO airflow_refresh.changes VALUES (root, 0, 1, 0);
        RETURN NULL;
    END IF;
    -- An older snapshot could miss a new consumer, so such writers always capture.
    IF current_setting('transaction_isolation') <> 'read committed' THEN
        capture := true;
    ELSE
        capture := EXISTS (
            SELECT FROM airflow_refresh.consumers
            WHERE relid = root AND (target_oid IS NULL OR EXISTS (SELECT FROM pg_class WHERE oid = target_oid)));
    END IF;
    INSERT INTO airflow_refresh.changes VALUES (root, 1, 0, (NOT capture)::int);
    IF capture THEN
        INSERT INTO airflow_refresh.captured
        SELECT root, pg_current_xact_id(),
            ARRAY(SELECT attname FROM pg_attribute WHERE attrelid = TG_RELID AND attnum > 0 AND NOT attisdropped ORDER BY attnum),
            array_agg(numbered.line)
        FROM (SELECT format('%s', ROW(touched.*)) AS line, row_number() OVER () / 200 AS batch FROM touched) AS numbered
        GROUP BY numbered.batch;
    END IF;
    RETURN NULL;
END $$;
REVOKE EXECUTE ON FUNCTION airflow_refresh.log_change() FROM PUBLIC;

-- Folds a table's log into one row, and drops what every consumer has read. No sum or unread row changes.
CREATE FUNCTION airflow_refresh.tidy(root oid) RETURNS void LANGUAGE plpgsql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF NOT pg_try_advisory_xact_lock(hashtext('airflow_refresh.tidy'), root::int) THEN
        RETURN;
    END IF;
    WITH folded AS (DELETE FROM airflow_refresh.changes WHERE relid = root RETURNING *)
    INSERT INTO airflow_refresh.changes SELECT relid, sum(inserts), sum(rewrites), sum(gaps) FROM folded GROUP BY relid;
    DELETE FROM airflow_refresh.consumers WHERE relid = root AND CASE
        WHEN target_oid IS NULL THEN since < now() - interval '7 days'
        ELSE NOT EXISTS (SELECT FROM pg_class WHERE oid = target_oid) END;
    DELETE FROM airflow_refresh.captured WHERE relid = root AND NOT EXISTS (
        SELECT FROM airflow_refresh.consumers
        WHERE relid = root AND (snapshot IS NULL OR NOT pg_visible_in_snapshot(captured.xid, snapshot)));
END $$;
