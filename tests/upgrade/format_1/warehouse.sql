BEGIN TRANSACTION;
CREATE TABLE "_airflow_refresh" (target_key VARCHAR(16) PRIMARY KEY, target_name VARCHAR, revision VARCHAR(16), state VARCHAR);
INSERT INTO "_airflow_refresh" VALUES('aa82eb35a8424fd4','v','537b6c0d2babe463','{"kind":"materialized_view","fingerprint":"d4ff628fca180ee2","versions":{"t":"966e35ebbaade9e4"},"life_id":"5b7dff319b0342e3b8f014f4c46e9b82","data_id":"7da8c9c0c37548f1959d801c8482bf29","rows":1,"rows_ever_written":1,"at":1798204745.5368752,"result":"recomputed","violations":{},"format":1}');
CREATE TABLE t (id int);
INSERT INTO "t" VALUES(1);
INSERT INTO "t" VALUES(2);
CREATE TABLE v(mean);
INSERT INTO "v" VALUES(1.5);
COMMIT;
