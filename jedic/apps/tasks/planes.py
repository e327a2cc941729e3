"""Bring planes that cover a model's input, such as masks and depth, to the image's pixels."""

from __future__ import annotations

import cv2
import numpy as np

from jedic.apps.results import Detections
from jedic.apps.results.boxed_masks import BoxedMasks, Patch
from jedic.apps.tasks.preprocessing import Letterbox
from jedic.arrays import Array
from jedic.runtime.frames import ImageShape


def resample(plane: Array, placement: Letterbox, layout: ImageShape) -> Array:
    """Return the plane's value at each pixel of the image."""
    step, first = _sampling(plane, placement, layout)
    return _warp(plane, step, first, (placement.width, placement.height))


def enlarge_classes(classes: Array, placement: Letterbox, layout: ImageShape) -> Array:
    """Return the class of the cell that each pixel's centre lies in."""
    columns, rows = (np.floor(x + 0.5).astype(int) for x in _places(classes, placement, layout))
    classes = classes.astype(np.uint8 if classes.max() < 256 else np.uint16)
    return classes.take(rows, axis=0, mode="clip").take(columns, axis=1, mode="clip")


def best_planes(planes: Array, placement: Letterbox, layout: ImageShape) -> Array:
    """Return which plane is highest at each pixel, once all are enlarged bilinearly.

    Between four cells that agree, their plane is. Only the pixels elsewhere are worked out.
    """
    (left, rightward), (top, downward) = (
        np.divmod(places.clip(0, cells - 1).astype(np.float32), 1)
        for places, cells in zip(_places(planes, placement, layout), planes.shape[:0:-1])
    )
    left, top = left.astype(int), top.astype(int)
    best = planes.argmax(axis=0).astype(np.uint8 if len(planes) <= 256 else np.uint16)
    beyond = np.pad(best, (0, 1), mode="edge")
    is_border = (best != beyond[1:, :-1]) | (best != beyond[:-1, 1:]) | (best != beyond[1:, 1:])
    classes: Array = best.take(left, axis=1).take(top, axis=0)
    border_rows, border_columns = is_border.nonzero()
    corners = _corners(planes, border_rows, border_columns)
    # Few planes can win anywhere in a cell: those that somewhere reach another's lowest value.
    is_hopeful = corners.max(axis=(0, 1)) >= corners.min(axis=(0, 1)).max(axis=1, keepdims=True)
    cell_of = np.full(best.shape, -1)
    cell_of[is_border] = np.arange(len(border_rows))
    for row in np.intersect1d(border_rows, top).tolist():
        lines, cells = slice(*top.searchsorted([row, row + 1])), cell_of[row].take(left)
        columns = (cells >= 0).nonzero()[0]
        own = slice(*border_rows.searchsorted([row, row + 1]))
        if len(hopeful := is_hopeful[own].any(axis=0).nonzero()[0]):
            first, second = corners[:, :, own, hopeful].take(cells[columns] - own.start, axis=2)
            upper, lower = first + (second - first) * rightward[columns, None]
            values = upper + (lower - upper) * downward[lines, None, None]
            classes[lines, columns] = hopeful[values.argmax(axis=2)]
    return classes


def _corners(planes: Array, rows: Array, columns: Array) -> Array:
    """Return left and right x upper and lower x these cells x planes."""
    ys = np.minimum([rows, rows + 1], planes.shape[1] - 1)
    xs = np.minimum([columns, columns + 1], planes.shape[2] - 1)
    return np.asarray(np.moveaxis(planes, 0, 2)[ys[None], xs[:, None]], np.float32)


def _places(planes: Array, placement: Letterbox, layout: ImageShape) -> list[Array]:
    """Return where each column and each row of pixels lies, in cells."""
    steps, firsts = _sampling(planes, placement, layout)
    return [first + step * np.arange(n) for first, step, n in zip(firsts, steps, placement[:2])]


def paste_masks(
    found: Detections, prototypes: Array, placement: Letterbox, layout: ImageShape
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


def _sampling(planes: Array, placement: Letterbox, layout: ImageShape) -> tuple[Array, Array]:
    """Return x and y, in the planes' cells, of a pixel's size and of the first pixel's centre."""
    cells = np.array(planes.shape[:-3:-1]) / (layout.width, layout.height)
    step = cells * (placement.new_width / placement.width, placement.new_height / placement.height)
    return step, cells * (placement.left, placement.top) + step / 2 - 0.5


def _warp(plane: Array, step: Array, first: Array, size: tuple[int, int]) -> Array:
    matrix = np.column_stack([np.diag(step), first])
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    plane = np.ascontiguousarray(plane, np.float32)
    return cv2.warpAffine(plane, matrix, size, None, flags, cv2.BORDER_REPLICATE)
