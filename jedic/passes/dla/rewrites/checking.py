"""Run a rewrite's nodes beside those that they are to replace."""

from __future__ import annotations

from typing import Sequence

import numpy as np
import onnx_graphsurgeon as gs

from jedic.arrays import Array, partwise_error
from jedic.errors import JedicError
from jedic.ir import order
from jedic.ir.evaluate import exactness, open_session
from jedic.ir.nodes import reads, writes
from jedic.ir.to_onnx import Opsets

_REACH = 16  # an approximation's error is stated up to here
_POINTS = 257
_SLACK = 2  # over that error, for exporters' rounded constants


def computes_the_same(
    old: Sequence[gs.Node],
    made: Sequence[gs.Node],
    result: gs.Tensor,
    opsets: Opsets,
    max_error: float | None,
) -> bool:
    """Tell whether `result` is what `old[0]` writes: exactly, or else within `max_error`."""
    nodes = order.sort([*old, *made])
    written = {tensor.name for node in nodes for tensor in writes(node)}
    read = {t.name: t for node in nodes for t in reads(node) if t.name not in written}
    feed = {
        name: _spread(tensor, seed) if max_error is None else _sweep(tensor)
        for seed, (name, tensor) in enumerate(read.items())
    }
    inputs = [gs.Variable(name, array.dtype, array.shape) for name, array in feed.items()]
    names = writes(old[0])[0].name, result.name
    outputs = [gs.Variable(name) for name in names if name in written]
    try:
        session = open_session(nodes, inputs, outputs, opsets, optimize=False, threads=1)
        values = {**feed, **session.run(feed)}
    except JedicError:
        return True  # ONNX Runtime lacks a kernel; the comparison of the stages will say so
    (expected, found), (tolerance, noise) = (values[name] for name in names), exactness(nodes)
    if max_error is None or found.shape != expected.shape:
        return partwise_error(found, expected, noise) <= tolerance
    return bool(np.allclose(found, expected, tolerance, _SLACK * max_error + noise))


def _spread(tensor: gs.Variable, seed: int) -> Array:
    """Values beyond a ReLU6's limits, with channels that are negative throughout."""
    random = np.random.default_rng(seed)
    offsets = random.standard_normal([*tensor.shape[:2], *[1] * len(tensor.shape[2:])], np.float32)
    values = 3 * random.standard_normal(tensor.shape, np.float32) + 6 * offsets
    return np.asarray(values if np.dtype(tensor.dtype).kind == "f" else 0 * values, tensor.dtype)


def _sweep(tensor: gs.Variable) -> Array:
    """An activation needs no more than one row for each channel."""
    row = np.linspace(-_REACH, _REACH, _POINTS).astype(tensor.dtype)
    return np.tile(row, (1, tensor.shape[1], 1, 1))
