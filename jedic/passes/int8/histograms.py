"""Choose a tensor's range from a histogram of its magnitudes."""

from __future__ import annotations

import math
from typing import Callable

import numpy as np

from jedic.arrays import Array
from jedic.limits import INT8_LEVELS

BINS = 4096
_MOST_SAMPLES = 2**17  # of one tensor in one batch; its maximum is always exact


class Histogram:
    """Its span is a power of two, doubled by merging bins, so the order of frames cannot matter."""

    def __init__(self) -> None:
        self.counts = np.zeros(BINS, np.int64)
        self.largest = 0.0
        self._span = 0.0

    def add(self, values: Array) -> None:
        """Count finite values. Zeros are left out: every scale holds them exactly."""
        self.largest = max(
            self.largest, float(values.max(initial=0)), -float(values.min(initial=0))
        )
        if not self.largest:
            return
        span = 2.0 ** math.frexp(self.largest)[1]
        if self._span and span > self._span:
            merged = self.counts.reshape(-1, int(min(span / self._span, BINS))).sum(axis=1)
            self.counts = np.pad(merged, (0, BINS - len(merged)))
        self._span = span

        step = math.ceil(values.size / _MOST_SAMPLES)
        while math.gcd(step, values.size) != 1:  # or it would always meet the same columns
            step += 1
        magnitudes = np.abs(values.reshape(-1)[::step], dtype=np.float64)
        bins = (magnitudes[magnitudes > 0] * (BINS / span)).astype(np.intp)
        self.counts += np.bincount(bins, minlength=BINS)

    @property
    def width(self) -> float:
        return self._span / BINS

    def range(self, method: str) -> float:
        if not self.counts.any():
            return self.largest
        return min(METHODS[method](self), self.largest)


def _largest(histogram: Histogram) -> float:
    return histogram.largest


def _percentile(histogram: Histogram) -> float:
    """Clip the top hundredth of a percent."""
    below = np.cumsum(histogram.counts)
    return float(np.searchsorted(below, 0.9999 * below[-1]) + 1) * histogram.width


def _least_squared_error(histogram: Histogram) -> float:
    """Balance the error of clipping against that of rounding."""
    used = np.flatnonzero(histogram.counts)
    values, counts = (used + 0.5) * histogram.width, histogram.counts[used]
    ranges = histogram.largest * np.geomspace(1 / 32, 1, 96)[:, None]
    rounding = (ranges / INT8_LEVELS) ** 2 / 12
    errors = np.where(values > ranges, (values - ranges) ** 2, rounding) @ counts
    return float(ranges[errors.argmin(), 0])


def _least_divergence(histogram: Histogram) -> float:
    """Keep the distribution closest by Kullback-Leibler divergence, as TensorRT does."""
    counts = histogram.counts[: np.flatnonzero(histogram.counts)[-1] + 1].astype(np.float64)
    levels = INT8_LEVELS + 1
    ends = [*range(2 * levels, len(counts), 32), len(counts)]
    return min(ends, key=lambda end: _divergence(counts, end, levels)) * histogram.width


def _divergence(counts: Array, end: int, levels: int) -> float:
    kept, level = counts[:end], np.arange(end) * levels // end
    clipped = kept.copy()
    clipped[-1] += counts[end:].sum()
    used = clipped > 0
    mean = np.bincount(level, kept) / np.maximum(np.bincount(level, used), 1)
    p, q = clipped[used], np.maximum(mean[level][used], 1e-4)
    p, q = p / p.sum(), q / q.sum()
    return float(np.sum(p * np.log(p / q)))


# The default method is not among these: it looks beyond the tensor, in `equalization`.
METHODS: dict[str, Callable[[Histogram], float]] = {
    "max": _largest,
    "percentile": _percentile,
    "entropy": _least_divergence,
    "mse": _least_squared_error,
}
