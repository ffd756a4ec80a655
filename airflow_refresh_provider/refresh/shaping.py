"""From a definition's query to the target's rows: its sources, declared columns, expectations and stored types."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from airflow_refresh_provider.engines.protocols import Compute, Name
from airflow_refresh_provider.errors import BrokenExpectation, InvalidValue, QueryError
from airflow_refresh_provider.model.pipeline import Column, Expectation, Flow, Pipeline, Query, Reference
from airflow_refresh_provider.refresh.declared import Conversion, Misfit
from airflow_refresh_provider.sql.aggregates import bare_column, may_hide_an_aggregate
from airflow_refresh_provider.sql.fields import Field
from airflow_refresh_provider.sql.parsing import parse_sql
from airflow_refresh_provider.sql.quoting import quote_name, with_columns_named

_MISFIT, _MISFIT_TEXT = "refresh_misfit_number", "refresh_misfit_text"


class Shaped(NamedTuple):
    """A staged result that has passed its expectations."""

    sql: str
    total: int
    violations: dict[str, int]


class RowRules(NamedTuple):
    """What a query's rows must become and meet on their way to a table."""

    table: str
    dialect: str
    columns: Sequence[Column] = ()
    expectations: Sequence[Expectation] = ()
    matches_names: bool = False
    """Whether the declared columns go by their names where those allow it, since files put theirs in any order."""
    where: str | None = None
    """A condition on the declared columns. Rows that don't meet it are left out before any is judged."""

    @classmethod
    def of(cls, pipeline: Pipeline, flow: Flow | None = None) -> RowRules:
        is_a_stream, where = pipeline.kind == "streaming_table", flow.where.condition if flow and flow.where else None
        return cls(pipeline.name, pipeline.dialect, pipeline.columns, pipeline.row_expectations, is_a_stream, where)

    @classmethod
    def of_query(cls, pipeline: Pipeline) -> RowRules:
        """Return the rules for the query of a view or a snapshot. A snapshot declares the columns of its history."""
        return cls.of(pipeline, pipeline.main_flow)._replace(columns=() if pipeline.cdc else pipeline.columns)


def bind(
    compute: Compute,
    query: Query,
    dialect: str,
    rows: Callable[[Reference], Name],
    version: str | None = None,
    *,
    is_bare_null: bool = False,
) -> str:
    """Return the query in the compute's dialect, reading these rows in place of its sources.

    ``version`` is a query for what its ``version_function`` gives, and ``is_bare_null`` says that this has no type.
    """

    def relation(reference: Reference) -> str:
        if reference.source.kind == "unknown":  # A table function, which stays as it is written.
            return reference.source.location
        return quote_name(*rows(reference), dialect=dialect)

    if not (query.version_function and version):
        return compute.translate(query.render(relation), dialect)
    # DuckDB 1.5 describes a bare NULL as an INTEGER.
    columns = [it._replace(type="") if is_bare_null else it for it in compute.describe(version)]
    sql = compute.translate(query.render(relation), dialect, {query.version_function: columns})
    return f"WITH {query.version_function} AS ({version}) SELECT * FROM ({sql}) AS _versioned"


def with_its_rules(compute: Compute, rules: RowRules, sql: str) -> str:
    """Return one query with all of a definition's SQL in it, for the compute to examine but not to run."""
    if rules.columns:
        sql = _declared(compute, rules, sql).query()
    sql = _in_scope(compute, rules, sql)
    if not rules.expectations:
        return sql
    conditions = [f"({condition})" for condition in _conditions(compute, rules, sql).values()]
    return f"SELECT * FROM ({sql}) AS _result WHERE {' AND '.join(conditions)}"


def _in_scope(compute: Compute, rules: RowRules, sql: str) -> str:
    if rules.where is None:
        return sql
    condition = compute.translate(rules.where, rules.dialect, {"": compute.describe(sql)})
    return f"SELECT * FROM ({sql}) AS _all WHERE {condition}"


def _conditions(compute: Compute, rules: RowRules, sql: str) -> dict[Expectation, str]:
    known = {"": compute.describe(sql)} if rules.expectations else {}
    conditions = {rule: compute.translate(rule.condition, rules.dialect, known) for rule in rules.expectations}
    for rule, condition in conditions.items():
        if may_hide_an_aggregate(rule.condition, rules.dialect):
            _refuse_an_aggregate(compute, rule, rules.dialect, condition, sql)
    return conditions


def _refuse_an_aggregate(compute: Compute, rule: Expectation, dialect: str, condition: str, sql: str) -> None:
    """Only a condition with an aggregate gives a row for no rows."""
    if compute.fetch(f"SELECT CASE WHEN {condition} THEN 1 END FROM ({sql}) AS _result WHERE 1 = 0"):
        has_a_scalar_namesake = bare_column(parse_sql(rule.condition, dialect)) is not None
        qualify = "put the function's schema before its name, and " * has_a_scalar_namesake
        no_drop = ", without DROP ROW" * (rule.action == "drop")
        raise InvalidValue(
            f"The expectation '{rule.name}' calls an aggregate function that only its database knows, so it was taken "
            f"for a rule on each row. Nothing was written. To judge the whole table, {qualify}write "
            f"EXPECT (count(*) >= 0 AND ({rule.condition})){no_drop}."
        )


