"""From a definition's query to the target's rows: its sources, declared columns, expectations and stored types."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from sqlglot import exp

from airflow_refresh_provider.engines.protocols import Compute, Name
from airflow_refresh_provider.errors import FULL_REFRESH, BrokenExpectation, InvalidValue, NewRowsMisfit, QueryError
from airflow_refresh_provider.model.pipeline import Column, Expectation, Pipeline, Query, Reference
from airflow_refresh_provider.sql import translation
from airflow_refresh_provider.sql.converting import arranged, converted, is_changed_by
from airflow_refresh_provider.sql.fields import Field
from airflow_refresh_provider.sql.lexicon import SPARK_DIALECTS
from airflow_refresh_provider.sql.quoting import quote_name, with_columns_named
from airflow_refresh_provider.sql.trees import parse_type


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

    @classmethod
    def of(cls, pipeline: Pipeline) -> RowRules:
        is_a_stream = pipeline.kind == "streaming_table"
        return cls(pipeline.name, pipeline.dialect, pipeline.columns, pipeline.expectations, is_a_stream)

    @classmethod
    def of_query(cls, pipeline: Pipeline) -> RowRules:
        """Return the rules for the query of a view or a snapshot. A snapshot declares the columns of its history."""
        return cls.of(pipeline)._replace(columns=() if pipeline.cdc else pipeline.columns)


def bind(compute: Compute, query: Query, dialect: str, rows: Callable[[Reference], Name]) -> str:
    """Return the query in the compute's dialect, reading these rows in place of its sources."""

    def relation(reference: Reference) -> str:
        if reference.source.kind == "unknown":  # A table function, which stays as it is written.
            return reference.source.location
        return quote_name(*rows(reference), dialect=dialect)

    return compute.translate(query.render(relation), dialect)


def with_its_rules(compute: Compute, rules: RowRules, sql: str) -> str:
    """Return one query with all of a definition's SQL in it, for the compute to examine but not to run."""
    if rules.columns:
        sql = with_declared_columns(compute, rules, sql)
    if not rules.expectations:
        return sql
    conditions = [f"({condition})" for condition in _conditions(compute, rules, sql).values()]
    return f"SELECT * FROM ({sql}) AS _result WHERE {' AND '.join(conditions)}"


def _conditions(compute: Compute, rules: RowRules, sql: str) -> dict[Expectation, str]:
    known = {"": compute.describe(sql)} if rules.expectations else {}
    return {rule: compute.translate(rule.condition, rules.dialect, known) for rule in rules.expectations}


def shape(compute: Compute, rules: RowRules, sql: str, exempt: str = "") -> Shaped:
    """Run the query, and enforce the expectations on its result, but for the rows that meet ``exempt``."""
    staged = compute.stage(with_declared_columns(compute, rules, sql))
    conditions = _conditions(compute, rules, f"SELECT * FROM {staged}")
    if exempt:
        conditions = {rule: f"({exempt}) OR ({condition})" for rule, condition in conditions.items()}
    kept = " AND ".join(f"({condition})" for rule, condition in conditions.items() if rule.action == "drop") or "1 = 1"
    # A condition that is NULL is not met.
    counts = [f"count(CASE WHEN {kept} THEN 1 END)"]
    counts += [f"count(CASE WHEN {condition} THEN NULL ELSE 1 END)" for condition in conditions.values()]
    total, *failing = compute.fetch(f"SELECT {', '.join(counts)} FROM {staged}")[0]
    for rule, count in zip(conditions, failing, strict=True):
        if count and rule.action == "fail":
            raise BrokenExpectation(
                rule.name,
                f"{count} row{'s' * (count != 1)} broke the expectation '{rule.name}' ({rule.condition}), so nothing "
                "was written. Mend the data, or use ON VIOLATION DROP ROW.",
            )
    violations = {rule.name: count for rule, count in zip(conditions, failing, strict=True)}
    return Shaped(f"SELECT * FROM {staged} WHERE {kept}", total, violations)


