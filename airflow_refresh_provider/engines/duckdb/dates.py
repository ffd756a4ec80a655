"""A Delta table's rows by period: from the partitions in its log, else from its changed rows, else by a scan."""

from __future__ import annotations

import json
from contextlib import suppress

from airflow_refresh_provider.engines import dating
from airflow_refresh_provider.engines.cancellation import Cancellation
from airflow_refresh_provider.engines.delta.log import LogCommit
from airflow_refresh_provider.engines.delta.reader import DeltaReader
from airflow_refresh_provider.engines.delta.table_changes import TableChanges
from airflow_refresh_provider.engines.delta.version import DeltaVersion
from airflow_refresh_provider.engines.duckdb.duck import Duck, name, open_duck
from airflow_refresh_provider.engines.duckdb.reading import DuckReading
from airflow_refresh_provider.engines.environment import Environment
from airflow_refresh_provider.engines.protocols import SignedRows, Since
from airflow_refresh_provider.errors import HistoryLost
from airflow_refresh_provider.model.source import Source
from airflow_refresh_provider.sql.fields import Field
from airflow_refresh_provider.stored import digest
from airflow_refresh_provider.timing.periods import Period
from airflow_refresh_provider.watching.dispatch.tallies import Count, Question, Tally, summed

_ROW_HASH = "md5_number_lower(CAST(_rows AS VARCHAR))"


def count_dates(environment: Environment, source: Source, question: Question, cancellation: Cancellation) -> Count:
    with open_duck(environment, cancellation) as duck:
        table, reading = DeltaVersion(source, environment), DuckReading(duck)
        field, reader = dating.date_field(source, reading.fields_of(table), question), DeltaReader(reading, table)
        text = f"CAST(_rows.{name(field.name)} AS VARCHAR)"
        change = reader.compare(Since((question.position,) if question.position else ()))
        if change.kind == "none":
            return Count({}, change.position, gaining=())
        if question.position and isinstance(change.signed_rows, SignedRows):
            with suppress(HistoryLost):
                commits = table.log.commits(int(question.position.split(":")[1]), table.table.version()) or []
                found = _by_partitions(table, commits, field, question) or _by_rows(
                    duck, table, commits, text, question
                )
                return found._replace(position=change.position)
        [rows], column = reader.rows(), name(field.name)
        recent = f"{column} >= {dating.lower_bound(field, question)}"
        groups = duck.fetch(dating.totals_query(rows, text, f"sum({_ROW_HASH})", recent))
        tallies = dating.tallies_in(groups, question.calendar)
        extremes = f"SELECT min({text}), max({text}) FROM {rows} AS _rows"
        dating.check_has_dates(source, field, tallies, lambda: duck.fetch(extremes)[0])
        return Count(tallies, change.position)


def _by_partitions(table: DeltaVersion, commits: list[LogCommit], field: Field, question: Question) -> Count | None:
    """A partition that only gained files, or only lost some, has changed for sure. One that was rewritten may not have."""
    if field.name not in table.metadata.partition_columns or field.type.startswith("TIMESTAMP"):
        return None
    files: list[tuple[Period, int, Tally]] = []
    for commit in commits:
        for sign, actions in ((1, commit.added), (-1, commit.removed)):
            for action in actions:
                if field.name not in (values := action.get("partitionValues") or {}):
                    return None
                rows = json.loads(action.get("stats") or "{}").get("numRecords", 1)
                tally = Tally(sign * rows, int(digest(commit.digest, action["path"]), 16))
                files += [(it, sign, tally) for it in dating.periods_in(values[field.name], question.calendar) if rows]
    gaining, losing = ({period for period, sign, _ in files if sign == wanted} for wanted in (1, -1))
    return None if gaining & losing else Count(summed((period, tally) for period, _, tally in files), gaining=gaining)


def _by_rows(duck: Duck, table: DeltaVersion, commits: list[LogCommit], text: str, question: Question) -> Count:
    """Rows that one commit rewrites as they were cancel out. Across commits they don't, since readers saw each version."""
    appends = [commit for commit in commits if not commit.removes_rows]
    duck.fetch("CREATE TEMP TABLE _changed (_hour TEXT, _quarter TEXT, _zone TEXT, _hash UBIGINT, _sign BIGINT)")
    for step in (appends, *([commit] for commit in commits if commit.removes_rows)):
        if signed := {sign: view for sign, (view,) in TableChanges(DuckReading(duck), table, step).read().items()}:
            duck.fetch(f"""
                INSERT INTO _changed SELECT _hour, _quarter, _zone, _hash, sum(_sign)
                FROM ({dating.signed_hashes_query(signed, text, _ROW_HASH)}) GROUP BY ALL HAVING sum(_sign) <> 0""")
    return dating.differences_in(duck.fetch(dating.differences_query("FROM _changed")), question.calendar)