def shape(compute: Compute, rules: RowRules, sql: str, exempt: str = "") -> Shaped:
    """Run the query, and enforce the expectations on its result, but for the rows that meet ``exempt``."""
    declared = _declared(compute, rules, sql)
    staged = compute.stage(_in_scope(compute, rules, declared.query(marks_misfits=True)))
    conditions = _conditions(compute, rules, f"SELECT * FROM {staged}")
    if exempt:
        conditions = {rule: f"({exempt}) OR ({condition})" for rule, condition in conditions.items()}
    kept = " AND ".join(f"({condition})" for rule, condition in conditions.items() if rule.action == "drop") or "1 = 1"
    # A condition that is NULL is not met.
    counts = [f"count(CASE WHEN {kept} THEN 1 END)"]
    counts += [f"count(CASE WHEN {condition} THEN NULL ELSE 1 END)" for condition in conditions.values()]
    counts += [f"min({_MISFIT})"] * bool(declared.misfits)
    total, *failing = compute.fetch(f"SELECT {', '.join(counts)} FROM {staged}")[0]
    if declared.misfits:
        declared.refuse(compute, staged, failing.pop())
    for rule, count in zip(conditions, failing, strict=True):
        if count and rule.action == "fail":
            raise BrokenExpectation(
                rule.name,
                f"{count} row{'s' * (count != 1)} broke the expectation '{rule.name}' ({rule.condition}), so nothing "
                "was written. Mend the data, or use ON VIOLATION DROP ROW.",
                count,
            )
    violations = {rule.name: count for rule, count in zip(conditions, failing, strict=True)}
    outputs = ", ".join(declared.outputs) if declared.misfits else "*"
    return Shaped(f"SELECT {outputs} FROM {staged} WHERE {kept}", total, violations)


def check_names(fields: list[Field]) -> None:
    if twice := [name for name, count in Counter(field.name for field in fields).items() if count > 1]:
        raise InvalidValue(f"The query gives two columns named '{twice[0]}'. Give one an alias.")


def with_declared_columns(compute: Compute, rules: RowRules, sql: str) -> str:
    """Return a query in its declared columns, without staging it. Raises if a declared type would change a value."""
    if (declared := _declared(compute, rules, sql)).misfits:
        marked = f"({declared.query(marks_misfits=True)}) AS _marked"
        declared.refuse(compute, marked, compute.fetch(f"SELECT min({_MISFIT}) FROM {marked}")[0][0])
    return declared.query()


class _Declared(NamedTuple):
    """A query in its declared columns."""

    table: str
    source: str
    """The query itself if no column is declared. Otherwise, the clause that names it for ``outputs``."""
    outputs: Mapping[str, str] = {}
    """Each column's value, by its quoted name."""
    misfits: Sequence[tuple[Column, Misfit]] = ()

    def query(self, *, marks_misfits: bool = False) -> str:
        """The marks are two more columns: the number of a row's first misfit, and that value as text."""
        outputs = dict(self.outputs)
        if marks_misfits and self.misfits:
            tests = [misfit for _, misfit in self.misfits]
            outputs[_MISFIT] = f"CASE {' '.join(f'WHEN {it.test} THEN {n}' for n, it in enumerate(tests))} END"
            outputs[_MISFIT_TEXT] = f"CASE {' '.join(f'WHEN {it.test} THEN {it.text}' for it in tests)} END"
        listed = ", ".join(f"{value} AS {name}" for name, value in outputs.items())
        return f"WITH {self.source} SELECT {listed} FROM _refresh_query" if outputs else self.source

    def refuse(self, compute: Compute, marked: str, number: int | None) -> None:
        if number is not None:
            column, misfit = self.misfits[int(number)]
            [(text,)] = compute.fetch(f"SELECT max({_MISFIT_TEXT}) FROM {marked} WHERE {_MISFIT} = {int(number)}")
            raise QueryError(
                f"The column '{column.name}' of {self.table} is declared as {column.type}, and a row has "
                f"'{str(text)[:80]}', which {misfit.why}. Nothing was written. Declare a type that holds it, or make "
                "the query give a value that fits."
            )


def _declared(compute: Compute, rules: RowRules, sql: str) -> _Declared:
    fields = compute.describe(sql)
    if not rules.columns:
        check_names(fields)
        return _Declared(rules.table, sql)
    names = [field.name for field in fields]
    given = [column for column in rules.columns if not column.generated]
    if len(given) != len(names):
        raise InvalidValue(
            f"The column list declares {len(given)} columns, and the query gives {len(names)}: {', '.join(names)}. "
            "Make them agree."
        )
    by_name = {column.name.lower(): column for column in given}
    if rules.matches_names and by_name.keys() == {name.lower() for name in names}:
        given = [by_name[name.lower()] for name in names]
    row = [field._replace(name=it.name) for it, field in zip(given, fields, strict=True)]
    outputs, misfits = {}, []
    for column in rules.columns:
        conversion = Conversion(compute, rules.dialect, row, column)
        outputs[quote_name(column.name, dialect=compute.dialect)] = conversion.value()
        if misfit := conversion.misfit():
            misfits.append((column, misfit))
    named = with_columns_named("_refresh_query", [column.name for column in given], sql, compute.dialect)
    return _Declared(rules.table, named, outputs, misfits)
