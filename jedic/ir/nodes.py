"""Questions about one node or tensor.

GraphSurgeon's nodes compare by value and cannot be hashed, so sets and dicts of them are keyed
by name. `Graph.check` holds names unique.
"""

from __future__ import annotations

import math
from typing import Any, Iterable, Iterator

import numpy as np
import onnx_graphsurgeon as gs

from jedic.arrays import Array

# Tags are attributes so that they survive GraphSurgeon's own copy and export.
TAG_PREFIX = "__jedic_"
LAYER = TAG_PREFIX + "layer"  # the number given at import; constant-only nodes have none
STAGE = TAG_PREFIX + "stage"  # index of the stage that placement chose
DEVICE = TAG_PREFIX + "device"  # the user's pin: "gpu", "dla" or "cpu"
PRECISION = TAG_PREFIX + "precision"  # where it differs from the stage's
OWN_OPSET = TAG_PREFIX + "opset"  # that it needs, if it has no form in its graph's

_CONTROL_FLOW = frozenset({"If", "Loop", "Scan", "SequenceMap"})


def tags(node: gs.Node) -> dict[str, Any]:
    return {key: value for key, value in node.attrs.items() if key.startswith(TAG_PREFIX)}


def same_tags(first: gs.Node, second: gs.Node, *keys: str) -> bool:
    return all(first.attrs.get(key) == second.attrs.get(key) for key in keys)


def attributes(node: gs.Node) -> dict[str, Any]:
    """Return the operator's own attributes, without tags."""
    return {key: value for key, value in node.attrs.items() if not key.startswith(TAG_PREFIX)}


def layer_of(node: gs.Node) -> int | None:
    layer: int | None = node.attrs.get(LAYER)
    return layer


def is_standard(node: gs.Node) -> bool:
    return not node.domain or node.domain == "ai.onnx"


def is_op(node: gs.Node | None, *ops: str) -> bool:
    """Tell whether a node is one of these standard operators, and not a custom namesake."""
    return node is not None and node.op in ops and is_standard(node)


def describe(node: gs.Node) -> str:
    layer = layer_of(node)
    return f"{node.op} node {node.name!r}" + ("" if layer is None else f" (layer {layer})")


def bodies(node: gs.Node) -> list[gs.Graph]:
    """Return the subgraphs of an If, Loop or Scan."""
    if node.op not in _CONTROL_FLOW and not node.domain:  # this is asked of every node, often
        return []
    return [value for value in node.attrs.values() if isinstance(value, gs.Graph)]


def walk(nodes: Iterable[gs.Node]) -> Iterator[gs.Node]:
    """Yield these nodes and all nodes in their bodies."""
    for node in nodes:
        yield node
        for body in bodies(node):
            yield from walk(body.nodes)


def reads(node: gs.Node) -> list[gs.Variable]:
    """Return each variable that a node reads, those that its bodies capture included."""
    found = {t.name: t for t in node.inputs if t.name and isinstance(t, gs.Variable)}
    for body in bodies(node):
        local = {t.name for t in body.inputs} | {t.name for n in body.nodes for t in n.outputs}
        found.update({t.name: t for n in body.nodes for t in reads(n) if t.name not in local})
    return list(found.values())


def writes(node: gs.Node) -> list[gs.Variable]:
    """Return a node's outputs, without the optional ones that it leaves out."""
    return [tensor for tensor in node.outputs if tensor.name]


def disconnect(node: gs.Node) -> None:
    """Take a node, and those in its bodies, off every tensor's list of readers and writers."""
    for inner in list(walk([node])):
        inner.inputs.clear()
        inner.outputs.clear()


def producer(tensor: gs.Tensor) -> gs.Node | None:
    return tensor.inputs[0] if tensor.inputs else None


def operand(node: gs.Node, index: int) -> gs.Tensor | None:
    """Return an optional input, or None where it is left out."""
    return node.inputs[index] if index < len(node.inputs) and node.inputs[index].name else None


def constant(node: gs.Node, index: int) -> Array | None:
    """Return the value of an input, or None if it is absent or computed at run time."""
    tensor = operand(node, index)
    return tensor.values if isinstance(tensor, gs.Constant) else None


def is_static(tensor: gs.Tensor) -> bool:
    """Tell whether a tensor's type and every dimension are known."""
    return (
        tensor.dtype is not None
        and tensor.shape is not None
        and _is_tensor(tensor)
        and all(isinstance(size, int) and size >= 0 for size in tensor.shape)
    )


def is_float(tensor: gs.Tensor) -> bool:
    has_type = _is_tensor(tensor) and tensor.dtype is not None
    return has_type and tensor.dtype in (np.float32, np.float16)


def _is_tensor(tensor: gs.Tensor) -> bool:
    """GraphSurgeon gives a sequence the type of its elements."""
    return getattr(tensor, "type", "tensor_type") == "tensor_type"


def elements(tensor: gs.Tensor) -> int:
    """Return a tensor's element count, or 0 when its size depends on the data."""
    return math.prod(tensor.shape) if is_static(tensor) else 0


def shape_text(shape: Iterable[object] | None) -> str:
    if shape is None:
        return "unknown"
    return "x".join("?" if size is None else str(size) for size in shape) or "scalar"
