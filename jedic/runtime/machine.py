"""Find out what this machine is."""

from __future__ import annotations

from jedic.targets import TARGETS, Target


def this_target() -> Target:
    """Return the target that this machine can run."""
    return TARGETS["cpu"]
