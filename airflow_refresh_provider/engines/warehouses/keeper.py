"""Looking after targets in a warehouse."""

from __future__ import annotations

from collections.abc import Sequence

from airflow_refresh_provider.engines.cancellation import Cancellation
from airflow_refresh_provider.engines.environment import Environment
from airflow_refresh_provider.engines.protocols import Name, Target
from airflow_refresh_provider.engines.warehouses.adapters.base import Adapter
from airflow_refresh_provider.engines.warehouses.compute import WarehouseCompute, staged_tables
from airflow_refresh_provider.engines.warehouses.engine import kind_of_target
from airflow_refresh_provider.engines.warehouses.listed_target import ListedTarget
from airflow_refresh_provider.engines.warehouses.swapped_target import SwappedTarget
from airflow_refresh_provider.engines.warehouses.systems import open_adapter
from airflow_refresh_provider.errors import InvalidValue
from airflow_refresh_provider.model import naming
from airflow_refresh_provider.model.source import Source


class _StagedRows:
    """A killed refresh leaves its staged table. It can't be told from a running one's, so it is named and not dropped."""

    def __init__(self, adapter: Adapter, target: Name) -> None:
        self._adapter, self._target, self._earlier = adapter, target, staged_tables(adapter, target)

    def is_awaited_at(self, position: str) -> bool:
        return False

    def run(self) -> list[str]:
        left = (".".join(it) for it in staged_tables(self._adapter, self._target) if it in self._earlier)
        return [
            f"A refresh has staged rows in {it}. If none is running, drop that table. Then erase again." for it in left
        ]


class WarehouseKeeper:
    def __init__(self, environment: Environment) -> None:
        self._adapter = open_adapter(environment)

    def qualify(self, table: Source) -> Source:
        return naming.table(naming.table_parts(table, self._adapter.dialect))

    def targets(self, near: Sequence[Source]) -> list[Source]:
        schemas, kind = sorted({self.qualify(table).parts[:-1] for table in near}), kind_of_target(self._adapter)
        return [naming.table([*schema, name]) for schema in schemas for name in kind.names_in(self._adapter, schema)]

    def missing(self, targets: Sequence[Source]) -> list[Source]:
        """Name no target, since asking would wake the warehouse."""
        return []

    def inspect(self, target: Source) -> Target:
        return self._open(target).inspect()

    def rename(self, target: Source, new: Source) -> None:
        if self.qualify(new).parts[:-1] != self.qualify(target).parts[:-1]:
            raise InvalidValue(
                "A warehouse's target can only be renamed within its schema. Drop it, and build the new one."
            )
        self._open(target).rename(self.qualify(new).parts)

    def drop(self, target: Source) -> None:
        if (opened := self._open(target)).inspect().edited:
            raise InvalidValue(
                f"Someone else changed {target.name} or made it again, so it may not be ours. If it should go, drop it "
                "yourself, and run this again to remove its checkpoint."
            )
        opened.drop()

    def prepare_purge(self, table: Source, *, is_target: bool) -> _StagedRows | None:
        has_staged_tables = is_target and kind_of_target(self._adapter) is SwappedTarget
        return _StagedRows(self._adapter, self.qualify(table).parts) if has_staged_tables else None

    def close(self) -> None:
        self._adapter.close()

    def _open(self, target: Source) -> ListedTarget | SwappedTarget:
        compute = WarehouseCompute(self._adapter, Cancellation())
        return kind_of_target(self._adapter)(compute, self.qualify(target).parts, will_write=False)
