"""Convolutions that the DLA refuses, and layers that can become ones that it takes."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from jedic.arrays import Array
from jedic.ir import Builder
from jedic.ir.affine import as_affine, scale_and_shift
from jedic.ir.nodes import attributes, constant, is_float, is_op, is_static, producer
from jedic.ir.resampling import repeat_cells
from jedic.ir.windows import Window, window_of
from jedic.passes.dla.rules import LARGEST_KERNEL, buffer_banks, refusal
from jedic.targets import Dla

_POINTWISE = ("Abs", "Clip", "LeakyRelu", "Relu", "Sigmoid", "Tanh")


def plain_window(kernel: list[int], strides: list[int] | None = None) -> Window:
    return Window(kernel, strides or [1, 1], [1, 1], [0, 0], [0, 0])


def cut(new: Builder, x: gs.Tensor, axis: int, start: int, stop: int) -> gs.Tensor:
    if (start, stop) == (0, x.shape[axis]):
        return x
    return new.op("Slice", x, [start], [stop], [axis])


def convolve(
    new: Builder,
    x: gs.Tensor,
    weights: Array,
    bias: Array | None,
    window: Window,
    groups: int,
    dla: Dla,
) -> gs.Tensor:
    """Emit a convolution, in as many parts as the convolution buffer needs.

    Groups are independent, so they are shared out and joined. The input channels of a single
    group are shared out and their results added.
    """
    channels, width = x.shape[1], x.shape[3]
    units = groups if groups > 1 else channels
    count = next(
        (
            count
            for count in range(1, units + 1)
            if buffer_banks(math.ceil(units / count) * channels // units, width, window)
            <= dla.buffer_banks
        ),
        units if groups > 1 else 1,
    )
    if count == 1:
        attrs: dict[str, Any] = {"strides": window.strides, "dilations": window.dilations}
        given = [weights] if bias is None else [weights, bias]
        return new.op(
            "Conv", x, *given, kernel_shape=window.kernel, pads=window.pads, group=groups, **attrs
        )

    edges = [units * part // count for part in range(count + 1)]
    sizes = [(stop - start) * channels // units for start, stop in zip(edges, edges[1:])]
    parts = list(zip(new.ops("Split", count, x, sizes, axis=1), edges, edges[1:]))
    results = []
    for part, start, stop in parts:
        if groups > 1:
            rows = slice(start * len(weights) // groups, stop * len(weights) // groups)
            own = weights[rows], None if bias is None else bias[rows]
        else:
            own = weights[:, start:stop], None if start else bias
        results.append(convolve(new, part, *own, window, stop - start if groups > 1 else 1, dla))
    if groups > 1:
        return new.op("Concat", *results, axis=1)
    total = results[0]
    for result in results[1:]:
        total = new.op("Add", total, result)
    return total


def in_parts(new: Builder, node: gs.Node, dla: Dla) -> gs.Tensor | None:
    if not is_op(node, "Conv") or not _has_fixed_weights(node) or not refusal(node, dla):
        return None
    weights, groups = node.inputs[1].values, node.attrs.get("group", 1)
    return convolve(new, node.inputs[0], weights, constant(node, 2), window_of(node), groups, dla)


def transposed(new: Builder, node: gs.Node, dla: Dla) -> gs.Tensor | None:
    """Drop the padding and crop instead; with groups or dilation, use an ordinary convolution."""
    if not is_op(node, "ConvTranspose") or not _has_fixed_weights(node) or not refusal(node, dla):
        return None
    x, weights, bias = node.inputs[0], node.inputs[1].values, constant(node, 2)
    window, groups = window_of(node), node.attrs.get("group", 1)
    sizes = node.outputs[0].shape[2:]
    if min(window.before) < 0:
        return None
    # Output padding can reach past the full result. Zeros on the kernel make that part of it.
    full = [(n - 1) * s + k for n, s, k in zip(x.shape[2:], window.strides, window.spans)]
    short = [max(pad + size - n, 0) for pad, size, n in zip(window.before, sizes, full)]
    zeros = [(0, math.ceil(n / d)) for n, d in zip(short, window.dilations)]
    weights = np.pad(weights, [(0, 0), (0, 0), *zeros])
    window = window._replace(kernel=list(weights.shape[2:]))

    if groups == 1 and window.dilations == [1, 1]:
        given = [weights] if bias is None else [weights, bias]
        y = new.op("ConvTranspose", x, *given, kernel_shape=window.kernel, strides=window.strides)
    else:
        y = _spread_and_convolve(new, x, weights, bias, window, groups, dla)
    for axis, (start, size) in enumerate(zip(window.before, sizes), start=2):
        y = cut(new, y, axis, start, start + size)
    return y


def _spread_and_convolve(
    new: Builder,
    x: gs.Tensor,
    weights: Array,
    bias: Array | None,
    window: Window,
    groups: int,
    dla: Dla,
) -> gs.Tensor:
    """Put zeros between the cells, so that each output meets only its own sub-kernel."""
    if window.strides != [1, 1]:
        x = repeat_cells(new, x, *window.strides)
        mask = np.zeros((1, *x.shape[1:]), x.dtype)
        mask[..., :: window.strides[0], :: window.strides[1]] = 1
        x = new.op("Mul", x, mask)
    by_group = weights.reshape(groups, -1, *weights.shape[1:]).swapaxes(1, 2)
    flipped = by_group.reshape(-1, *by_group.shape[2:])[..., ::-1, ::-1]
    reach = [span - 1 for span in window.spans]
    full = Window(window.kernel, [1, 1], window.dilations, reach, reach)
    return convolve(new, x, np.ascontiguousarray(flipped), bias, full, groups, dla)


def past_flatten(new: Builder, node: gs.Node, dla: Dla) -> gs.Tensor | None:
    """Do in four dimensions what follows a flatten, and flatten afterwards.

    Before:  x -> Flatten -> Gemm -> y
    After:   x -> Conv over the whole map -> Reshape -> y

    The next node then follows that Reshape, which so travels to the end of a classifier, or
    meets the Reshape that ends a squeeze-and-excite block and vanishes.
    """
    variables = [t for t in node.inputs if t.name and not isinstance(t, gs.Constant)]
    maps = [_unflattened(tensor) for tensor in variables]
    if not maps or any(x is None for x in maps):
        return None
    x, shape = maps[0], list(node.outputs[0].shape)
    assert x is not None
    if is_op(node, "Reshape", "Unsqueeze") and shape == list(x.shape):
        return x
    if len(shape) != 2:
        return None
    if is_op(node, "Gemm", "MatMul"):
        y = _dense(new, node, x, dla) if len(maps) == 1 and variables[0] is node.inputs[0] else None
    elif any(tensor is None or list(tensor.shape) != [*shape, 1, 1] for tensor in maps):
        y = None
    elif (affine := as_affine(node)) is not None:
        y = scale_and_shift(new, x, affine.scale, affine.shift)
    elif is_op(node, "Add", "Mul") and len(maps) == 2:
        y = new.op(node.op, *maps)
    elif is_op(node, "Softmax") and node.attrs.get("axis", -1) % 2 == 1:
        y = new.op("Softmax", x, axis=1)
    elif is_op(node, *_POINTWISE):
        y = new.op(node.op, x, *node.inputs[1:], **attributes(node))
    else:
        y = None
    return None if y is None else new.op("Reshape", y, shape)


def _unflattened(tensor: gs.Tensor) -> gs.Tensor | None:
    """Return the NCHW tensor of which this one is the flattened form."""
    source = producer(tensor)
    if source is None or not is_op(source, "Flatten", "Reshape", "Squeeze", "Unsqueeze"):
        return None
    x = source.inputs[0]
    if not is_static(x) or not is_float(x) or x.shape[:1] != tensor.shape[:1]:
        return None
    if len(x.shape) != 4:
        return _unflattened(x)
    return x if list(tensor.shape[1:2]) == [math.prod(x.shape[1:])] and x is not tensor else None


def _dense(new: Builder, node: gs.Node, x: gs.Tensor, dla: Dla) -> gs.Tensor | None:
    matrix, bias, outputs = node.inputs[1].values, constant(node, 2), node.outputs[0].shape[1]
    if matrix.ndim != 2 or node.attrs.get("transA") or max(x.shape[2:]) > LARGEST_KERNEL:
        return None
    if bias is not None:
        if bias.ndim == 2 and len(bias) > 1:
            return None
        bias = np.broadcast_to(bias.ravel() * node.attrs.get("beta", 1), outputs).astype(x.dtype)
    matrix = matrix if node.attrs.get("transB") else matrix.T
    if node.attrs.get("alpha", 1) != 1:
        matrix = (matrix * node.attrs["alpha"]).astype(x.dtype)
    weights = matrix.reshape(outputs, *x.shape[1:])
    return convolve(new, x, weights, bias, plain_window(list(x.shape[2:])), 1, dla)


def _has_fixed_weights(node: gs.Node) -> bool:
    fixed = all(isinstance(tensor, gs.Constant) for tensor in node.inputs[1:] if tensor.name)
    return fixed and len(node.inputs[0].shape) == 4
