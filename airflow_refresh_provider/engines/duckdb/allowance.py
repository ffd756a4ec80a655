"""How much of the worker's memory and cores one DuckDB may take."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

from airflow_refresh_provider.engines.environment import Environment

_MB = 10**6
_USUAL_LEAST, _VERY_LEAST = 400 * _MB, 100 * _MB
_BYTES_FOR_A_THREAD = 96 * _MB
"""Each thread holds its own part of a sort or a join, which can't spill."""
_GROUPS, _OWN_GROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
_MEMORY_FILES = {"": ("memory.max", "memory.current"), "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes")}
"""By a hierarchy's controller, the files with its limit and its use. Version 2 of cgroups names no controller."""


class Memory(NamedTuple):
    total: int
    free: int


def memory_limit(environment: Environment) -> str:
    """Return the limit that is set, or else a share of the worker's memory.

    The tasks in all slots may take half of it between them, but few are refreshes at once, so each gets at least 400 MB.
    A frugal attempt has run out of that, and takes half of what is free.
    """
    if environment.memory_limit:
        return environment.memory_limit
    memory = worker_memory()
    share = memory.total if environment.is_frugal else max(memory.total // (2 * environment.slots), _USUAL_LEAST)
    return f"{max(min(share, memory.free // 2), _VERY_LEAST) // _MB}MB"


def threads(environment: Environment, limit: int, cores: int) -> int:
    """Return as many of the wanted threads as fit into so many bytes."""
    wanted = environment.threads or max(int(cores * environment.share_of_cores), 1)
    return 1 if environment.is_frugal else max(min(wanted, limit // _BYTES_FOR_A_THREAD), 1)


def worker_memory() -> Memory:
    """Return the machine's memory, or its container's if that has less."""
    machine = psutil.virtual_memory()
    found = [Memory(machine.total, machine.available), *_limits_of_groups()]
    return Memory(min(it.total for it in found), min(it.free for it in found))


def _limits_of_groups() -> Iterator[Memory]:
    """Yield the limit of this process's control group, and of each above it. A container sees its own as the root."""
    for line in _OWN_GROUPS.read_text().splitlines() if _OWN_GROUPS.exists() else ():
        _, controller, path = line.split(":", 2)
        if controller not in _MEMORY_FILES:
            continue
        for group in (own := Path(path.lstrip("/")), *own.parents):
            limit, used = (_GROUPS / controller / group / name for name in _MEMORY_FILES[controller])
            if os.access(limit, os.R_OK) and (text := limit.read_text().strip()).isdecimal():
                yield Memory(
                    int(text), int(text) - int(used.read_text()) + _cached_files(limit.with_name("memory.stat"))
                )


def _cached_files(statistics: Path) -> int:
    """A group's use counts the files that the kernel has cached for it, and would drop."""
    counts = dict(line.split() for line in statistics.read_text().splitlines())
    return sum(int(counts.get(f"total_{it}") or counts.get(it, "0")) for it in ("active_file", "inactive_file"))
