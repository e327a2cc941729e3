"""Encode drawn frames as a video, each at its own time."""

from __future__ import annotations

from contextlib import ExitStack, contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Any, Iterator

import av
import cv2
import numpy as np

from jedic.apps.io.listing import suffix
from jedic.arrays import Array
from jedic.errors import InputError, JedicError
from jedic.files import replacing

_H264 = "libx264", {"preset": "ultrafast", "tune": "zerolatency"}  # a board has few cores to spare
_MJPEG = "mjpeg", {"qmin": "3", "qmax": "3"}
_VP8 = "libvpx", {"deadline": "realtime", "cpu-used": "8", "crf": "10", "b": "20M"}
# By suffix: FFmpeg's container, its codec, and that codec's options.
_FORMATS = {
    **dict.fromkeys((".mp4", ".m4v"), ("mp4", *_H264)),
    **dict.fromkeys((".ts", ".mts", ".m2ts"), ("mpegts", *_H264)),
    **dict.fromkeys((".mjpeg", ".mjpg"), ("mjpeg", *_MJPEG)),
    **dict.fromkeys((".wmv", ".asf"), ("asf", *_H264)),
    **dict.fromkeys((".mpg", ".mpeg"), ("mpeg", *_H264)),
    ".mov": ("mov", *_H264),
    ".3gp": ("3gp", *_H264),
    ".mkv": ("matroska", *_H264),
    ".flv": ("flv", *_H264),
    ".avi": ("avi", *_MJPEG),
    ".webm": ("webm", *_VP8),
}
_TICK = Fraction(1, 90_000)
_AVI_RATE = 100  # for a camera that states none; AVI has a slot, filled or not, for each tick
# In fragments, an MP4 file plays even if it is never finished. FFmpeg 7.1 joins them at the end.
_CAN_JOIN = av.library_versions["libavformat"] >= (61, 7)
_FRAGMENTS = {
    "movflags": "+empty_moov" + "+hybrid_fragmented" * _CAN_JOIN,
    "frag_duration": "2000000",
    "cluster_time_limit": "1000",  # the same for Matroska
    "flush_packets": "1",
}


def require_format(path: Path) -> None:
    if suffix(path) not in _FORMATS:
        raise InputError(f"cannot write a video as {path.suffix}.", "Name it .mp4, .mkv or .avi.")


class Recording:
    """A live one is written in place. Any other takes the place of `path` when it is closed.

    `comment` goes into the file's metadata. Frames of another shape than `first` get black bars.
    """

    def __init__(
        self, path: Path, first: Array, fps: float | None, comment: str, *, is_live: bool
    ) -> None:
        container, codec, options = _FORMATS[suffix(path)]
        height, width = (max(side // 2, 1) * 2 for side in first.shape[:2])  # codecs want even
        rate = Fraction(fps or _AVI_RATE).limit_denominator(1001)
        self._path, self._size = path, (width, height)
        self._tick = 1 / rate if container == "avi" else _TICK
        self._stream: Any
        self._latest = -1  # in ticks
        with self._explaining(), ExitStack() as opened:
            place = path if is_live else opened.enter_context(replacing(path)).name
            self._container: Any = opened.enter_context(
                av.open(
                    f"file:{place}", "w", container, container_options=_FRAGMENTS if is_live else {}
                )
            )
            self._container.metadata.update(comment=comment, service_provider=comment)
            self._stream = self._container.add_stream(codec, rate, options=dict(options))
            self._stream.width, self._stream.height = self._size
            self._stream.pix_fmt = "yuvj420p" if codec == "mjpeg" else "yuv420p"
            self._stream.time_base = self._stream.codec_context.time_base = self._tick
            self._container.start_encoding()
            self._opened = opened.pop_all()

    def write(self, canvas: Array, start: float, seconds: float) -> None:
        """Show a frame from `start`: until the next, or for `seconds` if it is the last."""
        frame = av.VideoFrame.from_ndarray(_fitted(canvas, *self._size), format="bgr24")
        frame.pts = self._latest = max(round(start / self._tick), self._latest + 1)
        frame.time_base = self._tick
        with self._explaining(), ExitStack() as failing:
            failing.push(self._opened)  # so that a spoilt file replaces nothing
            for packet in self._stream.encode(frame):
                packet.duration = max(round(seconds / self._tick), 1)
                self._container.mux(packet)
            failing.pop_all()

    def close(self) -> None:
        with self._explaining():
            self._opened.close()

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except av.FFmpegError as error:
            raise JedicError(
                f"cannot write the video {self._path}: {error.strerror}.",
                "Check that the disk has room, and that files of this size are allowed.",
            ) from None


def _fitted(canvas: Array, width: int, height: int) -> Array:
    spare = np.subtract(canvas.shape[:2], (height, width))
    if 0 <= spare.min() <= spare.max() <= 1:
        return np.ascontiguousarray(canvas[:height, :width])
    scale = min(width / canvas.shape[1], height / canvas.shape[0])
    rows, columns = (max(round(side * scale), 1) for side in canvas.shape[:2])
    top, left = (height - rows) // 2, (width - columns) // 2
    fitted = np.zeros((height, width, 3), np.uint8)
    fitted[top : top + rows, left : left + columns] = cv2.resize(canvas, (columns, rows))
    return fitted
