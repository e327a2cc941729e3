"""Hold the region kernel to OpenCV before it is given any image."""

from __future__ import annotations

import logging

import cv2
import msgspec
import numpy as np

from jedic.apps.pixels import Image
from jedic.apps.tasks.application import Application
from jedic.apps.tasks.preprocessing import Preprocessor
from jedic.errors import JedicError, Unavailable
from jedic.runtime.cuda.regions import INTERPOLATIONS, RegionKernel, RegionTable
from jedic.runtime.driver import Driver
from jedic.runtime.frames import Region

_WIDTH, _HEIGHT = 36, 28  # of the rows that are tried
_GREY_LEVELS = 2.1  # a turned region is resampled twice

_log = logging.getLogger(__name__)


def kernel_can_serve(app: Application) -> bool:
    is_ours = app.takes_images and not app.has_own_preprocess()
    return is_ours and app.options["interpolation"] in INTERPOLATIONS


def trusted_kernel(driver: Driver, app: Application) -> RegionKernel | None:
    """Return the driver's, if it does what the application would do on the host."""
    if not kernel_can_serve(app):
        return None
    try:
        if (kernel := driver.region_kernel()) is not None:
            _compare(kernel, app.resizer)
    except JedicError as error:
        _log.warning("images are resized on the CPU, which is slower: %s", str(error))
        return None
    return kernel


def _compare(kernel: RegionKernel, own: Preprocessor) -> None:
    layout = own.layout._replace(width=_WIDTH, height=_HEIGHT)
    host = Preprocessor(msgspec.structs.replace(own.settings, crop_base=0), layout, own.dtype)
    images = _test_images()

    def write(table: RegionTable) -> None:
        for row, image in enumerate(images):
            host.describe(image, table, row)

    found = kernel.try_out(layout.of_batch(len(images)), own.dtype, write)
    expected = np.empty_like(found)
    for row, image in enumerate(images):
        host.write(image, expected[row : row + 1])
    levels = np.abs(found.astype(float) - expected).max() / host.gains.max()
    if not levels <= _GREY_LEVELS:
        raise Unavailable(f"the GPU's kernel is {levels:.3g} grey levels from OpenCV's result.")


def _test_images() -> list[Image]:
    """They are smooth, as OpenCV 4 warps in steps of a 32nd of a pixel."""
    coarse = np.random.default_rng(0).integers(256, size=(4, 6, 4), dtype=np.uint8)
    bgrx = cv2.resize(coarse, (94, 60))
    whole, planes = Image.of(bgrx[..., :3]), bgrx[..., 0]
    parts = Region(20, 31, 9, 4), Region.turned((47, 30), 30, 20, 0.5)
    yuv = (Image.of(planes, format) for format in ("nv12", "i420"))
    return [whole, Image.of(bgrx), Image.of(planes), *yuv, *map(whole.crop, parts)]
