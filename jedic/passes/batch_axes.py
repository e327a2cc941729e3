"""Find where each output holds a batch's frames, which need not be along its first axis."""

from __future__ import annotations

from contextlib import suppress
from itertools import chain
from typing import Iterator, NamedTuple, Sequence

import numpy as np
from msgspec.structs import replace

from jedic.arrays import Array, relative_error
from jedic.bundle.manifest import TensorSpec
from jedic.errors import JedicError
from jedic.ir import Graph
from jedic.ir.evaluate import open_session
from jedic.ir.nodes import is_op, layer_of
from jedic.ir.seeded_inputs import noise_for, sample_inputs
from jedic.models.input_shapes import BATCH_AXES

_ROUNDING, _SHARE_OF_CHANGE = 1e-6, 0.1
_SPREADS = (1, 1e3)  # of noise, for an output that plausible frames leave as it is


class _Shift(NamedTuple):
    """An output for a batch, and for the same frames moved on by one."""

    old: Array
    new: Array
    change: float


def with_batch_axes(
    graph: Graph, inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec], batch: int
) -> list[TensorSpec]:
    """Where the shapes leave doubt, move the frames on by one, and see what moves with them.

    Where that shows nothing, prefer the axis that the file names.
    """
    if batch == 1:
        return list(outputs)
    named = graph.metadata.get(BATCH_AXES, {})
    is_turned = any(is_op(x, "Transpose") and x.attrs.get("perm", [-1])[0] for x in graph.nodes)
    outputs = [  # a constant, such as anchors, is the whole batch's
        replace(t, batch_axis=None) if None in map(layer_of, graph.tensor(t.name).inputs) else t
        for t in outputs
    ]
    doubtful = [tensor.name for tensor in outputs if _is_doubtful(tensor, batch, is_turned)]
    shifts = _shifts(graph, inputs, doubtful, batch) if doubtful else {}
    return [
        _explaining(t, batch, named.get(t.name), shifts.get(t.name)) if t.name in doubtful else t
        for t in outputs
    ]


def _is_doubtful(tensor: TensorSpec, batch: int, is_turned: bool) -> bool:
    """`is_turned` says that the graph moves the first axis of some tensor."""
    if tensor.batch_axis is None or not (shape := tensor.static_shape):
        return False
    if shape[0] == batch:
        return batch in shape[1:] or (is_turned and any(size % batch == 0 for size in shape[1:]))
    return any(size % batch == 0 for size in shape)


def _shifts(
    graph: Graph, inputs: Sequence[TensorSpec], names: Sequence[str], batch: int
) -> dict[str, _Shift]:
    """Try ever wilder frames until each of those outputs has changed."""
    shifts, random = {}, np.random.RandomState(0)
    noises = ({t.name: noise_for(t, random, 0.5, x) for t in graph.inputs} for x in _SPREADS)
    with suppress(JedicError):  # it has a custom operator
        session = open_session(graph.nodes, graph.inputs, graph.outputs, graph.opsets)
        for frames in chain([sample_inputs(graph.inputs)], noises):
            old = session.run(frames)
            new = session.run({t.name: _moved(frames[t.name], t, batch) for t in inputs})
            for name in names:
                shifts[name] = _Shift(old[name], new[name], relative_error(old[name], new[name]))
            if not (names := [name for name in names if shifts[name].change <= _ROUNDING]):
                break
    return shifts


def _explaining(
    tensor: TensorSpec, batch: int, named: int | None, shift: _Shift | None
) -> TensorSpec:
    readings = sorted(_readings(tensor, batch), key=lambda x: x.batch_axis != named)
    if shift is None:
        return next((x for x in readings if x.batch_axis == named), tensor)
    allowed = _SHARE_OF_CHANGE * min(shift.change, 1) + _ROUNDING  # a NaN makes it infinite
    for reading in (x for x in readings if shift.change > _ROUNDING or x.merged == (1, 1)):
        if relative_error(_moved(shift.old, reading, batch), shift.new) <= allowed:
            return reading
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
