"""``erase``, which works on files and needs no scheduler."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Sequence

from airflow_refresh_provider import compat
from airflow_refresh_provider.cli.definitions import load
from airflow_refresh_provider.cli.output import agrees, note, printable, show
from airflow_refresh_provider.cli.twins import refuse_twins
from airflow_refresh_provider.errors import InvalidValue
from airflow_refresh_provider.refresh.erasure.condition import Condition
from airflow_refresh_provider.refresh.erasure.series import Erasure, Finding
from airflow_refresh_provider.runtime import connections
from airflow_refresh_provider.runtime.series import timeout_of

_BEYOND_REACH = (
    "Beyond the reach of this command: backups, replicas and an object store's old versions; the old versions of sources; "
    "PostgreSQL's dead rows until a VACUUM FULL, and its write-ahead log; a warehouse's time travel; the logs of databases, "
    "of Spark and of failed tasks; the temporary folders of killed workers; and this shell's history."
)


def erase(args: Namespace) -> bool:
    project = load(args)
    if not project.pipelines:
        raise InvalidValue(str(project.errors[0]) if project.errors else "These files define no table. Check the path.")
    refuse_twins(project, args.conn_id)
    condition = Condition(args.where, next(iter(project.pipelines.values())).dialect)
    selected = project.select(args.select or ()) or project.pipelines.keys()
    erasure = Erasure(project, selected, condition, connections.environment(args.conn_id), timeout_of)
    findings = erasure.preview()
    if not args.dry_run:
        if not (args.yes or agrees(_question(findings))):
            note("Nothing was erased. To erase without being asked, pass --yes.")
            return False
        findings = erasure.run()
    _show(findings, args.output)
    note("Nothing was written." if args.dry_run else _BEYOND_REACH)
    return not any(finding.problems for finding in findings)


def _question(findings: Sequence[Finding]) -> str:
    lines = (
        f"{it.name}: {compat.redact(' '.join(it.problems)) or it.note or f'{it.matching:,} matching'}"
        for it in findings
    )
    return printable(
        "\n".join([*lines, "Erase these rows, and all old versions of these tables? This can't be undone."])
    )


def _show(findings: Sequence[Finding], output: str) -> None:
    rows = [{**vars(it), "problems": [compat.redact(problem) for problem in it.problems]} for it in findings]
    columns = ("name", "role", "erased", "matching")
    lines = [{**{it: row[it] for it in columns}, "detail": "\n".join(row["problems"]) or row["note"]} for row in rows]
    show(rows, output, lines)
