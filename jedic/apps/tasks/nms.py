"""Non-maximum suppression within each class, without a Python loop over boxes."""

from __future__ import annotations

import cv2
import numpy as np

from jedic.arrays import Array

_BLOCK = 2048  # candidates taken at a time, which bounds the number of pairs
_ROTATED_BLOCK = 128
_FEW = 400  # candidates; OpenCV compares each with all that it has kept
_TINY, _FAR = 1e-3, 1e6  # pixels


def suppress(boxes: Array, classes: Array, limit: float, beta: float | None, most: int) -> Array:
    """Return the indices of the first `most` boxes that survive. Boxes come best first.

    A box falls to a better, surviving one of its class whose IoU with it is above `limit`. With
    `beta`, the IoU is first lessened by (d^2 / c^2)^beta, where d is the distance between their
    centres and c the diagonal of the box around both.
    """
    if beta is None and 0 < len(boxes) <= _FEW:
        rectangles = boxes.astype(float)
        rectangles[:, 2:] -= rectangles[:, :2]
        # OpenCV takes any two empty boxes for the same, whatever their classes.
        if rectangles[:, 2:].min() > _TINY and np.abs(boxes).max() < _FAR:
            return _suppress_few(rectangles, classes, limit)[:most]
    kept = np.empty(0, np.intp)
    start = 0
    while start < len(boxes) and len(kept) < most:
        stop = min(start + max(_BLOCK, len(kept)), len(boxes))
        rivals = np.concatenate([kept, np.arange(start, stop)])
        winners, losers = _overlaps(boxes[rivals], classes[rivals], limit, beta)
        kept, start = rivals[_survivors(len(rivals), winners, losers)], stop
    return kept[:most]


def _suppress_few(rectangles: Array, classes: Array, limit: float) -> Array:
    """For a usual frame, one call costs less than NumPy's many, each of which may lose the GIL."""
    rectangles[:, 0] += classes * (4 * _FAR)
    ranks = range(len(rectangles), 0, -1)
    return np.asarray(cv2.dnn.NMSBoxes(rectangles.tolist(), ranks, 0, limit), np.intp).ravel()


def suppress_rotated(boxes: Array, angles: Array, classes: Array, limit: float, most: int) -> Array:
    """Like `suppress`, but by ProbIoU, and a box falls to any better one, as in Ultralytics."""
    centres, reach = (
        (boxes[:, :2] + boxes[:, 2:]) / 2,
        np.hypot(*(boxes[:, 2:] - boxes[:, :2]).T) / 2,
    )
    alive = np.ones(len(boxes), bool)
    for start in range(0, len(boxes), _ROTATED_BLOCK):
        block, rivals = slice(start, start + _ROTATED_BLOCK), slice(start + _ROTATED_BLOCK)
        near = np.tril(classes[block, None] == classes[rivals], start - 1)
        for axis in centres.T:
            near &= np.abs(axis[block, None] - axis[rivals]) < reach[block, None] + reach[rivals]
        worse, better = np.nonzero(near)
        worse += start
        overlaps = prob_iou(boxes[worse], angles[worse], boxes[better], angles[better])
        alive[worse[overlaps > limit]] = False
        if alive[rivals].sum() >= most:
            break
    return np.flatnonzero(alive)[:most]


def prob_iou(boxes: Array, angles: Array, others: Array, other_angles: Array) -> Array:
    """Return 1 less the Hellinger distance between rotated boxes, each taken as a Gaussian."""
    first, second = _gaussian(boxes, angles), _gaussian(others, other_angles)
    dx, dy = (a - b for a, b in zip(first[:2], second[:2]))
    xx, yy, xy = ((a + b) / 2 for a, b in zip(first[2:5], second[2:5]))
    spread = xx * yy - xy**2
    mahalanobis = (yy * dx**2 - 2 * xy * dx * dy + xx * dy**2) / spread
    bhattacharyya = np.sqrt(np.sqrt(first[5] * second[5]) / spread) * np.exp(-mahalanobis / 8)
    return np.asarray(1 - np.sqrt(np.maximum(1 - bhattacharyya, 0)))


def _gaussian(boxes: Array, angles: Array) -> tuple[Array, ...]:
    """Return the mean, the covariance (xx, yy, xy) and its determinant, of each box's area."""
    left, top, right, bottom = np.moveaxis(boxes.astype(float), -1, 0)
    along, across = (np.square(side) / 12 + 1e-4 for side in (right - left, bottom - top))
    cos, sin = np.cos(angles, dtype=float), np.sin(angles, dtype=float)
    xx, yy = along * cos**2 + across * sin**2, along * sin**2 + across * cos**2
    return (
        (left + right) / 2,
        (top + bottom) / 2,
        xx,
        yy,
        (along - across) * cos * sin,
        along * across,
    )


def _overlaps(
    boxes: Array, classes: Array, limit: float, beta: float | None
) -> tuple[Array, Array]:
    """Return the pairs that overlap too much, as the better and the worse box of each."""
    first, second = neighbours(boxes, classes, limit)
    columns = np.ascontiguousarray(boxes.T)
    a, b = columns.take(first, axis=1), columns.take(second, axis=1)
    sides = np.maximum(np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2]), 0)
    shared = sides[0] * sides[1]
    areas = (columns[2] - columns[0]) * (columns[3] - columns[1])
    union = areas[first] + areas[second] - shared
    close = np.flatnonzero(shared > limit * union)
    if beta is not None:
        a, b = a[:, close], b[:, close]
        distance = np.square(a[:2] + a[2:] - b[:2] - b[2:]).sum(axis=0) / 4
        diagonal = np.square(np.maximum(a[2:], b[2:]) - np.minimum(a[:2], b[:2])).sum(axis=0)
        close = close[shared[close] / union[close] - (distance / diagonal) ** beta > limit]
    first, second = first[close], second[close]
    return np.minimum(first, second), np.maximum(first, second)


def neighbours(boxes: Array, classes: Array, limit: float) -> tuple[Array, Array]:
    """Return the pairs of one class that a sweep from left to right cannot rule out.

    An IoU above `limit` needs more than that share of each box's width in common. So the later of
    two boxes must start before the earlier one's right edge, less that share of its width.
    """
    left, right = boxes[:, 0].astype(float), boxes[:, 2]
    lane = classes * (4 * _FAR)  # each class gets a stretch of the axis to itself
    starts, reaches = np.array([left, right - limit * (right - left)]).clip(-_FAR, _FAR) + lane
    order = starts.argsort()
    following = np.arange(1, len(order) + 1)
    counts = np.maximum(starts[order].searchsorted(reaches[order], "right") - following, 0)
    later = np.arange(counts.sum()) + (following - counts.cumsum() + counts).repeat(counts)
    return order.repeat(counts), order[later]


def _survivors(count: int, winners: Array, losers: Array) -> Array:
    """Iterate to the greedy answer: round n is right for all chains of up to n boxes."""
    alive = np.ones(count, bool)
    while True:
        after = np.ones(count, bool)
        after[losers[alive[winners]]] = False
        if (after == alive).all():
            return alive
        alive = after
