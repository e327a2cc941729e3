"""Bring frames where a kernel can read them, each at most once, in memory that is reused.

A frame owns its memory, since its crops may go to a pipeline that outlives the one that sent it.
"""

from __future__ import annotations

import weakref
from collections import defaultdict
from typing import Any

import numpy as np

from jedic.runtime.cuda.api import Cuda
from jedic.runtime.cuda.memory import pinned_array, stream_of
from jedic.runtime.frames import COLOURS, YUV, RawFrame


class DeviceFrame:
    """A frame that the GPU can read, once its `upload` or its producer's `stream` has passed."""

    upload: _Buffer | None = None
    unsent = 0  # bytes
    stream: int | None = None

    def __init__(self, raw: RawFrame, address: int, strides: Any = None) -> None:
        offsets, pitches, steps = zip(*raw.channels(strides))
        self.fields = (  # the first of regions.cu's Row
            *(address + offset for offset in offsets),
            *pitches,
            *steps,
            *(raw.width, raw.height, raw.format in YUV),
            *COLOURS[raw.colours],
        )


class _Buffer:
    """Pinned memory, which a Jetson's GPU reads itself. Any other GPU gets a copy."""

    def __init__(self, cuda: Cuda, size: int) -> None:
        self.pinned = pinned_array(cuda, [size], "uint8", size)
        self.source = self.pinned.ctypes.data
        if cuda.integrated:
            self.address = cuda.mapped_address(self.source)
            return
        self.address = cuda.allocate(size)
        weakref.finalize(self, cuda.free, self.address).atexit = False
        self.copied = cuda.new_event(False)
        weakref.finalize(self, cuda.destroy_event, self.copied).atexit = False


class Uploads:
    """Copies frames on `stream`. Its buffers are kept until `close`: a free stalls the device."""

    def __init__(self, cuda: Cuda, stream: Any) -> None:
        self._cuda, self.stream = cuda, stream
        self._spare: dict[int, list[_Buffer]] = defaultdict(list)  # by size

    def stage(self, raw: RawFrame) -> None:
        """Take a copy of a frame on the host now, which `frame_of` will send on."""
        if raw.on_gpu is None:
            raw.on_gpu = _in_place(raw) or self._pinned_copy(raw)

    def frame_of(self, raw: RawFrame) -> DeviceFrame:
        with raw.lock:
            self.stage(raw)
            frame: DeviceFrame = raw.on_gpu
            if frame.unsent and (buffer := frame.upload):
                self._cuda.copy(buffer.address, buffer.source, frame.unsent, self.stream)
                self._cuda.record(buffer.copied, self.stream)
                frame.unsent = 0
        return frame

    def close(self) -> None:
        for spare in self._spare.values():
            spare.clear()
        self._spare = defaultdict(list)

    def _pinned_copy(self, raw: RawFrame) -> DeviceFrame:
        nbytes = sum(plane.size for plane in raw.planes)
        size = 1 << (nbytes - 1).bit_length()
        spare = self._spare[size]
        try:
            buffer = spare.pop()
        except IndexError:
            buffer = _Buffer(self._cuda, size)
        start = 0
        for plane in raw.planes:
            np.copyto(buffer.pinned[start : start + plane.size].reshape(plane.shape), plane)
            start += plane.size
        frame = DeviceFrame(raw, buffer.address)
        if not self._cuda.integrated:
            frame.upload, frame.unsent = buffer, nbytes
        weakref.finalize(frame, spare.append, buffer)
        return frame


def _in_place(raw: RawFrame) -> DeviceFrame | None:
    if (interface := raw.interface) is None:
        return None
    frame = DeviceFrame(raw, interface["data"][0], interface.get("strides"))
    frame.stream = stream_of(interface)
    return frame
