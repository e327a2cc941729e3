"""Make new nodes, with their shapes worked out as they are made."""

from __future__ import annotations

from typing import Any, Callable, Mapping, Sequence, Union

import numpy as np
import onnx_graphsurgeon as gs

from jedic.arrays import Array
from jedic.errors import wrong_kind
from jedic.ir.arguments import TensorLike
from jedic.ir.layers import Layer
from jedic.ir.names import Names
from jedic.ir.nodes import disconnect
from jedic.ir.shapes import ShapeInference
from jedic.ir.to_onnx import Opsets

Operand = Union[TensorLike, Array, float, Sequence[float], None]


class Builder:
    """Makes nodes for `Graph.append`, `Graph.replace` and `Graph.insert_after`."""

    def __init__(
        self,
        names: Names,
        opsets: Opsets,
        scope: str,
        tags: Mapping[str, Any],
        look_up: Callable[[TensorLike], gs.Tensor],
    ) -> None:
        self.nodes: list[gs.Node] = []
        self._results: list[gs.Tensor] | None = None
        self._fresh: Callable[[str], str] = names.fresh
        self.opsets = opsets
        self._shapes = ShapeInference(opsets)
        self._scope = scope
        self._tags = dict(tags)
        self._look_up = look_up

    def op(
        self,
        op: str,
        *inputs: Operand,
        name: str | None = None,
        domain: str | None = None,
        **attrs: Any,
    ) -> gs.Variable:
        """Add a node with one output, and return that. `name` names the output.

        Arrays become constants as they are. Python floats take the first input's type, and
        Python ints become int64. None leaves out an optional input.
        """
        (output,) = self.ops(op, 1, *inputs, name=name, domain=domain, **attrs)
        return output

    def ops(
        self,
        op: str,
        count: int,
        *inputs: Operand,
        name: str | None = None,
        domain: str | None = None,
        **attrs: Any,
    ) -> list[gs.Variable]:
        """Add a node with `count` outputs, and return them."""
        if not isinstance(op, str):
            raise wrong_kind(op, "an operator", 'Name it first, as in new.op("Relu", x).')
        inputs = tuple(self._look_up(x) if isinstance(x, (str, Layer)) else x for x in inputs)
        outputs = [gs.Variable(self._fresh(name or f"{self._scope}/{op}")) for _ in range(count)]
        floats = [x.dtype for x in inputs if isinstance(x, gs.Tensor) and x.dtype is not None]
        float_type = next((t for t in floats if np.dtype(t).kind == "f"), np.float32)
        tensors = [self._tensor(value, float_type, outputs[0].name) for value in inputs]
        node_name = self._fresh(f"{outputs[0].name}_node")
        node = gs.Node(op, node_name, {**attrs, **self._tags}, tensors, outputs, domain)
        self.nodes.append(node)
        self._shapes.visit(node)
        return outputs

    def result(self, *tensors: TensorLike) -> None:
        """Say what the new nodes produce, when that is not simply the last node's output."""
        self._results = [*map(self._look_up, tensors)]

    def discard(self) -> None:
        """Forget everything made so far."""
        for node in self.nodes:
            disconnect(node)
        self.nodes, self._results = [], None

    @property
    def results(self) -> list[gs.Tensor]:
        if self._results is not None:
            return self._results
        return list(self.nodes[-1].outputs) if self.nodes else []

    def _tensor(self, value: Operand, float_type: Any, owner: str) -> gs.Tensor:
        if value is None:
            return gs.Variable.empty()
        if isinstance(value, gs.Tensor):
            return value
        array = np.asarray(value)
        if not isinstance(value, (np.ndarray, np.generic)) and array.dtype.kind != "b":
            if array.dtype.kind not in "fiu":
                raise wrong_kind(value, "an operand", "Give a tensor, an array or numbers.")
            array = array.astype(float_type if array.dtype.kind == "f" else np.int64)
        return gs.Constant(self._fresh(f"{owner}/constant"), array)
