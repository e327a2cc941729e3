"""Move the caller's arrays into a slot and results out of it, for whole and partial batches.

The manifest says where each tensor holds its frames. One that holds none belongs to the batch as a
whole, and is never sliced.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Callable, Dict, Mapping, Sequence, Union

import numpy as np

from jedic.arrays import Array
from jedic.bundle.manifest import Manifest
from jedic.errors import InputError, first_line, listed, suggest
from jedic.runtime.driver import Slot

if TYPE_CHECKING:
    from jedic.runtime.cuda.regions import RegionTable

Inputs = Union[Mapping[str, Any], Array]  # a bare array stands for a model's only input


class Row(Dict[str, Array]):
    """One frame's part of each tensor in a batch: views that keep the batch axis.

    A tensor without a row for each frame is given whole; `index` is the frame's place in the batch.
    """

    index: int
    batch: Mapping[str, Array] = {}  # that it is a part of
    regions: RegionTable | None = None  # among inputs: a kernel fills the image's tensor from it
    peek: Callable[[str], Array] | None = None  # among outputs: fetches any tensor of the batch


def write_frame(frame: Inputs, slot: Slot, manifest: Manifest) -> int:
    """Check a frame and copy it in. Return how many rows of the batch it fills."""
    inputs = slot.inputs()
    if not isinstance(frame, (dict, Mapping)):
        frame = {next(iter(inputs), ""): frame}
    if frame.keys() != inputs.keys():
        extra = [str(name) for name in frame if name not in inputs]
        raise InputError(
            f"the model's inputs are {listed(inputs)}, but it was given {listed(frame) or 'none'}.",
            suggest(extra[0], inputs) if extra else "",
            "Pass a dict with one array for each input.",
        )
    counts = set()
    for tensor in manifest.inputs:
        name, axis = tensor.name, tensor.axis_of(manifest.batch)
        shape = _write(name, frame[name], inputs[name], slot, axis)
        if axis is not None:
            counts.add(shape[axis])
    if len(counts) > 1:
        raise InputError("the inputs hold different numbers of frames.", "Give each as many.")
    return counts.pop() if counts else manifest.batch


def snapshot(frame: Inputs) -> Inputs:
    """Return a frame that the caller can no longer change, unless it is in GPU memory."""
    if isinstance(frame, Mapping):
        return {name: snapshot(value) for name, value in frame.items()}
    return frame.copy() if isinstance(frame, np.ndarray) else frame


def pad_batch(manifest: Manifest, inputs: Mapping[str, Array], count: int) -> None:
    """Repeat the first frame in the unused rows, so that nothing of an earlier batch is left."""
    if count < manifest.batch:
        first, unused = rows(manifest, inputs, 0, 1), rows(manifest, inputs, count, manifest.batch)
        for name, array in unused.items():
            if array is not inputs[name]:
                array[...] = first[name]


def rows(manifest: Manifest, arrays: Mapping[str, Array], start: int, stop: int) -> Row:
    """Return the frames from `start` up to `stop`: as views, unless they are interleaved."""
    row, batch = Row(arrays), manifest.batch
    row.index, row.batch = start, arrays
    if stop - start < batch:
        for tensor in (*manifest.inputs, *manifest.outputs, *manifest.resized):
            if tensor.name in row and (axis := tensor.axis_of(batch)) is not None:
                row[tensor.name] = _frames(arrays[tensor.name], axis, tensor.merged, start, stop)
    return row


def _frames(array: Array, axis: int, merged: tuple[int, int], start: int, stop: int) -> Array:
    outer, inner = merged
    if outer == 1 and (axis == 0 or isinstance(array, np.ndarray)):
        taken = slice(start * inner, stop * inner)
        return array[(*[slice(None)] * axis, taken) if axis else taken]
    places = np.arange(array.shape[axis]).reshape(outer, -1, inner)
    return array.take(places[:, start:stop].ravel(), axis)


def _write(name: str, value: Any, buffer: Array, slot: Slot, axis: int | None) -> Sequence[int]:
    interface = getattr(value, "__cuda_array_interface__", None)
    if interface is not None:
        shape = tuple(interface["shape"])
        _check(name, shape, np.dtype(interface["typestr"]), buffer, 0 if axis == 0 else None)
        slot.copy_from_device(name, interface)
        return shape
    try:
        array = np.asarray(value)
    except (TypeError, ValueError) as error:
        raise InputError(
            f"input {name!r} is not an array: {first_line(error)}", "Pass a NumPy array."
        ) from None
    if array.shape != buffer.shape or array.dtype != buffer.dtype:
        _check(name, array.shape, array.dtype, buffer, axis)
    if axis is None or array.shape == buffer.shape:
        buffer[...] = array
    else:
        given, frames = array.swapaxes(0, axis), buffer.swapaxes(0, axis)
        frames[: len(given)], frames[len(given) :] = given, given[0]
    return array.shape


def _check(
    name: str, shape: tuple[int, ...], dtype: np.dtype[Any], buffer: Array, axis: int | None
) -> None:
    """Along `axis`, it may have fewer frames."""
    wanted = list(buffer.shape)
    if axis is not None and len(shape) > axis and 0 < shape[axis] < wanted[axis]:
        wanted[axis] = shape[axis]
    if list(shape) != wanted:
        raise InputError(
            f"input {name!r} has shape {shape}, but the bundle takes {buffer.shape}.",
            "Reshape it, or compile for that shape with --input-shape or --batch.",
        )
    # Bytes where floats are expected are nearly always an image that was not scaled.
    if dtype.kind != buffer.dtype.kind:
        raise InputError(
            f"input {name!r} is {dtype}, but the bundle takes {buffer.dtype}.",
            f"Pre-process it as the model expects, and convert it with .astype('{buffer.dtype}').",
        )
