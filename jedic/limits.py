"""Sizes beyond which input is refused before anything is allocated. All are far above real use."""

from __future__ import annotations

import re

from jedic.errors import InputError

LAYERS = 1_000_000
TENSOR_ELEMENTS = 2**31 - 1  # TensorRT's own limit
SUBGRAPH_DEPTH = 16
TEXT_BYTES = 2**30
IMAGE_PIXELS = 2**28
STAGES = 256
STREAMS = 64
BUFFERS = 256
WORKERS = 256
BATCH = 4096
INT8_LEVELS = 127  # on each side of zero
WORKSPACE_MIB = 2**24


class OverLimit(InputError):
    """A tensor would be too large."""


def whole_number(option: str, value: object, lowest: int, highest: int) -> int:
    text = str(value).strip()
    if not re.fullmatch(r"[0-9]{1,18}", text) or not lowest <= int(text) <= highest:
        raise InputError(
            f"{option} cannot be {value!r}.", f"Give a whole number from {lowest} to {highest}."
        )
    return int(text)


def width_and_height(given: object) -> tuple[int, int] | None:
    """Read a size like 1920x1080, or a pair. Return None for anything else."""
    text = "x".join(map(str, given)) if isinstance(given, (tuple, list)) else str(given)
    match = re.fullmatch(r" *([1-9][0-9]{0,4}) *[xX\u00d7] *([1-9][0-9]{0,4}) *", text)
    return (int(match[1]), int(match[2])) if match else None
