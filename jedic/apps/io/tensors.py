"""Run any model on arrays from .npy and .npz files."""

from __future__ import annotations

import zipfile
import zlib
from pathlib import Path
from typing import Iterator, Mapping, Sequence

import numpy as np

from jedic.arrays import Array
from jedic.bundle.manifest import TensorSpec
from jedic.errors import InputError, first_line, listed, suggest
from jedic.text import require_file


def read_tensors(
    path: Path, inputs: Sequence[TensorSpec], batch: int = 1
) -> Iterator[dict[str, Array]]:
    """Yield the frames of a file, each a batch of one. Frames lie along the first axis."""
    yield from split_frames(path, _load(path), inputs, batch)


def split_frames(
    path: Path | str, arrays: Mapping[str, Array], inputs: Sequence[TensorSpec], batch: int
) -> Iterator[dict[str, Array]]:
    """Do so for arrays in memory, which errors name as `path`."""
    if len(arrays) == len(inputs) == 1:  # whatever it is called
        arrays = {inputs[0].name: next(iter(arrays.values()))}
    if missing := [tensor.name for tensor in inputs if tensor.name not in arrays]:
        raise InputError(
            f"{path} lacks the input {missing[0]!r}; it holds {listed(arrays) or 'none'}.",
            suggest(missing[0], arrays),
            "Save one array for each input with numpy.savez, under the input's name.",
        )
    stacks = {tensor.name: _stack(path, arrays[tensor.name], tensor, batch) for tensor in inputs}
    counts = {len(stack) for stack in stacks.values()}
    if len(counts) > 1:
        raise InputError(
            f"the arrays in {path} hold different numbers of frames.", "Give each input as many."
        )
    for index in range(counts.pop()):
        yield {name: stack[index] for name, stack in stacks.items()}


def _load(path: Path) -> dict[str, Array]:
    require_file(path, "a NumPy file")
    try:
        loaded = np.load(path, mmap_mode="r", allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return {path.stem: loaded}
        with loaded:
            return {name: np.asarray(loaded[name]) for name in loaded.files}
    except (ValueError, OSError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        reason = "" if "pickle" in str(error) else f" ({first_line(error)})"
        raise InputError(
            f"{path} is not a NumPy file of numbers{reason}.",
            "Save the arrays with numpy.save or numpy.savez.",
        ) from None


def _stack(path: Path | str, array: Array, tensor: TensorSpec, batch: int) -> Array:
    """Return `array` as frames x the shape of one frame."""
    whole, axis = tensor.static_shape or (), tensor.axis_of(batch)
    if batch > 1 and axis is None:
        raise InputError(
            f"the frames of a batch would have to share the input {tensor.name!r}.",
            "Compile with --batch 1, or pass whole batches to Pipeline.map.",
        )
    frame = whole if axis is None else (*whole[:axis], 1, *whole[axis + 1 :])
    if axis and array.shape[:axis] + array.shape[axis + 1 :] == whole[:axis] + whole[axis + 1 :]:
        array = np.moveaxis(np.expand_dims(array, axis + 1), axis, 0)  # joined along its own axis
    stacked = frame in (array.shape, array.shape[1:], (1, *array.shape))
    joined = array.ndim == len(frame) > 0 and array.shape[1:] == frame[1:]
    if not array.size or not (stacked or (joined and len(array) % frame[0] == 0)):
        raise InputError(
            f"{path} has shape {array.shape} for the input {tensor.name!r}, which takes {frame}.",
            "Save that shape, or several frames joined along the first axis.",
        )
    # Bytes where floats are expected are nearly always an image that was not scaled.
    if array.dtype.kind != np.dtype(tensor.dtype).kind:
        raise InputError(
            f"{path} has {array.dtype} for the input {tensor.name!r}, which takes {tensor.dtype}.",
            f"Pre-process it as the model expects, and save it with .astype('{tensor.dtype}').",
        )
    return array.reshape(-1, *frame)
