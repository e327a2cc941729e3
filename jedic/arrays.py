"""The array type, and the measures by which two results are compared."""

from __future__ import annotations

from typing import Any, Iterator

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

_GAP = 4  # between the ranges of two parts
_FEWEST = 4  # values in a part; a lone one may be small by chance
_ROUNDING = 2 * float(np.finfo(np.float32).eps)
_FLAT = 1e-3
_MOST_RANKED = 3840  # by TensorRT's TopK


def relative_error(found: Array, expected: Array) -> float:
    """Return the L2 norm of the difference over that of `expected`. Matching NaNs agree."""
    if found.shape != expected.shape:
        return float("inf")
    found, expected = found.astype(np.float64), expected.astype(np.float64)
    finite = np.isfinite(expected)
    if not np.array_equal(found[~finite], expected[~finite], equal_nan=True):
        return float("inf")
    difference = float(np.linalg.norm(found[finite] - expected[finite]))
    error = difference / (float(np.linalg.norm(expected[finite])) or 1.0)
    return error if np.isfinite(error) else float("inf")


def unordered_error(found: Array, expected: Array) -> float:
    """Return the relative error once each candidate, whole, is matched with its nearest.

    Candidates that nearly tie may come in either order. They lie along the longest axis.
    """
    error = relative_error(found, expected)
    if not 0 < error < np.inf or not 1 < max(expected.shape, default=0) <= _MOST_RANKED:
        return error
    axis = int(np.argmax(expected.shape))
    frames = (len(expected) if axis else 1), expected.shape[axis], -1
    a, b = (np.moveaxis(_finite(x), axis, min(axis, 1)).reshape(frames) for x in (found, expected))
    distances = (a * a).sum(2)[:, :, None] + (b * b).sum(2)[:, None] - 2 * a @ b.swapaxes(1, 2)
    each = np.arange(len(a))[:, None]
    both_ways = (a[each, distances.argmin(1)], b), (b[each, distances.argmin(2)], a)
    return max(relative_error(*pair) for pair in both_ways)


def selection_error(found: Array, expected: Array) -> float:
    """Return the error in what a TopK or ArgMax picks, where a near tie may fall either way.

    A class number that flips may change by any amount, so those count by their share.
    """
    error = unordered_error(found, expected)
    is_whole = expected.dtype.kind != "f" and 0 < error < np.inf
    return min(error, float(np.mean(found != expected))) if is_whole else error


def partwise_error(found: Array, expected: Array, noise: float = 0.0) -> float:
    """Return the worst relative error of the whole and of its parts, such as boxes and scores.

    In a part, a difference does not count up to `noise`, nor up to float32's rounding of the whole.
    """
    worst = relative_error(found, expected)
    if not 0 < worst < np.inf:
        return worst
    found, expected = _finite(found), _finite(expected)
    noise = max(noise, _ROUNDING * max(np.abs(expected).max(), 1))
    for part in _parts(expected):
        difference = (np.abs(found[part] - expected[part]) - noise).clip(min=0)
        if np.count_nonzero(np.logical_or(found[part], expected[part])) >= _FEWEST:
            size = np.linalg.norm(expected[part]) or np.linalg.norm(found[part])
            worst = max(worst, float(np.linalg.norm(difference) / size))
    return worst


def is_uniform(array: Array) -> bool:
    """Tell whether an array is empty, or repeats one value."""
    return array.size != 1 and not (array.size and np.ptp(_finite(array)))


def is_blank(array: Array) -> bool:
    """Tell whether an array, or a part of it, is too nearly constant for a fault to show in it."""
    if not array.size:
        return True
    array = _finite(array)
    parts = (array, *(array[part] for part in _parts(array)))
    return any(np.ptp(part) <= _FLAT * max(np.abs(part).max(), 1) for part in parts)


def _parts(array: Array) -> Iterator[tuple[Any, ...]]:
    """Yield, along each axis, the groups of slices whose ranges lie far from the others'."""
    magnitudes = np.abs(array)
    for axis in range(array.ndim):
        peaks = magnitudes.max(axis=tuple(set(range(array.ndim)) - {axis}))
        order = np.argsort(peaks)
        gaps = np.flatnonzero(peaks[order[1:]] > _GAP * peaks[order[:-1]]) + 1
        for group in np.split(order, gaps) if len(gaps) else ():
            yield (*[slice(None)] * axis, group)


def _finite(array: Array) -> Array:
    return np.where(np.isfinite(array), array, 0).astype(np.float64)
