"""One file's statements. An error in one statement doesn't hide the next."""

from __future__ import annotations

import os
import re
from bisect import bisect_left
from collections.abc import Collection
from contextlib import suppress

from msgspec.structs import replace

from airflow_refresh_provider.definitions.catalogs import read_catalog
from airflow_refresh_provider.definitions.clauses import (
    ColumnList,
    read_columns,
    read_refresh,
    read_schedule_change,
    refusal,
    schedule_warnings,
)
from airflow_refresh_provider.definitions.flow_syntax import CDC_VERBS, read_flow
from airflow_refresh_provider.definitions.header import HeaderReader
from airflow_refresh_provider.definitions.notebooks import cells_of_code
from airflow_refresh_provider.definitions.parsed import (
    Alteration,
    FlowInto,
    ForeignCatalog,
    ParsedFile,
    PlainView,
    Problem,
)
from airflow_refresh_provider.definitions.query import read_query
from airflow_refresh_provider.definitions.script import Script
from airflow_refresh_provider.definitions.session import Setting, read_settings
from airflow_refresh_provider.definitions.text import Variables
from airflow_refresh_provider.definitions.unrun import opening_of, read_unrun
from airflow_refresh_provider.errors import InvalidValue, did_you_mean
from airflow_refresh_provider.model.naming import Naming, spelling_of
from airflow_refresh_provider.model.pipeline import Clause, Kind
from airflow_refresh_provider.model.source import Source
from airflow_refresh_provider.sql.cursor import Cursor
from airflow_refresh_provider.sql.names import DEFAULT_SCHEMAS, read_name
from airflow_refresh_provider.sql.quoting import quote_name
from airflow_refresh_provider.sql.tokens import SyntaxProblem, Token, split_statements
from airflow_refresh_provider.timing.durations import parse_duration

_KINDS: dict[str, Kind] = {
    "MATERIALIZED VIEW": "materialized_view",
    "LIVE TABLE": "materialized_view",
    "STREAMING TABLE": "streaming_table",
    "STREAMING LIVE TABLE": "streaming_table",
    "INCREMENTAL LIVE TABLE": "streaming_table",
}
_VIEWS = ("VIEW", "LIVE VIEW", "STREAMING LIVE VIEW", "STREAMING VIEW")
_KIND_WORDS = ("MATERIALIZED", "STREAMING")
_MAY_NAME_A_KIND = ("REFRESH", "DROP", "DESCRIBE", "DESC", "SHOW", "GRANT", "REVOKE", "DENY", "COMMENT", "EXPLAIN")


def parse_text(
    file: str, text: str, dialect: str, lakehouse: bool, variables: Variables, sensitive: Collection[str]
) -> ParsedFile:
    naming = Naming(dialect, lakehouse, os.path.dirname(os.path.abspath(file)))
    return _FileReader(Script(file, text, dialect, variables, sensitive), naming).read()


def _uses_no_schema(cursor: Cursor) -> bool:
    """Whether this is ``USE ROLE r`` or its like. ``USE warehouse`` alone names a schema."""
    return cursor.peek(1).keyword in ("ROLE", "SECONDARY", "WAREHOUSE") and cursor.peek(2).kind not in ("end", "symbol")


def _shows_a_setting(cursor: Cursor) -> bool:
    """Whether this is Spark's ``SET``, ``SET -v`` or ``SET key``, which change nothing."""
    rest = cursor.text[cursor.tokens[0].end : cursor.tokens[-1].end]
    return cursor.at("SET") and re.fullmatch(r"\s*[\w.-]*", rest) is not None


