"""A writer's note of how it left a target, kept inside the checkpoint, to notice changes that others make later."""

from __future__ import annotations

import json

import msgspec


def with_seal(checkpoint: str, seal: msgspec.Struct) -> str:
    return json.dumps({**json.loads(checkpoint), "seal": msgspec.to_builtins(seal)})
