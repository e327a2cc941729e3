"""Bring frames where a kernel can read them, each at most once, in memory that is reused."""

from __future__ import annotations

import weakref
from collections import defaultdict
from typing import Any

import numpy as np

from jedic.arrays import Array
from jedic.runtime.cuda.api import LEGACY_STREAM
from jedic.runtime.cuda.arrays import Heap, pinned_array
from jedic.runtime.frames import COLOURS, YUV, Samples


class DeviceFrame:
    """A frame that the GPU can read, once the work on the stream `written_on` has passed."""

    def __init__(self, samples: Samples, address: int, strides: Any, written_on: int | None):
        self.written_on = written_on
        self.unsent: tuple[int, int, int] | None = None  # a copy: to, from, and how many bytes
        offsets, pitches, steps = zip(*samples.channels(strides))
        self.fields = (  # the first of regions.cu's Row
            *(address + offset for offset in offsets),
            *pitches,
            *steps,
            *(samples.width, samples.height, samples.format in YUV),
            *COLOURS[samples.colours],
        )


class Uploads:
    """On a Jetson the GPU reads the pinned copy itself. Elsewhere `stream` copies it on."""

    def __init__(self, heap: Heap, stream: Any) -> None:
        self._heap, self._cuda, self.stream = heap, heap.cuda, stream
        self._spare: dict[int, list[tuple[Array, int]]] = defaultdict(list)  # by size

    def stage(self, samples: Samples) -> None:
        """Take a copy of a frame on the host now, which `frame_of` will send on."""
        if samples.on_gpu is None:
            samples.on_gpu = self._in_place(samples) or self._pinned_copy(samples)

    def frame_of(self, samples: Samples) -> DeviceFrame:
        with samples.lock:
            self.stage(samples)
            frame: DeviceFrame = samples.on_gpu
            if frame.unsent is not None:
                self._cuda.copy(*frame.unsent, self.stream)
                frame.unsent, frame.written_on = None, int(self.stream)
        return frame

    def close(self) -> None:
        for spare in self._spare.values():
            spare.clear()
        self._spare = defaultdict(list)

    def _in_place(self, samples: Samples) -> DeviceFrame | None:
        if (interface := samples.interface) is None:
            return None
        stream = interface.get("stream") or LEGACY_STREAM
        return DeviceFrame(samples, interface["data"][0], interface.get("strides"), stream)

    def _pinned_copy(self, samples: Samples) -> DeviceFrame:
        nbytes = sum(plane.size for plane in samples.planes)
        size = 1 << (nbytes - 1).bit_length()
        try:
            pinned, address = buffer = self._spare[size].pop()
        except IndexError:
            pinned, address = buffer = self._allocate(size)
        start = 0
        for plane in samples.planes:
            np.copyto(pinned[start : start + plane.size].reshape(plane.shape), plane)
            start += plane.size
        frame = DeviceFrame(samples, address, None, None)
        frame.unsent = None if self._cuda.integrated else (address, pinned.ctypes.data, nbytes)
        weakref.finalize(frame, self._spare[size].append, buffer)
        return frame

    def _allocate(self, size: int) -> tuple[Array, int]:
        pinned = pinned_array(self._cuda, [size], "uint8", size)
        if self._cuda.integrated:
            return pinned, self._cuda.mapped_address(pinned.ctypes.data)
        return pinned, self._heap.allocate(size)
