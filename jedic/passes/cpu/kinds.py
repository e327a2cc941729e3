"""The nodes that these passes rewrite: float32 images of fixed sizes, and constant weights."""

from __future__ import annotations

import numpy as np
import onnx_graphsurgeon as gs

from jedic.ir.nodes import is_op, is_static

POOLS = ("AveragePool", "MaxPool")
# Each gives a finite value for finite ones.
_ELEMENTWISE = (
    "Add", "Clip", "HardSigmoid", "HardSwish", "LeakyRelu", "Mul", "Relu", "Sigmoid", "Tanh",
)  # fmt: skip


def is_dense(node: gs.Node) -> bool:
    """Tell whether a node is a convolution in which every filter reads every channel."""
    return _is_convolution(node) and node.attrs.get("group", 1) == 1


def is_channelwise(node: gs.Node) -> bool:
    """Tell whether each channel of a node's result depends only on that channel of its inputs."""
    if _is_convolution(node):
        filters, channels = node.inputs[1].shape[:2]
        return bool(channels == 1 and 1 < filters == node.attrs.get("group"))
    if not is_op(node, *_ELEMENTWISE, *POOLS) or len(node.outputs) > 1:
        return False
    images = [t for t in node.inputs if isinstance(t, gs.Variable) and t.name]
    return (
        all(map(_is_image, [*images, *node.outputs]))
        and len({tuple(image.shape) for image in images}) == 1
        and all(t.values.size == 1 for t in node.inputs if isinstance(t, gs.Constant))
    )


def _is_convolution(node: gs.Node) -> bool:
    return (
        is_op(node, "Conv")
        and _is_image(node.inputs[0])
        and _is_image(node.outputs[0])
        and all(isinstance(tensor, gs.Constant) or not tensor.name for tensor in node.inputs[1:])
    )


def _is_image(tensor: gs.Tensor) -> bool:
    if not isinstance(tensor, gs.Variable) or not is_static(tensor):
        return False
    return len(tensor.shape) == 4 and tensor.dtype == np.float32
