"""Respell what TensorRT would refuse or build badly. No value changes."""

from __future__ import annotations

from typing import Mapping

import numpy as np
import onnx_graphsurgeon as gs

from jedic.ir import Graph
from jedic.ir.affine import Affine, as_affine, scale_and_shift
from jedic.ir.nodes import constant, is_float, is_op, is_standard, is_static, operand, reads, writes
from jedic.ir.windows import window_of

_BROADCASTING = ("Add", "Max", "Min", "Mul", "PRelu", "Sub", "Sum")
_INT32 = np.iinfo(np.int32)


def legalize(graph: Graph, *, dla: bool) -> None:
    """Nodes keep their names, by which a failed build blames them."""
    for node in filter(is_standard, graph.nodes):
        if node.op == "Slice":
            _narrow_parameters(graph, node)
        elif node.op == "Cast":
            _cast_through_float(graph, node)
        elif node.op == "ConvTranspose":
            _spread_kernel(graph, node)
        elif dla and node.op == "AveragePool":
            _count_padding(node)
        elif dla and node.op in ("Add", "Mul", "Sub") and (affine := as_affine(node)):
            _as_scale(graph, node, affine)
        elif dla and node.op in _BROADCASTING:
            _give_constants_full_rank(graph, node)


def constant_ranges(graph: Graph, ranges: Mapping[str, float]) -> dict[str, float]:
    """Return a range for each constant operand of an INT8 layer, which may leave INT8 without."""
    found = {}
    for node in graph.nodes:
        if is_op(node, *_BROADCASTING) and all(t.name in ranges for t in writes(node)):
            # The DLA wants one scale for the two sides of a sum or a comparison.
            others = [] if node.op in ("Mul", "PRelu") else reads(node)
            least = max((ranges.get(tensor.name, 0) for tensor in others), default=0)
            for tensor in filter(_is_float_constant, node.inputs):
                found[tensor.name] = float(np.abs(tensor.values).max(initial=least)) or 1.0
    return found


def _narrow_parameters(graph: Graph, node: gs.Node) -> None:
    """From version 10, a Slice is one layer only with INT32 parameters, and then needs all four."""
    starts, ends, axes, steps = (constant(node, index) for index in range(1, 5))
    computed = any(isinstance(operand(node, index), gs.Variable) for index in range(1, 5))
    if starts is None or ends is None or computed:
        return
    axes = np.arange(len(starts)) if axes is None else axes
    steps = np.ones_like(starts) if steps is None else steps
    for index, values in enumerate((starts, ends, axes, steps), start=1):
        graph.set_input(node, index, values.clip(_INT32.min, _INT32.max).astype(np.int32))


def _cast_through_float(graph: Graph, node: gs.Node) -> None:
    """Up to version 10, UINT8 converts only to and from floats, which hold all of its values."""
    source, result = node.inputs[0], node.outputs[0]
    types = {np.dtype(tensor.dtype) for tensor in (source, result) if tensor.dtype is not None}
    if len(types) == 2 and np.dtype(np.uint8) in types and all(t.kind != "f" for t in types):
        with graph.append() as new:
            node.inputs[0] = new.op("Cast", source, to=np.float32)
        graph.refresh()


def _spread_kernel(graph: Graph, node: gs.Node) -> None:
    """TensorRT-RTX builds no ConvTranspose with both strides and dilation: put in the zeros."""
    weights, dilations = constant(node, 1), node.attrs.get("dilations", [1])
    if weights is None or max(dilations) == 1 or max(node.attrs.get("strides", [1])) == 1:
        return
    spans = [(size - 1) * step + 1 for size, step in zip(weights.shape[2:], dilations)]
    # Output padding may be as large as the dilation was, so it becomes zeros too.
    extra = node.attrs.pop("output_padding", [0] * len(spans))
    kernel = [span + more for span, more in zip(spans, extra)]
    spread = np.zeros((*weights.shape[:2], *kernel), weights.dtype)
    taps = [slice(0, span, step) for span, step in zip(spans, dilations)]
    spread[(slice(None), slice(None), *taps)] = weights
    graph.set_input(node, 1, spread)
    node.attrs.update(kernel_shape=kernel, dilations=[1] * len(kernel))


def _count_padding(node: gs.Node) -> None:
    """Xavier's DLA refuses a mean that would leave padding out, even where there is none."""
    if all(map(is_static, (*node.inputs, *node.outputs))) and not any(window_of(node).pads):
        node.attrs["count_include_pad"] = 1


def _as_scale(graph: Graph, node: gs.Node, affine: Affine) -> None:
    """A Scale layer holds its own weights. To fold a constant into one may take GPU fallback."""
    with graph.replace(node) as new:
        scale_and_shift(new, *affine)
    new.nodes[0].name = node.name


def _give_constants_full_rank(graph: Graph, node: gs.Node) -> None:
    """Otherwise the parser adds a Shuffle, which needs the GPU. Each reader gets its own copy."""
    rank = len(node.outputs[0].shape or ())
    for index, tensor in enumerate(node.inputs):
        if _is_float_constant(tensor):
            values = tensor.values
            graph.set_input(node, index, values.reshape((1,) * (rank - values.ndim) + values.shape))


def _is_float_constant(tensor: gs.Tensor) -> bool:
    return isinstance(tensor, gs.Constant) and is_float(tensor)


def expand_layer_norms(graph: Graph) -> None:
    """Spell it as exporters did before opset 17, which TensorRT recognises and fuses.

    Before:  LayerNormalization(x, scale, bias)
    After:   d = x - mean(x);  d / sqrt(mean(d ** 2) + epsilon) * scale + bias
    """
    for node in graph.find("LayerNormalization", where=lambda n: len(writes(n)) == 1):
        x, scale = node.inputs[:2]
        if not is_static(x):
            continue
        axes = list(range(node.attrs.get("axis", -1) % len(x.shape), len(x.shape)))
        with graph.replace(node) as new:
            centred = new.op("Sub", x, new.op("ReduceMean", x, axes=axes))
            variance = new.op("ReduceMean", new.op("Pow", centred, 2.0), axes=axes)
            spread = new.op("Sqrt", new.op("Add", variance, node.attrs.get("epsilon", 1e-5)))
            scaled = new.op("Mul", new.op("Div", centred, spread), scale)
            if (bias := operand(node, 2)) is not None:
                new.op("Add", scaled, bias)
