"""What a probe says about a source."""

from __future__ import annotations

from msgspec import Struct

MOST_ARRIVALS = 100


class Version(Struct, frozen=True):
    token: str
    """Differs whenever the source's committed data differs."""
    same_as: tuple[str, ...] = ()
    """Earlier tokens from which nothing that counts has changed, as when files were only removed."""
    arrivals: tuple[tuple[float, str], ...] = ()
    """When the newest files arrived, and their paths: one more than ``MOST_ARRIVALS``, to show an overflow."""


class Fault(Struct, frozen=True):
    message: str
    """Why the source can't be read, and the remedy."""


Reading = Version | Fault
