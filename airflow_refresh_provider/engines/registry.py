"""Finding the probe and the engine for a connection."""

from __future__ import annotations

from functools import cache
from importlib.metadata import entry_points

from airflow_refresh_provider.engines.base import Engine, Environment, Probe, System
from airflow_refresh_provider.errors import InvalidValue
from airflow_refresh_provider.model.source import Source

GROUP = "airflow_refresh_provider.systems"


@cache
def _system(name: str) -> System:
    known = entry_points(group=GROUP)
    system: System = known[name if name in known.names else "common.sql"].load()
    return system


def _system_for(environment: Environment) -> System:
    return _system(environment.connection.conn_type if environment.connection else "lakehouse")


def open_probe(environment: Environment, source: Source) -> Probe:
    """A probe for this source and others of its kind."""
    return (
        _system("files").probe(environment) if source.kind == "files" else _system_for(environment).probe(environment)
    )


def open_engine(environment: Environment) -> Engine:
    if engine := _system_for(environment).engine:
        return engine(environment)
    kind = environment.connection.conn_type if environment.connection else "lakehouse"
    raise InvalidValue(f"A '{kind}' connection can be watched but can't run queries. Use it with TableUpdate.")
