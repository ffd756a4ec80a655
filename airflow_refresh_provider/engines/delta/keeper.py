"""Looking after the lakehouse's targets, each of which is one folder, with a private one for its caches."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

from airflow_refresh_provider.engines.abilities import Purge
from airflow_refresh_provider.engines.delta.log import SIDE_FOLDER, DeltaLog
from airflow_refresh_provider.engines.delta.places import private_folder
from airflow_refresh_provider.engines.environment import Environment
from airflow_refresh_provider.engines.folders import is_remote, open_folder
from airflow_refresh_provider.engines.protocols import Target
from airflow_refresh_provider.errors import SourceError
from airflow_refresh_provider.model import naming
from airflow_refresh_provider.model.source import Source
from airflow_refresh_provider.model.urls import without_connection

if TYPE_CHECKING:
    from airflow_refresh_provider.engines.delta.stored_target import StoredTarget


class DeltaKeeper:
    def __init__(self, environment: Environment) -> None:
        self._environment, self._root = environment, open_folder(environment.lakehouse, environment.stores)

    def qualify(self, table: Source) -> Source:
        root, location = f"{self._root.location}/", without_connection(table.location)
        parts = location.removeprefix(root).split("/")
        return naming.table(parts) if location.startswith(root) and len(parts) == 3 else table

    def targets(self, near: Sequence[Source]) -> list[Source]:
        found: list[tuple[str, ...]] = [()]
        for _level in ("catalog", "schema", "table"):
            found = [(*parts, name) for parts in found for name in sorted(self._root.names("/".join(parts)))]
        return [naming.table(parts) for parts in found if self._root.names("/".join((*parts, SIDE_FOLDER)))]

    def missing(self, targets: Sequence[Source]) -> list[Source]:
        if not is_remote(self._root.location) and not os.path.isdir(self._root.location):
            return []  # It may be on another machine.
        logs = ((target, DeltaLog(target, self._environment)) for target in targets)
        return [target for target, its in logs if its.identity(0) is None and its.latest() is None]

    def inspect(self, target: Source) -> Target:
        return self._open(target).describe()

    def _open(self, target: Source) -> StoredTarget:
        from airflow_refresh_provider.engines.delta.stored_target import StoredTarget  # Only this needs the extra.

        return StoredTarget(target, self._environment)

    def rename(self, target: Source, new: Source) -> None:
        """The private folder goes first, so that a rename that is cut short can be run again."""
        private, new_private = (private_folder(it, self._environment) for it in (target, new))
        try:
            if private.names():
                new_private.remove_all()
                private.move_to(new_private)
            DeltaLog(target, self._environment).folder.move_to(DeltaLog(new, self._environment).folder)
        except OSError as error:
            raise SourceError(f"Can't move {target.name} to {new.name}: {error}. Check the access to both.") from None

    def drop(self, target: Source) -> None:
        """In this order, a drop that is cut short leaves no half of a table, and can be run again."""
        folder = DeltaLog(target, self._environment).folder
        try:
            private_folder(target, self._environment).remove_all()
            for name in sorted(folder.names(), key=lambda name: (name != "_delta_log", name == SIDE_FOLDER)):
                if folder.entry(name):
                    folder.remove(name)
                else:
                    folder.remove_all(name)
            folder.remove_all()
        except OSError as error:
            raise SourceError(f"Can't remove {folder.location}: {error}. Check the access to it.") from None

    def prepare_purge(self, table: Source, *, is_target: bool) -> Purge | None:
        from airflow_refresh_provider.engines.delta.purge import DeltaPurge  # Only this needs the extra.

        is_ours = is_target and DeltaLog(table, self._environment).folder.names(SIDE_FOLDER)
        return DeltaPurge(table, self._environment) if is_ours else None

    def close(self) -> None:
        """This keeper holds nothing open."""