class _FileReader:
    def __init__(self, script: Script, naming: Naming) -> None:
        self._script, self._naming = script, naming
        self._parsed = ParsedFile(variables=script.used)
        self._timeout: float | None = None
        self._target: Source | None = None
        self._in_view = False
        self._errors: list[SyntaxProblem] = []
        self._bad_context: Problem | None = None
        """The first bad USE or SET, after which definitions would get the wrong name or timeout."""
        self._unmet: dict[str, str] = {}
        """For each setting that the file has made and we can't, the error of the definitions after it."""

    def read(self) -> ParsedFile:
        unrun_cell = self._check_cells()
        for tokens in split_statements(self._script.text, self._naming.dialect):
            self._target, self._errors, self._in_view = None, [], False
            try:
                self._statement(Cursor(self._script.text, self._naming.dialect, tokens))
            except SyntaxProblem as error:
                self._errors = self._root_causes(tokens) or [*self._errors, error]
            if self._target and (unmet := unrun_cell or next(iter(self._unmet.values()), None)):
                self._errors.append(SyntaxProblem(unmet, tokens[0].start))
            problems = [Problem(self._script.place(error.offset), str(error)) for error in self._errors]
            self._parsed.errors += problems
            if problems and tokens[0].keyword in ("USE", "SET"):
                self._bad_context = self._bad_context or problems[0]
            if self._target and (cause := problems[0] if problems else self._bad_context):
                self._parsed.broken[self._target.name] = cause
                if self._in_view:
                    self._parsed.broken_views[self._target.name] = self._script.place(tokens[0].start)
        return self._parsed

    def _check_cells(self) -> str | None:
        """Warn of a notebook's cells of code, and return the error that the first gives to each definition of the file."""
        error = None
        for command, offset in cells_of_code(self._script.text):
            self._warn(f"This {command} cell is not a definition, and is never run on loading.", offset)
            error = error or (
                f"The {command} cell on line {self._script.place(offset).line} is never run, and without it this could "
                "hold other rows, or be open to other readers. Write what it does in SQL, or run it in a task of its "
                "own, and take it out. Definitions in other files of the folder need no %run."
            )
        return error

    def _root_causes(self, tokens: list[Token]) -> list[SyntaxProblem]:
        """Faults that garble a statement, so that any other message about it would mislead."""
        if tokens[-1].kind == "unclosed":
            what = "comment" if tokens[-1].text.startswith("/*") else "quote"
            return [SyntaxProblem(f"This {what} is never closed. Add its closing mark.", tokens[-1].start)]
        problems, edges = self._script.problems, (tokens[0].start, tokens[-1].end)
        return problems[slice(*(bisect_left(problems, edge, key=lambda it: it.offset) for edge in edges))]

    def _require_whole(self, cursor: Cursor) -> None:
        if causes := self._root_causes(cursor.tokens):
            raise causes[0]

    def _warn(self, message: str, offset: int) -> None:
        self._parsed.warnings.append(Problem(self._script.place(offset), message))

    def _statement(self, cursor: Cursor) -> None:
        if cursor.accept("CREATE"):
            self._create(cursor)
        elif not _uses_no_schema(cursor) and cursor.accept("USE"):
            self._use(cursor)
        elif cursor.accept(*(f"SET {scope} STATEMENT_TIMEOUT" for scope in ("", "SESSION", "LOCAL"))):
            self._set_timeout(cursor)
        elif cursor.accept("RESET STATEMENT_TIMEOUT"):
            self._timeout = None
        elif any(map(cursor.at, CDC_VERBS)):
            self._flow(cursor, "")
        elif _shows_a_setting(cursor):
            self._pass_over(cursor)
        elif not cursor.at("SET @ @") and cursor.accept("SET VAR", "SET VARIABLE", "SET @", "SET TAG ON"):
            self._ignore(cursor)
        elif settings := read_settings(cursor, is_lakehouse=self._naming.lakehouse):
            self._pass_over(cursor)
            for setting in settings:
                self._set(cursor, setting)
        elif cursor.accept("ALTER"):
            self._alter(cursor)
        else:
            if cursor.at("REFRESH"):
                read_refresh(cursor)
            self._ignore(cursor)

    def _set(self, cursor: Cursor, setting: Setting) -> None:
        if setting.remedy:
            line = self._script.place(cursor.tokens[0].start).line
            cause = f"{opening_of(cursor)} on line {line} is never run, and this could mean something else without it"
            self._unmet[setting.name] = f"{cause}. {setting.remedy}, and take that statement out."
        elif setting.name in ("all", ""):
            self._unmet.clear()
        else:
            self._unmet.pop(setting.name, None)

    def _ignore(self, cursor: Cursor) -> None:
        self._pass_over(cursor)
        if unrun := read_unrun(cursor, self._naming, self._script.place(cursor.tokens[0].start)):
            self._parsed.unrun.append(unrun)
            self._require_whole(cursor)

    def _pass_over(self, cursor: Cursor) -> None:
        words = [token.keyword for token in cursor.tokens]
        if cursor.tokens[-1].kind == "unclosed":
            self._require_whole(cursor)
        # A mistyped definition must not pass for an unrelated statement.
        if words[0] not in _MAY_NAME_A_KIND and "POLICY" not in words[:6]:
            for index, token in enumerate(cursor.tokens):
                if " ".join(words[index : index + 2]) in (*_KINDS, *CDC_VERBS):
                    remedy = "Start it with CREATE [OR REPLACE], and end the statement before it with a semicolon."
                    raise SyntaxProblem(f"This looks like a definition, but isn't read as one. {remedy}", token.start)
        self._warn(f"{opening_of(cursor)} is not a definition, and is never run on loading.", cursor.tokens[0].start)

    def _read_target(self, cursor: Cursor) -> Source:
        with cursor.blaming_next():
            if cursor.at("AS"):
                raise cursor.expected("a name")
            target = self._naming.source(written := read_name(cursor))
            if target.kind != "table":
                raise InvalidValue("A target can't be a path. Name it catalog.schema.table.")
        if self._naming.lakehouse and (spelling := spelling_of(written)):
            self._parsed.spellings[target.name] = spelling
        self._target = target
        self._require_whole(cursor)
        return target

    def _kind_or_none(self, cursor: Cursor) -> Kind | None:
        if phrase := cursor.accept(*_KINDS):
            return _KINDS[phrase]
        word = cursor.peek().keyword
        if word in _KIND_WORDS or (did_you_mean(word, _KIND_WORDS) and cursor.peek(1).keyword in ("VIEW", "TABLE")):
            cursor.expect("MATERIALIZED VIEW", "STREAMING TABLE")
        return None

    def _create(self, cursor: Cursor) -> None:
        cursor.accept("OR REPLACE", "OR REFRESH")
        privacy = cursor.accept("PRIVATE", "GLOBAL TEMPORARY", "TEMPORARY", "TEMP")
        if cursor.accept("FLOW"):
            self._create_flow(cursor)
        elif cursor.accept("FOREIGN CATALOG"):
            self._create_catalog(cursor)
        elif cursor.accept(*_VIEWS):
            self._create_view(cursor)
        elif kind := self._kind_or_none(cursor):
            cursor.accept("IF NOT EXISTS")
            header = HeaderReader(cursor, self._script, self._naming, self._errors, self._warn)
            self._parsed.pipelines.append(replace(header.read(self._read_target(cursor), kind), timeout=self._timeout))
            if privacy and not self._naming.lakehouse:
                cause = "On a connection each target is an ordinary table, which its schema's readers may see"
                raise SyntaxProblem(f"{cause}. Remove {privacy}, or make it a TEMPORARY VIEW.", cursor.tokens[0].start)
        else:
            self._ignore(cursor)
        if privacy and self._target:
            self._parsed.privacies[self._target.name] = privacy

    def _create_flow(self, cursor: Cursor) -> None:
        self._blame_the_flow_s_target(cursor)
        cursor.accept("IF NOT EXISTS")
        if cursor.at("AS"):
            raise cursor.expected("a name")
        name = self._naming.fold(read_name(cursor))[-1]
        if cursor.accept("COMMENT"):
            cursor.string("a comment")
        cursor.expect("AS")
        self._flow(cursor, name)

    def _blame_the_flow_s_target(self, cursor: Cursor) -> None:
        """However early a flow's error comes, its table must not go on without it."""
        ahead = Cursor(cursor.text, cursor.dialect, cursor.tokens)
        while not ahead.done and not ahead.accept("INTO"):
            ahead.take()
        with suppress(SyntaxProblem):
            self._read_target(ahead)

    def _flow(self, cursor: Cursor, name: str) -> None:
        flow = read_flow(cursor, self._script, self._naming, name, lambda: self._read_target(cursor))
        if self._target:
            self._parsed.flows.append(FlowInto(self._target, flow))

    def _create_catalog(self, cursor: Cursor) -> None:
        if not self._naming.lakehouse:
            raise SyntaxProblem(
                "A foreign catalog is read by the embedded lakehouse only. Load this file without conn_id.",
                cursor.tokens[0].start,
            )
        cursor.accept("IF NOT EXISTS")
        [name] = self._naming.fold([cursor.identifier("a name")])
        declared = ForeignCatalog(name, self._script.place(cursor.tokens[0].start))
        try:
            self._require_whole(cursor)
            declared = replace(declared, catalog=read_catalog(cursor))
        finally:
            self._parsed.catalogs.append(declared)

    def _create_view(self, cursor: Cursor) -> None:
        cursor.accept("IF NOT EXISTS")
        self._in_view = True
        target = self._read_target(cursor)
        declared = read_columns(cursor.group()) if cursor.at("(") else ColumnList([], [], [])
        if declared.expectations or any(column.type for column in declared.columns):
            raise cursor.problem("A view's column list takes only names. Put types and expectations on a pipeline.")
        while cursor.expect("AS", "COMMENT", "TBLPROPERTIES", "WITH SCHEMA") != "AS":
            if not cursor.accept("TYPE EVOLUTION"):
                cursor.skip()
        names = tuple(quote_name(column.name, dialect=cursor.dialect) for column in declared.columns)
        place = self._script.place(cursor.tokens[0].start)
        self._parsed.views.append(PlainView(target, read_query(cursor, self._naming), place, names))

    def _alter(self, cursor: Cursor) -> None:
        if (kind := self._kind_or_none(cursor)) is None:
            self._ignore(cursor)
            return
        cursor.accept("IF EXISTS")
        target = self._read_target(cursor)
        for index in range(cursor.index, len(cursor.tokens)):
            for feature in ("ROW FILTER", "MASK"):
                if " ".join(token.keyword for token in cursor.tokens[index : index + 2]).startswith(feature):
                    raise refusal(feature, cursor.tokens[index].start)
        start = cursor.peek().start
        verb, schedule = read_schedule_change(cursor)
        if schedule:
            for message in schedule_warnings(schedule):
                self._warn(message, start)
        original = self._script.original_offset
        clause = Clause(self._script.file, original(start), original(cursor.previous.end), in_alter=True)
        place = self._script.place(cursor.tokens[0].start)
        self._parsed.alterations.append(Alteration(target, kind, verb, schedule, place, clause))

    def _use(self, cursor: Cursor) -> None:
        self._require_whole(cursor)
        level = cursor.accept("CATALOG", "SCHEMA", "DATABASE", "NAMESPACE")
        start = cursor.peek().start
        parts = self._naming.fold(
            [(cursor.string("a name"), False)] if cursor.peek().kind == "string" else read_name(cursor)
        )
        cursor.expect_end()
        # In these dialects a database holds schemas. In the others it is one.
        means_database = cursor.dialect in DEFAULT_SCHEMAS and level != "SCHEMA" and len(parts) == 1
        is_catalog = level == "CATALOG" or means_database
        if len(parts) > (1 if is_catalog else 2):
            raise SyntaxProblem("This name has too many parts. Write USE CATALOG c or USE SCHEMA [c.]s.", start)
        if is_catalog:
            self._naming = replace(self._naming, catalog=parts[0], schema=None)
        else:
            self._naming = replace(self._naming, catalog=[self._naming.catalog, *parts][-2], schema=parts[-1])

    def _set_timeout(self, cursor: Cursor) -> None:
        self._require_whole(cursor)
        cursor.accept("=", "TO")
        with cursor.blaming_next():
            # As in Databricks and PostgreSQL, 0 takes the file's own limit away.
            self._timeout = parse_duration(cursor.value("a timeout, such as '6h' or 3600")) or None
        cursor.expect_end()
