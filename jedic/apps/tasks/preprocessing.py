"""Turn an image into a model's input, and remember where in that input it went."""

from __future__ import annotations

from typing import Any, Literal, Mapping, NamedTuple, Tuple

import cv2
import msgspec
import numpy as np
from typing_extensions import Annotated

from jedic.apps.pixels import Image
from jedic.arrays import Array
from jedic.runtime.cuda.regions import INTERPOLATIONS, RegionTable
from jedic.runtime.frames import ImageShape, Region

NORMALIZATION = ("scale", "mean", "std")  # the options of which any one settles the pre-processing
UNIT: Mapping[str, Any] = {"scale": 1 / 255, "mean": 0, "std": 1}
IMAGENET = {**UNIT, "mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
INCEPTION = {**UNIT, "mean": 0.5, "std": 0.5}
CLIP = {
    **UNIT,
    "mean": (0.48145466, 0.4578275, 0.40821073),
    "std": (0.26862954, 0.26130258, 0.27577711),
}
PRESETS = {
    "imagenet": IMAGENET,
    "inception": INCEPTION,
    "clip": CLIP,
    "unit": UNIT,
    "bytes": {**UNIT, "scale": 1},
}
# How torchvision scales an image for a classifier, before it cuts the centre out.
TORCHVISION = {"interpolation": "pillow-bilinear", "crop_rounding": "even", "decode": "full"}

_OPENCV_FILTERS = {
    "linear": cv2.INTER_LINEAR,
    "area": cv2.INTER_AREA,
    "cubic": cv2.INTER_CUBIC,
    "nearest": cv2.INTER_NEAREST,
}
_WARP_SIDE = 2**15 - 1  # OpenCV's limit
_MOST_CROPPED = 64  # times the area that is kept

Rectangle = Tuple[int, int, int, int]  # left, top, width and height
_Positive = Annotated[float, msgspec.Meta(gt=0)]


class Preprocessing(msgspec.Struct, frozen=True, kw_only=True):
    """The options that every image application has. A pixel becomes (x * scale - mean) / std."""

    resize: Literal["stretch", "letterbox", "letterbox-corner", "crop", "stretch-crop"] = "stretch"
    crop_base: Annotated[int, msgspec.Meta(ge=0, le=_WARP_SIDE)] = 0  # the size before cropping
    crop_rounding: Literal["down", "even"] = "down"  # of a margin that ends in half a pixel
    interpolation: Literal[
        "linear", "area", "cubic", "nearest", "darknet",
        "pillow-bilinear", "pillow-bicubic", "pillow-nearest", "pillow-lanczos",
    ] = "linear"  # fmt: skip
    pad: Annotated[float, msgspec.Meta(ge=0, le=255)] = 114.0
    channels: Literal["rgb", "bgr"] = "rgb"
    scale: _Positive = 1 / 255
    mean: Tuple[float, float, float] = (0.0, 0.0, 0.0)
    std: Tuple[_Positive, _Positive, _Positive] = (1.0, 1.0, 1.0)
    decode: Literal["reduced", "full"] = "reduced"

    def __str__(self) -> str:
        level = "x" if self.scale == 1 else f"x / {1 / self.scale:.4g}"
        mean, std = (
            f"{values[0]:g}" if len(set(values)) == 1 else "[{:g}, {:g}, {:g}]".format(*values)
            for values in (self.mean, self.std)
        )
        level = level if mean == "0" else f"({level} - {mean})"
        return f"{self.resize}, {self.channels.upper()}, {level}{'' if std == '1' else f' / {std}'}"


class Letterbox(NamedTuple):
    """The rectangle that an image covers in the model's input. A crop's sticks out of it."""

    width: int  # of the image
    height: int
    left: float  # these four are in the input's pixels
    top: float
    new_width: float
    new_height: float

    def to_image(self, corners: Array) -> Array:
        """Map rows of left, top, right, bottom from the input's pixels to the image's."""
        scale = np.array(
            [self.width / self.new_width, self.height / self.new_height] * 2, np.float32
        )
        mapped: Array = (corners - np.array([self.left, self.top] * 2, np.float32)) * scale
        return mapped


class Preprocessor:
    """`gains` and `offsets` turn a level from 0 to 255 into the model's, for each channel."""

    def __init__(self, settings: Preprocessing, layout: ImageShape, dtype: str) -> None:
        self.settings, self.layout, self.dtype = settings, layout, dtype
        mean, std = np.array([settings.mean, settings.std])[:, : layout.channels]
        self.gains, self.offsets = settings.scale / std, -mean / std
        if np.dtype(dtype).kind != "f":  # a model that takes whole numbers scales them itself
            self.gains = np.ones_like(std)
            self.offsets = self.gains * (-128 if dtype == "int8" else 0)  # as TensorFlow Lite's do
        levels = np.append(np.arange(256), settings.pad)[:, None] * self.gains + self.offsets
        # One look-up scales, normalises and converts, and writes straight into the input.
        self._tables = np.ascontiguousarray(levels[:256].T, dtype)
        self._opencv_writes_it = dtype in ("float32", "uint8")
        self._takes_pixels = dtype == "uint8" and layout.channels_last
        padding = levels[256].astype(dtype)
        # In the input's own order, so that the margins are filled by runs of memory.
        row = np.tile(padding, (layout.width, 1)).T if layout.channels_last else padding[:, None]
        self._blank = np.broadcast_to(row[:, None], layout[:3])
        self._normalization = (
            np.broadcast_to([self.gains, self.offsets, padding], (3, 3)).ravel().tolist()
        )

    def scaled_size(self, width: int, height: int) -> tuple[int, int]:
        """Return the size that an image is scaled to, before any padding or cropping."""
        how, base = self.settings.resize, self.settings.crop_base
        new_width, new_height = self.layout.width, self.layout.height
        if how == "stretch":
            return new_width, new_height
        if how == "stretch-crop":
            return base or new_width + 32, base or new_height + 32
        if how == "crop":
            new_width, new_height = base or int(new_width / 0.875), base or int(new_height / 0.875)
        return keep_shape(width, height, new_width, new_height, cover=how == "crop")

    def rectangle(self, width: int, height: int) -> Rectangle:
        """Return where an image of this size goes in the input."""
        new_width, new_height = self.scaled_size(width, height)
        if self.settings.resize == "letterbox-corner":
            return 0, 0, new_width, new_height
        spare = self.layout.width - new_width, self.layout.height - new_height
        whole = round if self.settings.crop_rounding == "even" else int
        return whole(spare[0] / 2), whole(spare[1] / 2), new_width, new_height

    def write(self, image: Image, tensor: Array) -> Letterbox:
        rectangle = self.rectangle(image.width, image.height)
        planes = self._pad_around(self.layout.planes(tensor), *rectangle)
        if self._takes_pixels:
            self._write_pixels(image.pixels, rectangle, planes.transpose(1, 2, 0))
        else:
            self._write_normalized(self._visible(image.pixels, *rectangle), planes)
        return self._placement(image, rectangle)

    def describe(self, image: Image, table: RegionTable, row: int) -> Letterbox:
        """Have the GPU's kernel do what `write` does."""
        rectangle, raw = self.rectangle(image.width, image.height), image.raw
        how = INTERPOLATIONS.index(self.settings.interpolation), self.settings.channels == "rgb"
        region = image.region or Region(raw.width, raw.height)
        table.write(row, raw, region, rectangle, (*how, *self._normalization))
        return self._placement(image, rectangle)

    def _placement(self, image: Image, rectangle: Rectangle) -> Letterbox:
        return Letterbox(image.width, image.height, *rectangle)

    def _pad_around(
        self, planes: Array, left: int, top: int, new_width: int, new_height: int
    ) -> Array:
        """Fill the margins, and return what lies between them."""
        right, bottom, left, top = left + new_width, top + new_height, max(left, 0), max(top, 0)
        if new_height < self.layout.height:
            planes[:, :top], planes[:, bottom:] = self._blank[:, :top], self._blank[:, bottom:]
        if new_width < self.layout.width:
            planes[..., :left] = self._blank[..., :left]
            planes[..., right:] = self._blank[..., right:]
        return planes[:, top:bottom, left:right]

    def _write_pixels(self, pixels: Array, rectangle: Rectangle, window: Array) -> None:
        """Each step writes into the input, so there is no copy unless there is no step."""
        is_grey = self.layout.channels == 1
        pixels = self._visible(pixels, *rectangle, into=None if is_grey else window)
        if is_grey or self.settings.channels == "rgb":
            cv2.cvtColor(pixels, cv2.COLOR_BGR2GRAY if is_grey else cv2.COLOR_BGR2RGB, window)
        elif pixels is not window:
            window[...] = pixels

    def _write_normalized(self, pixels: Array, planes: Array) -> None:
        if self.layout.channels == 1:
            sources = [cv2.cvtColor(pixels, cv2.COLOR_BGR2GRAY)]
        else:
            sources = list(cv2.split(pixels))[:: -1 if self.settings.channels == "rgb" else 1]
        for source, table, plane in zip(sources, self._tables, planes):
            if self._opencv_writes_it and plane.strides[1] == plane.itemsize:
                cv2.LUT(source, table, plane)
            else:
                plane[...] = table.take(source)

    def _visible(
        self,
        pixels: Array,
        left: int,
        top: int,
        new_width: int,
        new_height: int,
        into: Array | None = None,
    ) -> Array:
        """Scale an image, and return the part of it that lies inside the input."""
        x, y, interpolation = max(-left, 0), max(-top, 0), self.settings.interpolation
        width, height = min(new_width, self.layout.width), min(new_height, self.layout.height)
        if (width, height) == (new_width, new_height):
            return _resize(pixels, new_width, new_height, interpolation, into)
        if new_width * new_height <= _MOST_CROPPED * width * height:
            resized = _resize(pixels, new_width, new_height, interpolation)
            return resized[y : y + height, x : x + width]
        # All of a long, thin strip would take gigabytes at this scale, so it is cut first.
        rows, columns = pixels.shape[:2]
        part = pixels[y * rows // new_height :, x * columns // new_width :]
        part = part[: height * rows // new_height + 1, : width * columns // new_width + 1]
        return _resize(part, width, height, interpolation)


def keep_shape(
    width: int, height: int, new_width: int, new_height: int, *, cover: bool
) -> tuple[int, int]:
    """Scale a size to fit inside the new size, or to cover it. Darknet rounds down too."""
    if (new_width * height < new_height * width) != cover:
        return new_width, max(1, height * new_width // width)
    return max(1, width * new_height // height), new_height


def resize_with_pillow(pixels: Array, new_width: int, new_height: int, interpolation: str) -> Array:
    import PIL.Image

    resample = PIL.Image.Resampling[interpolation.split("-")[1].upper()]
    # Pillow rounds between its passes, and its releases differ in which comes first.
    narrowed = PIL.Image.fromarray(pixels).resize((new_width, len(pixels)), resample)
    return np.asarray(narrowed.resize((new_width, new_height), resample))


def _resize(
    pixels: Array, new_width: int, new_height: int, interpolation: str, into: Array | None = None
) -> Array:
    """The result is `into` where OpenCV could write there."""
    height, width = pixels.shape[:2]
    if (width, height) == (new_width, new_height):
        return pixels
    if interpolation.startswith("pillow"):
        return resize_with_pillow(pixels, new_width, new_height, interpolation)
    if interpolation == "darknet" and max(width, height) < _WARP_SIDE:
        # Bilinear with the corner pixels aligned, where cv2.resize aligns the outer edges.
        steps = np.eye(2, 3) * [
            (width - 1) / max(new_width - 1, 1),
            (height - 1) / max(new_height - 1, 1),
            0,
        ]
        flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        return cv2.warpAffine(
            pixels, steps, (new_width, new_height), into, flags, cv2.BORDER_REPLICATE
        )
    opencv_filter = _OPENCV_FILTERS.get(interpolation, cv2.INTER_LINEAR)
    return cv2.resize(pixels, (new_width, new_height), into, interpolation=opencv_filter)
