"""What a published view adds to its checkpoint, and where it may be published."""

from __future__ import annotations

import json

import msgspec

from airflow_refresh_provider.engines import postgres
from airflow_refresh_provider.engines.environment import Environment
from airflow_refresh_provider.engines.registry import system_for
from airflow_refresh_provider.errors import InvalidValue
from airflow_refresh_provider.model.source import Source
from airflow_refresh_provider.sql.fields import Field

_KEY = "published"


class Publication(msgspec.Struct, frozen=True):
    """The part of a checkpoint that only a published view has. It shows nothing that the table doesn't."""

    id: int
    """The id of the commit's record, in the view's ``Home``."""
    fields: list[Field]
    """The columns in the compute's types, which PostgreSQL's don't tell: ``jsonb`` may be any struct."""
    dialect: str
    columns: list[Field]
    """The same columns in PostgreSQL's types."""
    lakehouse: str
    """A hash of the location of the lakehouse that published it."""

    @classmethod
    def in_checkpoint(cls, checkpoint: str | None) -> Publication | None:
        return msgspec.convert(json.loads(checkpoint or "{}").get(_KEY), cls | None)

    def added_to(self, checkpoint: str) -> str:
        return json.dumps({**json.loads(checkpoint), _KEY: msgspec.to_builtins(self)})


def database_of(target: Source, environment: Environment) -> Environment:
    """Return the environment of a published table's database, or raise if that isn't PostgreSQL."""
    assert target.catalog, "Only a published view has its target in a foreign catalog."
    behind = environment.behind(target.catalog)
    if behind.connection and system_for(behind) is not postgres.SYSTEM:
        raise InvalidValue(
            f"{target.name} can't be published: '{target.catalog.conn_id}' is a '{behind.connection.conn_type}' "
            "connection, and only a 'postgres' one takes a lakehouse view. Give the view a name in the lakehouse."
        )
    postgres.require_extra()
    return behind
