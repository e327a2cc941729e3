"""The one place that imports ONNX Runtime and OpenVINO, and only once they are needed."""

from __future__ import annotations

import os
import platform
import re
import sys
from contextlib import suppress
from importlib.util import find_spec
from typing import Any

from jedic.board.cpu import offline_cores
from jedic.board.jetson import find_board
from jedic.errors import Unavailable, first_line

FATAL_ONLY = 4  # a severity of ONNX Runtime's log. Its errors reach the user as exceptions.

# 1.19 to 1.23 abort on Arm while cores are off (microsoft/onnxruntime issues 24092 and 25103).
# This is the first release that was seen not to.
_SURVIVES_OFFLINE_CORES = (1, 32)


def onnxruntime_version() -> str | None:
    """Return the installed release, without loading it."""
    from importlib.metadata import PackageNotFoundError, version  # slow to import

    for name in ("onnxruntime", "onnxruntime-gpu"):
        with suppress(PackageNotFoundError):
            return version(name)
    return None


def check_onnxruntime() -> None:
    """Raise Unavailable if loading ONNX Runtime would abort the process."""
    if not (off := offline_cores()) or not (platform.machine() == "aarch64" or find_board()):
        return
    release = tuple(map(int, re.findall(r"\d+", onnxruntime_version() or "")))
    if release < _SURVIVES_OFFLINE_CORES:
        raise Unavailable(
            f"this needs ONNX Runtime, which would abort, as {off} of the CPU's cores are "
            "switched off.",
            "A built bundle with no cpu stage runs without it, and may be compiled elsewhere.",
            "Choose a power mode that has every core, such as MAXN. /etc/nvpmodel.conf has "
            "its ID: sudo nvpmodel -m ID",
        )


def import_onnxruntime() -> Any:
    check_onnxruntime()
    is_ours = "onnxruntime" not in sys.modules  # or its log is the caller's to set
    try:
        import onnxruntime
    except ImportError as error:
        raise Unavailable(
            f"ONNX Runtime cannot be imported: {first_line(error)}.",
            "Install it with: pip install onnxruntime",
        ) from None
    if is_ours:  # some warnings bypass a session's own log, and speak of graphs that jedic made
        onnxruntime.set_default_logger_severity(FATAL_ONLY)
    if os.environ.get("ORT_DISABLE_TELEMETRY") == "1":
        onnxruntime.disable_telemetry_events()  # the caller may have imported it before jedic
    return onnxruntime


def has_openvino() -> bool:
    return find_spec("openvino") is not None


def import_openvino() -> Any:
    # Older releases ignore the variable, but all send nothing if they cannot import the sender.
    sender = "openvino_telemetry"
    hidden = os.environ.get("OPENVINO_TELEMETRY_OPTOUT") == "1" and sender not in sys.modules
    if hidden:
        sys.modules[sender] = None  # type: ignore[assignment]
    try:
        import openvino
    except ImportError as error:
        raise Unavailable(
            f"OpenVINO cannot be imported: {first_line(error)}.",
            "Install it with: pip install openvino",
        ) from None
    finally:
        if hidden:
            sys.modules.pop(sender, None)
    return openvino
