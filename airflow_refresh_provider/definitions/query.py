"""Finding what a query reads. sqlglot tells tables from CTEs and hints; the text itself stays as written."""

from __future__ import annotations

import re
from bisect import bisect_left

from msgspec.structs import replace
from sqlglot import exp

from airflow_refresh_provider.definitions.clauses import refusal
from airflow_refresh_provider.definitions.file_sources import FORMATS, cloud_files_call, read_files_call
from airflow_refresh_provider.definitions.streams import mark_streams
from airflow_refresh_provider.errors import InvalidValue
from airflow_refresh_provider.incremental.appends.aggregates import checked_stream
from airflow_refresh_provider.model.cdc import CURRENT_VERSION, LAST_VERSION
from airflow_refresh_provider.model.naming import Naming, spelling_of
from airflow_refresh_provider.model.pipeline import Query, Reference
from airflow_refresh_provider.model.source import FileOptions, Source
from airflow_refresh_provider.sql.cursor import Cursor
from airflow_refresh_provider.sql.fingerprint import fingerprint_of
from airflow_refresh_provider.sql.lexicon import lexicon_of
from airflow_refresh_provider.sql.names import quotes_keep_case, read_name
from airflow_refresh_provider.sql.parsing import MAX_NESTING, TOO_DEEP, parse_sql
from airflow_refresh_provider.sql.quoting import quote_name
from airflow_refresh_provider.sql.tokens import SyntaxProblem, Token, tokenize
from airflow_refresh_provider.sql.trees import QUOTES_KEEP_CASE, cte_of, first_tables
from airflow_refresh_provider.sql.volatility import drift_of

_GENERATORS = re.compile(
    r"range|sequence|generate_(series|subscripts)|stack|unnest|(inline|(pos|variant_)?explode)(_outer)?|string_to_table"
    r"|jsonb?_(each|array_elements)(_text)?|jsonb?_(object_keys|tuple|tree|path_query|(to|populate)_record(set)?)"
    r"|regexp_(matches|split_to_table)"
)
"""Table functions whose rows come from their arguments alone."""
_VERSION_CLAUSES = {LAST_VERSION: "WITH VERSION (...)", CURRENT_VERSION: "a SNAPSHOT (...) that has WITH VERSION"}
_CLAUSES = {"SELECT", "FROM", "WHERE", "GROUP", "HAVING", "ORDER", "WINDOW", "QUALIFY", "LIMIT"}
_UNREADABLE_FORMATS = ("text", "avro", "orc", "binaryfile", "xml")
_STREAM_ENDS = {"", ",", ")", ".", "AS", "WHERE", "JOIN", "ON", "USING", "GROUP", "ORDER", "LIMIT", "UNION", "HAVING"}
_STREAM_ENDS |= {"LEFT", "RIGHT", "INNER", "FULL", "CROSS"}


def read_query(cursor: Cursor, naming: Naming, version_function: str | None = None) -> Query:
    """Read the rest of the statement as a query, which may call this function for a snapshot's version."""
    if cursor.done:
        raise cursor.expected("a query")
    tokens = _without_data_clause(cursor.tokens[cursor.index :])
    return _QueryReader(Cursor(cursor.text, cursor.dialect, tokens), naming, version_function).read()


def streamable(query: Query, dialect: str, offset: int, *, may_aggregate: bool = True) -> Query:
    """Return a streaming table's query with ``aggregates_stream`` set, or raise if it can't be computed batch by batch."""
    try:
        checked = checked_stream(mark_streams(query), dialect, may_aggregate=may_aggregate)
    except InvalidValue as error:
        raise SyntaxProblem(str(error), offset) from None
    return replace(query, aggregates_stream=checked.aggregates_stream)


def _without_data_clause(tokens: list[Token]) -> list[Token]:
    """PostgreSQL's ``WITH [NO] DATA`` means nothing here, since a pipeline always loads."""
    for ending in (["WITH", "DATA"], ["WITH", "NO", "DATA"]):
        if len(tokens) > len(ending) and [token.keyword for token in tokens[-len(ending) :]] == ending:
            return tokens[: -len(ending)]
    return tokens


