"""Hashes that may be stored where others can read them.

The plain hash of a table with one row, such as a count, gives that row away to whoever tries numbers.
"""

from __future__ import annotations

import hmac
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Signer:
    """Signs hashes with a key. Without one, it leaves them as they are."""

    key: str = field(default="", repr=False)

    def sign(self, plain_hash: str) -> str:
        if not self.key:
            return plain_hash
        return hmac.digest(self.key.encode(), f"airflow-refresh {plain_hash}".encode(), "sha256").hex()[:16]

    @property
    def key_id(self) -> str:
        """Tells one key from another, and shows neither."""
        return self.sign("")


UNSIGNED = Signer()
