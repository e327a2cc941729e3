"""Ask Linux which cameras are bare sensors, whose frames need the Jetson's image processor."""

from __future__ import annotations

import fcntl
import os
import struct
from contextlib import suppress
from itertools import count
from pathlib import Path

DEVICES = Path("/dev")

_ENUM_FMT = 0xC0405602  # VIDIOC_ENUM_FMT
_FORMAT = struct.Struct("=3I32s20x")  # v4l2_fmtdesc: index, type, flags and description
_CAPTURE = 1


def bayer_cameras() -> list[int]:
    """Return the numbers of the cameras that offer only Bayer formats."""
    names = {path.name[len("video") :]: _formats(path) for path in DEVICES.glob("video[0-9]*")}
    return sorted(
        int(number)
        for number, formats in names.items()
        if number.isdigit() and formats and all(b"Bayer" in each for each in formats)
    )


def _formats(device: Path) -> list[bytes]:
    found: list[bytes] = []
    with suppress(OSError):  # which also ends the list
        handle = os.open(device, os.O_RDONLY | os.O_NONBLOCK)
        try:
            for index in count():
                answer = fcntl.ioctl(handle, _ENUM_FMT, _FORMAT.pack(index, _CAPTURE, 0, b""))
                found.append(_FORMAT.unpack(answer)[3])
        finally:
            os.close(handle)
    return found
