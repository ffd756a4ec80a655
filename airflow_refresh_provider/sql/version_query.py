"""What the text of a snapshot's ``WITH VERSION`` shows, and whether the queries that read its version agree with it."""

from __future__ import annotations

from sqlglot import exp
from sqlglot.optimizer.normalize_identifiers import normalize_identifiers

from airflow_refresh_provider.sql.aggregates import has_aggregate


def version_column(version: exp.Expr, dialect: str) -> str | None:
    """Return the name of the query's column, as its engine spells it. None if the query gives it none."""
    first = next(iter(version.selects), None) if isinstance(version, exp.Query) else None
    if not isinstance(first, exp.Alias | exp.Column) or first.is_star:
        return None
    return normalize_identifiers(first.copy(), dialect=dialect).alias_or_name


def always_gives_a_row(version: exp.Expr) -> bool:
    """Whether the query is an aggregate over all rows, such as ``min(day)``, which gives NULL where there are none."""
    is_ungrouped = isinstance(version, exp.Select) and not version.args.get("group")
    return is_ungrouped and any(map(has_aggregate, version.expressions))


def other_column_read(query: exp.Expr, function: str, name: str) -> str | None:
    """Name a column that is selected from a version's function alone, which doesn't have it.

    SQL would take it from the outer query, so ``day = (SELECT day FROM current_snapshot_version())`` would always hold.
    """
    for table in query.find_all(exp.Table):
        select = table.parent_select
        if table.name.lower() == function and select and len(list(select.find_all(exp.Table))) == 1:
            for column in (it for output in select.expressions for it in output.find_all(exp.Column)):
                if not column.table and not table.alias_column_names and column.name.lower() != name.lower():
                    return str(column.name)
    return None
