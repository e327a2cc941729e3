"""Decode image files: a look at the header orders the decoders, and each gets its turn."""

from __future__ import annotations

import io
import logging
import re
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any, Callable, NamedTuple

import cv2
import numpy as np

from jedic import limits
from jedic.apps.pixels import Image
from jedic.arrays import Array
from jedic.errors import InputError, first_line

if TYPE_CHECKING:
    import PIL.Image

# Pillow hands some other formats, such as EPS, to outside programs.
_PILLOW_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "JPEG2000", "AVIF", "TGA")
# A JPEG's frame marker and length, if it is lossless or its samples do not have 8 bits.
_LOSSLESS_FRAME = re.compile(rb"\xff[\xc3\xc7\xcb\xcf]\0[\x0b\x11\x14]")
_DEEP_FRAME = re.compile(rb"(\xff[\xc1-\xc3\xc9-\xcb]\0[\x0b\x11\x14])([\2-\7\x09-\x10])")
_ORIENTATION_TAG = 0x0112
_TWELVE_BITS = 4096  # what many cameras fill of 16
_OPENCV_FLAGS = {
    8: cv2.IMREAD_REDUCED_COLOR_8,
    4: cv2.IMREAD_REDUCED_COLOR_4,
    2: cv2.IMREAD_REDUCED_COLOR_2,
    1: cv2.IMREAD_COLOR,
}

_log = logging.getLogger(__name__)

warnings.filterwarnings("ignore", module=r"PIL\.")  # of large sizes and damaged EXIF tags


class UnreadableImage(InputError):
    """An image that no decoder can read. A run skips it and goes on."""

    def __init__(self, path: Path, reason: str) -> None:
        super().__init__(f"cannot read {path}: {reason}.")


class _Header(NamedTuple):
    width: int = 0  # as stored; 0 where it is unknown
    height: int = 0
    kind: str = "other"  # or, for a JPEG: "plain", "cmyk", or "exotic" (lossless or over 8 bits)
    orientation: int = 1  # EXIF's
    bits: int = 8
    channels: int = 3


class _File(NamedTuple):
    data: bytes
    header: _Header
    reduction: int


def full_size(image: Image, file: Path) -> Image:
    """Return an image at the size of its results, decoding its file again if it was reduced."""
    return read_image(file) if image.is_reduced else image


def upright_size(path: Path) -> tuple[int, int] | None:
    """Return the width and height that an image's header gives, without reading the rest."""
    import PIL.Image

    try:
        with PIL.Image.open(path, formats=["JPEG", "PNG", "BMP", "TIFF", "WEBP"]) as image:
            is_turned = "exif" in image.info and _orientation(image) >= 5
            return (image.height, image.width) if is_turned else image.size
    except (OSError, ValueError, SyntaxError, PIL.Image.DecompressionBombError):
        return None


def read_image(path: Path, needed: Callable[[int, int], tuple[int, int]] | None = None) -> Image:
    """Decode a file, or raise UnreadableImage.

    `needed(width, height)` is the size that the caller will shrink it to. A JPEG is then decoded
    at the smallest of 1/8, 1/4 and 1/2 that is no smaller, which skips most of the work.
    """
    try:
        data = path.read_bytes()
    except OSError as error:
        raise UnreadableImage(path, error.strerror or first_line(error)) from None
    header = _header(data)
    if header.width * header.height > limits.IMAGE_PIXELS:
        raise UnreadableImage(path, f"it has over {limits.IMAGE_PIXELS:,} pixels, the limit")
    width, height = header[:2] if header.orientation < 5 else header[1::-1]
    reduction = 1
    if needed and header.kind == "plain" and width and height:
        new_width, new_height = needed(width, height)
        fitting = (n for n in _OPENCV_FLAGS if width >= n * new_width and height >= n * new_height)
        reduction = next(fitting, 1)
    for decode in _CHAINS[
        "turned" if header.kind == "other" and header.orientation > 1 else header.kind
    ]:
        try:
            pixels = decode(_File(data, header, reduction))
        except Exception:  # their exceptions share no base class
            continue
        if pixels is not None:
            return Image(pixels, width, height) if reduction > 1 else Image.of(_bytes(path, pixels))
    raise UnreadableImage(path, _diagnose(data, header))


def _bytes(path: Path, pixels: Array) -> Array:
    """Return levels from 0 to 255. Floats and wide integers do not say what white is."""
    if pixels.dtype == np.uint8:
        return pixels
    low, high = pixels.min(), pixels.max()
    if pixels.dtype == np.uint16:
        if 0 < high < _TWELVE_BITS:
            _log.warning("%s has 16 bits but reaches only %d, so it is nearly black.", path, high)
        return (pixels >> 8).astype(np.uint8)
    is_unit = pixels.dtype.kind == "f" and high <= 1
    if not (low >= 0 and (is_unit or 2 <= high <= 255)):
        raise UnreadableImage(
            path,
            f"its {pixels.dtype} values run from {low:g} to {high:g}, so white is unknown; "
            "scale them to 0 to 1, or save it with 8 bits",
        )
    levels: Array = np.rint(pixels * 255.0 if is_unit else pixels).astype(np.uint8)
    return levels


