"""The weights of convolutions and matrix products, in one form whatever the operator."""

from __future__ import annotations

from typing import NamedTuple, Optional

import numpy as np
import onnx_graphsurgeon as gs

from jedic.arrays import Array
from jedic.ir import Graph
from jedic.ir.nodes import constant, is_static, operand
from jedic.passes.int8.scheme import is_weighted


class LayerWeights(NamedTuple):
    weights: Array  # groups x outputs of a group x inputs of a group x taps
    bias: Optional[Array]  # for each output; None if the node can have none
    data_axis: int  # of the channels, in the node's input and output

    def rescaled(self, inputs: Array, outputs: Array) -> LayerWeights:
        """Multiply the weights from each input, and those to each output, by a factor."""
        groups = len(self.weights)
        weights = self.weights * inputs.reshape(groups, 1, -1, 1).astype(np.float32)
        weights *= outputs.reshape(groups, -1, 1, 1)
        return LayerWeights(
            weights, None if self.bias is None else self.bias * outputs, self.data_axis
        )

    def store(self, graph: Graph, node: gs.Node) -> None:
        """Make these the weights of the node that they came from, or of its copy."""
        old = node.inputs[1].values
        weights = self.weights.swapaxes(1, 2) if _has_inputs_first(node) else self.weights
        graph.set_input(node, 1, np.ascontiguousarray(weights.reshape(old.shape), old.dtype))
        if self.bias is not None and (self.bias.any() or operand(node, 2) is not None):
            graph.set_input(node, 2, self.bias.astype(old.dtype))


def kernel_of(node: gs.Node) -> LayerWeights | None:
    """Return None for a node without constant weights, or with a rare way of applying them."""
    if not is_weighted(node) or not is_static(node.inputs[0]):
        return None
    values, bias, attrs = node.inputs[1].values, constant(node, 2), node.attrs
    is_matrix = node.op in ("Gemm", "MatMul")
    if (is_matrix and values.ndim != 2) or (bias is None and operand(node, 2) is not None):
        return None
    if attrs.get("transA") or attrs.get("alpha", 1) != 1 or attrs.get("beta", 1) != 1:
        return None
    groups = attrs.get("group", 1)
    weights = values.reshape(groups, len(values) // groups, values.shape[1], -1)
    weights = weights.swapaxes(1, 2) if _has_inputs_first(node) else weights
    if node.op == "MatMul":
        return LayerWeights(weights, None, len(node.inputs[0].shape) - 1)
    outputs = groups * weights.shape[1]
    if bias is not None and bias.shape not in ((outputs,), (1, outputs)):
        return None
    return LayerWeights(
        weights, np.zeros(outputs, values.dtype) if bias is None else bias.ravel(), 1
    )


def _has_inputs_first(node: gs.Node) -> bool:
    return node.op != "Conv" and not node.attrs.get("transB")


def along(values: Array, axis: int, rank: int) -> Array:
    """Shape a vector to broadcast along one axis."""
    return values.reshape([-1 if each == axis else 1 for each in range(rank)])
