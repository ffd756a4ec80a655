"""A writer's note of how it left a target, kept inside the checkpoint, to notice changes that others make later."""

from __future__ import annotations

import json
from typing import Any


def with_seal(checkpoint: str, seal: object) -> str:
    return json.dumps({**json.loads(checkpoint), "seal": seal})


def seal_in(checkpoint: str) -> Any:
    """Return None for a checkpoint that has no seal."""
    return json.loads(checkpoint).get("seal")
