"""Which of a table's rows a flow replaces."""

from __future__ import annotations

from msgspec import Struct

from airflow_refresh_provider.sql.drift import Drift


class ReplaceUsing(Struct, frozen=True):
    """``REPLACE USING (keys) SEQUENCE BY sequence``. Both name columns of the table."""

    keys: tuple[str, ...]
    sequence: str

    @property
    def shape(self) -> tuple[set[str], str]:
        """What all flows of a table must agree on."""
        return set(map(str.lower, self.keys)), self.sequence.lower()


class ReplaceWhere(Struct, frozen=True):
    """``REPLACE WHERE condition``, which reads columns of the table."""

    condition: str
    columns: tuple[str, ...]
    drift: Drift = Drift()
