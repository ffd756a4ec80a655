"""The command line's shape. Every ``airflow`` command imports this, so the work itself loads on use."""

from __future__ import annotations

import sys
from argparse import Namespace
from importlib import import_module

from airflow_refresh_provider import compat
from airflow_refresh_provider.errors import RefreshError


def _command(name: str, target: str, help: str, arguments: list[object], *examples: str) -> object:
    def run(args: Namespace) -> None:
        from airflow_refresh_provider.cli.output import only_results_on_stdout

        module, _, function = target.partition(".")
        with only_results_on_stdout():
            try:
                succeeded = getattr(import_module(f"{__package__}.{module}"), function)(args)
            except RefreshError as error:
                print(f"Error: {compat.redact(str(error))}", file=sys.stderr)
                succeeded = False
        if succeeded is False:
            raise SystemExit(1)

    epilog = "examples:\n" + "\n".join(f"  airflow refresh {name} {example}".rstrip() for example in examples)
    return compat.cli().ActionCommand(name=name, help=help, func=run, args=arguments, description=help, epilog=epilog)


def get_cli_commands() -> list[object]:
    arg = compat.cli().Arg
    output = arg(("-o", "--output"), choices=("table", "json", "yaml"), default="table", help="How to print the result")
    conn_id = arg(("--conn-id",), help="The connection that queries run on. By default, the embedded lakehouse")
    full = arg(("--full",), action="store_true", help="Rebuild even if nothing changed")
    definitions = [
        arg(("paths",), nargs="+", metavar="PATH", help="Definition files, or folders of them"),
        conn_id,
        arg(("--dialect",), help="What the queries are written in. Required with --conn-id"),
        arg(("--var",), action="append", default=[], metavar="KEY=VALUE", help="A value for ${KEY} or :KEY"),
        output,
    ]
    commands = [
        _command(
            "check",
            "definitions.check",
            "Check definitions, and report every error",
            definitions,
            "dags/sql",
            "dags/pg --conn-id warehouse --dialect postgres",
        ),
        _command(
            "apply",
            "definitions.apply",
            "Refresh definitions here and now, upstream first",
            [
                *definitions,
                full,
                arg(("--select",), action="append", metavar="NAME", help="Refresh only this pipeline"),
            ],
            "dags/sql",
            "dags/sql --select daily_revenue --full",
        ),
        _command(
            "track",
            "track.track",
            "Install the trigger log on PostgreSQL tables, for exact detection, streams and incremental views",
            [
                arg(("tables",), nargs="+", metavar="TABLE", help="Tables, or views to track the tables of"),
                arg(("--conn-id",), required=True, help="The PostgreSQL connection"),
                arg(("--dry-run",), action="store_true", help="Print the SQL, and change nothing"),
                arg(("--remove",), action="store_true", help="Take the triggers and the tables' log away"),
                output,
            ],
            "public.orders --conn-id warehouse",
            "public.orders --conn-id warehouse --dry-run",
        ),
        _command(
            "demo",
            "demo.demo",
            "Start a throwaway Airflow and watch a small shop's views refresh",
            [
                arg(("--exit",), action="store_true", help="Stop after the story"),
                arg(("--port",), type=int, help="The UI's port on 127.0.0.1. By default 8080, or any free one"),
            ],
            "",
            "--exit",
        ),
    ]
    return [
        compat.cli().GroupCommand(
            name="refresh", help="Refresh views and tables when data changes", subcommands=commands
        )
    ]
