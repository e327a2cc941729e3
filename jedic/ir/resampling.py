"""Resize in operators that every TensorRT has: by repeating cells, or with any linear filter."""

from __future__ import annotations

import numpy as np
import onnx_graphsurgeon as gs

from jedic.arrays import Array
from jedic.ir import Builder


def resample_axis(new: Builder, x: gs.Tensor, axis: int, weights: Array) -> gs.Variable:
    """Apply a matrix of results x sources along one axis. Only its band of taps is read."""
    is_used, last = weights != 0, weights.shape[1] - 1
    firsts = is_used.argmax(axis=1)
    taps = int((last - is_used[:, ::-1].argmax(axis=1) - firsts).max()) + 1
    places = np.minimum(firsts, last + 1 - taps)[:, None] + np.arange(taps)
    band = np.take_along_axis(weights, places, axis=1).astype(x.dtype)
    band = band.reshape(*[1] * axis, *band.shape, *[1] * (len(x.shape) - axis - 1))
    weighted = new.op("Mul", new.op("Gather", x, places, axis=axis), band)
    return new.op("ReduceSum", weighted, [axis + 1], keepdims=0)


def repeat_cells(new: Builder, x: gs.Tensor, rows: int, columns: int) -> gs.Variable:
    return new.op(
        "Resize", x, None, np.array([1, 1, rows, columns], np.float32),
        mode="nearest", coordinate_transformation_mode="asymmetric", nearest_mode="floor",
    )  # fmt: skip
