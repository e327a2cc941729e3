"""The text of a TensorRT calibration cache: a header, and a scale in hexadecimal for each name."""

from __future__ import annotations

import math
import re
import struct
from pathlib import Path
from typing import Mapping

import numpy as np

from jedic.arrays import Array
from jedic.errors import InputError
from jedic.files import StrPath, write_bytes
from jedic.ir.graph import Graph
from jedic.limits import INT8_LEVELS
from jedic.targets import Version
from jedic.text import read_text

_HEADER = re.compile(r"(?i)TRT-\d+-\w+")
_AGAIN = "Give the cache as it was written, or calibrate from images."
_FACTOR = re.compile(r"jedic-(gain|turn)-([0-9]{1,6})-(.+)")  # a turn is a negative factor
FACTORS = "channel_factors"  # in a graph's metadata: each tensor's equalization factors


def read_cache(path: StrPath) -> dict[str, float]:
    """Return each tensor's range."""
    lines = _lines(read_text(Path(path), "a TensorRT calibration cache"))
    if not lines or not _HEADER.fullmatch(_without_comment(lines[0][1])):
        raise InputError(
            f"{path} is not a TensorRT calibration cache: it does not begin with a line like "
            "TRT-100300-EntropyCalibration2.",
            _AGAIN,
        )
    ranges: dict[str, float] = {}
    for number, line in lines[1:]:
        name, _, digits = (part.strip() for part in _without_comment(line).rpartition(":"))
        # TensorRT leaves out leading zeros, but no real scale is small enough to have any.
        if not name or not re.fullmatch(r"(?i)[0-9a-f]{8}|0", digits):
            raise InputError(
                f"{path}, line {number}: {line[:80]!r} is not a name, a colon and 8 hex digits.",
                _AGAIN,
            )
        (scale,) = struct.unpack(">f", int(digits, 16).to_bytes(4, "big"))
        if not math.isfinite(scale) or scale < 0:
            raise InputError(f"{path}, line {number}: {name} has a scale of {scale}.", _AGAIN)
        if ranges.setdefault(name, scale * INT8_LEVELS) != scale * INT8_LEVELS:
            raise InputError(f"{path}, line {number}: {name} has two different scales.", _AGAIN)
    if not ranges:
        raise InputError(f"the calibration cache {path} holds no scales.", _AGAIN)
    return ranges


def write_cache(path: StrPath, ranges: Mapping[str, float], tensorrt: Version | None) -> None:
    major, minor, patch = (*(tensorrt or (10, 3)), 0)[:3]
    version = major * (10_000 if major >= 10 else 1000) + minor * 100 + patch
    lines = [f"TRT-{version}-EntropyCalibration2"]  # the only kind that the DLA accepts
    for name, value in ranges.items():
        if name.isprintable():  # the format has no way to escape a line break
            lines.append(f"{name}: {struct.pack('>f', value / INT8_LEVELS).hex()}")
    write_bytes(Path(path), ("\n".join(lines) + "\n").encode())


def _lines(text: str) -> list[tuple[int, str]]:
    stripped = enumerate((line.strip() for line in text.split("\n")), start=1)
    return [(number, line) for number, line in stripped if line and not line.startswith("# ")]


def _without_comment(line: str) -> str:
    """A name may hold a `#`, so a comment is only what follows the value."""
    match = re.match(r"(?i)(TRT-\S+|.*:\s*[0-9a-f]{8})\s*#[^:]*$", line)
    return match[1] if match else line


def is_cache(path: Path) -> bool:
    """Tell a calibration cache, even a damaged one, from a list of images."""
    if path.suffix.lower() in (".cache", ".table"):
        return True
    try:
        lines = _lines(read_text(path, "a calibration cache")) if path.is_file() else []
    except InputError:
        return False  # not text: an image, or arrays
    return any(re.match(r"(?i)TRT-\d|.*:\s*[0-9a-f]{8}$", line) for _, line in lines[:2])


def read_factors(entries: Mapping[str, float]) -> dict[str, Array]:
    found: dict[str, dict[int, float]] = {}
    for key, value in entries.items():
        if value and (match := _FACTOR.fullmatch(key)):
            found.setdefault(match[3], {})[int(match[2])] = value if match[1] == "gain" else -value
    return {name: np.array([own[c] for c in sorted(own)]) for name, own in found.items()}


def factor_entries(factors: Mapping[str, Array]) -> dict[str, float]:
    return {
        f"jedic-{'gain' if factor > 0 else 'turn'}-{channel}-{name}": abs(factor)
        for name, own in factors.items()
        for channel, factor in enumerate(own)
    }


def record_factors(graph: Graph, factors: Mapping[str, Array]) -> None:
    """Keep them with a graph that has no calibration cache, so that its tensors can be compared."""
    earlier = graph.metadata.get(FACTORS, {})
    combined = {name: (own * earlier.get(name, 1)).tolist() for name, own in factors.items()}
    graph.metadata[FACTORS] = {**earlier, **combined}
