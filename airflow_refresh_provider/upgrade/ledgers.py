"""The ledgers of format 1, which 0.1.0 stored. One listed the files of one source, and didn't say where those lay."""

from __future__ import annotations

import os
import re
from collections.abc import Callable

from airflow_refresh_provider.model.checkouts import checkout_of
from airflow_refresh_provider.model.source import Source
from airflow_refresh_provider.stored import Data, digest


def _from_format_1(data: Data) -> Data:
    folder = data["folder"]
    real = re.sub(r"^s3[an]:", "s3:", folder) if "://" in folder else os.path.realpath(folder)
    place = {"location": folder, "real": real, "base": checkout_of(folder) or ""}
    return {"format": 2, "intakes": [{**place, "files": data["files"], "types": data["types"]}]}


MIGRATIONS = (_from_format_1,)


def todays_ledger(
    position: str, source: Source, read: Callable[[str], Data | None], split_pattern: Callable[[str], tuple[str, str]]
) -> Data | None:
    """Read the ledger that a position names, in today's format. None if there is none.

    ``upgrade.checkpoints`` has put the source's path after the name of a ledger of format 1, and a colon.
    """
    name, _, path = position.partition(":")
    data = read(name)
    if data is None and name == _name_for(source.portable_key):  # 0.1.0 went by the absolute path.
        data = read(_name_for(source.key))
    if data is None or data.get("format", 1) != 1:
        return data
    folder, pattern = split_pattern(path)
    parent, _, last_part = folder.rpartition("/")
    is_one_file = not pattern and list(data["files"]) == [last_part] and not os.path.isdir(folder)
    return _from_format_1({**data, "folder": parent if is_one_file else folder})


def _name_for(key: str) -> str:
    return f"files-{digest(key, length=8)}.json.z"
