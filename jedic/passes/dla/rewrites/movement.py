"""Nodes that only move data, as layers that the DLA has."""

from __future__ import annotations

import math

import numpy as np
import onnx_graphsurgeon as gs

from jedic.arrays import Array
from jedic.ir import Builder, order
from jedic.ir.evaluate import open_session
from jedic.ir.nodes import (
    attributes,
    constant,
    elements,
    is_float,
    is_op,
    is_static,
    operand,
    producer,
    reads,
)
from jedic.ir.resampling import repeat_cells
from jedic.ir.windows import Window
from jedic.passes.dla.rewrites.convolutions import convolve, cut, plain_window
from jedic.passes.dla.rules import LARGEST_UPSCALE, is_view, refusal
from jedic.targets import Dla

_MOVES = (
    "Concat", "DepthToSpace", "Flatten", "Gather", "Reshape", "Slice", "SpaceToDepth", "Split",
    "Squeeze", "Transpose", "Unsqueeze",
)  # fmt: skip
_EXACT_IN_FLOAT32 = 2**24


def as_convolution(new: Builder, node: gs.Node, dla: Dla) -> gs.Tensor | None:
    """Turn a run of reshapes, transposes, gathers and slices into a convolution that selects.

    Space-to-depth, darknet's reorg, strided-slice stems and channel shuffles are each exported in
    many spellings. So the run is not matched but executed, on a tensor of its own indices, which
    shows where every cell goes.
    """
    result = node.outputs[0]
    if not is_op(node, *_MOVES) or len(result.shape) != 4 or not is_float(result):
        return None
    nodes, x = _run_of_moves(node, dla)
    if any(map(_moves_constants, nodes)):
        return None
    only_slices = all(is_op(member, "Slice") for member in nodes)  # a pool does that for less
    if x is None or only_slices or not any(refusal(member, dla) for member in nodes):
        return None
    if x.shape[0] != result.shape[0] or not 0 < elements(x) <= _EXACT_IN_FLOAT32:
        return None
    if x.dtype != np.float32 or (len(nodes) == 1 and is_op(node, "Reshape")):
        return None
    indices = np.arange(elements(x), dtype=np.float32).reshape(x.shape)
    session = open_session(nodes, [x], [result], new.opsets, optimize=False)
    origins = session.run({x.name: indices})[result.name].astype(np.int64)
    first = origins[0]
    if not all(np.array_equal(f, first + i * indices[0].size) for i, f in enumerate(origins)):
        return None
    return (
        _gather(new, x, first, dla) or _scatter(new, x, first) or _reorg(new, x, first, node, dla)
    )


def _moves_constants(node: gs.Node) -> bool:
    """Their values would be taken for indices."""
    moved = node.inputs if node.op == "Concat" else node.inputs[:1]
    return any(isinstance(tensor, gs.Constant) for tensor in moved)


def _run_of_moves(last: gs.Node, dla: Dla) -> tuple[list[gs.Node], gs.Tensor | None]:
    """Return `last` with the refused moves that lead to it, and their one NCHW source."""
    nodes, sources = [last], {}
    for node in nodes:
        for tensor in reads(node):
            source = producer(tensor)
            if source is None or not is_op(source, *_MOVES) or not refusal(source, dla):
                sources[tensor.name] = tensor
            elif not any(source is member for member in nodes):
                nodes.append(source)
    x = next(iter(sources.values())) if len(sources) == 1 else None
    return order.sort(nodes), x if x is not None and is_static(x) and len(x.shape) == 4 else None


def _gather(new: Builder, x: gs.Tensor, origins: Array, dla: Dla) -> gs.Tensor | None:
    """Emit a convolution if each output channel samples one input channel at a stride."""
    if (plan := _one_hot_kernel(x.shape[1:], origins)) is None:
        return None
    return convolve(new, x, plan[0], None, plan[1], 1, dla)


