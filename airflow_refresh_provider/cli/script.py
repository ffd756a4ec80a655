"""The ``airflow-refresh`` script: the same commands, for Airflow 3.1, where a provider can't add to ``airflow``."""

from __future__ import annotations

import sys
from argparse import ArgumentParser, RawDescriptionHelpFormatter
from contextlib import redirect_stdout
from typing import Any

from airflow_refresh_provider.cli.commands import get_cli_commands

PROGRAM = "airflow-refresh"


def main() -> None:
    with redirect_stdout(sys.stderr):  # Airflow logs to stdout as it loads.
        group: Any = get_cli_commands()[0]
    parser = ArgumentParser(prog=PROGRAM, description=group.help)
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for command in group.subcommands:
        subparser = commands.add_parser(
            command.name,
            help=command.help,
            description=command.description,
            epilog=command.epilog.replace("airflow refresh", PROGRAM),
            formatter_class=RawDescriptionHelpFormatter,
        )
        for argument in command.args:
            argument.add_to_parser(subparser)
        subparser.set_defaults(func=command.func)
    args = parser.parse_args()
    args.func(args)
