"""Spell out the windows on which releases of ONNX and ONNX Runtime disagree."""

from __future__ import annotations

import math

import onnx_graphsurgeon as gs

from jedic.ir import Graph
from jedic.ir.nodes import attributes, is_op, is_static, writes
from jedic.ir.windows import cells_counted, window_of


def settle_windows(graph: Graph, opset: int) -> bool:
    """Return whether ONNX Runtime may read any window of the file, of this opset, otherwise."""
    return any([_state_padding(graph), _trim_wide_pools(graph, opset), _round_pools_down(graph)])


def _state_padding(graph: Graph) -> bool:
    """Write out `auto_pad` where a stride skips the last cells, or there is output padding."""
    disputed = False
    for node in graph.find("AveragePool", "Conv", "ConvTranspose", "MaxPool", where=_has_sizes):
        if not node.attrs.get("auto_pad", "").startswith("SAME") or "output_shape" in node.attrs:
            continue
        window = window_of(node)
        if node.op == "ConvTranspose":
            is_unclear = any(node.attrs.get("output_padding", ()))
        else:
            axes = zip(node.inputs[0].shape[2:], window.strides, window.spans)
            is_unclear = any((size - 1) % stride + 1 > span for size, stride, span in axes)
        if is_unclear:
            del node.attrs["auto_pad"]
            node.attrs.pop("ceil_mode", None)
            node.attrs["pads"], disputed = window.pads, True
    return disputed


def _trim_wide_pools(graph: Graph, opset: int) -> bool:
    """A window that is wider than its padded input gives one result, or in 1.19 none.

    Later releases count the missing cells as padding in a mean, up to opset 18.
    """
    disputed = False
    for pool in graph.find("AveragePool", "MaxPool", where=_has_sizes):
        window, attrs = window_of(pool), attributes(pool)
        padded = [*map(sum, zip(pool.inputs[0].shape[2:], window.before, window.after))]
        kernel = [*map(min, window.kernel, padded)]
        if kernel == window.kernel or max(window.dilations) > 1 or attrs.get("ceil_mode"):
            continue
        strides = [k if k == n else s for k, n, s in zip(kernel, padded, window.strides)]
        attrs.update(kernel_shape=kernel, strides=strides)
        with graph.replace(pool) as new:
            mean = new.op(pool.op, pool.inputs[0], **attrs)
            if attrs.get("count_include_pad") and opset < 19:
                new.op("Mul", mean, math.prod(kernel) / math.prod(window.kernel))
        disputed = True
    return disputed


def _round_pools_down(graph: Graph) -> bool:
    """Turn `ceil_mode` into padding, so that a pool means what it does in PyTorch and opset 22.

    There, a window that starts in the padding is dropped, and a mean never counts cells beyond it.
    """
    disputed = False
    for pool in graph.find(where=_rounds_up):
        disputed |= _is_disputed(pool) or _has_lone_window(pool)
        _trim_lone_windows(pool)
        if not _is_disputed(pool):
            continue
        window, attrs = window_of(pool), attributes(pool)
        attrs.pop("auto_pad", None)
        with graph.replace(pool) as new:
            mean = new.op(pool.op, pool.inputs[0], **{**attrs, "ceil_mode": 0, "pads": window.pads})
            if attrs.get("count_include_pad"):  # the padding that was added here must not count
                correction = math.prod(window.kernel) / cells_counted(pool)
                if (correction != 1).any():
                    new.op("Mul", mean, correction.astype(mean.dtype))
    return disputed


def _rounds_up(node: gs.Node) -> bool:
    return (
        is_op(node, "AveragePool", "MaxPool")
        and bool(node.attrs.get("ceil_mode"))
        and not node.attrs.get("auto_pad", "").startswith("SAME")
        and _has_sizes(node)
    )


def _has_sizes(node: gs.Node) -> bool:
    tensors = (*node.inputs[:2], node.outputs[0])
    return len(writes(node)) == 1 and all(is_static(t) and 0 not in t.shape for t in tensors)


def _overhangs(pool: gs.Node) -> list[int]:
    """Return how far the last window reaches beyond the padding, along each axis."""
    after = window_of(pool).after
    stated = pool.attrs.get("pads", [0] * 2 * len(after))[len(after) :]
    return [needed - given for needed, given in zip(after, stated)]


def _has_lone_window(pool: gs.Node) -> bool:
    return any(
        over and size == 1 for over, size in zip(_overhangs(pool), pool.outputs[0].shape[2:])
    )


def _trim_lone_windows(pool: gs.Node) -> None:
    """Some models spell a global pool as a huge window: EfficientNet's is 1280 wide."""
    window = window_of(pool)
    for axis, overhang in enumerate(_overhangs(pool)):
        if overhang and pool.outputs[0].shape[2 + axis] == window.dilations[axis] == 1:
            window.kernel[axis] = window.strides[axis] = window.kernel[axis] - overhang
    pool.attrs.update(kernel_shape=window.kernel, strides=window.strides)


def _is_disputed(pool: gs.Node) -> bool:
    window = window_of(pool)
    if any(pad >= kernel for pad, kernel in zip(window.after, window.kernel)):
        return False  # ONNX Runtime takes no such padding
    axes = zip(pool.inputs[0].shape[2:], window.before, window.after, window.spans, window.strides)
    rounded_up = [math.ceil((n + a + b - span) / stride) + 1 for n, a, b, span, stride in axes]
    counts_overhang = any(_overhangs(pool)) and bool(pool.attrs.get("count_include_pad"))
    return counts_overhang or rounded_up != list(pool.outputs[0].shape[2:])
