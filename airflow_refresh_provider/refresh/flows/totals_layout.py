"""Finding the totals that a query needs among those that a streaming table has kept. This reads no rows.

The checkpoint says what each kept column means. A query that was edited must find each of its keys and totals there, over
the same rows:

    Kept:  SELECT day, shop, sum(total) FROM STREAM orders WHERE paid GROUP BY day, shop

    Edit                               Result
    HAVING, other names                The sum is there.
    GROUP BY day                       The groups are merged, which drops what each shop had.
    count(*), another WHERE            It needs the old rows.

A query that wasn't edited means what it did, although another release, another compute or a wider type in a source may
give other SQL for it. There a column is also known by its function and by what it reads, if no other shares those.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from itertools import count, product
from typing import NamedTuple

from msgspec.structs import replace

from airflow_refresh_provider.engines.protocols import Name
from airflow_refresh_provider.errors import InvalidValue, LossNotAllowed, NeedsOldRows, how_to_allow_loss
from airflow_refresh_provider.incremental.meanings import Meanings
from airflow_refresh_provider.incremental.planning.grouping import is_call_of
from airflow_refresh_provider.incremental.rules.partials import Partials
from airflow_refresh_provider.incremental.rules.stage import NotMaintainable
from airflow_refresh_provider.incremental.stream_view import StreamView, streams_under
from airflow_refresh_provider.incremental.workbench import no_rows
from airflow_refresh_provider.model.pipeline import RESET_ALLOWED, Flow, Reference
from airflow_refresh_provider.refresh.attempt import Attempt
from airflow_refresh_provider.refresh.checkpoint import KeptColumn, KeptTotals
from airflow_refresh_provider.refresh.findings import Findings, StreamingTableFindings
from airflow_refresh_provider.refresh.flows.uniting import by_name
from airflow_refresh_provider.refresh.shaping import RowRules, with_its_rules
from airflow_refresh_provider.refresh.situation import Situation
from airflow_refresh_provider.sql.lexicon import SPARK_DIALECTS
from airflow_refresh_provider.sql.parsing import parse_to_rewrite
from airflow_refresh_provider.stored import digest

_Likeness = Callable[[KeptColumn], Hashable]
_SAME_QUERY: list[_Likeness] = [lambda it: (it.function, it.reads, it.constants), lambda it: (it.function, it.reads)]
_VOUCHED_FOR: list[_Likeness] = [*_SAME_QUERY, lambda it: (it.function, it.reads, it.name), lambda it: it.function]


class PlannedFlow(NamedTuple):
    flow: Flow
    view: StreamView
    is_new: bool
    """Whether it has read no rows yet."""


class Layout(NamedTuple):
    """One aggregate's totals as they are to be stored, and where their columns are now."""

    wanted: KeptTotals
    kept: KeptTotals | None = None
    origins: Mapping[str, KeptColumn] = {}
    """By a wanted column's name, the kept one that has its values. One that is left out is NULL in the earlier groups."""


def plan_flow(attempt: Attempt, flow: Flow, rows: Callable[[Reference], Name], *, is_new: bool) -> PlannedFlow:
    sources = {}

    def noted(reference: Reference) -> Name:
        sources[name := rows(reference)] = reference.source
        return name

    sql, keeps_sizes = attempt.sources_of(flow).query(noted), attempt.situation.capabilities.keeps_type_sizes
    try:
        view = StreamView(
            attempt.bench,
            sql,
            sources,
            keeps_type_sizes=keeps_sizes,
            streams=flow.query.streams,
            secrets=flow.query.secrets,
        )
    except NotMaintainable as obstacle:
        raise InvalidValue(
            f"{attempt.pipeline.name} aggregates a stream, so its rows must come from totals that each batch adds to. "
            f"This is in the way: {_with_remedy(str(obstacle), sql, attempt.compute.dialect)}."
        ) from None
    return PlannedFlow(flow, view, is_new)


def _with_remedy(obstacle: str, sql: str, dialect: str) -> str:
    """Spark adds the column ``window`` by itself, so the stages know it only as a name that they can't find."""
    if dialect in SPARK_DIALECTS and any(is_call_of(it, "window") for it in parse_to_rewrite(sql, dialect).walk()):
        return "window(...) on Spark. Group by date_trunc(...), refresh it without 'refresh.compute', or use a materialized view"
    if obstacle == "avg()":
        return (
            "avg() of that type, which would be rounded otherwise. Write sum(x) / count(x), or use a materialized view"
        )
    return f"{obstacle}. Use a materialized view"


