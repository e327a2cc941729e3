"""Make images of FFmpeg's frames. The usual kinds stay YUV, in the decoder's own memory."""

from __future__ import annotations

import threading
from typing import Any, Sequence

import av
import numpy as np
from av.video.reformatter import VideoReformatter

from jedic.apps.pixels import Image
from jedic.arrays import Array
from jedic.runtime.frames import RawFrame

_FORMATS = {"yuv420p": "i420", "yuvj420p": "i420", "nv12": "nv12"}
_COLOURS = {1: "bt709", 2: "bt601", 5: "bt601", 6: "bt601"}  # by AVColorSpace; 2 is unspecified
_FULL_RANGE = 2  # AVCOL_RANGE_JPEG
_ONE_THREAD: dict[str, Any] = {"threads": 1} if int(av.__version__.split(".")[0]) >= 17 else {}


class _OfThisThread(threading.local):
    def __init__(self) -> None:
        self.reformatter = VideoReformatter()


_own = _OfThisThread()


def image_of(frame: av.VideoFrame) -> Image:
    width, height = frame.width, frame.height
    format, colours = _FORMATS.get(frame.format.name), _COLOURS.get(frame.colorspace)
    if format is None or colours is None or width % 2 or height % 2:
        return Image.of(_to_bgr(frame))
    if frame.color_range == _FULL_RANGE or frame.format.name == "yuvj420p":
        colours += "-full"
    widths = (width, width) if format == "nv12" else (width, width // 2, width // 2)
    buffers: Sequence[Any] = frame.planes
    planes = [
        np.frombuffer(plane, np.uint8).reshape(plane.height, -1)[:, :used]
        for plane, used in zip(buffers, widths)
    ]
    raw = RawFrame(planes, format, (width, height), lambda _: _to_bgr(frame), colours)
    return Image(raw, width, height)


def turned(frame: av.VideoFrame, turn: Array) -> Image:
    """Set a frame upright, by the 2 x 2 part of its display matrix."""
    pixels = _to_bgr(frame)
    if abs(turn[0, 1]) > abs(turn[0, 0]):
        pixels, turn = pixels.swapaxes(0, 1), turn[::-1]
    upright = pixels[:: -1 if turn[1, 1] < 0 else 1, :: -1 if turn[0, 0] < 0 else 1]
    return Image.of(np.ascontiguousarray(upright))


def _to_bgr(frame: av.VideoFrame) -> Array:
    # PyAV 12 heeds a frame's colour space only if it is given another, which BGR ignores.
    colours: dict[str, Any] = {"dst_colorspace": "ITU601"}
    colours["src_color_range"] = "JPEG" if frame.color_range == _FULL_RANGE else None
    converted = _own.reformatter.reformat(frame, format="bgr24", **colours, **_ONE_THREAD)
    return np.ascontiguousarray(converted.to_ndarray())