def _one_hot_kernel(shape: list[int], origins: Array) -> tuple[Array, Window] | None:
    channels, height, width = shape
    outputs, rows, columns = origins.shape
    if height % rows or width % columns:
        return None
    strides = [height // rows, width // columns]
    channel, row, column = np.unravel_index(origins[:, 0, 0], shape)
    steps = np.arange(rows)[:, None] * strides[0] * width + np.arange(columns) * strides[1]
    if (row >= strides[0]).any() or (column >= strides[1]).any():
        return None
    if not np.array_equal(origins, origins[:, :1, :1] + steps):
        return None
    kernel = np.zeros((outputs, channels, *strides), np.float32)
    kernel[np.arange(outputs), channel, row, column] = 1
    return kernel, plain_window(strides, strides)


def _scatter(new: Builder, x: gs.Tensor, origins: Array) -> gs.Tensor | None:
    """Emit a transposed convolution if each input channel fills one place of every block."""
    if not np.array_equal(np.sort(origins, axis=None), np.arange(math.prod(x.shape[1:]))):
        return None
    destinations = np.argsort(origins, axis=None).reshape(x.shape[1:])
    if (plan := _one_hot_kernel(list(origins.shape), destinations)) is None:
        return None
    return new.op("ConvTranspose", x, plan[0], kernel_shape=plan[1].kernel, strides=plan[1].strides)


def _reorg(new: Builder, x: gs.Tensor, origins: Array, node: gs.Node, dla: Dla) -> gs.Tensor | None:
    """Darknet's [reorg] is a space-to-depth of the same memory, seen with other sizes."""
    batch, channels, height, width = x.shape
    stride = height // origins.shape[1]
    if stride < 2 or channels % stride**2 or origins.size != channels * height * width:
        return None
    view = [channels // stride**2, height * stride, width * stride]
    if (plan := _one_hot_kernel(view, origins.reshape(x.shape[1:]))) is None:
        return None
    wide = new.op("Reshape", _apart(new, x, is_view(producer(x))), [batch, *view])
    y = new.op(
        "Reshape", convolve(new, wide, plan[0], None, plan[1], 1, dla), [batch, *origins.shape]
    )
    return _apart(new, y, any(map(is_view, node.outputs[0].outputs)))


def isolate_reshape(new: Builder, node: gs.Node, dla: Dla) -> gs.Tensor | None:
    """Put a pool that does nothing between a Reshape and a slice or concat."""
    x, result = node.inputs[0], node.outputs[0]
    if not is_op(node, "Reshape") or (len(x.shape), len(result.shape)) != (4, 4) or not is_float(x):
        return None
    y = new.op("Reshape", _apart(new, x, is_view(producer(x))), list(result.shape))
    return _apart(new, y, any(map(is_view, result.outputs)))


def _apart(new: Builder, x: gs.Tensor, needed: bool) -> gs.Tensor:
    return new.op("MaxPool", x, kernel_shape=[1, 1]) if needed else x


def strided_slice(new: Builder, node: gs.Node, dla: Dla) -> gs.Tensor | None:
    """Every nth row and column is a 1x1 pool with that stride, after a plain slice."""
    x = node.inputs[0]
    if not is_op(node, "Slice") or len(x.shape) != 4 or not is_float(x) or len(reads(node)) != 1:
        return None
    if (steps := constant(node, 4)) is None or (steps < 1).any() or not refusal(node, dla):
        return None
    axes = constant(node, 3)
    strides = [1] * 4
    for index, (start, stop) in enumerate(zip(node.inputs[1].values, node.inputs[2].values)):
        axis = index if axes is None else int(axes[index]) % 4
        start, stop, strides[axis] = slice(start, stop, steps[index]).indices(x.shape[axis])
        x = cut(new, x, axis, start, stop)
    if strides[:2] != [1, 1]:
        return None
    return new.op("MaxPool", x, kernel_shape=[1, 1], strides=strides[2:])


def unequal_shortcut(new: Builder, node: gs.Node, dla: Dla) -> gs.Tensor | None:
    """Add only the channels that both tensors have.

    Before:  Add(x, Pad(y) with zero channels)
    After:   Concat(Add(x[:, :c], y), x[:, c:])
    """
    for x, padded in (node.inputs, node.inputs[::-1]) if is_op(node, "Add") else ():
        sides = _zeros_added(producer(padded))
        if sides is None or x.shape != padded.shape or np.count_nonzero(sides) != (sides[1, 1] > 0):
            continue
        y = padded.i()
        shared = new.op("Add", cut(new, x, 1, 0, y.shape[1]), y)
        return new.op("Concat", shared, cut(new, x, 1, y.shape[1], x.shape[1]), axis=1)
    return None


def zero_padding(new: Builder, node: gs.Node, dla: Dla) -> gs.Tensor | None:
    """A convolution that copies its input can add zero channels, rows and columns."""
    if (sides := _zeros_added(node)) is None or sides[:, 0].any():
        return None
    x, before, after = node.inputs[0], sides[0, 2:].tolist(), sides[1, 2:].tolist()
    channels = np.arange(x.shape[1])
    if not sides[:, 2:].any():
        kernel = np.zeros((node.outputs[0].shape[1], len(channels), 1, 1), x.dtype)
        kernel[channels + sides[0, 1], channels] = 1
        return convolve(new, x, kernel, None, plain_window([1, 1]), 1, dla)
    if sides[:, 1].any():
        return None
    # Padding must be narrower than the kernel, so the one sits in a kernel wider than the padding.
    reach = [a + b for a, b in zip(before, after)]
    kernel = np.zeros((len(channels), 1, reach[0] + 1, reach[1] + 1), x.dtype)
    kernel[:, 0, after[0], after[1]] = 1
    window = Window(list(kernel.shape[2:]), [1, 1], [1, 1], reach, reach)
    return convolve(new, x, kernel, None, window, len(channels), dla)


def _zeros_added(node: gs.Node | None) -> Array | None:
    """Return the zeros before and after each axis, for a Pad or a Concat with zero constants."""
    if node is None or len(reads(node)) != 1 or not is_float(x := reads(node)[0]):
        return None
    if len(x.shape) != 4 or x is not node.inputs[0]:
        return None
    sides = np.zeros((2, 4), np.int64)
    if is_op(node, "Concat") and not any(
        tensor is x or tensor.values.any() for tensor in node.inputs[1:]
    ):
        sides[1] = np.subtract(node.outputs[0].shape, x.shape)
    elif is_op(node, "Pad") and node.attrs.get("mode", "constant") == "constant":
        value = constant(node, 2)
        if operand(node, 3) is None and (value is None or not value.any()):
            sides = node.inputs[1].values.reshape(2, 4)
    return sides if sides.any() and (sides >= 0).all() else None


def resize_by_scales(new: Builder, node: gs.Node, dla: Dla) -> gs.Tensor | None:
    """Sizes that are whole multiples of the input's are the same as those scales."""
    if not is_op(node, "Resize") or len(node.inputs[0].shape) != 4 or not refusal(node, dla):
        return None
    x, result = node.inputs[0], node.outputs[0]
    scales = (np.array(result.shape) / x.shape).astype(np.float32)
    given = constant(node, 2)
    if given is not None and given.size and not np.array_equal(given, scales):
        return None
    if x.shape == [*result.shape[:2], 1, 1] and node.attrs.get("mode") != "cubic":
        return upscale(new, x, result.shape[2], result.shape[3])  # any mode repeats a lone cell
    attrs = attributes(node)
    for key in ("axes", "keep_aspect_ratio_policy"):  # these only say how to read the sizes
        attrs.pop(key, None)
    grid = attrs.get("coordinate_transformation_mode")
    if grid == "pytorch_half_pixel" and min(result.shape[2:]) > 1:
        attrs["coordinate_transformation_mode"] = "half_pixel"
    if grid == "tf_half_pixel_for_nn" and attrs.get("nearest_mode") == "floor":
        attrs["coordinate_transformation_mode"] = "asymmetric"
    return new.op("Resize", x, None, scales, **attrs)


def upscale(new: Builder, x: gs.Tensor, rows: int, columns: int) -> gs.Tensor:
    """Spread a 1x1 map to any size, in steps that the DLA takes."""
    while x.shape[2] < rows or x.shape[3] < columns:
        left = [math.ceil(want / has) for want, has in zip((rows, columns), x.shape[2:])]
        steps = [math.ceil(n / math.ceil(n / LARGEST_UPSCALE)) for n in left]
        x = repeat_cells(new, x, *steps)
    return cut(new, cut(new, x, 2, 0, rows), 3, 0, columns)
