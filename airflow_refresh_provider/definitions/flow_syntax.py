"""Reading a flow: ``INSERT ... BY NAME``, which may replace rows, ``AUTO CDC`` and ``APPLY CHANGES``."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from msgspec.structs import replace
from sqlglot import exp

from airflow_refresh_provider.definitions.clauses import read_column_name, refuse_if_at
from airflow_refresh_provider.definitions.query import read_query, streamable
from airflow_refresh_provider.definitions.replace_syntax import read_replace_using, read_replace_where
from airflow_refresh_provider.definitions.script import Script
from airflow_refresh_provider.model.cdc import ACTION, CURRENT_VERSION, LAST_VERSION, Action, Cdc, Selection
from airflow_refresh_provider.model.naming import Naming
from airflow_refresh_provider.model.pipeline import Flow, Place, Query
from airflow_refresh_provider.sql.cursor import Cursor
from airflow_refresh_provider.sql.fingerprint import fingerprint_of
from airflow_refresh_provider.sql.parsing import parse_sql
from airflow_refresh_provider.sql.tokens import SyntaxProblem
from airflow_refresh_provider.sql.version_query import other_column_read, version_column
from airflow_refresh_provider.stored import digest

CDC_VERBS = ("AUTO CDC", "APPLY CHANGES")
_FOR_EVENTS = ("WHERE", "IGNORE NULL UPDATES", "APPLY AS DELETE WHEN", "APPLY AS TRUNCATE WHEN", "SEQUENCE BY")
_FOR_BOTH = ("COLUMNS", "STORED AS", "TRACK HISTORY ON")
_REFUSED = ("SYSTEM SEQUENCE BY", "COLUMNS TO UPDATE")


def read_flow(
    cursor: Cursor, script: Script, naming: Naming, name: str, read_target: Callable[[], object] | None
) -> Flow:
    """Read a flow from its verb to the statement's end. A flow inside its table's definition names no target."""
    place = script.place(cursor.tokens[0].start)
    first, verb = (
        cursor.index,
        None if cursor.at("REPLACE") and not read_target else cursor.expect(*CDC_VERBS, "INSERT"),
    )
    once = bool(cursor.accept("ONCE"))
    if read_target:
        cursor.expect("INTO")
        if cursor.peek(1).keyword not in ("BY", "FROM", "."):  # Or that is the table's name.
            once |= bool(cursor.accept("ONCE"))
        read_target()
    if verb not in CDC_VERBS:
        is_by_name = cursor.accept("BY NAME")
        clause = cursor.expect("REPLACE USING", "REPLACE WHERE") if cursor.at("REPLACE") else None
        using = read_replace_using(cursor) if clause == "REPLACE USING" else None
        where = read_replace_where(cursor) if clause == "REPLACE WHERE" else None
        if not is_by_name:
            cursor.expect("BY NAME")
        start = cursor.peek().start
        query = read_query(cursor, naming)
        if clause:
            query = replace(query, fingerprint=digest(query.fingerprint, fingerprint_of(cursor.tokens[first:])))
        flow = Flow(name, query, place, once, using=using, where=where)
    else:
        cursor.expect("FROM")
        start, reader = cursor.peek().start, _CdcReader(cursor, naming)
        flow = reader.from_snapshot(name, place) if cursor.at("SNAPSHOT (") else reader.from_events(name, place)
        if once and flow.cdc and flow.cdc.from_snapshot:
            raise SyntaxProblem("A snapshot is compared again at each refresh. Take ONCE away.", start)
        fingerprint = digest(flow.query.fingerprint, fingerprint_of(cursor.tokens[first:]))
        flow = replace(flow, once=once, query=replace(flow.query, fingerprint=fingerprint))
    if not once and flow.kind not in ("snapshot", "replace_where"):
        flow = replace(flow, query=streamable(flow.query, cursor.dialect, start, may_aggregate=flow.may_aggregate))
    written = script.as_written(cursor.tokens[0 if read_target else first].start, cursor.tokens[-1].end)
    return replace(flow, query=replace(flow.query, text=written))


class _CdcReader:
    def __init__(self, cursor: Cursor, naming: Naming) -> None:
        self._cursor, self._naming = cursor, naming
        self._fields: dict[str, Any] = {}
        self._conditions: dict[str, str] = {}
        self._sequence: list[str] = []

    def from_snapshot(self, name: str, place: Place) -> Flow:
        cursor = self._cursor
        cursor.take()
        snapshot = cursor.group()
        version = read_query(cursor.group(), self._naming, LAST_VERSION) if cursor.accept("WITH VERSION") else None
        query = read_query(snapshot, self._naming, CURRENT_VERSION if version else None)
        if version:
            _check_version_column(version, query, cursor.dialect, snapshot.tokens[0].start)
        return Flow(name, query, place, cdc=replace(self._clauses(_FOR_BOTH), from_snapshot=True), version=version)

    def from_events(self, name: str, place: Place) -> Flow:
        source = _up_to(self._cursor, "a source", "KEYS (", "SEQUENCE BY")
        cdc = self._clauses((*_FOR_EVENTS, *_FOR_BOTH))
        if not self._sequence:
            raise self._cursor.expected("SEQUENCE BY and what orders the events of a key")
        return Flow(name, self._events_query(source, cdc), place, cdc=cdc)

    def _events_query(self, source: Cursor, cdc: Cdc) -> Query:
        """All clauses' expressions go into one query with the source, where they mean what they would anywhere."""
        outputs = [f"{part} AS {column}" for part, column in zip(self._sequence, cdc.sequence_columns, strict=True)]
        cases = "".join(
            f"CASE WHEN {condition} THEN {action.value} ELSE "
            for action in (Action.TRUNCATE, Action.DELETE)
            if (condition := self._conditions.get(f"APPLY AS {action.name} WHEN"))
        )
        ends = " END" * sum(clause != "WHERE" for clause in self._conditions)
        opening = f"SELECT *, {', '.join(outputs)}, {cases}{Action.UPSERT.value}{ends} AS {ACTION} FROM "
        alias = " AS _events" * (source.at("(") and source.tokens[-1].text == ")")
        where = f" WHERE {self._conditions['WHERE']}" if "WHERE" in self._conditions else ""
        start, text = source.peek().start, source.rest()
        try:
            return read_query(Cursor(opening + text + alias + where, source.dialect), self._naming)
        except SyntaxProblem as error:
            raise SyntaxProblem(str(error), start + min(max(error.offset - len(opening), 0), len(text))) from None

    def _clauses(self, allowed: tuple[str, ...]) -> Cdc:
        cursor, starts = self._cursor, dict[str, int]()
        cursor.expect("KEYS")
        keys = _column_names(cursor.group())
        while not cursor.done:
            refuse_if_at(cursor, *_REFUSED)
            start = cursor.peek().start
            if (clause := cursor.expect(*allowed)) in starts:
                raise SyntaxProblem(f"{clause} comes twice in this flow. Keep one.", start)
            starts[clause] = start
            self._clause(clause)
        cdc = Cdc(keys, **self._fields)
        for clause, type_ in (("APPLY AS TRUNCATE WHEN", 1), ("TRACK HISTORY ON", 2)):
            if clause in starts and type_ != 1 + cdc.keeps_history:
                raise SyntaxProblem(f"{clause} is for SCD TYPE {type_}. Remove it, or change the type.", starts[clause])
        return cdc

    def _clause(self, clause: str) -> None:
        cursor = self._cursor
        if clause == "SEQUENCE BY":
            self._read_sequence(self._expression())
        elif clause == "STORED AS":
            refuse_if_at(cursor, "BITEMPORAL")
            cursor.expect("SCD TYPE")
            if cursor.peek().text not in ("1", "2"):
                raise cursor.expected("1 or 2")
            self._fields["keeps_history"] = cursor.take().text == "2"
        elif clause == "IGNORE NULL UPDATES":
            self._fields["ignores_nulls"] = self._selection() if cursor.accept("ON") else Selection()
        elif clause in ("COLUMNS", "TRACK HISTORY ON"):
            self._fields["columns" if clause == "COLUMNS" else "tracked"] = self._selection()
        else:
            self._conditions[clause] = _checked(self._expression())

    def _read_sequence(self, sequence: Cursor) -> None:
        whole = Cursor(sequence.text, sequence.dialect, sequence.tokens)
        is_struct = bool(sequence.accept("STRUCT", "ROW")) and sequence.at("(")
        inside = sequence.group() if sequence.at("(") else None
        listed = inside if inside and sequence.done else whole
        parts = [_up_to(item, "an expression", ",") for item in listed.items()]
        names, sources = [], []
        for place, part in enumerate(parts, start=1):
            *before, last = part.tokens
            is_named = last.kind in ("word", "quoted") and (not before or before[-1].keyword in (".", "AS"))
            names.append(read_column_name(Cursor(part.text, part.dialect, [last])) if is_named else f"col{place}")
            if before and before[-1].keyword == "AS":
                part.tokens = before[:-1] or part.tokens
            is_column = len(part.tokens) == 1 and part.tokens[0].kind in ("word", "quoted")
            sources.append(read_column_name(Cursor(part.text, part.dialect, part.tokens)) if is_column else "")
            self._sequence.append(_checked(part))
        self._fields["sequence_sources"] = tuple(sources)
        if len(parts) > 1 or (is_struct and sequence.done):
            is_clear = len({name.lower() for name in names}) == len(names)
            self._fields["sequence_fields"] = tuple(names if is_clear else (f"col{n + 1}" for n in range(len(names))))

    def _selection(self) -> Selection:
        cursor = self._cursor
        if cursor.accept("*"):
            return Selection(_column_names(cursor.group()) if cursor.accept("EXCEPT") else ())
        names = list(_column_names(cursor.group())) if cursor.at("(") else [read_column_name(cursor)]
        while cursor.accept(","):
            names.append(read_column_name(cursor))
        return Selection(tuple(names), is_except=False)

    def _expression(self) -> Cursor:
        return _up_to(self._cursor, "an expression", *_FOR_EVENTS, *_FOR_BOTH, *_REFUSED)


