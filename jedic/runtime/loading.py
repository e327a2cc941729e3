"""Choose the driver that runs a bundle on this machine."""

from __future__ import annotations

import logging
import os
from typing import Sequence

from jedic.runtime.bundle import Bundle
from jedic.runtime.driver import Driver
from jedic.runtime.sessions import Session
from jedic.runtime.threads import ThreadDriver

_log = logging.getLogger(__name__)


def open_driver(bundle: Bundle, plugins: Sequence[str]) -> tuple[Driver, bool]:
    """Return a driver, and whether it only stands in for the bundle's devices."""
    stages = bundle.manifest.stages
    reference = any(device != "cpu" for stage in stages for device in stage.devices)
    if reference:
        _log.warning(
            "this is a reference run on ONNX Runtime (CPU), as this machine lacks the devices of "
            "target %s. Its speed says nothing about theirs.",
            bundle.manifest.target,
        )
    # Each stream's own thread computes too; the pools share out the cores that are left.
    spare_cores = available_cores() - sum(len(stage.stream_devices()) for stage in stages)
    threads = 1 + max(spare_cores, 0) // len(stages)
    sessions = [
        Session(bundle.path / (stage.reference or stage.onnx), threads=threads, plugins=plugins)
        for stage in stages
    ]
    return ThreadDriver(bundle.manifest, [session.run_into for session in sessions]), reference


def available_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
