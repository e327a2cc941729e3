"""Masks in COCO's run-length encoding."""

from __future__ import annotations

from typing import Any, Sequence

import numpy as np

from jedic.arrays import Array


def encode(
    mask: Array, corner: tuple[int, int] = (0, 0), shape: Sequence[int] | None = None
) -> dict[str, Any]:
    """Encode a mask whose top left `corner` lies at that x and y, in an image of this `shape`."""
    (left, top), (height, width) = corner, shape or mask.shape
    framed = np.zeros((mask.shape[1], mask.shape[0] + 2), bool)  # runs go down the columns
    framed[:, 1:-1] = mask.T
    columns, rows = np.nonzero(framed[:, 1:] != framed[:, :-1])
    edges, counts = np.unique((columns + left) * height + rows + top, return_counts=True)
    edges = edges[(counts == 1) & (edges < height * width)]  # a run may go on in the next column
    return from_counts(np.diff(edges, prepend=0, append=height * width).tolist(), (height, width))


def decode(runs: dict[str, Any]) -> Array:
    return np.asarray(_library().decode(runs), bool)


def from_counts(counts: str | list[int], shape: Sequence[int]) -> dict[str, Any]:
    if not isinstance(counts, str):
        packed = _library().frPyObjects({"size": list(shape), "counts": counts}, *shape)
        counts = packed["counts"].decode()
    return {"size": list(shape), "counts": counts}


def from_polygons(polygons: Sequence[list[float]], shape: Sequence[int]) -> dict[str, Any]:
    """Each polygon is x, y, x, y and so on. One of under three points covers nothing."""
    if not (solid := [polygon for polygon in polygons if len(polygon) >= 6]):
        return from_counts([shape[0] * shape[1]], shape)
    return dict(_library().merge(_library().frPyObjects(solid, *shape)))


def overlaps(found: Sequence[Any], true: Sequence[Any], crowds: Array) -> Array:
    """Return the IoU of each pair; with a crowd, the share of the found mask that lies in it."""
    return np.asarray(_library().iou(list(found), list(true), crowds.astype(int).tolist()))


def _library() -> Any:
    from faster_coco_eval.core import mask  # slow to import

    return mask
