"""``plan``, ``rename`` and ``drop``, which work on targets and need no scheduler."""

from __future__ import annotations

import sys
from argparse import Namespace
from collections import Counter
from contextlib import suppress

from airflow_refresh_provider import compat
from airflow_refresh_provider.cli.connecting import try_queries
from airflow_refresh_provider.cli.definitions import load
from airflow_refresh_provider.cli.orphans import find_orphans, uris_of
from airflow_refresh_provider.cli.output import note, say, show
from airflow_refresh_provider.compat import metadata
from airflow_refresh_provider.definitions.project import match_name
from airflow_refresh_provider.engines.protocols import Keeper
from airflow_refresh_provider.engines.registry import open_keeper
from airflow_refresh_provider.errors import InvalidValue, did_you_mean
from airflow_refresh_provider.model.naming import Naming, named_source, table
from airflow_refresh_provider.model.source import Source
from airflow_refresh_provider.refresh.checkpoint import Checkpoint
from airflow_refresh_provider.refresh.forecast import Forecast, forecast
from airflow_refresh_provider.runtime import connections
from airflow_refresh_provider.sql.names import split_name


def plan(args: Namespace) -> bool:
    project = load(args)
    selected = project.select(args.select or ())
    with open_keeper(connections.environment(args.conn_id)) as keeper:
        found = forecast(project, keeper, try_queries(project, args.conn_id))
        orphans = find_orphans(project, keeper, args.conn_id) if project.contents else {}
        rows_in = {orphan: _rows_in(keeper, orphan) for orphan in orphans}
    for orphan, readers in orphans.items():
        for reader in (reader for reader in readers if found[reader].action != "break"):
            found[reader] = Forecast("break", f"it reads {orphan.name}, which nothing would refresh any more")
        if rows_in[orphan] is not None:
            left = f"no definition here refreshes it, and its {rows_in[orphan]:,} rows stay"
            found[orphan.name] = Forecast("orphan", f"{left}. See `airflow refresh rename` and `drop`")
    found = {name: it for name, it in found.items() if not selected or name in selected}
    names = {error: name for name, error in project.broken.items()}
    rows = [{"name": name, "action": action, "why": compat.redact(why)} for name, (action, why) in found.items()]
    rows += [{"name": names.get(it, it.place.file), "action": "break", "why": str(it)} for it in project.errors]
    show(rows, args.output, [row for row in rows if row["action"] != "keep"])
    actions = Counter(row["action"] for row in rows)
    if args.output == "table":
        say(", ".join(f"{action}: {count}" for action, count in actions.items()) + ". Nothing was written.")
    return not actions["break"]


def rename(args: Namespace) -> None:
    with open_keeper(connections.environment(args.conn_id)) as keeper:
        target = _find_target(keeper, args.name, args.conn_id)
        if not keeper.inspect(target).exists:
            raise InvalidValue(f"{target.name} no longer exists. `airflow refresh drop` removes what is left of it.")
        new = _new_name(keeper, target, args.new_name, args.conn_id)
        if (taken := keeper.inspect(new)).exists:
            remedy = (
                "If a deploy has just built it, drop it and rename again." if taken.ours else "Choose another name."
            )
            raise InvalidValue(f"{new.name} exists already, so nothing was changed. {remedy}")
        keeper.rename(target, new)
    show({"name": target.name, "renamed_to": new.name}, args.output)
    note(f"Now give it that name in its definition, and in those that read {target.name}.")
    _warn_of_writers(target, args.conn_id)


def drop(args: Namespace) -> bool:
    with open_keeper(connections.environment(args.conn_id)) as keeper:
        target = _find_target(keeper, args.name, args.conn_id)
        rows = _rows_in(keeper, target)
        _warn_of_writers(target, args.conn_id)
        what = f"what is left of {target.name}" if rows is None else f"{target.name} and its {rows:,} rows"
        if not (args.yes or _agrees(f"Drop {what}? This can't be undone.")):
            note("Nothing was dropped. To drop it without being asked, pass --yes.")
            return False
        keeper.drop(target)
    show({"name": target.name, "dropped": True, "rows": rows}, args.output)
    return True


def _agrees(question: str) -> bool:
    print(f"{question} [y/N] ", end="", file=sys.stderr, flush=True)
    with suppress(KeyboardInterrupt):
        return sys.stdin.readline().strip().lower() in ("y", "yes")
    return False


def _rows_in(keeper: Keeper, target: Source) -> int | None:
    """As of its last refresh. None if the table is gone."""
    found = keeper.inspect(target)
    if not found.exists:
        return None
    return Checkpoint.from_json(found.checkpoint).rows if found.checkpoint else 0


def _find_target(keeper: Keeper, name: str, conn_id: str | None) -> Source:
    """By its name, or by the end of it. A table that isn't ours is refused."""
    named = keeper.qualify(named_source(name, conn_id))
    targets = {target.name: target for target in keeper.targets([named])}
    is_an_ending = any(known.lower().endswith(f".{name.lower()}") for known in targets)
    target = targets[match_name(name, targets)] if is_an_ending and not keeper.inspect(named).exists else named
    found = keeper.inspect(target)
    if found.exists and not found.ours:
        raise InvalidValue(f"{target.name} was not created by this provider, so it is left alone.")
    if not found.exists and target.name not in targets:
        where = "" if conn_id else " For one in a database, pass --conn-id."
        raise InvalidValue(f"There is no target named '{name}'.{did_you_mean(target.name, targets) or where}")
    return target


def _new_name(keeper: Keeper, target: Source, name: str, conn_id: str | None) -> Source:
    """What it leaves out, such as the schema, stays as it is."""
    if conn_id is None:
        new = Naming(catalog=target.parts[0], schema=target.parts[1]).parse(name)
        if new.kind != "table":
            raise InvalidValue("A target can't be a path. Name it catalog.schema.table.")
        return new
    new = keeper.qualify(named_source(name, conn_id))
    return table([*target.parts[:-1], new.parts[-1]]) if len(split_name(name, "postgres")) == 1 else new


def _warn_of_writers(target: Source, conn_id: str | None) -> None:
    with suppress(metadata.DatabaseUnavailable):
        for writer in metadata.writers():
            if writer.uri in uris_of(target, conn_id) and not writer.is_paused:
                note(
                    f"warning: the next run of the DAG {writer.dag_id} builds {target.name} again. Pause it, or deploy."
                )
