"""Seeded inputs for checks."""

from __future__ import annotations

from typing import Sequence

import numpy as np
import onnx_graphsurgeon as gs

from jedic.arrays import Array


def sample_inputs(inputs: Sequence[gs.Variable], seed: int = 0) -> dict[str, Array]:
    """Return plausible values: image-like floats in [0, 1], and integers that are safe indices."""
    random = np.random.RandomState(seed)
    samples = {}
    for tensor in inputs:
        dtype, shape = np.dtype(tensor.dtype), tuple(tensor.shape)
        if dtype.kind == "f":
            values = _blocks(random, shape)
        elif dtype == np.uint8:
            values = _blocks(random, shape) * 255
        else:
            values = np.ones(shape)
        samples[tensor.name] = np.asarray(values, dtype)
    return samples


def _blocks(random: np.random.RandomState, shape: tuple[int, ...]) -> Array:
    """Add up noise of several grain sizes: plain noise would leave deep layers nearly constant."""
    total = np.zeros(shape, np.float32)
    grains = (1, 5, 23) if len(shape) >= 4 else (1,)
    for grain in grains:
        cells = [np.arange(size) // (grain if size > 16 else 1) for size in shape]
        coarse = random.random_sample([int(axis.max(initial=0)) + 1 for axis in cells])
        total += np.asarray(coarse)[np.ix_(*cells)]
    return total / len(grains)


def noise_for(
    tensor: gs.Variable, random: np.random.RandomState, mean: float, spread: float
) -> Array:
    """Return normal noise. Whole numbers are 0 or 1, which are safe as indices."""
    values = random.normal(mean, spread, tensor.shape)
    return np.asarray(values if np.dtype(tensor.dtype).kind == "f" else values > 0.5, tensor.dtype)
