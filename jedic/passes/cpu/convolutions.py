"""The convolutions that these passes rewrite: 2-D, float32, of fixed sizes and weights."""

from __future__ import annotations

import numpy as np
import onnx_graphsurgeon as gs

from jedic.ir.nodes import is_op, is_static


def is_dense(node: gs.Node) -> bool:
    return _is_plain(node) and node.attrs.get("group", 1) == 1


def is_depthwise(node: gs.Node) -> bool:
    if not _is_plain(node):
        return False
    filters, channels = node.inputs[1].shape[:2]
    return bool(channels == 1 and 1 < filters == node.attrs.get("group"))


def _is_plain(node: gs.Node) -> bool:
    if not is_op(node, "Conv"):
        return False
    x, *weights = node.inputs
    return (
        isinstance(x, gs.Variable)
        and is_static(x)
        and is_static(node.outputs[0])
        and len(x.shape) == 4
        and x.dtype == np.float32
        and all(isinstance(tensor, gs.Constant) or not tensor.name for tensor in weights)
    )
