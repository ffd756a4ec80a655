"""The SQL side of each stand-in: statements in the vendor's dialect, run on DuckDB."""

import re
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass, field

import duckdb
import pyarrow as pa
import sqlglot
from sqlglot import exp
from sqlglot.optimizer.normalize_identifiers import normalize_identifiers

from airflow_refresh_provider.sql.trees import cte_of


class Missing(Exception):
    pass


@dataclass
class Table:
    query: str | None = None
    properties: dict = field(default_factory=dict)
    id: str = field(default_factory=lambda: str(uuid.uuid4()))
    created: int = field(default_factory=time.time_ns)
    changed: int = field(default_factory=time.time_ns)
    reads: list = field(default_factory=list)
    extras: dict = field(default_factory=dict)
    """What a test adds to the API's description of it."""
    attached: dict = field(default_factory=dict)
    """By kind and column, which is None for the whole table. It goes with its column, or when the table is replaced."""
    shown_if: str | None = None
    """The condition of a row policy that also binds the client."""
    session: object = None
    """The only one that sees a temporary table."""

    def all_of(self, kind):
        return {column: value for (its_kind, column), value in self.attached.items() if its_kind == kind}


class Database:
    """``commands`` has the statements that only the vendor knows, by pattern. ``kept`` names the kinds of attachment that
    survive CREATE OR REPLACE, and ``check`` raises for a statement that the vendor would refuse.
    """

    def __init__(self, dialect, schema, commands=None, on_write=lambda name: None, kept=(), check=lambda tree: None):
        self.kept, self.check = kept, check
        self.dialect, self.schema, self.commands, self.on_write = dialect, schema, commands or {}, on_write
        self.duck = duckdb.connect(config={"threads": 1})
        self.duck.execute(f'ATTACH \':memory:\' AS "{schema[0]}"; CREATE SCHEMA "{schema[0]}"."{schema[1]}"')
        self.tables, self.statements, self.running = {}, [], set()
        self.write_lock, self.pool = threading.Lock(), ThreadPoolExecutor(8)

    def name(self, table):
        if isinstance(table, str):
            table = self.normalize(exp.to_table(table, dialect=self.dialect))
        parts = tuple(part.name for part in table.parts if part.name != "_SESSION")
        return self.schema[: 3 - len(parts)] + parts

    def normalize(self, tree):
        return tree if self.dialect == "bigquery" else normalize_identifiers(tree, self.dialect)

    def find(self, text):
        if (name := self.name(text)) not in self.tables:
            raise Missing(".".join(name))
        return self.tables[name]

    def listed(self):
        """The tables that the schema's readers see."""
        return {name: table for name, table in list(self.tables.items()) if not table.session}

    def types(self, name):
        described = self.duck.cursor().execute(f"DESCRIBE {'.'.join(f'{chr(34)}{part}{chr(34)}' for part in name)}")
        return {column: type_ for column, type_, *_ in described.fetchall()}

    def rows(self, name, limit=""):
        return Session(self).query(f"SELECT * FROM {'.'.join(f'{chr(34)}{part}{chr(34)}' for part in name)} {limit}")

    def sql(self, statement):
        """As someone else's tool would run it."""
        return [tuple(row.values()) for row in Session(self).execute(statement).to_pylist()]


