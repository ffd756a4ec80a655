"""``airflow refresh track``."""

from __future__ import annotations

from argparse import Namespace
from dataclasses import replace
from typing import Any

from airflow_refresh_provider.cli.output import note, say, show
from airflow_refresh_provider.engines import postgres
from airflow_refresh_provider.errors import InvalidValue
from airflow_refresh_provider.model.naming import named_source
from airflow_refresh_provider.refresh.checkpoint import Checkpoint
from airflow_refresh_provider.runtime import connections


def track(args: Namespace) -> None:
    if args.status and (args.remove or args.dry_run):
        raise InvalidValue("--status changes nothing, so it goes with neither --remove nor --dry-run.")
    if args.forget and (args.tables or args.status or args.remove or args.dry_run):
        raise InvalidValue("--forget takes only a reader's name, as --status shows it.")
    if not (args.tables or args.status or args.forget):
        raise InvalidValue("Name the tables to track, or pass --status to see those that are.")
    environment = replace(connections.environment(args.conn_id), database=args.database)
    if environment.connection is None or environment.connection.conn_type != "postgres":
        raise InvalidValue(f"'{args.conn_id}' is not a PostgreSQL connection, and only those need tracking.")
    postgres.require_extra()
    from airflow_refresh_provider.engines.postgres import neighbours, tracking
    from airflow_refresh_provider.engines.postgres.consumer import move_claims
    from airflow_refresh_provider.engines.postgres.coverage import tracking_status
    from airflow_refresh_provider.engines.postgres.database import Database
    from airflow_refresh_provider.engines.postgres.log import find_log, open_log, upgrade_scripts
    from airflow_refresh_provider.engines.postgres.state_privacy import hide_all_states
    from airflow_refresh_provider.engines.postgres.target_table import stored_checkpoints

    if args.forget:
        with Database(environment, lock_timeout=tracking.LOCK_TIMEOUT) as database:
            if not move_claims(database, args.forget, None):
                raise InvalidValue(f"No changes are kept for '{args.forget}'. See the readers with --status.")
        show({"reader": args.forget, "forgotten": True}, args.output)
        return
    sources = [named_source(table, args.conn_id) for table in args.tables]
    if args.status:
        with Database(environment, jit="off") as database, database.transaction():
            _show_status(tracking_status(database, sources), args.output)
        return
    with Database(environment) as database:
        plan = tracking.plan_remove if args.remove else tracking.plan_track
        log = find_log(database)
        statements = [*upgrade_scripts(log), *plan(database, sources)]
        if not args.dry_run:
            adds_tables = statements and not (log and log.is_usable)
            if adds_tables and not (args.subscribers_ready or args.remove):
                neighbours.check_subscribers(database)
            tracking.carry_out(database, statements)
            log, warnings = open_log(database)
            if log:
                tracking.forget_untracked(database)
                source_keys = {target: _source_keys(it) for target, it in stored_checkpoints(database).items()}
                for warning in warnings + hide_all_states(database, source_keys, note):
                    note(f"warning: {warning}")
                if args.remove:
                    tracking.uninstall_if_unused(database)
                elif advice := neighbours.advice_on_backups(database):
                    note(f"warning: {advice}")
    if args.dry_run and args.output == "table":
        say(";\n".join(["BEGIN", *statements, "COMMIT;"]) if statements else "-- Nothing to do.")
        return
    status = "dry run" if args.dry_run else "not tracked" if args.remove else "tracked"
    rows = [{"table": source.name, "status": status} for source in sources]
    show({"tables": rows, "statements": statements}, args.output, rows)


def _source_keys(checkpoint: str) -> list[str]:
    return [key for positions in Checkpoint.from_json(checkpoint).positions_by_flow.values() for key in positions]


def _show_status(tables: list[dict[str, Any]], output: str) -> None:
    def describe(reader: dict[str, Any]) -> str:
        unread = "rows dropped" if reader["dropped_at"] else f"{reader['unread_bytes']:,} bytes unread"
        return f"{reader['target']}: {unread}, last read {reader['last_read']:%Y-%m-%d %H:%M %Z}"

    columns = ("table", "coverage", "log_rows", "captured_bytes")
    rows = [{**{key: it[key] for key in columns}, "readers": "\n".join(map(describe, it["readers"]))} for it in tables]
    show(tables, output, rows)
    for warning in dict.fromkeys(warning for table in tables for warning in table["warnings"]):
        note(f"warning: {warning}")
    if not tables:
        note("No table that this role may read is tracked.")