class _QueryReader:
    def __init__(self, cursor: Cursor, naming: Naming, version_function: str | None) -> None:
        self._cursor, self._naming = cursor, naming
        self._version_function, self._reads_version = version_function, False
        self._start = cursor.tokens[0].start
        self._written = cursor.text[self._start : cursor.tokens[-1].end]
        # Syntax of Databricks' own is overwritten with spaces, which keeps every offset.
        self._plain = list(self._written)
        self._streams: set[int] = set()
        self._skips: list[int] = []

    def read(self) -> Query:
        self._blank_stream_syntax()
        tree = parse_sql("".join(self._plain), self._naming.dialect, self._start)
        if not isinstance(tree, exp.Query | exp.Values) or tree.find(exp.DML, exp.Into):
            raise SyntaxProblem("Expected a query that only reads. Start it with SELECT or WITH.", self._start)
        if any(not it.expressions and not isinstance(it.parent, exp.Exists) for it in tree.find_all(exp.Select)):
            raise SyntaxProblem("A SELECT in this query has no columns. List some, or write *.", self._start)
        tree.meta[QUOTES_KEEP_CASE] = quotes_keep_case(self._naming.dialect)
        tables = [table for table in tree.find_all(exp.Table) if not table.find_ancestor(exp.Hint, exp.Lock)]
        leading = {id(table) for table in first_tables(tree)}
        spans = sorted(filter(None, (self._span(table, id(table) in leading) for table in tables)), key=lambda s: s[0])
        self._blank_long_qualifiers(tree, [reference for _, _, reference in spans])
        if strays := self._streams - {start for start, _, _ in spans}:
            raise SyntaxProblem(
                "STREAM takes a table or read_files(...). Move it to where the table is read.", min(strays)
            )
        pieces: list[str | Reference] = []
        copied = self._start
        for index, (start, end, reference) in enumerate(spans):
            following = spans[index + 1][0] if index + 1 < len(spans) else len(self._cursor.text)
            skips = any(end <= skip < following for skip in self._skips)
            pieces += [self._slice(copied, start), replace(reference, skip_change_commits=skips)]
            copied = end
        pieces.append(self._slice(copied, len(self._cursor.text)))
        text = re.sub(r"\r\n?", "\n", self._written)
        drift = drift_of(tree, self._naming.dialect)
        called = self._version_function if self._reads_version else None
        return Query(text, tuple(pieces), fingerprint_of(self._tokens_that_count()), drift, called)

    def _tokens_that_count(self) -> list[Token]:
        """Return the tokens to fingerprint: no comments, except those that MySQL and MariaDB run."""
        if self._naming.dialect != "mysql":
            return self._cursor.tokens
        every = tokenize(self._written, lexicon_of("mysql"))
        return [token for token in every if token.kind != "comment" or token.text.startswith(("/*!", "/*M!"))]

    def _slice(self, start: int, end: int) -> str:
        return re.sub(r"\r\n?", "\n", "".join(self._plain[start - self._start : end - self._start]))

    def _blank(self, start: int, end: int) -> None:
        self._plain[start - self._start : end - self._start] = " " * (end - start)

    def _blank_stream_syntax(self) -> None:
        cursor = self._cursor
        clauses = [""]  # The clause that we are in, at each depth of parentheses.
        while not cursor.done:
            before = cursor.previous.keyword if cursor.index else ""
            token = cursor.take()
            if token.keyword == "(":
                clauses.append("")
            elif token.keyword == ")" and len(clauses) > 1:
                clauses.pop()
            elif token.keyword in _CLAUSES and before != "DISTINCT":
                clauses[-1] = token.keyword
            if len(clauses) - 1 > MAX_NESTING:
                raise SyntaxProblem(TOO_DEEP, token.start)
            if (
                token.keyword == "TABLE"
                and before in ("", "(", "ALL", "UNION")
                and cursor.peek().kind in ("word", "quoted")
                and not cursor.at("FROM")
            ):
                raise SyntaxProblem("TABLE is not supported as a query. Write SELECT * FROM and the name.", token.start)
            if token.keyword == "STREAM" and before in ("FROM", "JOIN", ",") and clauses[-1] == "FROM":
                self._blank_stream(token)
            elif token.keyword == "CLOUD_FILES" and before in ("FROM", "JOIN", ",") and cursor.at("("):
                self._streams.add(token.start)
            elif token.keyword == "WITH" and cursor.accept("( SKIPCHANGECOMMITS )"):
                self._skips.append(token.start)
                self._blank(token.start, cursor.previous.end)
            elif token.keyword == "WATERMARK" and any(
                (cursor.peek(n).keyword, cursor.peek(n + 1).keyword) == ("DELAY", "OF") for n in range(1, 30)
            ):
                raise refusal("WATERMARK", token.start)

    def _blank_stream(self, keyword: Token) -> None:
        cursor = self._cursor
        if cursor.at("("):
            resume, inner = cursor.index, cursor.group()
            self._blank(keyword.start, inner.peek().start)
            self._blank(cursor.previous.start, cursor.previous.end)
            self._streams.add(inner.peek().start)
            cursor.index = resume
        elif cursor.peek().kind == "quoted" or cursor.peek().keyword not in _STREAM_ENDS:  # Else a table of that name.
            self._blank(keyword.start, keyword.end)
            self._streams.add(cursor.peek().start)

    def _span(self, table: exp.Table, first: bool) -> tuple[int, int, Reference] | None:
        head = table.parts[0] if table.parts else None
        if not isinstance(head, exp.Identifier | exp.Anonymous) or cte_of(table):
            return None
        cursor = self._cursor
        cursor.index = bisect_left(cursor.tokens, self._start + head.meta["start"], key=lambda token: token.start)
        while (
            cursor.index > 1 and cursor.previous.keyword == "."
        ):  # sqlglot misplaces the parts of `project.dataset`.t.
            cursor.index -= 2
        start = cursor.peek().start
        with cursor.blaming_next():
            written = read_name(cursor)
            if table.args.get("version") or table.args.get("when") or (cursor.at("@") and cursor.dialect != "oracle"):
                raise InvalidValue("Time travel is not supported in a pipeline. Read the table as it is now.")
            if cursor.peek().keyword in ("*", "&", "@") and cursor.peek().start == cursor.previous.end:
                raise InvalidValue(
                    f"A table's name with '{cursor.peek().text}' can't be followed. Read it through a view."
                )
            if cursor.dialect in ("mysql", "oracle") and [(part.lower(), quoted) for part, quoted in written] == [
                ("dual", False)
            ]:
                return None
            source = self._function(written, start) if cursor.at("(") else self._table(written)
        if source is None:
            return None
        alias = ""
        if source.kind == "table" and not table.alias:
            alias = quote_name(self._naming.fold(written)[-1], dialect=self._naming.dialect)
        spelling = spelling_of(written) if self._naming.lakehouse and source.kind == "table" else ()
        reference = Reference(source, alias, start in self._streams, first=first, spelling=spelling)
        return start, cursor.previous.end, reference

    def _table(self, written: list[tuple[str, bool]]) -> Source:
        prefix, path = written[0][0].lower(), written[-1][0]
        if self._naming.lakehouse and len(written) == 2 and "/" in path:
            if prefix in _UNREADABLE_FORMATS:
                raise InvalidValue(f"The format '{prefix}' can't be read. Choose from: delta, {', '.join(FORMATS)}.")
            if prefix in FORMATS:
                return self._naming.files(path, FileOptions(prefix, header=False if prefix == "csv" else None))
        return self._naming.source(written)

    def _function(self, written: list[tuple[str, bool]], start: int) -> Source | None:
        name, cursor = written[-1][0].lower(), self._cursor
        if _GENERATORS.fullmatch(name):
            return None
        if name in ("read_files", "cloud_files"):
            if not self._naming.lakehouse:
                raise InvalidValue(f"{name} runs on the embedded lakehouse only. Load this file without conn_id.")
            return (read_files_call if name == "read_files" else cloud_files_call)(cursor.group(), self._naming)
        if name in _VERSION_CLAUSES:
            self._read_version_call(name, start)
            return None
        if name == "list_files":
            raise InvalidValue(
                "list_files is not supported. Select from _metadata of read_files, such as its file_path."
            )
        if name == "table_changes":
            raise InvalidValue("table_changes is not supported. Read the table itself, with STREAM for its new rows.")
        if not cursor.accept("( )"):
            cursor.group()
        return Source("unknown", f"{name}()", location=cursor.text[start : cursor.previous.end])

    def _read_version_call(self, name: str, start: int) -> None:
        """Turn the call into the name of a table, which the refresh defines."""
        if name != self._version_function:
            raise InvalidValue(f"{name}() can only be read in {_VERSION_CLAUSES[name]}. Move it there.")
        self._cursor.expect("( )")
        self._blank(start, self._cursor.previous.end)
        self._plain[start - self._start : start - self._start + len(name)] = name
        self._reads_version = True

    def _blank_long_qualifiers(self, tree: exp.Expr, references: list[Reference]) -> None:
        """``shop.raw.orders.amount`` becomes ``orders.amount``, since the table gets ``orders`` as its alias."""
        aliased = [reference.source.parts for reference in references if reference.alias]
        for column in tree.find_all(exp.Column):
            names = [part.name.lower() for part in column.parts]
            for size in (3, 2):
                if len(names) > size and any([p.lower() for p in parts[-size:]] == names[:size] for parts in aliased):
                    self._blank(*(self._start + column.parts[n].meta["start"] for n in (0, size - 1)))
                    break
