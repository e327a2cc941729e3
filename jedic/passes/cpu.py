"""Exact rewrites that make a float32 stage faster on the CPU."""

from __future__ import annotations

import math

import numpy as np
import onnx_graphsurgeon as gs

from jedic.arrays import Array
from jedic.ir import Builder, Graph
from jedic.ir.activation_curves import activation_ending_at
from jedic.ir.nodes import LAYER, attributes, constant, elements, is_op, is_static, producer
from jedic.ir.windows import window_of

_TAPS, _ROWS = 3, 4  # of the kernel, and of the result in one tile
_POINTS = (1, 0, -1, 2, -0.5)  # and infinity
_PRODUCTS = len(_POINTS) + 1

_TRANSFORM_COST = 128  # of one element going in or out, in multiply-adds
_FEWEST_PIXELS = 400  # with fewer, the time goes to reading the weights, which double


def optimize_for_cpu(graph: Graph, on_x86: bool) -> None:
    """Rewrite a stage's graph. Winograd's method has been measured on x86-64 only."""
    pool_before_joining(graph)
    if on_x86:
        apply_winograd(graph)
    spell_mish_with_exp(graph)


def _maps_image(node: gs.Node) -> bool:
    """Tell whether a node makes one image of another, with no operands but constants."""
    return (
        len(node.outputs) == 1
        and _is_image(node.inputs[0])
        and _is_image(node.outputs[0])
        and all(isinstance(tensor, gs.Constant) or not tensor.name for tensor in node.inputs[1:])
    )


def _is_image(tensor: gs.Tensor) -> bool:
    if not isinstance(tensor, gs.Variable) or not is_static(tensor):
        return False
    return len(tensor.shape) == 4 and tensor.dtype == np.float32


def pool_before_joining(graph: Graph) -> None:
    """Shrink the parts, not the whole.

    Before:  Concat(a, b) -> MaxPool 2x2
    After:   Concat(MaxPool(a), MaxPool(b))
    """
    for pool in graph.find("AveragePool", "MaxPool", where=_maps_image):
        whole = pool.inputs[0]
        join = producer(whole)
        if join is None or not is_op(join, "Concat") or join.attrs["axis"] not in (1, -3):
            continue
        if elements(pool.outputs[0]) < elements(whole) and graph.sole_reader(whole):
            with graph.replace(pool) as new:
                parts = [new.op(pool.op, part, **attributes(pool)) for part in join.inputs]
                new.op("Concat", *parts, axis=1)


def spell_mish_with_exp(graph: Graph) -> None:
    """Rewrite Mish, in any spelling, with operators that are all vectorised.

    Before:  x * tanh(softplus(x))
    After:   x / (1 + 2 / n), with n = exp(x) * (exp(x) + 2)

    Exact: tanh(log(1 + exp(x))) is n / (n + 2). In this form nothing cancels, and where n
    overflows or vanishes the result is x or 0, as it should be.
    """
    if not graph.find("Softplus", "Log", "Mish"):
        return
    for node in graph.find("Mul", "Mish"):
        found = activation_ending_at(node) if node.outputs else None
        if found is None or found[0] != "Mish" or found[1].dtype != np.float32:
            continue
        x = found[1]
        with graph.replace(node) as new:
            power = new.op("Exp", x)
            n = new.op("Mul", power, new.op("Add", power, 2.0))
            new.op("Div", x, new.op("Add", new.op("Div", 2.0, n), 1.0))


def _evaluation(coefficients: int) -> Array:
    """Return the matrix that takes a polynomial to its values at the points."""
    finite = np.vander(_POINTS, coefficients, increasing=True)
    return np.vstack([finite, np.eye(coefficients)[-1]]).astype(np.float32)


_OF_INPUT = np.linalg.inv(_evaluation(_PRODUCTS)).T
_OF_KERNEL = _evaluation(_TAPS)
_TO_OUTPUT = _evaluation(_ROWS).T


def apply_winograd(graph: Graph) -> None:
    """Compute each four rows of a result from six products of rows, in place of twelve.

    This is Winograd's F(4, 3). Nesting it along the columns too would save more, but quadruples
    the weights and leaves ONNX Runtime's blocked kernels. That measured no faster.

    Before:  x -> Conv 3x3 -> y
    After:   x -> six of (depthwise Conv 6x1, stride 4 -> Conv 1x3) -> MatMul 4x6 -> y

    Exact but for rounding, at about 1e-6 of the result.
    """
    for conv in graph.find("Conv", where=lambda node: _maps_image(node) and _pays(node)):
        with graph.replace(conv) as new:
            kernels = _kernels(new, conv.inputs[1])
            products = [_product(new, conv, *pair) for pair in enumerate(kernels)]
            _combine(new, products, conv.outputs[0].shape)


def _pays(conv: gs.Node) -> bool:
    if conv.attrs.get("group", 1) > 1:
        return False
    window = window_of(conv)
    if window.spans[0] != _TAPS or window.kernel[0] != _TAPS or window.strides != [1, 1]:
        return False
    channels, (filters, height, width) = conv.inputs[0].shape[1], conv.outputs[0].shape[1:]
    if height * width < _FEWEST_PIXELS:
        return False
    products_saved = _TAPS - _PRODUCTS * math.ceil(height / _ROWS) / height
    saved = products_saved * window.kernel[1] * channels * filters
    return bool(saved > _TRANSFORM_COST * (channels + filters))


def _kernels(new: Builder, weights: gs.Constant) -> list[gs.Tensor]:
    """ONNX Runtime folds these nodes as it loads them, so the file keeps its size."""
    filters, channels, _, width = weights.shape
    flat = new.op("Reshape", weights, [-1, _TAPS * width])
    columns = np.eye(width, dtype=np.float32)
    mixed = [new.op("MatMul", flat, np.kron(row[:, None], columns)) for row in _OF_KERNEL]
    kernels = [new.op("Reshape", each, [filters, channels, 1, width]) for each in mixed]
    for node in new.nodes:
        node.attrs.pop(LAYER, None)
    return kernels


def _product(new: Builder, conv: gs.Node, point: int, kernel: gs.Tensor) -> gs.Tensor:
    """Return one row for each tile."""
    x, window = conv.inputs[0], window_of(conv)
    channels, spare_rows = x.shape[1], -conv.outputs[0].shape[2] % _ROWS
    mixed = new.op(
        "Conv",
        x,
        np.tile(_OF_INPUT[point, :, None], (channels, 1, 1, 1)),
        group=channels,
        strides=[_ROWS, 1],
        pads=[window.before[0], 0, window.after[0] + spare_rows, 0],
    )
    # Every row of a tile takes the product at point 1 once, so that one carries the bias.
    bias = conv.inputs[2:] if point == 0 and constant(conv, 2) is not None else []
    pads = [0, window.before[1], 0, window.after[1]]
    return new.op("Conv", mixed, kernel, *bias, pads=pads, dilations=window.dilations)


def _combine(new: Builder, products: list[gs.Tensor], shape: list[int]) -> None:
    batch, filters, height, width = shape
    tiles = products[0].shape[2]
    stacked = new.op("Reshape", new.op("Concat", *products, axis=0), [_PRODUCTS, -1])
    rows = new.op("Reshape", new.op("MatMul", _TO_OUTPUT, stacked), [-1, width])
    tile, row_in_tile = np.divmod(np.arange(height), _ROWS)
    planes = np.arange(batch * filters).reshape(batch, filters, 1)
    new.op("Gather", rows, (row_in_tile * planes.size + planes) * tiles + tile, axis=0)
