"""How much memory and how many threads the embedded engine takes."""

import pytest

from airflow_refresh_provider import performance
from airflow_refresh_provider.engines.cancellation import Cancellation
from airflow_refresh_provider.engines.duckdb import allowance
from airflow_refresh_provider.engines.duckdb.duck import open_duck
from airflow_refresh_provider.engines.environment import Environment
from tests.support.lake import Lake

GB = 10**9


@pytest.fixture
def worker(monkeypatch):
    return lambda total, free: monkeypatch.setattr(allowance, "worker_memory", lambda: allowance.Memory(total, free))


@pytest.mark.parametrize(
    ("total", "free", "settings", "limit", "threads"),
    [
        (64 * GB, 60 * GB, {"slots": 16}, "2000MB", 16),
        (2 * GB, 2 * GB, {"slots": 16}, "400MB", 4),
        (2 * GB, GB // 2, {"slots": 1}, "250MB", 2),
        (2 * GB, 2 * GB, {"slots": 16, "is_frugal": True}, "1000MB", 1),
        (2 * GB, 2 * GB, {"memory_limit": "800MB"}, "800MB", 8),
    ],
)
def test_the_limit_follows_the_worker_and_the_threads_follow_the_limit(worker, total, free, settings, limit, threads):
    worker(total, free)
    environment = Environment(threads=16, **settings)
    assert allowance.memory_limit(environment) == limit
    with open_duck(environment, Cancellation()) as duck:
        assert duck.fetch("SELECT current_setting('threads')") == [(threads,)]


@pytest.mark.parametrize(
    ("own", "folder", "names", "cached"),
    [
        ("0::/pod/task", "pod", ("memory.max", "memory.current"), "active_file 10\ninactive_file 90"),
        ("0::/", "", ("memory.max", "memory.current"), "inactive_file 100"),
        (
            "5:cpu:/a\n4:memory:/docker/abc",
            "memory",
            ("memory.limit_in_bytes", "memory.usage_in_bytes"),
            "inactive_file 1\ntotal_inactive_file 100",
        ),
    ],
)
def test_a_container_s_limit_counts_without_its_cached_files(monkeypatch, tmp_path, own, folder, names, cached):
    (tmp_path / "pod/task").mkdir(parents=True), (tmp_path / "memory").mkdir()
    (tmp_path / "pod/task/memory.max").write_text("max\n")
    (tmp_path / "own").write_text(own)
    for name, text in zip((*names, "memory.stat"), ("1000\n", "400\n", cached), strict=True):
        (tmp_path / folder / name).write_text(text)
    monkeypatch.setattr(allowance, "_GROUPS", tmp_path), monkeypatch.setattr(allowance, "_OWN_GROUPS", tmp_path / "own")
    assert allowance.worker_memory() == (1000, 700)


@pytest.mark.parametrize(
    ("executor", "slots"), [("LocalExecutor", 7), ("CeleryExecutor", 5), ("KubernetesExecutor", 1)]
)
def test_the_slots_are_the_executor_s(monkeypatch, executor, slots):
    settings = {"CORE__EXECUTOR": executor, "CORE__PARALLELISM": "7", "CELERY__WORKER_CONCURRENCY": "5"}
    for name, value in settings.items():
        monkeypatch.setenv(f"AIRFLOW__{name}", value)
    assert performance.slots() == slots


def test_a_refresh_that_runs_out_of_memory_tries_again_with_what_is_free(worker, monkeypatch, tmp_path):
    worker(4 * GB, 4 * GB)
    monkeypatch.setattr(allowance, "_USUAL_LEAST", 0)
    limits, memory_limit = [], allowance.memory_limit
    monkeypatch.setattr(allowance, "memory_limit", lambda it: limits.append(memory_limit(it)) or limits[-1])
    lake = Lake(tmp_path, slots=1000)
    lake.refresh(
        "CREATE MATERIALIZED VIEW v AS SELECT size(collect_list(repeat('x', 200 + int(id % 2)))) AS n FROM range(600000)"
    )
    assert (limits, lake.rows("v")) == (["100MB", "2000MB"], [(600_000,)])
