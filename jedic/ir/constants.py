"""Find and compute the values that do not depend on what the model is given."""

from __future__ import annotations

from typing import Container, Iterable, Mapping

import numpy as np
import onnx_graphsurgeon as gs

from jedic.arrays import Array
from jedic.errors import JedicError
from jedic.ir.evaluate import evaluate_node
from jedic.ir.nodes import elements, is_op, is_static, reads, walk, writes
from jedic.ir.to_onnx import Opsets

_RANDOM = (
    "Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform",
    "RandomUniformLike",
)  # fmt: skip


def is_constant(node: gs.Node, constants: Container[str]) -> bool:
    """Tell whether a node's results are fixed, given the names of the variables that are."""
    if is_op(node, "Shape", "Size") and is_static(node.inputs[0]):
        return True
    if any(tensor.name not in constants for tensor in reads(node)):
        return False
    return not any(is_op(inner, *_RANDOM) for inner in walk([node]))


def constant_nodes(nodes: Iterable[gs.Node]) -> list[gs.Node]:
    """Return, of nodes in order, those whose results are fixed."""
    found = []
    names: set[str] = set()
    for node in nodes:
        if is_constant(node, names):
            found.append(node)
            names.update(tensor.name for tensor in writes(node))
    return found


def compute(node: gs.Node, opsets: Opsets, values: Mapping[str, Array]) -> list[Array] | None:
    """Return a constant node's results, or None when they cannot be had as arrays."""
    if is_op(node, "Shape") and is_static(node.inputs[0]):
        shape = list(node.inputs[0].shape)[node.attrs.get("start") : node.attrs.get("end")]
        return [np.array(shape, np.int64)]
    if is_op(node, "Size") and is_static(node.inputs[0]):
        return [np.array(elements(node.inputs[0]), np.int64)]
    if is_op(node, "Identity") and isinstance(node.inputs[0], gs.Constant):
        return [node.inputs[0].values]
    if any(tensor.name not in values for tensor in reads(node)):
        return None
    try:
        results = evaluate_node(node, opsets, values)
    except JedicError:
        return None  # an operator that ONNX Runtime lacks stays in the graph
    return results if all(isinstance(result, np.ndarray) for result in results) else None