def planned_totals(attempt: Attempt, findings: Findings) -> list[PlannedFlow]:
    """Return the stages of the flows that aggregate a stream."""
    if not isinstance(findings, StreamingTableFindings):
        return []
    flows = []
    for found in findings.flows:
        if found.flow.kind == "totals" and not found.waits_for:
            rows = partial(attempt.sources_of(found.flow).rows_to_describe, found.changes)
            flows.append(plan_flow(attempt, found.flow, rows, is_new=found.flow.name not in findings.positions))
    return flows


def lay_out(attempt: Attempt, flows: Sequence[PlannedFlow]) -> dict[Partials, Layout]:
    """Raises ``NeedsOldRows`` if the kept totals won't do, and ``LossNotAllowed`` if some would be dropped unasked."""
    situation = attempt.situation
    all_kept = situation.continued.totals if situation.continued else ()
    wanted = {stage: _described(attempt, it, stage) for it in flows for stage in it.view.totals}
    going_on = [stage for it in flows if not it.is_new for stage in it.view.totals]
    found = _predecessors({stage: wanted[stage] for stage in going_on}, all_kept)
    names = (name for number in count() if (name := f"totals{number}") not in {it.state for it in all_kept})
    layouts = {}
    for stage, totals in wanted.items():
        if stage in found:
            layouts[stage] = _continued(situation, totals, found[stage])
        elif stage in going_on:
            raise NeedsOldRows("it has an aggregate for which no totals were kept")
        else:
            layouts[stage] = Layout(replace(totals, state=next(names)))
        stage.name = digest(layouts[stage].wanted.state, stage.types)  # The caches above it are named after this.
    _check_what_is_dropped(situation, all_kept, list(layouts.values()))
    return layouts


def _described(attempt: Attempt, planned: PlannedFlow, stage: Partials) -> KeptTotals:
    query, columns = planned.flow.query, []
    meanings = Meanings(attempt.bench, query.secrets)
    for name, type_ in stage.types.items():
        meaning = meanings.of_column(stage, name)
        function = stage.parts[name].function if name in stage.parts else "key" if name in stage.keys else "spelling"
        reads, constants = tuple(sorted(meaning.reads)), digest(sorted(meaning.constants))
        is_flag = name in stage.parts and stage.parts[name].is_flag
        columns.append(
            KeptColumn(name, type_, function, reads, meaning.is_copy, meaning.expression, constants, is_flag)
        )
    return KeptTotals(
        state="",
        is_private=not planned.view.shows_all_of(stage) or _rules_may_hide_values(attempt, planned),
        flow=planned.flow.name,
        definition=digest(query.fingerprint, [it.portable_key for it in query.read_whole], attempt.pipeline.dialect),
        streams=tuple(sorted(it.portable_key for it in streams_under(stage))),
        rows=meanings.of_rows(stage.source),
        dialect=attempt.compute.dialect,
        columns=tuple(columns),
    )


def _rules_may_hide_values(attempt: Attempt, planned: PlannedFlow) -> bool:
    """Whether an expectation drops rows, or a declared type may show less than the query gives, as a DATE of a time does."""
    compute, rules, fields = attempt.compute, RowRules.of(attempt.pipeline), planned.view.fields
    if any(rule.action == "drop" for rule in rules.expectations):
        return True
    if not rules.columns:
        return False
    rows = by_name(compute, rules, planned.flow, no_rows(fields, compute.dialect))
    declared = compute.describe(with_its_rules(compute, rules._replace(expectations=()), rows))
    return not Counter(it.type for it in fields) <= Counter(it.type for it in declared)


def _predecessors(wanted: Mapping[Partials, KeptTotals], all_kept: Sequence[KeptTotals]) -> dict[Partials, KeptTotals]:
    """Pair totals with kept ones, the most alike first. Like positions, they follow their streams when a flow is renamed."""

    def likeness(pair: tuple[Partials, KeptTotals]) -> tuple[int, ...]:
        new, old = wanted[pair[0]], pair[1]
        shared = {it.expression for it in new.columns} & {it.expression for it in old.columns}
        return new.streams == old.streams, new.flow == old.flow, new.rows == old.rows, len(shared)

    found: dict[Partials, KeptTotals] = {}
    related = (pair for pair in product(wanted, all_kept) if any(likeness(pair)[:2]))
    for stage, kept in sorted(related, key=likeness, reverse=True):
        if stage not in found and kept not in found.values():
            found[stage] = kept
    return found


