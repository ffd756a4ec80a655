-- Upgrades airflow-refresh-provider's trigger log from format 2 to 3, whose views and functions hide more.
COMMENT ON TABLE airflow_refresh.tracked IS 'format 3';
ALTER TABLE airflow_refresh.all_captured ALTER rows SET STATISTICS 0;
