"""The columns of a query's result, and their types."""

from __future__ import annotations

from typing import NamedTuple


class Field(NamedTuple):
    name: str
    type: str
    """As the engine writes it, for casts and for people. ``parse_type`` tells what kind of type it is."""
