"""How pixels lie in memory: in a frame as its decoder gave it, and in a model's input."""

from __future__ import annotations

import math
import threading
from typing import Any, Callable, NamedTuple, Sequence

from jedic.arrays import Array

YUV = ("nv12", "i420")
FORMATS = ("bgr", "bgrx", "grey", *YUV)
_FACTORS = {  # of luma, of V in red, of U and V in green, and of U in blue
    "bt601": (1.164, 1.596, 0.391, 0.813, 2.018),
    "bt709": (1.164, 1.793, 0.213, 0.533, 2.112),
    "bt601-full": (1.0, 1.402, 0.344, 0.714, 1.772),
    "bt709-full": (1.0, 1.575, 0.187, 0.468, 1.856),
}
COLOURS = {  # black's level, and the factors times 2^20
    name: (0 if name.endswith("full") else 16, *(int(factor * 2**20) for factor in factors))
    for name, factors in _FACTORS.items()
}


class RawFrame:
    """A frame's bytes: one array as OpenCV shapes it, on the host or the GPU, or I420's planes.

    `convert` makes BGR of them on the host. It and the upload are each done at most once.
    """

    def __init__(
        self,
        planes: Sequence[Any],
        format: str,
        size: Sequence[int],
        convert: Callable[[RawFrame], Array],
        colours: str = "bt601",
    ) -> None:
        self.planes, self.format, (self.width, self.height) = planes, format, size
        self.convert, self.colours = convert, colours
        self.interface = getattr(planes[0], "__cuda_array_interface__", None)
        self.lock = threading.Lock()
        self.on_gpu: Any = None
        self._bgr: Array | None = None

    def bgr(self) -> Array:
        with self.lock:
            if self._bgr is None:
                self._bgr = self.convert(self)
            return self._bgr

    def anew(self, *, copy: bool = False) -> RawFrame:
        """Return it with nothing remembered, since its owner may have changed the bytes."""
        planes = [x.copy() for x in self.planes] if copy and not self.interface else self.planes
        return RawFrame(planes, self.format, (self.width, self.height), self.convert, self.colours)

    def channels(self, strides: Sequence[int] | None) -> list[tuple[int, int, int]]:
        """Return each channel's offset, pitch and step. Without `strides`, nothing is padded."""
        depth = {"bgr": 3, "bgrx": 4}.get(self.format, 1)
        pitch, step, gap = (*(strides or (self.width * depth, depth)), 1)[:3]
        if self.format not in YUV:
            return [(channel * gap * (depth > 1), pitch, step) for channel in range(3)]
        luma = pitch * self.height
        if self.format == "nv12":
            return [(0, pitch, step), (luma, pitch, 2 * step), (luma + step, pitch, 2 * step)]
        return [(0, pitch, 1), (luma, pitch // 2, 1), (luma + luma // 4, pitch // 2, 1)]


class Region(NamedTuple):
    """A rectangle of a frame, which may be turned clockwise about its first pixel, at x and y."""

    width: int
    height: int
    x: float = 0
    y: float = 0
    cosine: float = 1
    sine: float = 0

    @classmethod
    def turned(cls, centre: Sequence[float], width: int, height: int, angle: float) -> Region:
        cosine, sine, last_x, last_y = math.cos(angle), math.sin(angle), width - 1, height - 1
        x = centre[0] - (1 + cosine * last_x - sine * last_y) / 2
        y = centre[1] - (1 + sine * last_x + cosine * last_y) / 2
        return cls(width, height, x, y, cosine, sine)

    def inside(self, outer: Region) -> Region:
        """Return where a region of `outer` lies in the frame."""
        turn = complex(outer.cosine, outer.sine)
        first = complex(outer.x, outer.y) + turn * complex(self.x, self.y)
        turn *= complex(self.cosine, self.sine)
        return Region(self.width, self.height, first.real, first.imag, turn.real, turn.imag)


class ImageShape(NamedTuple):
    """The sizes of a tensor that holds an image."""

    channels: int
    height: int
    width: int
    channels_last: bool

    @classmethod
    def of(cls, shape: tuple[int, ...] | None) -> ImageShape | None:
        if shape is None or len(shape) != 4:
            return None
        if shape[1] in (1, 3):
            return cls(shape[1], shape[2], shape[3], False)
        return cls(shape[3], shape[1], shape[2], True) if shape[3] in (1, 3) else None

    def of_batch(self, batch: int) -> tuple[int, ...]:
        channels, height, width, channels_last = self
        return (
            (batch, height, width, channels) if channels_last else (batch, channels, height, width)
        )

    def planes(self, tensor: Array) -> Array:
        """Return a channels x height x width view of a batch of one."""
        planes: Array = tensor[0].transpose(2, 0, 1) if self.channels_last else tensor[0]
        return planes
