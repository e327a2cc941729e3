"""Spell out the pools whose size ONNX's shape inference and the runtimes disagree on."""

from __future__ import annotations

import math

import onnx_graphsurgeon as gs

from jedic.ir import Graph
from jedic.ir.nodes import attributes, is_op, is_static, writes
from jedic.ir.windows import cells_counted, window_of


def round_pools_down(graph: Graph) -> None:
    """Turn `ceil_mode` into padding, where rounding up would start a window in the padding.

    Runtimes drop that window, but ONNX counts it, and ONNX Runtime plans its memory by that count.
    """
    for pool in graph.find(where=_drops_a_window):
        window, attrs = window_of(pool), attributes(pool)
        attrs.pop("auto_pad", None)
        with graph.replace(pool) as new:
            mean = new.op(pool.op, pool.inputs[0], **{**attrs, "ceil_mode": 0, "pads": window.pads})
            if attrs.get("count_include_pad"):  # the padding that was added here must not count
                correction = math.prod(window.kernel) / cells_counted(pool)
                if (correction != 1).any():
                    new.op("Mul", mean, correction.astype(mean.dtype))


def _drops_a_window(node: gs.Node) -> bool:
    if not is_op(node, "AveragePool", "MaxPool") or not node.attrs.get("ceil_mode"):
        return False
    if len(writes(node)) > 1 or not all(map(is_static, (node.inputs[0], node.outputs[0]))):
        return False
    window = window_of(node)
    if any(pad >= kernel for pad, kernel in zip(window.after, window.kernel)):
        return False  # ONNX Runtime takes no such padding
    axes = zip(node.inputs[0].shape[2:], window.before, window.after, window.spans, window.strides)
    rounded_up = [math.ceil((n + a + b - span) / stride) + 1 for n, a, b, span, stride in axes]
    return rounded_up != list(node.outputs[0].shape[2:])
