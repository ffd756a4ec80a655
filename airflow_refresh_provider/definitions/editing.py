"""Carrying out an ``ALTER`` in the definition's file: the clause in force changes, and no other byte."""

from __future__ import annotations

from typing import NamedTuple

from airflow_refresh_provider.definitions.clauses import read_schedule_change
from airflow_refresh_provider.definitions.loading import Parser
from airflow_refresh_provider.definitions.project import assemble
from airflow_refresh_provider.definitions.text import LINE_BREAK, decode, detect_encoding, read_bytes
from airflow_refresh_provider.errors import InvalidValue
from airflow_refresh_provider.model.pipeline import Pipeline
from airflow_refresh_provider.sql.cursor import Cursor
from airflow_refresh_provider.sql.names import Written, read_name
from airflow_refresh_provider.timing.schedules import Schedule, describe_schedule


class AlterRequest(NamedTuple):
    kind: str
    name: Written
    schedule: Schedule | None


class Edit(NamedTuple):
    file: str
    before: str
    after: str
    data: bytes
    """``after``, in the file's own encoding."""


def read_alter(cursor: Cursor) -> AlterRequest:
    """Read an ``ALTER`` statement, from after that word."""
    kind = cursor.expect("MATERIALIZED VIEW", "STREAMING TABLE").lower().replace(" ", "_")
    return AlterRequest(kind, read_name(cursor), read_schedule_change(cursor)[1])


def plan_edit(known: Pipeline, parser: Parser, request: AlterRequest) -> Edit:
    """``known`` may be from an earlier parse, so its files are read again."""
    if known.kind != request.kind:
        raise InvalidValue(
            f"{known.name} is a {known.kind.replace('_', ' ')}. Write ALTER {known.kind.replace('_', ' ').upper()}."
        )
    contents = {file: read_bytes(file) for file in known.files}
    texts = {file: decode(data) for file, data in contents.items()}

    def parse(texts: dict[str, str]) -> Pipeline:
        project = assemble([parser.parse(file, text) for file, text in texts.items()], parser.dialect)
        if known.name not in project.pipelines:
            raise InvalidValue(
                "\n".join([f"{known.name} wouldn't load, so nothing was changed.", *map(str, project.errors)])
            )
        return project.pipelines[known.name]

    current = parse(texts)
    before = after = texts[file := current.clause.file]
    if current.schedule != request.schedule:
        after = _with_schedule(before, current, request.schedule)
        if parse({**texts, file: after}).schedule != request.schedule:
            raise InvalidValue(f"The schedule of {known.name} comes from a variable. Edit {file} by hand.")
    mark, encoding = detect_encoding(contents[file])
    return Edit(file, before, after, mark + after.encode(encoding))


def _with_schedule(text: str, pipeline: Pipeline, schedule: Schedule | None) -> str:
    start, end, clause = pipeline.clause.start, pipeline.clause.end, describe_schedule(schedule)
    if pipeline.clause.in_alter:
        verb = text[start:end].split()[0]
        clause = f"{'ALTER' if verb.upper() == 'DROP' else verb} {clause}" if schedule else "DROP SCHEDULE"
    elif schedule is None:
        line = LINE_BREAK.split(text[:start])[-1]
        # A clause on a line of its own takes that line with it.
        if not line.strip() and (line_end := LINE_BREAK.match(text, end)):
            start, end = start - len(line), line_end.end()
        clause = ""
    elif start == end:
        line_end = LINE_BREAK.match(text, end)
        clause = f"{line_end[0]}  {clause}" if line_end else f" {clause}" + " " * (not text[end].isspace())
    return text[:start] + clause + text[end:]
