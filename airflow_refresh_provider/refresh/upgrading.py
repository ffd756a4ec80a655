"""Targets that the first release built, whose translation of Databricks' SQL gave some wrong values and other names."""

from __future__ import annotations

from sqlglot import exp

from airflow_refresh_provider.engines.protocols import Compute
from airflow_refresh_provider.errors import QueryError
from airflow_refresh_provider.refresh.plan import Refresh
from airflow_refresh_provider.refresh.shaping import bind, shape, with_declared_columns
from airflow_refresh_provider.sql.lexicon import SPARK_DIALECTS
from airflow_refresh_provider.sql.parsing import parse_sql
from airflow_refresh_provider.sql.quoting import quote_name
from airflow_refresh_provider.sql.trees import parse_type

_ALWAYS_RIGHT = (exp.Count, exp.Sum, exp.Min, exp.Max, exp.And, exp.Or, exp.Case, exp.If)
_MAY_BE_WRONG = (exp.Func, exp.Div, exp.IntDiv, exp.DPipe, exp.Bracket, exp.SetOperation)


def _released_compute(refresh: Refresh) -> Compute | None:
    return refresh.transaction.released_compute if refresh.pipeline.dialect in SPARK_DIALECTS else None


def corrects_view(refresh: Refresh) -> bool:
    """Whether the query gives another result than it did in that release, over the sources as they are now."""
    pipeline, compute = refresh.pipeline, refresh.compute
    if (released := _released_compute(refresh)) is None or pipeline.query.volatile:
        return False
    try:
        queries = [(it, bind(it, pipeline.query, pipeline.dialect, refresh.all_rows)) for it in (released, compute)]
        fields = [it.describe(with_declared_columns(it, pipeline, sql)) for it, sql in queries]
        if [field.name for field in fields[0]] != [field.name for field in fields[1]]:
            return True
        nodes = parse_sql(pipeline.query.render(lambda _: "t"), pipeline.dialect).find_all(*_MAY_BE_WRONG)
        if all(isinstance(node, _ALWAYS_RIGHT) for node in nodes) and not (pipeline.columns or pipeline.expectations):
            return False
        old, new = (shape(it, pipeline, sql) for it, sql in queries)
        return old.total != new.total or bool(compute.fetch(f"SELECT 1 FROM ({old.sql} EXCEPT ALL {new.sql}) LIMIT 1"))
    except QueryError:
        return True


def as_the_stream_began(refresh: Refresh, sql: str, written: str) -> str:
    """New rows under the names that their stream's columns got then, and as doubles where decimals were.

    ``written`` is the query that gave them, before it was translated.
    """
    compute, released = refresh.compute, _released_compute(refresh)
    if released is None or not (refresh.previous and refresh.previous.began_in_format_1):
        return sql
    stored, fields = refresh.target.fields(), compute.describe(sql)
    try:
        query = released.translate(written, refresh.pipeline.dialect)
        former = released.describe(with_declared_columns(released, refresh.pipeline, query))
    except QueryError:  # The query has been edited since.
        return sql
    outputs = []
    for now, then in zip(fields, former if len(former) == len(fields) else fields, strict=True):
        value = quote_name(now.name, dialect=compute.dialect)
        if then in stored and parse_type(then.type, compute.dialect).is_type(exp.DType.DOUBLE):
            value = f"CAST({value} AS {then.type})"
        name = then.name if any(field.name == then.name for field in stored) else now.name
        outputs.append(f"{value} AS {quote_name(name, dialect=compute.dialect)}")
    return f"SELECT {', '.join(outputs)} FROM ({sql}) AS _new"
