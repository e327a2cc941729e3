"""An image in memory. It stays as its decoder gave it, and becomes BGR only if the host asks."""

from __future__ import annotations

from typing import Any

import cv2
import numpy as np

from jedic.arrays import Array
from jedic.errors import InputError, choose
from jedic.runtime.cuda.memory import download
from jedic.runtime.frames import COLOURS, FORMATS, YUV, RawFrame, Region

_BY_CHANNELS = {1: "grey", 3: "bgr", 4: "bgrx"}
_TO_BGR = {"grey": cv2.COLOR_GRAY2BGR, "bgrx": cv2.COLOR_BGRA2BGR}
_FROM_BT601 = {"nv12": cv2.COLOR_YUV2BGR_NV12, "i420": cv2.COLOR_YUV2BGR_I420}


class Image:
    """An upright image, and the size at which results are reported.

    `pixels` is smaller than `width` x `height` where a JPEG was decoded at reduced size.
    """

    def __init__(
        self, pixels: Array | RawFrame, width: int, height: int, region: Region | None = None
    ) -> None:
        self.raw = pixels if isinstance(pixels, RawFrame) else _raw_frame(pixels, None, "bt601")
        self.width, self.height, self.region = width, height, region

    @classmethod
    def of(cls, pixels: Any, format: str | None = None, colours: str = "bt601") -> Image:
        """Wrap bytes as OpenCV shapes them, on the host or the GPU: grey, BGR or BGRx, or YUV."""
        raw = _raw_frame(pixels, format, colours)
        return cls(raw, raw.width, raw.height)

    @property
    def pixels(self) -> Array:
        """BGR bytes on the host."""
        frame = self.raw.bgr()
        if self.region is None:
            return frame
        width, height, x, y, cosine, sine = self.region
        if (cosine, sine, x % 1, y % 1) == (1, 0, 0, 0) and self._holds(self.region):
            return np.ascontiguousarray(frame[int(y) : int(y) + height, int(x) : int(x) + width])
        turn = np.array([[cosine, -sine, x], [sine, cosine, y]], float)
        flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        return cv2.warpAffine(frame, turn, (width, height), flags=flags)

    @property
    def is_reduced(self) -> bool:
        return self.region is None and self.raw.width != self.width

    def crop(self, region: Region) -> Image:
        """Return a part of it. They share its bytes, and its one upload."""
        size, outer = region[:2], self.region
        if (scale := (outer or self.raw).width / self.width) != 1:
            width, height, x, y = (int(length * scale) for length in region[:4])
            region = Region(width or 1, height or 1, x, y, region.cosine, region.sine)
        return Image(self.raw, *size, region.inside(outer) if outer else region)

    def anew(self, *, copy: bool = False) -> Image:
        """Return it for one run through a model, after which its owner may change it."""
        return Image(self.raw.anew(copy=copy), self.width, self.height, self.region)

    def _holds(self, region: Region) -> bool:
        spare = self.raw.width - region.width, self.raw.height - region.height
        return 0 <= region.x <= spare[0] and 0 <= region.y <= spare[1]


def _raw_frame(array: Any, format: str | None, colours: str) -> RawFrame:
    interface = getattr(array, "__cuda_array_interface__", None)
    if interface is None and not isinstance(array, np.ndarray):
        raise InputError(
            f"a {type(array).__name__} is not an image.",
            "Give a path, or an array of uint8 as height x width x 3, in BGR order.",
        )
    shape, dtype = (
        (interface["shape"], interface["typestr"]) if interface else (array.shape, array.dtype)
    )
    height, width, channels = (*shape, 1)[:3] if len(shape) in (2, 3) else (0, 0, 0)
    plain = _BY_CHANNELS.get(channels)
    if np.dtype(dtype) != np.uint8 or plain is None or not height * width:
        raise InputError(
            f"an array of {np.dtype(dtype)} with shape {tuple(shape)} is not an image.",
            "Give uint8 pixels as height x width x 3, in BGR order.",
        )
    format = plain if format is None else choose("pixel format", format, FORMATS)
    if format in YUV and plain == "grey" and height % 3 == width % 2 == 0:
        height, colours = height * 2 // 3, choose("colour space", colours, COLOURS)
    elif format != plain:
        raise InputError(
            f"an array with shape {tuple(shape)} is not in the format {format}.",
            "NV12 and I420 are one channel, of an even width and 1.5 times the image's height.",
        )
    if format == "i420" and interface and (interface.get("strides") or [width])[0] != width:
        raise InputError("I420 in GPU memory must be contiguous.", "Copy it there first.")
    return RawFrame([array], format, (width, height), _to_bgr, colours)


def _to_bgr(raw: RawFrame) -> Array:
    pixels: Array = download(raw.interface) if raw.interface else raw.planes[0]
    pixels = np.ascontiguousarray(pixels)
    if raw.format not in YUV:
        return pixels if raw.format == "bgr" else cv2.cvtColor(pixels, _TO_BGR[raw.format])
    if raw.colours == "bt601":
        return cv2.cvtColor(pixels, _FROM_BT601[raw.format])
    # OpenCV knows no other colour space.
    width, height = raw.width, raw.height
    black, luma, v_red, u_green, v_green, u_blue = COLOURS[raw.colours]
    y, chroma = np.split(pixels.ravel(), [width * height])
    planes = chroma.reshape(-1, 2).T if raw.format == "nv12" else chroma.reshape(2, -1)
    u, v = (
        plane.reshape(-1, 1, width // 2).repeat(2, 2).astype(np.int32) - 128 for plane in planes
    )
    y = (y.reshape(-1, 2, width).astype(np.int32) - black).clip(min=0) * luma + (1 << 19)
    shifts = u_blue * u, -u_green * u - v_green * v, v_red * v
    levels = [((y + shift) >> 20).clip(0, 255).astype(np.uint8) for shift in shifts]
    return np.stack(levels, axis=-1).reshape(height, width, 3)
