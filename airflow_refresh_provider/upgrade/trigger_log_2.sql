-- Upgrades the tables of airflow-refresh-provider's trigger log from format 1 to 2. No unread row is lost.

-- Writers lock these in any order. Giving way before their deadlock check comes means that none of them fails.
DO $$
DECLARE
    patience text := current_setting('lock_timeout');
BEGIN
    SET LOCAL lock_timeout = '200ms';
    FOR attempt IN 1..20 LOOP
        BEGIN
            LOCK TABLE airflow_refresh.consumers, airflow_refresh.changes, airflow_refresh.captured;
            EXIT;
        EXCEPTION WHEN lock_not_available THEN
            IF attempt = 20 THEN
                RAISE;
            END IF;
            PERFORM pg_sleep(0.05);
        END;
    END LOOP;
    PERFORM set_config('lock_timeout', patience, true);
END $$;

COMMENT ON TABLE airflow_refresh.tracked IS 'format 2';

-- Row policies made pg_dump fail. Views of the old names take their place.
DROP POLICY readers ON airflow_refresh.captured;
DROP POLICY own ON airflow_refresh.consumers;
ALTER TABLE airflow_refresh.captured DISABLE ROW LEVEL SECURITY;
ALTER TABLE airflow_refresh.consumers DISABLE ROW LEVEL SECURITY;
REVOKE ALL ON airflow_refresh.captured, airflow_refresh.consumers FROM PUBLIC;
ALTER TABLE airflow_refresh.captured RENAME TO all_captured;
ALTER TABLE airflow_refresh.consumers RENAME TO all_consumers;
ALTER INDEX airflow_refresh.captured_relid_xid_idx RENAME TO all_captured_relid_xid_idx;
DO $$
DECLARE
    found record;
BEGIN
    FOR found IN
        SELECT conrelid::regclass AS owner, conname FROM pg_constraint
        WHERE conrelid IN ('airflow_refresh.all_captured'::regclass, 'airflow_refresh.all_consumers'::regclass)
    LOOP
        EXECUTE format('ALTER TABLE %s RENAME CONSTRAINT %I TO %I', found.owner, found.conname, 'all_' || found.conname);
    END LOOP;
END $$;

ALTER TABLE airflow_refresh.changes ADD bytes bigint, ADD rewritten_bytes bigint, REPLICA IDENTITY FULL;
ALTER TABLE airflow_refresh.all_captured
    ADD numbers smallint[], ADD partitions oid[], ADD stamps text[], ADD sign smallint, ADD size int, ADD is_first boolean,
    ALTER rows SET STORAGE EXTERNAL, REPLICA IDENTITY FULL;
CREATE INDEX all_captured_rewrites ON airflow_refresh.all_captured (relid, xid) WHERE sign IS NOT NULL;
ALTER TABLE airflow_refresh.all_consumers
    ADD holds boolean DEFAULT true,
    ADD read_bytes bigint DEFAULT 0,
    ADD most_bytes bigint DEFAULT 10737418240,
    ADD dropped_at timestamptz,
    ADD signed boolean DEFAULT false;
CREATE TABLE airflow_refresh.upkeep (relid oid PRIMARY KEY, rests_until timestamptz);

INSERT INTO airflow_refresh.changes
SELECT relid, 0, 0, 0, sum(pg_column_size(rows)) FROM airflow_refresh.all_captured GROUP BY relid;
