"""The kernel that turns regions of frames into the rows of a batch, and the table that steers it.

All that differs between frames lies in the table, so one CUDA graph serves every size and format.
"""

from __future__ import annotations

import struct
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, Callable, Sequence

import numpy as np

from jedic.arrays import Array
from jedic.bundle.manifest import TensorSpec
from jedic.bundle.plans import Layout
from jedic.runtime.cuda.memory import DeviceArray, Heap, pinned_array
from jedic.runtime.cuda.nvrtc import Kernel
from jedic.runtime.cuda.uploads import DeviceFrame, Uploads
from jedic.runtime.frames import ImageShape, RawFrame, Region

SOURCE = Path(__file__).with_suffix(".cu")
INTERPOLATIONS = ("linear", "cubic", "nearest", "darknet", "pillow-bilinear", "pillow-bicubic")
ROW = struct.Struct("3Q 6i 2i 7i 2i 4f 4i 2i 9f 0Q")

_TYPES = ("float32", "float16", "uint8", "int8")
_BLOCK = 32, 8, 1


def can_fill(tensor: TensorSpec, layout: Layout) -> bool:
    is_plain = layout.format == "LINEAR" and layout.dtype == tensor.dtype and tensor.dtype in _TYPES
    return is_plain and ImageShape.of(tensor.static_shape) is not None


class RegionKernel:
    """One for each pipeline. Its frames are uploaded on `stream`."""

    def __init__(self, heap: Heap, stream: Any) -> None:
        self.function = Kernel(heap.cuda, SOURCE, "fill_rows")
        self.heap, self.uploads = heap, Uploads(heap.cuda, stream)

    def try_out(
        self, shape: Sequence[int], dtype: str, write: Callable[[RegionTable], None]
    ) -> Array:
        """Return the batch that it makes of a table, outside any slot."""
        cuda, stream = self.heap.cuda, self.uploads.stream
        with ExitStack() as held:
            target = DeviceArray(held.enter_context(closing(Heap(cuda))), shape, dtype)
            target.reserve(target.nbytes)
            held.callback(cuda.destroy_event, event := cuda.new_event(False))
            write(table := RegionTable(self, target, event))
            table.enqueue(stream)
            cuda.synchronize(stream)
            return target.numpy()

    def close(self) -> None:
        self.uploads.close()
        self.function.close()


class RegionTable:
    """Says what goes into each row of `target`, before `stage` reads it."""

    def __init__(self, kernel: RegionKernel, target: DeviceArray, event: Any, stage: int = 0):
        self._kernel, self._target, self._event, self.stage = kernel, target, event, stage
        self._cuda, nbytes = kernel.heap.cuda, target.shape[0] * ROW.size
        self._rows = pinned_array(self._cuda, (target.shape[0], ROW.size), "uint8", nbytes)
        self._address = target.heap.allocate(nbytes)  # as a GPU does not cache the host's memory
        self.frames: list[DeviceFrame] = []  # kept, so that their memory serves no other yet

    def clear(self) -> None:
        """Make the kernel leave every row as it is."""
        self._rows.fill(0)
        self.frames = []

    def write(
        self,
        row: int,
        raw: RawFrame,
        region: Region,
        rectangle: Sequence[int],
        settings: Sequence[float],
    ) -> None:
        """`rectangle` and `settings` are the last fields of regions.cu's Row."""
        self.frames.append(frame := self._kernel.uploads.frame_of(raw))
        place = row * ROW.size
        ROW.pack_into(self._rows.data, place, *frame.fields, *region, *rectangle, *settings)

    def pad(self, count: int) -> None:
        """Repeat the first row in the unused ones."""
        self._rows[count:] = self._rows[0]

    def await_frames(self, stream: Any) -> None:
        for upload in {frame.upload for frame in self.frames if frame.upload}:
            self._cuda.make_wait(stream, upload.copied)
        for producer in {frame.stream for frame in self.frames if frame.stream}:
            self._cuda.record(self._event, producer)
            self._cuda.make_wait(stream, self._event)

    def enqueue(self, stream: Any) -> None:
        target, shape = self._target, ImageShape.of(self._target.shape)
        assert shape is not None
        self._cuda.copy(self._address, self._rows.ctypes.data, self._rows.nbytes, stream)
        grid = -(-shape.width // _BLOCK[0]), -(-shape.height // _BLOCK[1]), target.shape[0]
        sizes = shape.width, shape.height, shape.channels, int(shape.channels_last)
        numbers = *sizes, _TYPES.index(np.dtype(target.dtype).name)
        self._kernel.function.launch(grid, _BLOCK, stream, (self._address, target.address), numbers)
