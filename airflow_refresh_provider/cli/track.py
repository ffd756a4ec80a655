"""``airflow refresh track``."""

from __future__ import annotations

from argparse import Namespace

from airflow_refresh_provider.cli.output import say, show
from airflow_refresh_provider.engines import postgres
from airflow_refresh_provider.errors import InvalidValue
from airflow_refresh_provider.model.naming import named_source
from airflow_refresh_provider.runtime import connections


def track(args: Namespace) -> None:
    environment = connections.environment(args.conn_id)
    if environment.connection is None or environment.connection.conn_type != "postgres":
        raise InvalidValue(f"'{args.conn_id}' is not a PostgreSQL connection, and only those need tracking.")
    postgres.require_extra()
    from airflow_refresh_provider.engines.postgres import tracking
    from airflow_refresh_provider.engines.postgres.database import Database
    from airflow_refresh_provider.engines.postgres.log import upgrade_scripts

    sources = [named_source(table, args.conn_id) for table in args.tables]
    with Database(environment) as database:
        plan = tracking.plan_remove if args.remove else tracking.plan_track
        statements = [*upgrade_scripts(database), *plan(database, sources)]
        if not args.dry_run:
            tracking.carry_out(database, statements)
    if args.dry_run and args.output == "table":
        say(";\n".join(["BEGIN", *statements, "COMMIT;"]) if statements else "-- Nothing to do.")
        return
    status = "dry run" if args.dry_run else "not tracked" if args.remove else "tracked"
    rows = [{"table": source.name, "status": status} for source in sources]
    show({"tables": rows, "statements": statements}, args.output, rows)
