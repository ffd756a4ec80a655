"""Checkouts of a DAG repository, whose folder has another name at each git commit."""

from __future__ import annotations

import os
import re

TRACKING = "tracking_repo"
"""Where Airflow's git bundle checks out what the DAG processor parses. Tasks run in ``versions/<commit>`` beside it."""
_NAMED_BY_HASH = re.compile(rf".*?/(?:{TRACKING}|(?:versions|\.worktrees)/[0-9a-f]{{7,}})(?=/|$)")
_NAMED_OTHERWISE = re.compile(r".*/versions/[^/]+(?=/|$)")


def checkout_of(path: str) -> str | None:
    """The root of the checkout, by a versioned bundle or by git-sync, that this path lies in."""
    found = _NAMED_BY_HASH.match(path) or _NAMED_OTHERWISE.match(path)
    return found[0] if found else None


def is_within(path: str, folder: str) -> bool:
    return f"{path}/".startswith(f"{folder}/")


def locate(path: str, folder: str) -> tuple[str, str]:
    """A path that a definition in ``folder`` gives, made absolute, and its ``Source.base``."""
    location, checkout = os.path.abspath(os.path.join(folder, path)), checkout_of(folder)
    if checkout and is_within(location, checkout):
        return location, checkout
    if os.path.isabs(path):
        return location, ""
    if checkout and checkout.endswith(f"/{TRACKING}"):
        # The path leaves the checkout. Tasks start one level deeper, and the watcher must look where they read.
        as_in_a_task = f"{checkout.removesuffix(TRACKING)}versions/commit{folder.removeprefix(checkout)}"
        return os.path.abspath(os.path.join(as_in_a_task, path)), ""
    return location, "" if checkout else os.path.abspath(folder)


def is_checked_out(location: str, base: str) -> bool:
    """Whether a source's files come from the repository, and not through a link that leads out of it."""
    return checkout_of(base) == base and is_within(os.path.realpath(location), os.path.realpath(base))
