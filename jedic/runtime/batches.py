"""Move the caller's arrays into a slot and results out of it, for whole and partial batches."""

from __future__ import annotations

from typing import Any, Dict, Mapping, Union

import numpy as np

from jedic.errors import InputError, listed, suggest
from jedic.runtime.manifest import Manifest
from jedic.runtime.sessions import Array

Frame = Union[Mapping[str, Any], Array]  # a bare array stands for a model's only input


class Row(Dict[str, Array]):
    """One frame's part of each tensor in a batch: views that keep the batch axis.

    A tensor whose size depends on the data is given whole; `index` is the frame's place in it.
    """

    index: int


def write_frame(frame: Frame, inputs: Mapping[str, Array], batch: int) -> int:
    """Check a frame and copy it in. Return how many rows of the batch it fills."""
    if not isinstance(frame, Mapping):
        frame = {next(iter(inputs)): frame}
    if frame.keys() != inputs.keys():
        extra = [str(name) for name in frame if name not in inputs]
        raise InputError(
            f"the model's inputs are {listed(inputs)}, but it was given {listed(frame) or 'none'}.",
            suggest(extra[0], inputs) if extra else "",
            "Pass a dict with one array for each input.",
        )
    counts = {_write(name, np.asarray(frame[name]), to, batch) for name, to in inputs.items()}
    if len(counts) > 1:
        raise InputError(
            "the inputs hold different numbers of frames.", "Give each the same first dimension."
        )
    return counts.pop()


def _write(name: str, array: Array, buffer: Array, batch: int) -> int:
    partial = batch > 1 and array.ndim > 0 and 0 < len(array) < batch
    expected = (len(array), *buffer.shape[1:]) if partial else buffer.shape
    if array.shape != expected:
        raise InputError(
            f"input {name!r} has shape {array.shape}, but the bundle takes {buffer.shape}.",
            "Reshape it, or compile for that shape with --input-shape or --batch.",
        )
    # Bytes where floats are expected are nearly always an image that was not scaled.
    if array.dtype.kind != buffer.dtype.kind:
        raise InputError(
            f"input {name!r} is {array.dtype}, but the bundle takes {buffer.dtype}.",
            f"Pre-process it as the model expects, and convert it with .astype('{buffer.dtype}').",
        )
    if not partial:
        np.copyto(buffer, array, casting="same_kind")
        return batch
    np.copyto(buffer[: len(array)], array, casting="same_kind")
    buffer[len(array) :] = buffer[0]
    return len(array)


def rows(manifest: Manifest, arrays: Mapping[str, Array], start: int, stop: int) -> Row:
    """Return views of the frames from `start` up to `stop`."""
    row = Row(arrays)
    row.index = start
    if manifest.batch > 1:
        for tensor in (*manifest.inputs, *manifest.outputs):
            if tensor.name in arrays and tensor.shape and tensor.shape[0] is not None:
                each = tensor.shape[0] // manifest.batch
                row[tensor.name] = arrays[tensor.name][start * each : stop * each]
    return row
