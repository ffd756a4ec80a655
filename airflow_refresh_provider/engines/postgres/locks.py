"""Keeping other refreshes of a target out until the transaction ends."""

from __future__ import annotations

from airflow_refresh_provider.engines.postgres.database import Database, literal


def try_lock(database: Database, target: str) -> bool:
    return bool(database.value(f"SELECT pg_try_advisory_xact_lock({_key(target)})"))


def wait_for_lock(database: Database, target: str) -> None:
    database.fetch(f"SELECT pg_advisory_xact_lock({_key(target)})")


def _key(target: str) -> str:
    return f"hashtextextended({literal(f'airflow_refresh {target}')}, 0)"
