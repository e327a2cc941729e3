"""What a bundle records about a built plan."""

from __future__ import annotations

from typing import Dict

import msgspec


class Plan(msgspec.Struct, kw_only=True):
    file: str  # inside the bundle; exactly the builder's bytes
    backend: str
    built_from: str  # digest of the stage and of every setting that shaped the plan
    identity: Dict[str, str]  # of the machine and libraries that can load it
