-- Upgrades the trigger log of airflow-refresh-provider from format 1 to 2. No unread row is lost.
COMMENT ON TABLE airflow_refresh.tracked IS 'format 2';

-- A publication FOR ALL TABLES refuses deletes from a table that has no replica identity.
ALTER TABLE airflow_refresh.changes REPLICA IDENTITY FULL;
ALTER TABLE airflow_refresh.captured REPLICA IDENTITY FULL;