class Session:
    def __init__(self, database):
        self.database, self.duck = database, database.duck.cursor()
        self.duck.execute('USE "{}"."{}"'.format(*database.schema))
        self.written, self.temporary, self.is_client = None, [], False

    def query(self, sql):
        self.database.running.add(self)
        try:
            if sql.startswith("UPDATE"):
                return pa.table({"count": self.duck.execute(sql).fetchone()})
            rows = self.duck.sql(sql)
            return pa.table({"status": ["done"]} if rows is None else rows)
        finally:
            self.database.running.discard(self)

    def start(self, sql):
        """A client's statement."""
        self.is_client = True
        self.database.statements.append(sql)
        return self.database.pool.submit(self.execute, sql)

    def execute(self, sql):
        database = self.database
        for pattern, command in database.commands.items():
            if found := re.fullmatch(pattern, sql, re.DOTALL):
                return command(self, *found.groups())
        tree = database.normalize(sqlglot.parse_one(sql, read=database.dialect))
        if isinstance(tree, exp.Transaction | exp.Commit | exp.Rollback):
            return self.begin() if isinstance(tree, exp.Transaction) else self.end(isinstance(tree, exp.Commit))
        database.check(tree)
        for table in list(tree.find_all(exp.Table)):
            self.resolve(table)
        if isinstance(tree, exp.Query):
            return self.query(tree.sql("duckdb"))
        assert isinstance(tree, exp.Create | exp.Drop | exp.Alter | exp.DML), f"The stand-in can't run {sql}"
        with database.write_lock if self.written is None else nullcontext():
            return self.write(tree)

    def resolve(self, node):
        """Apply a row policy to what the client reads or deletes."""
        if node.db == "_SESSION":
            node.set("db", None)
        table = self.database.tables.get(self.database.name(node))
        if table and table.session not in (None, self):
            raise Missing(node.name)
        if table and table.shown_if and self.is_client:
            if isinstance(node.parent, exp.Delete):
                node.parent.where(table.shown_if, copy=False)
            elif isinstance(node.parent, exp.From | exp.Join):
                node.replace(exp.select("*").from_(node.copy()).where(table.shown_if).subquery(node.alias_or_name))

    def write(self, tree):
        database, tables = self.database, self.database.tables
        name, plain = database.name(tree.find(exp.Table)), tree.copy()
        plain.set("properties", None)
        for key in list(plain.find_all(exp.PrimaryKeyColumnConstraint)):  # None of them enforces one.
            key.parent.pop()
        if isinstance(tree, exp.Alter):
            result = self.alter(name, plain)
        elif isinstance(tree, exp.Insert) and tree.args.get("overwrite"):
            plain.set("overwrite", False)
            result = self.at_once(f"DELETE FROM {tree.find(exp.Table).sql('duckdb')}", plain.sql("duckdb"))
        else:
            result = self.query(plain.sql("duckdb"))
        if isinstance(tree, exp.Drop):
            tables.pop(name, None)
        elif isinstance(tree, exp.Alter):
            if rename := tree.find(exp.AlterRename):
                tables[(*name[:-1], rename.this.name)] = tables.pop(name)
        elif isinstance(tree, exp.Create):
            if name in tables and tree.args.get("exists"):
                return result
            self.create(name, tree)
        elif self.written is None:
            self.touch(name)
        else:
            self.written.add(name)
        return result

    def at_once(self, *statements):
        self.duck.execute("BEGIN")
        try:
            results = [self.query(statement) for statement in statements]
        except Exception:
            self.duck.execute("ROLLBACK")
            raise
        self.duck.execute("COMMIT")
        return results[-1]

    def alter(self, name, tree):
        """The vendors only widen a type."""
        table, actions = self.database.tables[name], tree.args["actions"]
        for action in actions:
            if isinstance(action, exp.AlterColumn) and not action.args["dtype"].is_type(*exp.DataType.NUMERIC_TYPES):
                raise ValueError(f"Cannot change column {action.name} to {action.args['dtype']}")
        result = self.at_once(
            *(exp.Alter(this=tree.this.copy(), kind="TABLE", actions=[it.copy()]).sql("duckdb") for it in actions)
        )
        if not tree.find(exp.AlterRename):
            left = {None, *self.database.types(name)}
            table.attached = {key: value for key, value in table.attached.items() if key[1] in left}
        return result

    def create(self, name, tree):
        database, kept = self.database, set(self.database.kept)
        table = Table(attached={})
        for found in tree.args["properties"].expressions if tree.args.get("properties") else ():
            if isinstance(found, exp.SchemaCommentProperty):
                table.properties["comment"] = found.name
            elif isinstance(found, exp.TemporaryProperty):
                self.temporary.append(tree.find(exp.Table))
                table.session = self
            elif isinstance(found, exp.CopyGrantsProperty):
                kept.add("grant")
            elif type(found) is exp.Property:
                table.properties[found.name] = found.args["value"].name
        if tree.kind == "VIEW":
            table.query = tree.expression.sql(database.dialect)
            table.reads = [database.name(read) for read in tree.expression.find_all(exp.Table) if not cte_of(read)]
        elif name in database.tables and database.dialect == "databricks":  # It replaces a table in place.
            table.id = database.tables[name].id
        if old := database.tables.get(name):
            left = {None, *database.types(name)}
            table.attached |= {key: value for key, value in old.attached.items() if key[0] in kept and key[1] in left}
        database.tables[name] = table
        self.touch(name)

    def touch(self, name):
        self.database.tables[name].changed = time.time_ns()
        self.database.on_write(name)

    def begin(self):
        self.database.write_lock.acquire()
        self.written = set()
        return self.query("BEGIN")

    def end(self, keep):
        if self.written is not None:
            self.duck.execute("COMMIT" if keep else "ROLLBACK")
            for name in self.written if keep else ():
                self.touch(name)
            self.written = None
            self.database.write_lock.release()
        return pa.table({"status": ["Statement executed successfully."]})

    def close(self):
        self.end(keep=False)
        while self.temporary:
            self.execute(f"DROP TABLE IF EXISTS {self.temporary.pop().sql(self.database.dialect)}")
