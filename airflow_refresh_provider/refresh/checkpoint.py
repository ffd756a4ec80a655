"""What a target was last built from, and what a refresh reports."""

from __future__ import annotations

from typing import Literal

import msgspec

from airflow_refresh_provider.model.pipeline import Kind
from airflow_refresh_provider.stored import Stored

Result = Literal["no_change", "recomputed", "incremental", "appended", "failed"]


class Checkpoint(Stored):
    kind: Kind
    fingerprint: str
    versions: dict[str, str]
    life_id: str
    """The same for as long as the target exists."""
    data_id: str
    """New whenever the target's rows are written."""
    rows: int
    rows_ever_written: int
    at: float
    result: Result
    violations: dict[str, int] = {}


class Outcome(msgspec.Struct, frozen=True):
    result: Result
    reason: str
    checkpoint: Checkpoint | None
    """None while there is no target, since its only source has had no file yet."""
    rows_written: int = 0
    violations: dict[str, int] = {}
    """By expectation, among the rows that this refresh computed."""
    warnings: list[str] = []