def check_names(fields: list[Field]) -> None:
    if twice := [name for name, count in Counter(field.name for field in fields).items() if count > 1]:
        raise InvalidValue(f"The query gives two columns named '{twice[0]}'. Give one an alias.")


def with_declared_columns(compute: Compute, rules: RowRules, sql: str) -> str:
    fields = compute.describe(sql)
    if not rules.columns:
        check_names(fields)
        return sql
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
    outputs, known = [], {"": [field._replace(name=it.name) for it, field in zip(given, fields, strict=True)]}
    types = dict(known[""])
    for column in rules.columns:
        value = column.generated or quote_name(column.name, dialect=rules.dialect)
        if column.type and not column.generated and rules.dialect in SPARK_DIALECTS:
            value = arranged(value, types[column.name], column.type, compute.dialect)
        value = compute.translate(
            translation.cast(value, column.type, rules.dialect) if column.type else value, rules.dialect, known
        )
        outputs.append(f"{value} AS {quote_name(column.name, dialect=compute.dialect)}")
    named = with_columns_named("_refresh_query", [column.name for column in given], sql, compute.dialect)
    return f"WITH {named} SELECT {', '.join(outputs)} FROM _refresh_query"


def fit_to_columns(
    compute: Compute,
    table: str,
    sql: str,
    columns: list[Field],
    can_widen: Callable[[Field, Field], bool] | None = None,
) -> tuple[str, list[Field]]:
    """Return new rows in the types of a table's columns, and those that must widen first. Any other misfit is an error."""
    given = {field.name.lower(): field for field in compute.describe(sql)}
    outputs, widened = [], []
    for stored in columns:
        field = given.pop(stored.name.lower(), None)
        value = quote_name(field.name, dialect=compute.dialect) if field else "NULL"
        if field and field.type != stored.type:
            misfit = misfit_of(compute, sql, field, stored)
            is_worth_widening = misfit is not None or _may_await_type(stored, field, compute.dialect)
            if is_worth_widening and can_widen and can_widen(stored, field):
                widened.append(stored := stored._replace(type=field.type))
            elif misfit is not None:
                declare = ", or declare a type for both in schemaHints or the column list" * bool(can_widen)
                raise NewRowsMisfit(
                    f"The column '{stored.name}' of {table} is {stored.type}, and the new rows bring "
                    f"{field.type}{misfit}. Cast it in the query{declare}. Or: {FULL_REFRESH.lower()}."
                )
        if field is None or field.type != stored.type:
            value = converted(value, (field or stored).type, stored.type, compute.dialect)
        outputs.append(f"{value} AS {quote_name(stored.name, dialect=compute.dialect)}")
    outputs += [quote_name(field.name, dialect=compute.dialect) for field in given.values()]
    return f"SELECT {', '.join(outputs)} FROM ({sql}) AS _new", widened


def misfit_of(compute: Compute, sql: str, field: Field, stored: Field) -> str | None:
    """None if every value survives a cast to the stored type, and otherwise what to add to a message about it."""
    if _has_struct(field, compute.dialect) and not _has_struct(stored, compute.dialect):  # It would pass, as its text.
        return ""
    value = quote_name(field.name, dialect=compute.dialect)
    differs = is_changed_by(value, field.type, stored.type, compute.dialect)
    try:
        lost = compute.fetch(f"SELECT {value} FROM ({sql}) AS _new WHERE {differs} LIMIT 1")
    except QueryError as error:
        return f" ({error})"
    return f", such as {lost[0][0]}" if lost else None


def _may_await_type(stored: Field, field: Field, dialect: str) -> bool:
    """Anything fits text, but a column or a field that has had no value yet should take its first ones' type."""
    old, new = (
        [part.is_type(*exp.DataType.TEXT_TYPES) for part in parse_type(it.type, dialect).find_all(exp.DataType)]
        for it in (stored, field)
    )
    return old[0] or sum(old) > sum(new)


def _has_struct(field: Field, dialect: str) -> bool:
    return any(part.is_type(exp.DType.STRUCT) for part in parse_type(field.type, dialect).find_all(exp.DataType))