def _continued(situation: Situation, wanted: KeptTotals, kept: KeptTotals) -> Layout:
    is_same_query, is_vouched_for = wanted.definition == kept.definition, situation.pipeline.options.edited_values
    origins = _origins(wanted, kept, _VOUCHED_FOR if is_vouched_for == "changes" else _SAME_QUERY * is_same_query)
    missing = _without_origin(wanted, origins)
    if is_same_query and not _left_over(kept, origins):  # As under DISTINCT *, when the source gains a column.
        known = {name for column in kept.columns for name in column.reads}
        missing = [it for it in missing if not (it.function == "key" and it.reads and known.isdisjoint(it.reads))]
    if missing:
        would_do = not _without_origin(wanted, _origins(wanted, kept, _VOUCHED_FOR))
        raise NeedsOldRows(f"its totals don't have {_in_words(missing)}", may_be_vouched_for=would_do)
    if wanted.rows != kept.rows and not is_same_query and is_vouched_for != "changes":
        raise NeedsOldRows("a filter, a join or a union under its aggregate has changed", may_be_vouched_for=True)
    return Layout(replace(wanted, state=kept.state), kept, origins)


def _origins(wanted: KeptTotals, kept: KeptTotals, likenesses: Sequence[_Likeness]) -> dict[str, KeptColumn]:
    """Pair the columns that are computed alike, and then each two that are the only ones left with some likeness."""
    by_expression = {(it.function, it.expression): it for it in kept.columns}
    origins = {it.name: old for it in wanted.columns if (old := by_expression.get((it.function, it.expression)))}
    for likeness in likenesses:
        new, left = _without_origin(wanted, origins), _left_over(kept, origins)
        for column in new:
            rivals, olds = ([it for it in side if likeness(it) == likeness(column)] for side in (new, left))
            if len(rivals) == len(olds) == 1:
                origins[column.name] = olds[0]
    flags = {it.name for it in wanted.columns if it.is_flag}
    return {name: old for name, old in origins.items() if name in flags or not old.is_flag}


def _without_origin(wanted: KeptTotals, origins: Mapping[str, KeptColumn]) -> list[KeptColumn]:
    return [it for it in wanted.columns if it.name not in origins and it.function != "spelling"]


def _left_over(kept: KeptTotals, origins: Mapping[str, KeptColumn]) -> list[KeptColumn]:
    used = {(it.function, it.expression) for it in origins.values()}
    return [it for it in kept.columns if (it.function, it.expression) not in used and it.function != "spelling"]


def _check_what_is_dropped(situation: Situation, all_kept: Sequence[KeptTotals], layouts: Sequence[Layout]) -> None:
    """Totals that the query no longer needs are history too, and undoing the edit wouldn't bring them back."""
    dropped = [_in_words(left) for it in layouts if (left := _dropped_by(it))]
    staying, pipeline = {it.wanted.state for it in layouts}, situation.pipeline
    dropped += [f"the totals of {', '.join(it.streams)}" for it in all_kept if it.state not in staying]
    is_forbidden = pipeline.allows_reset is False
    if dropped and (is_forbidden or not situation.may_lose) and (losses := situation.losses()):
        word = f"remove '{RESET_ALLOWED}' = 'false', and " * is_forbidden + how_to_allow_loss(pipeline.name)
        raise LossNotAllowed(
            f"{pipeline.name} keeps {dropped[0]}, which its query no longer needs and its sources may be unable to give "
            f"back: {'; '.join(losses)}. Nothing was changed. To drop just that, and keep the other totals, {word}."
        )


def _dropped_by(layout: Layout) -> list[KeptColumn]:
    """Return the kept columns that go, and the counts that become flags."""
    wanted, kept, origins = layout
    counts = [old for it in wanted.columns if (old := origins.get(it.name)) and it.is_flag and not old.is_flag]
    return [*_left_over(kept, origins), *counts] if kept else []


def _in_words(columns: Sequence[KeptColumn]) -> str:
    """Name one of some columns. A count comes last, since it may only serve a sum."""
    column = min(columns, key=lambda it: it.function == "count")
    what = "groups or distinct values" if column.function == "key" else f"a {column.function}"
    source = ", ".join(column.reads) or ("rows" if column.function == "count" else "a constant")
    return f"{what} of {source}" if column.is_copy or not column.reads else f"{what} computed from {source}"
