"""From the rows of flows to those of their one table. A flow's columns go by name, and it may lack some."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from airflow_refresh_provider.engines.protocols import Compute, Target
from airflow_refresh_provider.errors import InvalidValue, QueryError, did_you_mean
from airflow_refresh_provider.incremental.events import Events
from airflow_refresh_provider.incremental.workbench import Workbench
from airflow_refresh_provider.model.cdc import ACTION, END_AT, START_AT, Action, Cdc
from airflow_refresh_provider.model.pipeline import Column, Flow, Pipeline
from airflow_refresh_provider.refresh.shaping import Shaped, check_names, fit_to_target, shape
from airflow_refresh_provider.sql.fields import Field
from airflow_refresh_provider.sql.quoting import quote_name

_BOUNDS = (START_AT.lower(), END_AT.lower())


def by_name(compute: Compute, pipeline: Pipeline, flow: Flow, sql: str) -> str:
    """With the columns that the pipeline declares, if any, and NULL for those that the flow lacks."""
    if flow.is_own or not pipeline.columns:
        return sql
    check_names(fields := compute.describe(sql))
    given = {field.name.lower(): field.name for field in fields}
    declared = [column.name for column in pipeline.columns if not column.generated]
    if extra := [name for key, name in given.items() if key not in map(str.lower, declared)]:
        remedy = "Declare it, or leave it out" + " with COLUMNS * EXCEPT (...)" * bool(flow.cdc)
        raise InvalidValue(
            f"The flow at {flow.place} gives the column '{extra[0]}', which {pipeline.name} doesn't declare. "
            f"{remedy}.{did_you_mean(extra[0], declared)}"
        )
    values = (_quoted(compute, [given[it.lower()]]) if it.lower() in given else "NULL" for it in declared)
    outputs = (f"{value} AS {_quoted(compute, [name])}" for value, name in zip(values, declared, strict=True))
    return f"SELECT {', '.join(outputs)} FROM ({sql}) AS _flow"


def united(compute: Compute, pipeline: Pipeline, parts: Sequence[Shaped], target: Target) -> Shaped:
    """With the columns of all, each in a type that holds every flow's values."""
    if len(parts) == 1:
        return parts[0]
    fields = common_fields(compute, (compute.describe(target.as_stored(part.sql)) for part in parts))
    shared, violations = Target(fields=lambda: fields, as_stored=target.as_stored), Counter[str]()
    for part in parts:
        violations.update(part.violations)
    sql = " UNION ALL ".join(fit_to_target(compute, pipeline, part.sql, shared)[0] for part in parts)
    return Shaped(f"SELECT * FROM ({sql}) AS _flows", sum(part.total for part in parts), dict(violations))


def common_fields(compute: Compute, flows: Iterable[list[Field]]) -> list[Field]:
    found: dict[str, Field] = {}
    for field in (field for fields in flows for field in fields):
        first = found.setdefault(field.name.lower(), field)
        if first.type != field.type:
            try:
                [both] = compute.describe(
                    f"SELECT CAST(NULL AS {first.type}) UNION ALL SELECT CAST(NULL AS {field.type})"
                )
            except QueryError:
                raise QueryError(
                    f"One flow gives the column '{field.name}' as {first.type}, and another as {field.type}. "
                    "Cast it in one, or declare its type."
                ) from None
            found[field.name.lower()] = first._replace(type=both.type)
    return list(found.values())


class EventColumns:
    """The columns of a flow's events. Expectations see them all, and the target gets those that ``COLUMNS`` picks."""

    def __init__(self, compute: Compute, pipeline: Pipeline, flow: Flow, cdc: Cdc, sql: str) -> None:
        self._compute, self._cdc = compute, cdc
        check_names(fields := compute.describe(sql))
        names = [field.name for field in fields if field.name not in cdc.own_columns]
        picked = [name for name in names if name in cdc.columns]
        _check_clauses(pipeline, cdc, names, picked)
        declared = declared_values(pipeline, cdc)
        self.kept = [*([column.name for column in declared] or picked), *cdc.own_columns]
        others = [name for name in names if name not in picked and name.lower() not in map(str.lower, self.kept)]
        columns = [*declared, *map(Column, others), *_own_columns(pipeline, cdc)] if declared else ()
        self.pipeline = replace(pipeline, columns=tuple(columns))
        given = f"SELECT {_quoted(compute, [*picked, *others, *cdc.own_columns])} FROM ({sql}) AS _events"
        self.sql = by_name(compute, self.pipeline, flow, given)

    def shaped(self) -> Shaped:
        """A delete has no values to judge, but an expectation may drop one that lacks its key."""
        compute, cdc = self._compute, self._cdc
        needed = [name for name in self.kept if name.lower() in map(str.lower, (*cdc.keys, *cdc.sequence_columns))]
        is_whole = " AND ".join(f"{_quoted(compute, [name])} IS NOT NULL" for name in needed)
        exempt = f"{ACTION} = {Action.TRUNCATE.value} OR ({ACTION} = {Action.DELETE.value} AND {is_whole})"
        rows = shape(compute, self.pipeline, self.sql, exempt)
        return rows._replace(sql=self.of(rows.sql))

    def of(self, sql: str) -> str:
        return f"SELECT {_quoted(self._compute, self.kept)} FROM ({sql}) AS _events"


