"""Find where each output holds a batch's frames, which need not be along its first axis."""

from __future__ import annotations

from typing import Iterator, Mapping, Sequence

import numpy as np
from msgspec.structs import replace

from jedic.arrays import Array, relative_error
from jedic.bundle.manifest import TensorSpec
from jedic.errors import JedicError
from jedic.ir import Graph
from jedic.ir.evaluate import open_session
from jedic.ir.nodes import layer_of
from jedic.ir.samples import sample_inputs

_ROUNDING, _SHARE_OF_CHANGE = 1e-6, 0.1


def with_batch_axes(
    graph: Graph, inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec], batch: int
) -> list[TensorSpec]:
    """Where the shapes leave doubt, move the frames on by one, and see what moves with them."""
    made = (graph.tensor(tensor.name).inputs for tensor in outputs)
    outputs = [  # a constant, such as anchors, is the whole batch's
        replace(t, batch_axis=None) if batch > 1 and None in map(layer_of, nodes) else t
        for t, nodes in zip(outputs, made)
    ]
    doubtful = [tensor for tensor in outputs if batch > 1 and _is_doubtful(tensor, batch)]
    if not doubtful:
        return list(outputs)
    frames = sample_inputs(graph.inputs)
    try:
        session = open_session(graph.nodes, graph.inputs, graph.outputs, graph.opsets)
        before = session.run(frames)
        after = session.run({t.name: _moved(frames[t.name], t, batch) for t in inputs})
    except JedicError:  # it has a custom operator
        return list(outputs)
    return [_explaining(t, batch, before, after) if t in doubtful else t for t in outputs]


def _is_doubtful(tensor: TensorSpec, batch: int) -> bool:
    if tensor.batch_axis is None or not (shape := tensor.static_shape):
        return False
    return batch in shape[1:] if shape[0] == batch else any(size % batch == 0 for size in shape)


def _explaining(
    tensor: TensorSpec, batch: int, before: Mapping[str, Array], after: Mapping[str, Array]
) -> TensorSpec:
    old, new = before[tensor.name], after[tensor.name]
    change = relative_error(old, new)
    for reading in _readings(tensor, batch):
        if (
            relative_error(_moved(old, reading, batch), new)
            <= _SHARE_OF_CHANGE * change + _ROUNDING
        ):
            return reading if change or reading.merged == (1, 1) else tensor
    return tensor


def _readings(tensor: TensorSpec, batch: int) -> Iterator[TensorSpec]:
    """Yield the ways in which it could hold frames, the plainest first."""
    shares = [
        (n // batch, axis) for axis, n in enumerate(tensor.static_shape or ()) if n % batch == 0
    ]
    for share, axis in sorted(shares):
        for outer in (outer for outer in range(1, share + 1) if share % outer == 0):
            yield replace(tensor, batch_axis=axis, merged=(outer, share // outer))


def _moved(array: Array, tensor: TensorSpec, batch: int) -> Array:
    if (axis := tensor.axis_of(batch)) is None:
        return array
    apart = array.reshape(*array.shape[:axis], tensor.merged[0], batch, -1)
    return np.roll(apart, 1, axis + 1).reshape(array.shape)