def _check_version_column(version: Query, snapshot: Query, dialect: str, start: int) -> None:
    def tree_of(query: Query) -> exp.Expr:
        return parse_sql(query.render(lambda _: "_source"), dialect)

    for query in (it for it in (version, snapshot) if it.version_function):
        name = version_column(tree_of(version), dialect)
        if name is None and tree_of(version).is_star:  # Only its engine knows the name.
            return
        if other := other_column_read(tree_of(query), str(query.version_function), name or "version"):
            raise SyntaxProblem(
                f"{query.version_function}() has only the column that WITH VERSION gives, which isn't named '{other}'. "
                f"Write AS {other} there, or read the function with SELECT *.",
                start,
            )


def _column_names(cursor: Cursor) -> tuple[str, ...]:
    return tuple(dict.fromkeys(map(read_column_name, cursor.items())))


def _up_to(cursor: Cursor, what: str, *phrases: str) -> Cursor:
    """Pass over the tokens before the first of these phrases that is outside parentheses, and return those tokens."""
    first = cursor.index
    while not cursor.done:
        is_field = cursor.previous.keyword == "." and cursor.peek().kind == "word"
        if any(map(cursor.at, phrases)) and not is_field:
            break
        if not cursor.accept("( )"):
            cursor.skip()
    if cursor.index == first:
        raise cursor.expected(what)
    return Cursor(cursor.text, cursor.dialect, cursor.tokens[first : cursor.index])


def _checked(expression: Cursor) -> str:
    start, text = expression.peek().start, expression.rest()
    parse_sql(text, expression.dialect, start, exp.Condition)
    return f"({text})"
