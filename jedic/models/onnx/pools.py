"""Spell out the pools on which releases of ONNX and ONNX Runtime disagree."""

from __future__ import annotations

import math

import onnx_graphsurgeon as gs

from jedic.ir import Graph
from jedic.ir.nodes import attributes, is_op, is_static, writes
from jedic.ir.windows import cells_counted, window_of


def round_pools_down(graph: Graph) -> None:
    """Turn `ceil_mode` into padding, so that a pool means what it does in PyTorch and opset 22.

    There, a window that starts in the padding is dropped, and a mean never counts cells beyond it.
    """
    for pool in graph.find(where=_is_disputed):
        window, attrs = window_of(pool), attributes(pool)
        attrs.pop("auto_pad", None)
        with graph.replace(pool) as new:
            mean = new.op(pool.op, pool.inputs[0], **{**attrs, "ceil_mode": 0, "pads": window.pads})
            if attrs.get("count_include_pad"):  # the padding that was added here must not count
                correction = math.prod(window.kernel) / cells_counted(pool)
                if (correction != 1).any():
                    new.op("Mul", mean, correction.astype(mean.dtype))


def _is_disputed(node: gs.Node) -> bool:
    if not is_op(node, "AveragePool", "MaxPool") or not node.attrs.get("ceil_mode"):
        return False
    if len(writes(node)) > 1 or not all(map(is_static, (node.inputs[0], node.outputs[0]))):
        return False
    window = window_of(node)
    if any(pad >= kernel for pad, kernel in zip(window.after, window.kernel)):
        return False  # ONNX Runtime takes no such padding
    axes = zip(node.inputs[0].shape[2:], window.before, window.after, window.spans, window.strides)
    rounded_up = [math.ceil((n + a + b - span) / stride) + 1 for n, a, b, span, stride in axes]
    overhangs = window.pads != list(node.attrs.get("pads", [0] * len(window.pads)))
    counts_overhang = overhangs and bool(node.attrs.get("count_include_pad"))
    return counts_overhang or rounded_up != list(node.outputs[0].shape[2:])