def as_events(cdc: Cdc, rows: str, version: str, action: Action) -> str:
    """A snapshot's rows, as a flow of events would give them."""
    return f"SELECT *, {version} AS {cdc.sequence_columns[0]}, {action.value} AS {ACTION} FROM ({rows}) AS _rows"


def declared_values(pipeline: Pipeline, cdc: Cdc) -> list[Column]:
    return [it for it in pipeline.columns if not (cdc.keeps_history and it.name.lower() in _BOUNDS)]


def events_of(pipeline: Pipeline, cdc: Cdc, bench: Workbench, fields: Sequence[Field]) -> Events:
    """``fields`` are all that its events ever had. The target has those that the definition picks today."""
    picks = [flow.cdc.columns for flow in pipeline.flows if flow.cdc]
    values = {field.name.lower(): field for field in fields if field.name not in cdc.own_columns}
    shown = [field for field in values.values() if any(field.name in pick for pick in picks)]
    if declared := declared_values(pipeline, cdc):  # A new one comes with the next events.
        shown = [values[column.name.lower()] for column in declared if column.name.lower() in values]
    for field in shown:
        is_filled = field.name in cdc.ignores_nulls and field.name.lower() not in map(str.lower, cdc.keys)
        if is_filled and field.type.startswith("STRUCT") and not field.type.endswith("]"):
            raise InvalidValue(
                f"IGNORE NULL UPDATES can't look inside the struct '{field.name}'. Make columns of its fields, or "
                f"write IGNORE NULL UPDATES ON * EXCEPT ({field.name})."
            )
    return Events(bench, cdc, fields, [field.name for field in shown])


def _own_columns(pipeline: Pipeline, cdc: Cdc) -> list[Column]:
    """The type that is declared for the start of a version is the sequence's."""
    types = [it.type for it in pipeline.columns if cdc.keeps_history and it.name.lower() == START_AT.lower()]
    type_ = types[0] if types and not cdc.sequence_fields else None
    return [*(Column(name, type_) for name in cdc.sequence_columns), Column(ACTION)]


def _check_clauses(pipeline: Pipeline, cdc: Cdc, names: list[str], picked: list[str]) -> None:
    known = [*names, *(column.name for column in pipeline.columns)]
    clauses = {"KEYS": cdc.keys, "COLUMNS": cdc.columns.names, "TRACK HISTORY ON": cdc.tracked.names}
    for clause, named in {**clauses, "IGNORE NULL UPDATES ON": cdc.ignores_nulls.names}.items():
        if unknown := [name for name in named if name.lower() not in map(str.lower, known)]:
            raise InvalidValue(
                f"{clause} names '{unknown[0]}', and its source has only {', '.join(names)}."
                f"{did_you_mean(unknown[0], names)}"
            )
    if left_out := [key for key in cdc.keys if key.lower() in map(str.lower, set(names) - set(picked))]:
        raise InvalidValue(f"COLUMNS leaves out the key '{left_out[0]}', which the table needs. Keep it.")
    if cdc.keeps_history and (taken := [name for name in picked if name.lower() in _BOUNDS]):
        raise InvalidValue(f"SCD TYPE 2 adds the column {taken[0]} itself. Leave it out with COLUMNS * EXCEPT (...).")


def _quoted(compute: Compute, names: Iterable[str]) -> str:
    return ", ".join(quote_name(name, dialect=compute.dialect) for name in names)
