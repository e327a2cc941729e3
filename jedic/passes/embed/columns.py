"""Arithmetic on tables of batch x columns x rows, the form in which a tail holds all boxes."""

from __future__ import annotations

from typing import Any, Callable, Sequence

import numpy as np
import onnx_graphsurgeon as gs

from jedic.arrays import Array
from jedic.ir import Builder
from jedic.ir.nodes import attributes, is_float, is_op, is_static, producer


class Columns:
    """It looks through those of the model's own last nodes that `may_move`, so that they can go."""

    def __init__(self, new: Builder, may_move: Callable[[gs.Node], bool]) -> None:
        self.new, self.may_move = new, may_move
        self.op: Callable[..., gs.Tensor] = new.op
        self.ops: Callable[..., Sequence[gs.Tensor]] = new.ops

    @staticmethod
    def table(rows: Array) -> Array:
        """Return a constant table of values that NumPy holds as rows x columns, or as one row."""
        return np.ascontiguousarray(np.atleast_2d(rows).T[None], np.float32)

    def is_new(self, node: gs.Node) -> bool:
        return any(node is own for own in self.new.nodes)

    def floats(self, tensor: gs.Tensor) -> gs.Tensor:
        return tensor if tensor.dtype == np.float32 else self.op("Cast", tensor, to=np.float32)

    def reshaped(self, tensor: gs.Tensor, *sizes: int) -> gs.Tensor:
        """Keep the batch, and give the rest these sizes."""
        shape = np.broadcast_to(0, tensor.shape).reshape(tensor.shape[0], *sizes).shape
        return tensor if shape == tuple(tensor.shape) else self.op("Reshape", tensor, list(shape))

    def transposed(self, tensor: gs.Tensor) -> gs.Tensor:
        source = self._before_transposing(tensor)
        return self.op("Transpose", tensor, perm=[0, 2, 1]) if source is None else source

    def largest(self, scores: gs.Tensor) -> gs.Tensor:
        """Return each row's best score. What keeps their order is then done to one column only."""
        node = producer(scores)
        if scores.shape[1] == 1:
            return scores
        if node is not None and self.is_new(node):
            if is_op(node, "Sigmoid") or (is_op(node, "Cast") and is_float(node.inputs[0])):
                return self.op(node.op, self.largest(node.inputs[0]), **attributes(node))
            if is_op(node, "Mul") and node.inputs[1].shape[1] == 1:  # objectness is not negative
                return self.op("Mul", self.largest(node.inputs[0]), node.inputs[1])
            if (rows := self._before_transposing(scores)) is not None:
                return self.reshaped(self.op("ReduceMax", rows, axes=[2]), 1, -1)
        return self.op("ReduceMax", scores, axes=[1])

    def take(self, table: gs.Tensor, start: int, stop: int, axis: int = 1) -> gs.Tensor:
        if (start, stop) == (0, table.shape[axis]):
            return table
        if axis == 1 and (rows := self._before_transposing(table, only_new=True)) is not None:
            return self.transposed(self.take(rows, start, stop, 2))
        node, first = self._maker(table, "Concat"), 0
        if node is not None and node.attrs["axis"] % len(table.shape) == axis:
            for part in node.inputs:
                if first <= start and stop <= first + part.shape[axis] and producer(part):
                    return self.take(part, start - first, stop - first, axis)
                first += part.shape[axis]
        return self.op("Slice", table, [start], [stop], [axis])

    def pick(self, table: gs.Tensor, *places: int) -> gs.Tensor:
        if places == tuple(range(places[0], places[-1] + 1)):
            return self.take(table, places[0], places[-1] + 1)
        return self.join(*(self.take(table, place, place + 1) for place in places))

    def join(self, *tables: Any, axis: int = 1) -> gs.Tensor:
        if len(tables) == 1:
            return tables[0]
        sources = (
            [self._before_transposing(x, only_new=True) for x in tables] if axis == 2 else [None]
        )
        if all(source is not None for source in sources):
            return self.transposed(self.op("Concat", *sources, axis=1))
        return self.op("Concat", *tables, axis=axis)

    def corners(self, centres: gs.Tensor, sizes: gs.Tensor) -> gs.Tensor:
        half = self.op("Mul", sizes, 0.5)
        return self.join(self.op("Sub", centres, half), self.op("Add", centres, half))

    def _before_transposing(self, table: Any, *, only_new: bool = False) -> gs.Tensor | None:
        """Work is done on rows as the model lays them out, so that only its result is turned."""
        node = self._maker(table, "Transpose") if isinstance(table, gs.Tensor) else None
        is_turn = node is not None and list(node.attrs.get("perm", ())) == [0, 2, 1]
        return node.inputs[0] if node and is_turn and (self.is_new(node) or not only_new) else None

    def _maker(self, tensor: gs.Tensor, op: str) -> gs.Node | None:
        node = producer(tensor)
        if node is None or not is_op(node, op) or not self.may_move(node):
            return None
        return node if all(map(is_static, node.inputs)) else None
