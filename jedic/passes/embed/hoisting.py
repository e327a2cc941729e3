"""Choose rows before they are worked out, by moving a gather up through the graph.

Before:  x -> Softmax -> Conv -> Add(anchors) -> Gather(rows)
After:   x -> Gather(rows) -> Softmax -> Conv -> Add(Gather(anchors, rows))

Exact, as it only passes nodes that treat each row of each image by itself.
"""

from __future__ import annotations

import math
from typing import Any, Callable, Optional

import numpy as np
import onnx_graphsurgeon as gs

from jedic.ir import Builder
from jedic.ir.layers import ELEMENTWISE
from jedic.ir.nodes import attributes, constant, is_standard, is_static, producer, reads, writes
from jedic.passes.int8.scheme import is_learned

# For a node, and the axis of its outputs that holds the rows: that of its first input, or None.
_Rule = Callable[[gs.Node, int], Optional[int]]

_BROADCASTING = ELEMENTWISE - {"BatchNormalization", "DequantizeLinear", "QuantizeLinear"}


class Rows:
    """Gives tensors at the rows that `index`, batch x K, names. It passes nodes that `may_move`."""

    def __init__(
        self, new: Builder, index: gs.Variable, may_move: Callable[[gs.Node], bool]
    ) -> None:
        self._new, self._index, self._may_move = new, index, may_move
        self._batch, self._count = index.shape
        self._done: dict[tuple[str, int], gs.Tensor] = {}

    def of(self, tensor: gs.Tensor, axis: int) -> gs.Tensor:
        if (tensor.name, axis) not in self._done:
            node = producer(tensor)
            before = None if node is None else self._axis_before(node, axis)
            if node is None or before is None:
                self._done[tensor.name, axis] = self.gather(tensor, axis)
            else:
                results = self._repeat(node, axis, before)
                self._done.update({(t.name, axis): r for t, r in zip(node.outputs, results)})
        return self._done[tensor.name, axis]

    def gather(self, source: Any, axis: int) -> gs.Variable:
        """Take the rows from a tensor or an array as it is."""
        new, shape = self._new, list(source.shape)
        rows, shape[axis] = shape[axis], self._count
        # A Gather moves whole rows, where GatherElements reads an index for each value.
        if self._batch == 1:
            return new.op("Gather", source, new.op("Reshape", self._index, [-1]), axis=axis)
        if axis == 1:
            starts = rows * np.arange(self._batch, dtype=np.int64)[:, None]
            joined = new.op("Reshape", source, [-1, *shape[2:]])
            return new.op("Gather", joined, new.op("Add", self._index, starts), axis=0)
        narrow = [size if each in (0, axis) else 1 for each, size in enumerate(shape)]
        index = new.op("Reshape", self._index, narrow)
        index = index if narrow == shape else new.op("Expand", index, shape)
        return new.op("GatherElements", source, index, axis=axis)

    def _axis_before(self, node: gs.Node, axis: int) -> int | None:
        rule = _same_axis if node.op in _BROADCASTING else _RULES.get(node.op)
        tensors = [*reads(node), *writes(node)]
        if rule is None or not is_standard(node) or not self._may_move(node):
            return None
        if not all(is_static(t) and list(t.shape[:1]) == [self._batch] for t in tensors):
            return None
        if node.op in _BROADCASTING and len({len(t.shape) for t in tensors}) > 1:
            return None
        return rule(node, axis)

    def _repeat(self, node: gs.Node, axis: int, before: int) -> list[gs.Variable]:
        shape = list(node.outputs[0].shape)
        if node.op in (*_BROADCASTING, "Concat"):
            inputs = [self._operand(tensor, axis, shape) for tensor in node.inputs]
        else:
            inputs = [self.of(node.inputs[0], before), *node.inputs[1:]]
        if node.op in ("Reshape", "Squeeze", "Unsqueeze"):
            shape[axis] = self._count
            return [self._new.op("Reshape", inputs[0], shape)]
        return self._new.ops(node.op, len(node.outputs), *inputs, **attributes(node))

    def _operand(self, tensor: gs.Tensor, axis: int, result: list[int]) -> gs.Tensor:
        shape = [1] * (len(result) - len(tensor.shape or ())) + list(tensor.shape or ())
        if shape[axis] == 1:  # the same for all rows
            return tensor
        if isinstance(tensor, gs.Constant):
            values = np.broadcast_to(tensor.values.reshape(shape), [self._batch, *shape[1:]])
            return self.gather(values.copy(), axis)
        return self.of(tensor, axis)


def _same_axis(node: gs.Node, axis: int) -> int:
    return axis


def _along_another(node: gs.Node, axis: int) -> int | None:
    own = node.attrs.get("axis", 0 if node.op == "Split" else -1) % len(node.outputs[0].shape)
    return None if own in (0, axis) else axis


def _slice(node: gs.Node, axis: int) -> int | None:
    if (axes := constant(node, 3)) is None or len(reads(node)) > 1:
        return None
    return None if {0, axis} & {*(axes % len(node.inputs[0].shape))} else axis


def _transpose(node: gs.Node, axis: int) -> int | None:
    order = node.attrs.get("perm", [None])
    return int(order[axis]) if order[0] == 0 else None


def _reshape(node: gs.Node, axis: int) -> int | None:
    """An axis survives if it has the same size, and as many elements before it."""
    old, new = node.inputs[0].shape, node.outputs[0].shape
    same = (a for a in range(1, len(old)) if math.prod(old[:a]) == math.prod(new[:axis]))
    return next((each for each in same if old[each] == new[axis]), None)


def _expected_value(node: gs.Node, axis: int) -> int | None:
    """The fixed weights after a Softmax, with which YOLOv8 turns distributions into distances."""
    if (weights := constant(node, 1)) is None or is_learned(node):
        return None
    old, new = node.inputs[0].shape, node.outputs[0].shape
    if node.op == "MatMul":
        return axis if weights.ndim <= 2 and axis < len(old) - 1 else None
    is_pointwise = math.prod(weights.shape[2:]) == 1 and not any(node.attrs.get("pads", ()))
    return axis if axis > 1 and is_pointwise and old[2:] == new[2:] else None


_RULES: dict[str, _Rule] = {
    "Concat": _along_another,
    "Conv": _expected_value,
    "MatMul": _expected_value,
    "Reshape": _reshape,
    "Slice": _slice,
    "Softmax": _along_another,
    "Split": _along_another,
    "Squeeze": _reshape,
    "Transpose": _transpose,
    "Unsqueeze": _reshape,
}
