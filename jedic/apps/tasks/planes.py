"""Bring planes that cover a model's input, such as masks and depth, to the image's pixels."""

from __future__ import annotations

import cv2
import numpy as np

from jedic.apps.results import Detections
from jedic.apps.results.boxed_masks import BoxedMasks, Patch
from jedic.apps.tasks.preprocessing import Placement
from jedic.arrays import Array
from jedic.runtime.frames import ImageShape


def resample(plane: Array, placement: Placement, layout: ImageShape) -> Array:
    """Return the plane's value at each pixel of the image."""
    step, first = _sampling(plane, placement, layout)
    return _warp(plane, step, first, (placement.width, placement.height))


def paste_masks(
    found: Detections, prototypes: Array, placement: Placement, layout: ImageShape
) -> BoxedMasks:
    """Return the masks for the weights in `found.masks`. Only what lies in a box is computed."""
    assert found.masks is not None
    shape, patches = (placement.height, placement.width), []
    step, first = _sampling(prototypes, placement, layout)
    windows = np.ceil(found.boxes - 0.5).clip(0, shape[::-1] * 2).astype(int)  # by pixels' centres
    reaches = first + windows.reshape(-1, 2, 2) * step
    cells = (
        np.floor(reaches + np.array([[0], [1]]))
        .clip(0, np.array(prototypes.shape[:0:-1]) - 1)
        .astype(int)
    )
    for weights, (left, top, right, bottom), ((x0, y0), (x1, y1)), start in zip(
        found.masks, windows.tolist(), cells.tolist(), reaches[:, 0] - cells[:, 0]
    ):
        pixels = np.zeros((0, 0), bool)
        if right > left and bottom > top:
            logits = np.einsum("c,cyx->yx", weights, prototypes[:, y0 : y1 + 1, x0 : x1 + 1])
            pixels = _warp(logits, step, start, (right - left, bottom - top)) > 0
        patches.append(Patch(left, top, pixels))
    return BoxedMasks(patches, shape)


def _sampling(planes: Array, placement: Placement, layout: ImageShape) -> tuple[Array, Array]:
    """Return x and y, in the planes' cells, of a pixel's size and of the first pixel's centre."""
    cells = np.array(planes.shape[:-3:-1]) / (layout.width, layout.height)
    step = cells * (placement.across / placement.width, placement.down / placement.height)
    return step, cells * (placement.left, placement.top) + step / 2 - 0.5


def _warp(plane: Array, step: Array, first: Array, size: tuple[int, int]) -> Array:
    matrix = np.column_stack([np.diag(step), first])
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    plane = np.ascontiguousarray(plane, np.float32)
    return cv2.warpAffine(plane, matrix, size, None, flags, cv2.BORDER_REPLICATE)
