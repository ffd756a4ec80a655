"""Keeping the ``_metadata`` of files out of ``*``. On Spark it is an ordinary column of the rows that come from the worker."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial

from sqlglot import exp

from airflow_refresh_provider.engines.duckdb.duck import METADATA
from airflow_refresh_provider.errors import QueryError
from airflow_refresh_provider.model.pipeline import Pipeline
from airflow_refresh_provider.sql.parsing import parse_sql
from airflow_refresh_provider.sql.quoting import quote_name
from airflow_refresh_provider.sql.tokens import code_tokens
from airflow_refresh_provider.sql.trees import from_items, own_nodes


def names_metadata(pipeline: Pipeline) -> bool:
    text = pipeline.query.render(lambda _: "source")
    return any(token.text.strip("`").lower() == METADATA for token in code_tokens(text, pipeline.dialect))


def with_metadata_hidden(sql: str, dialect: str, views: Mapping[str, Sequence[str]]) -> str:
    """Rewrite each ``*`` over a view with ``_metadata``, and nothing else. ``views`` has the other columns of each such view."""
    selects = parse_sql(sql, dialect).find_all(exp.Select) if any(view in sql for view in views) else ()
    edits = [edit for select in selects for edit in _edits(select, partial(quote_name, dialect=dialect), views)]
    for start, end, text in sorted(edits, reverse=True):
        sql = f"{sql[:start]}{text}{sql[end:]}"
    return sql


def _edits(
    select: exp.Select, name: Callable[..., str], views: Mapping[str, Sequence[str]]
) -> Iterator[tuple[int, int, str]]:
    nodes, items = list(own_nodes(select)), from_items(select)
    shown = {it.alias_or_name.lower(): views[it.name] for it in items if isinstance(it, exp.Table) and it.name in views}
    if shown and any(isinstance(it, exp.Pivot) or (isinstance(it, exp.Join) and it.method) for it in nodes):
        raise QueryError(
            f"On Spark, files can't go straight into a PIVOT, an UNPIVOT or a NATURAL JOIN where {METADATA} is read. "
            "Select their columns in a subquery first."
        )
    is_alone = len(items) == 1 and not any(isinstance(it, exp.Lateral) for it in nodes)
    for star in (it for it in nodes if isinstance(it, exp.Star) and not isinstance(it.parent, exp.Count)):
        column = star.parent if isinstance(star.parent, exp.Column) else None
        if not (aliases := [it for it in shown if not column or it == column.table.lower()]):
            continue
        hidden = METADATA if column else ", ".join(name(alias, METADATA) for alias in aliases)
        start, end = (column.parts[0] if column else star).meta["start"], star.meta["end"] + 1
        if listed := star.args.get("except_"):
            yield (first := listed[0].parts[0].meta["start"]), first, f"{hidden}, "
        elif column or is_alone:  # Not every server has EXCEPT.
            yield start, end, ", ".join(name(aliases[0], it) for it in shown[aliases[0]])
        else:
            yield end, end, f" EXCEPT ({hidden}) "
