"""What a bundle records about a built plan."""

from __future__ import annotations

import math
from typing import Dict, List, Optional, Sequence

import msgspec
import numpy as np

# The DLA's format for an image that it reads. Where rows need no padding, which is the only place
# that jedic uses it, the GPU writes the same bytes as CHW4, or as LINEAR for one channel.
IMAGE_FORMAT = "DLA_HWC4"
# Channels in one vector, for the formats that both the DLA and the GPU take.
VECTOR_WIDTHS = {"CHW16": 16, "CHW32": 32, IMAGE_FORMAT: 4}


class Layout(msgspec.Struct, frozen=True):
    """How an input or output of a plan lies in memory."""

    dtype: str
    format: str  # TensorRT's name: LINEAR, CHW16, CHW32 or DLA_HWC4
    nbytes: int  # with padding; 0 where the data decides
    scale: Optional[float] = None  # the value of one step, where floats travel as INT8

    def __str__(self) -> str:
        size = f"{self.nbytes:,} bytes" if self.nbytes else "sized by the data"
        return f"{self.dtype} {self.format}, {size}"


class Fallback(msgspec.Struct, kw_only=True):
    """A part of a stage that has left the DLA for the GPU, or INT8 for FP16."""

    name: str  # TensorRT's, which may join those of several nodes
    layers: List[int]
    reason: str


class Plan(msgspec.Struct, kw_only=True):
    file: str  # inside the bundle; exactly the builder's bytes
    backend: str
    built_from: str  # digest of the stage and of every setting that shaped the plan
    identity: Dict[str, str]  # of the machine and libraries that can load it
    layouts: Dict[str, Layout] = {}
    kept_linear: List[str] = []  # tensors denied their best format, by a builder or by the user
    plugins: List[str] = []  # file names only: a bundle never makes jedic load a library
    lifts: List[Fallback] = []  # built in FP16, as INT8 has no kernel or is known to go wrong
    # Read back from a DLA plan after its build:
    loadables: int = 0
    fallbacks: List[Fallback] = []
    reformats: List[str] = []
    gpu_edges: List[str] = []  # the inputs and outputs that only the GPU touches


def padded_shape(shape: Sequence[int], format: str) -> tuple[int, ...]:
    """Return the shape of the C-ordered array that holds a tensor in this format."""
    if format not in VECTOR_WIDTHS:
        return tuple(shape)
    *batch, channels, rows, columns = shape
    width = 1 if (format, channels) == (IMAGE_FORMAT, 1) else VECTOR_WIDTHS[format]
    return (*batch, -(-channels // width), rows, columns, width)


def padded_bytes(shape: Sequence[int] | None, dtype: str, format: str) -> int:
    return 0 if shape is None else math.prod(padded_shape(shape, format)) * np.dtype(dtype).itemsize
