"""The ``[refresh]`` settings, read and checked."""

from __future__ import annotations

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

from airflow_refresh_provider import compat
from airflow_refresh_provider.errors import InvalidValue
from airflow_refresh_provider.provider import SETTINGS
from airflow_refresh_provider.timing.durations import parse_duration

_known: ContextVar[dict[str, str] | None] = ContextVar("settings", default=None)


@contextmanager
def read_once() -> Iterator[None]:
    """Airflow takes long enough over each setting to show in a loop over a thousand DAGs."""
    token = _known.set({})
    try:
        yield
    finally:
        _known.reset(token)


def text(name: str) -> str:
    known = _known.get()
    if known is not None and name in known:
        return known[name]
    default = SETTINGS[name][0]
    value: str = (compat.configuration().get("refresh", name, fallback=default) or default).strip()
    return value if known is None else known.setdefault(name, value)


def seconds(name: str) -> float:
    try:
        return parse_duration(text(name))
    except InvalidValue as error:
        raise InvalidValue(f"Bad setting [refresh] {name}: {error}") from None


def number(name: str) -> int:
    try:
        return int(text(name) or 0)
    except ValueError:
        raise InvalidValue(f"Bad setting [refresh] {name}: '{text(name)}' is not a whole number.") from None


def secret_key() -> str:
    """With no key at all, one that nobody has costs a recompute, and shows nothing."""
    return text("secret_key") or compat.api_secret_key() or secrets.token_hex()


def airflow_home() -> Path:
    return Path(os.path.expandvars(os.environ.get("AIRFLOW_HOME", "~/airflow"))).expanduser().absolute()


def lakehouse() -> str:
    root = text("lakehouse").removeprefix("file://") or "lakehouse"
    # Each of Airflow's processes has its own working folder, so a relative path starts from the home.
    return root if "://" in root else str(airflow_home() / Path(root).expanduser())


def cache_folder() -> Path:
    return airflow_home() / Path(text("cache_folder") or "refresh-cache").expanduser()
