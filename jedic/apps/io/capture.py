"""Read a camera or a GStreamer pipeline through OpenCV."""

from __future__ import annotations

import threading
from concurrent import futures
from queue import SimpleQueue
from typing import Any, Callable, Iterator, TypeVar

import cv2
import numpy as np

from jedic.apps.io import gstreamer
from jedic.apps.io.frame import (
    OPENING,
    STALL,
    DecodedFrame,
    SourceStalled,
    VideoReader,
    interval,
    plausible_rate,
)
from jedic.apps.pixels import Image
from jedic.arrays import Array
from jedic.errors import InputError
from jedic.runtime.frames import YUV

T = TypeVar("T")

_MOST_STUCK = 4  # threads of one source, in calls that have not returned
_MOST_FRAMES = 0.9  # of those that a pipeline states, which is an estimate
_OPENCV = tuple(map(int, cv2.__version__.split(".")[:2]))


class Capture(VideoReader):
    """`device` is a camera's number, or a pipeline. It is open once it has given a frame.

    OpenCV cannot be interrupted, so its calls are made on a thread that can be left behind.
    """

    def __init__(self, device: int | str, name: str, patience: float = STALL) -> None:
        self._device, self._name, self._patience = device, name, patience
        self._capture: Any = None
        self._conversion: int | str | None = None
        self._calls: SimpleQueue[tuple[Any, futures.Future[Any]] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name=f"jedic {name}", daemon=True)
        if sum(each.name == self._thread.name for each in threading.enumerate()) >= _MOST_STUCK:
            raise SourceStalled(name)
        self._is_stuck = False
        self._thread.start()
        try:
            self._first: tuple[Image, float] | None = self._call(self._open, OPENING)
        except BaseException:
            self.close()
            raise

    def frames(self) -> Iterator[DecodedFrame]:
        count, before, taken = 0, None, self._first
        while taken is not None:
            image, stamp = taken
            yield DecodedFrame(image, interval(before, stamp) if self.has_end else None)
            count, before, taken = count + 1, stamp, self._call(self._read, self._patience)
        self.is_over = self.has_end and (self._is_finite or count >= _MOST_FRAMES * self._stated)

    def close(self) -> None:
        self._calls.put(None)
        if not self._is_stuck:
            self._thread.join(self._patience)  # so that the device is free for whoever is next

    def _call(self, function: Callable[[], T], seconds: float) -> T:
        future: futures.Future[T] = futures.Future()
        self._calls.put((function, future))
        try:
            return future.result(seconds)
        except futures.TimeoutError:
            self._is_stuck = True
            raise SourceStalled(self._name) from None

    def _serve(self) -> None:
        for function, future in iter(self._calls.get, None):
            try:
                future.set_result(function())
            except Exception as error:
                future.set_exception(error)
        if self._capture is not None:
            self._capture.release()

    def _open(self) -> tuple[Image, float]:
        """A pipeline gets a converter at its end if OpenCV refuses its frames or misreads them."""
        device, self._conversion = self._device, None
        pixels = self._start(device)
        if isinstance(device, str):
            self._conversion = gstreamer.conversion(device)
            is_clear = pixels is None or self._conversion is not None or self._is_plain(pixels)
            if not (self._capture.isOpened() and is_clear):
                self._capture.release()
                self._conversion, pixels = None, self._start(gstreamer.converting_to_bgr(device))
        if pixels is None:
            raise InputError(f"cannot open the video {self._name}.", _hint(device))
        self.fps = plausible_rate(self._capture.get(cv2.CAP_PROP_FPS))
        self._stated = max(self._capture.get(cv2.CAP_PROP_FRAME_COUNT), 0)
        self._is_finite = isinstance(device, str) and gstreamer.is_finite(device)
        self.has_end = self._is_finite or self._stated > 0
        return self._taken(pixels)

    def _start(self, device: int | str) -> Array | None:
        if isinstance(device, int):
            self._capture = cv2.VideoCapture(device)
        else:  # the timeout ends a thread that has been left behind
            timeout = (
                [cv2.CAP_PROP_READ_TIMEOUT_MSEC, int(1200 * OPENING)] if _OPENCV >= (4, 7) else []
            )
            self._capture = cv2.VideoCapture(device, cv2.CAP_GSTREAMER, timeout)
        return self._next_pixels()

    def _next_pixels(self) -> Array | None:
        has_read, pixels = self._capture.read()
        return pixels if has_read else None

    def _is_plain(self, pixels: Array) -> bool:
        """OpenCV gives YUV planes as a taller grey image, and RGBA as it gives BGRA."""
        height = self._capture.get(cv2.CAP_PROP_FRAME_HEIGHT)
        return pixels.dtype == np.uint8 and pixels.shape[2:] in ((), (3,)) and len(pixels) == height

    def _read(self) -> tuple[Image, float] | None:
        return None if (pixels := self._next_pixels()) is None else self._taken(pixels)

    def _taken(self, pixels: Array) -> tuple[Image, float]:
        format = str(self._conversion) if self._conversion in YUV else None  # or its shape tells
        if isinstance(self._conversion, int):
            pixels = cv2.cvtColor(pixels, self._conversion)
        milliseconds = self._capture.get(cv2.CAP_PROP_POS_MSEC) if self.has_end else 0
        return Image.of(pixels, format), milliseconds / 1000


def _hint(device: int | str) -> str:
    if isinstance(device, int):
        return "List the cameras with: v4l2-ctl --list-devices. For a CSI camera, give csi:N."
    if not gstreamer.has_gstreamer():
        return "It needs an OpenCV that has GStreamer, as JetPack's does."
    if device.startswith(gstreamer.ARGUS):
        return "Check the camera's cable, and that nvargus-daemon runs on this Jetson."
    return "Check that its source is on, that it ends in appsink, and that gst-launch-1.0 runs it."
