"""Which targets have gone missing. The systems are asked on threads, so that a slow one holds up no answer."""

from __future__ import annotations

import threading
import time
from collections import defaultdict
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace

from airflow_refresh_provider.assets import name_in, owner_in
from airflow_refresh_provider.engines.registry import open_keeper
from airflow_refresh_provider.model.naming import parts_of, table
from airflow_refresh_provider.model.source import Source
from airflow_refresh_provider.runtime import connections

_PATIENCE = 2
_LIFE = 10


@dataclass
class _Look:
    uris: frozenset[str]
    began: float = field(default_factory=time.time)
    ended: threading.Event = field(default_factory=threading.Event)
    missing: set[str] = field(default_factory=set)


_latest: dict[str | None, _Look] = {}


def missing_targets(written_at: Mapping[str, float]) -> set[str]:
    """Return the assets that are gone, given when each was last written. A system that is slow to answer has none."""
    by_connection = defaultdict(set)
    for uri in written_at:
        by_connection[owner_in(uri)].add(uri)
    looks = [_look(conn_id, uris) for conn_id, uris in by_connection.items()]
    for look in looks:
        look.ended.wait(look.began + _PATIENCE - time.time())
    return {uri for look in looks for uri in look.missing & written_at.keys() if written_at[uri] < look.began}


def _look(conn_id: str | None, uris: Collection[str]) -> _Look:
    last = _latest.get(conn_id)
    if last and (not last.ended.is_set() or (time.time() - last.began < _LIFE and last.uris.issuperset(uris))):
        return last
    _latest[conn_id] = look = _Look(frozenset(uris))
    threading.Thread(target=_ask, args=(conn_id, look), name="refresh-targets", daemon=True).start()
    return look


def _ask(conn_id: str | None, look: _Look) -> None:
    try:
        # The watchers and the refreshes tell of a system that can't be reached.
        with suppress(Exception):
            environment = connections.environment(conn_id)
            is_postgres = environment.connection is not None and environment.connection.conn_type == "postgres"
            by_database: dict[str, dict[Source, str]] = defaultdict(dict)
            for uri in look.uris:  # A view may be published in another database than its connection's own.
                parts = parts_of(name_in(uri))
                by_database[parts[0] if is_postgres and len(parts) == 3 else ""][table(parts)] = uri
            for database, targets in sorted(by_database.items()):
                with open_keeper(replace(environment, database=database)) as keeper:
                    look.missing = look.missing | {targets[target] for target in keeper.missing(list(targets))}
    finally:
        look.ended.set()