def _with_opencv(file: _File) -> Array | None:
    flags = _OPENCV_FLAGS[file.reduction]
    if file.data.startswith((b"II", b"MM")):  # it cannot change the channels of a float TIFF
        flags = cv2.IMREAD_UNCHANGED
    elif file.header.kind == "other":
        flags |= cv2.IMREAD_ANYDEPTH  # or floats are not scaled
    pixels = cv2.imdecode(np.frombuffer(file.data, np.uint8), flags)
    if pixels is not None and pixels.shape[2:] == (4,):  # alpha has a range of its own
        return np.ascontiguousarray(pixels[..., :3])
    return pixels


def _with_pillow(file: _File) -> Array | None:
    from PIL import ImageOps

    with _open_with_pillow(file.data) as stored:
        image: Any = ImageOps.exif_transpose(stored)
    if image.mode[0] in "IF":  # Pillow's own conversion clips these instead of scaling
        is_short = image.mode.startswith("I;16") or stored.format in ("PNG", "PPM")
        return np.asarray(image, np.uint16 if is_short and image.mode != "F" else None)
    return cv2.cvtColor(np.asarray(image.convert("RGB")), cv2.COLOR_RGB2BGR)


def _with_ffmpeg(file: _File) -> Array | None:
    # FFmpeg reports none of these. It makes up a missing end, and leaves deep colour too dark.
    is_whole = file.data.rstrip(b"\0").endswith(b"\xff\xd9")
    is_deep_colour = file.header.bits > 8 and file.header.channels > 1
    if not is_whole or is_deep_colour or _has_half_range_steps(file.data):
        return None
    import av  # slow to import, and seldom needed

    decoder: Any = av.CodecContext.create("mjpeg", "r")
    pixels = decoder.decode(av.Packet(file.data))[0].to_ndarray(format="bgr24")
    orientation = file.header.orientation
    turned = pixels.swapaxes(0, 1) if orientation >= 5 else pixels
    y_step, x_step = (-1 if orientation in flips else 1 for flips in ((3, 4, 7, 8), (2, 3, 6, 7)))
    return np.ascontiguousarray(turned[::y_step, ::x_step])


def _has_half_range_steps(data: bytes) -> bool:
    """Say whether a 16-bit lossless JPEG may step by 32768. FFmpeg turns the rest into noise."""
    for tables in re.finditer(rb"\xff\xc4(..)", data, re.DOTALL):
        at, end = tables.end(), tables.start(1) + int.from_bytes(tables[1], "big")
        while at < end:
            kind, symbols = data[at], data[at + 17 : at + 17 + sum(data[at + 1 : at + 17])]
            if kind < 0x10 and 16 in symbols:
                return True
            at += 17 + len(symbols)
    return False


_CHAINS = {
    "plain": (_with_opencv, _with_pillow),
    "cmyk": (_with_pillow, _with_opencv),  # OpenCV only approximates the colours
    "exotic": (_with_pillow, _with_ffmpeg, _with_opencv),  # only FFmpeg takes over 8 bits
    "turned": (_with_pillow, _with_opencv),  # OpenCV turns only some formats, by its release
    "other": (_with_opencv, _with_pillow),
}


def _header(data: bytes) -> _Header:
    from PIL import Image, PngImagePlugin

    if data.startswith(b"\xff\xd8"):
        return _jpeg_header(data) or _deep_jpeg_header(data) or _Header(kind="plain")
    try:
        if data.startswith(b"\x89PNG"):  # by its own class, as Pillow's limit is below ours
            image: Any = PngImagePlugin.PngImageFile(io.BytesIO(data))
            if b"eXIf" not in data and b"profile type exif" not in data:  # asking would decode it
                return _Header(*image.size)
        else:
            image = _open_with_pillow(data)
        return _Header(*image.size)._replace(orientation=_orientation(image))
    except Image.DecompressionBombError:
        return _Header(limits.IMAGE_PIXELS, limits.IMAGE_PIXELS)
    except Exception:
        return _Header()


def _jpeg_header(data: bytes) -> _Header | None:
    from PIL.JpegImagePlugin import JpegImageFile

    try:
        image = JpegImageFile(file := io.BytesIO(data))
        lossless = _LOSSLESS_FRAME.search(data, 0, file.tell())
        orientation = _orientation(image) if "exif" in image.info else 1
    except Exception:
        return None
    kind = "exotic" if lossless else "cmyk" if image.mode == "CMYK" else "plain"
    return _Header(*image.size, kind, orientation, 8, len(image.mode))


def _orientation(image: PIL.Image.Image) -> int:
    stated = image.getexif().get(_ORIENTATION_TAG, 1)
    return int(stated) if stated in range(1, 9) else 1


def _deep_jpeg_header(data: bytes) -> _Header | None:
    """Pillow stops at samples that do not have 8 bits, so it is shown a header that says 8."""
    frame = _DEEP_FRAME.search(data)
    header = frame and _jpeg_header(_DEEP_FRAME.sub(b"\\1\x08", data, 1))
    return header._replace(kind="exotic", bits=ord(frame[2])) if frame and header else None


def _open_with_pillow(data: bytes) -> PIL.Image.Image:
    import PIL.Image

    PIL.Image.init()
    known = [name for name in _PILLOW_FORMATS if name in PIL.Image.OPEN]
    return PIL.Image.open(io.BytesIO(data), formats=known)


def _diagnose(data: bytes, header: _Header) -> str:
    if not data:
        return "the file is empty"
    if header.kind == "exotic":
        return "it is damaged, or a rare kind of JPEG; convert it to PNG"
    if header.width or header.kind != "other":
        return "the image is damaged or cut short"
    return "it is not an image in a known format"
