"""Each system as the contract suite uses it: through an Airflow connection, and as its users' own tools do."""

import json
import os
import sqlite3
import uuid
from contextlib import closing

import pyarrow as pa

from airflow_refresh_provider.engines.folders import open_folder
from airflow_refresh_provider.engines.registry import open_engine
from airflow_refresh_provider.model.naming import named_source
from airflow_refresh_provider.model.source import FileOptions, Source
from airflow_refresh_provider.refresh.run import refresh
from airflow_refresh_provider.runtime import connections
from tests.support import servers
from tests.support.definitions import pipeline_of


class System:
    conn_id, dialect, has_new_rows, compute = "under_test", None, True, None

    def __init__(self, request):
        self.request = request
        self.fixture, self.folder = request.getfixturevalue, request.getfixturevalue("tmp_path")
        self.setenv = self.fixture("monkeypatch").setenv
        self.set_up()
        self.environment = connections.environment(self.conn_id)

    def enter(self, server):
        self.request.addfinalizer(server.__exit__)
        return server.__enter__()

    def set_options(self, **options):
        self.setenv("AIRFLOW__REFRESH__CONNECTIONS", json.dumps({"under_test": options}))
        self.environment = connections.environment(self.conn_id)

    def define(self, **connection):
        self.connection = connection
        self.setenv("AIRFLOW_CONN_UNDER_TEST", json.dumps(connection))

    @property
    def capabilities(self):
        return open_engine(self.environment).capabilities

    def source(self, table):
        return named_source(table, self.conn_id)

    def refresh(self, sql, **options):
        return refresh(
            pipeline_of(sql, dialect=self.dialect, lakehouse=self.conn_id is None, compute=self.compute),
            open_engine(self.environment),
            **options,
        )


class Lakehouse(System):
    conn_id, dialect, options = None, "databricks", None
    endless = "SELECT sum(hash(id + range)) % 2 AS id FROM t, range(100000000000)"

    def set_up(self):
        self.root = str(self.folder)
        self.setenv("AIRFLOW__REFRESH__LAKEHOUSE", self.root)

    @property
    def other_name(self):
        return f"delta.`{self.environment.lakehouse}/main/default/t`"

    def table(self, table):
        from deltalake import DeltaTable

        return DeltaTable(f"{self.root}/main/default/{table}", storage_options=self.options)

    def insert(self, table, *ids):
        from deltalake import write_deltalake

        write_deltalake(
            f"{self.root}/main/default/{table}", pa.table({"id": ids}), mode="append", storage_options=self.options
        )

    def delete(self, table, id_):
        self.table(table).delete(f"id = {id_}")

    def drop(self, table):
        open_folder(f"{self.environment.lakehouse}/main/default/{table}", self.environment.stores).remove_all()

    def ids(self, table):
        return sorted(pa.table(self.table(table).scan())["id"].to_pylist())


class LakehouseOnSpark(Lakehouse):
    compute = "under_test"
    endless = "SELECT max(hash(t.id + many.id)) AS id FROM t, range(10000000000000) AS many"

    def set_up(self):
        super().set_up()
        self.define(
            conn_type="spark_connect", host="127.0.0.1", port=self.fixture(os.environ.get("SPARK_SERVER", "sail")).port
        )


def new_bucket(system):
    import boto3

    endpoint, bucket = system.fixture("s3").endpoint, uuid.uuid4().hex
    keys = {"aws_access_key_id": "dummy", "aws_secret_access_key": "dummy-secret"}
    system.client = boto3.client("s3", endpoint_url=endpoint, region_name="us-east-1", **keys)
    system.client.create_bucket(Bucket=bucket)
    system.options = {**keys, "aws_endpoint_url": endpoint, "aws_region": "us-east-1", "aws_allow_http": "true"}
    system.define(
        conn_type="aws",
        login="dummy",
        password="dummy-secret",
        extra={"endpoint_url": endpoint, "region_name": "us-east-1"},
    )
    return bucket


class LakehouseOnS3(Lakehouse):
    def set_up(self):
        bucket = new_bucket(self)
        self.root = f"s3://{bucket}/lake"
        self.setenv("AIRFLOW__REFRESH__LAKEHOUSE", f"s3://under_test@{bucket}/lake")


