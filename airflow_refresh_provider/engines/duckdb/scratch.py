"""A refresh's temporary folder. One that a killed process left behind goes when the next refresh begins."""

from __future__ import annotations

import fcntl
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_PREFIX = "airflow-refresh-scratch-"
_TIME_TO_LOCK = 5


@contextmanager
def scratch_folder() -> Iterator[Path]:
    _remove_abandoned()
    with tempfile.TemporaryDirectory(prefix=_PREFIX) as folder, _locked(folder):
        yield Path(folder)


@contextmanager
def _locked(folder: str | Path) -> Iterator[None]:
    """Lock a folder. The system lets go of the lock however the process ends."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_NOFOLLOW)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)


def _remove_abandoned() -> None:
    for folder in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
        with suppress(OSError):  # It is in use, or another user's, or gone.
            if folder.stat().st_mtime < time.time() - _TIME_TO_LOCK:
                with _locked(folder):
                    shutil.rmtree(folder)