class Files(System):
    conn_id = None

    def set_up(self):
        self.root = str(self.folder)
        self.setenv("AIRFLOW__REFRESH__FILE_SETTLE_TIME", "0")

    def source(self, table):
        return Source("files", table, location=f"{self.root}/{table}", files=FileOptions(removals=True))

    def insert(self, table, *ids):
        (self.folder / table).mkdir(exist_ok=True)
        for id_ in ids:
            (self.folder / table / f"{id_}.csv").write_text("x")

    def delete(self, table, id_):
        (self.folder / table / f"{id_}.csv").unlink()


class FilesOnS3(Files):
    def set_up(self):
        self.bucket = new_bucket(self)
        self.root = f"s3://under_test@{self.bucket}"

    def source(self, table):
        found = super().source(table)
        # An empty prefix is an empty folder, so what can be missing is the bucket.
        return found if table == "t" else Source("files", table, location=f"{self.root}-{table}/in", files=found.files)

    def insert(self, table, *ids):
        bucket, prefix = (self.bucket, "t") if table == "t" else (f"{self.bucket}-{table}", "in")
        self.client.create_bucket(Bucket=bucket)
        for id_ in ids:
            self.client.put_object(Bucket=bucket, Key=f"{prefix}/{id_}.csv", Body=b"x")

    def delete(self, table, id_):
        self.client.delete_object(Bucket=self.bucket, Key=f"t/{id_}.csv")


class Iceberg(System):
    def set_up(self):
        from pyiceberg.catalog import load_catalog

        properties = {"type": "sql", "uri": f"sqlite:///{self.folder}/catalog.db", "warehouse": f"file://{self.folder}"}
        self.catalog = load_catalog(self.conn_id, **properties)
        self.catalog.create_namespace("db")
        self.define(conn_type="iceberg", extra=properties)

    def source(self, table):
        return super().source(f"db.{table}")

    def insert(self, table, *ids):
        rows = pa.table({"id": ids})
        self.catalog.create_table_if_not_exists(f"db.{table}", rows.schema).append(rows)

    def delete(self, table, id_):
        self.catalog.load_table(f"db.{table}").delete(f"id = {id_}")


class SqlSystem(System):
    def sql(self, statement):
        with closing(self.connect()) as connection:
            cursor = connection.cursor()
            cursor.execute(statement)
            rows = list(cursor.fetchall()) if cursor.description else None
            connection.commit()
            return rows

    def insert(self, table, *ids):
        self.sql(f"CREATE TABLE IF NOT EXISTS {table} (id int)")
        self.sql(f"INSERT INTO {table} VALUES {', '.join(f'({id_})' for id_ in ids)}")

    def delete(self, table, id_):
        self.sql(f"DELETE FROM {table} WHERE id = {id_}")

    def drop(self, table):
        self.sql(f"DROP TABLE {table}")

    def ids(self, table):
        return [id_ for (id_,) in self.sql(f"SELECT id FROM {table} ORDER BY id")]


class Postgres(SqlSystem):
    dialect, endless = "postgres", "SELECT id FROM t, pg_sleep(600)"
    has_new_rows, other_name = False, "public.t"

    def set_up(self):
        self.pg = self.fixture("pg")
        self.connect = self.pg.connect
        self.setenv("AIRFLOW_CONN_UNDER_TEST", self.pg.server.url(self.pg.name))


class TrackedPostgres(Postgres):
    has_new_rows = True

    def insert(self, table, *ids):
        super().insert(table, *ids)
        self.pg.track(table)


class SQLite(SqlSystem):
    dialect, extra = "sqlite", {"refresh_version_query": "SELECT count(*), sum(id) FROM {table}"}
    endless = "WITH RECURSIVE n (i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT max(i) AS id FROM n, t"

    def set_up(self):
        self.connect = lambda: sqlite3.connect(self.folder / "db")
        self.define(conn_type="sqlite", host=str(self.folder / "db"), extra=self.extra)


class MariaDB(SqlSystem):
    dialect, endless = "mysql", "SELECT benchmark(100000000000, sha2(id, 256)) AS id FROM t"
    server, extra = "mariadb", None

    def set_up(self):
        MySQLdb = servers.module("MySQLdb")

        port, database = self.fixture(self.server).port, f"db_{uuid.uuid4().hex}"
        with closing(MySQLdb.connect("127.0.0.1", "root", port=port)) as admin:
            admin.query(f"CREATE DATABASE {database}")
        self.connect = lambda: MySQLdb.connect("127.0.0.1", "root", port=port, database=database)
        self.define(conn_type="mysql", host="127.0.0.1", port=port, login="root", schema=database, extra=self.extra)

    def is_computing(self):
        return self.sql("SELECT id FROM information_schema.processlist WHERE info LIKE 'CREATE TEMPORARY%'")
