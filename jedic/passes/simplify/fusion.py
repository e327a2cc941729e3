"""Merge a node into its neighbour. Nothing is merged across a cut, a pin or a precision."""

from __future__ import annotations

import numpy as np
import onnx_graphsurgeon as gs

from jedic.arrays import Array
from jedic.ir import Graph
from jedic.ir.affine import as_affine
from jedic.ir.nodes import (
    DEVICE,
    PRECISION,
    STAGE,
    attributes,
    constant,
    is_op,
    is_static,
    operand,
    producer,
    same_tags,
)
from jedic.ir.windows import window_of


def fuse_batch_norms(graph: Graph) -> None:
    """Fold a batch norm, or any scale or shift by channel, into the weights before it.

    Before:  x -> Conv(w, b) -> BatchNormalization -> y
    After:   x -> Conv(w * scale, b * scale + shift) -> y
    """
    for node in graph.nodes:
        if (affine := as_affine(node)) is None:
            continue
        source = fusable_source(graph, affine.x, node)
        if source is None or not is_op(source, "Conv", "ConvTranspose", "Gemm"):
            continue
        weights, bias = constant(source, 1), constant(source, 2)
        if weights is None or (bias is None and operand(source, 2) is not None):
            continue
        attrs = attributes(source)
        old_bias = attrs.pop("beta", 1.0) * (0.0 if bias is None else bias)
        new_bias = (old_bias * affine.scale + affine.shift).astype(weights.dtype)
        scaled = _scale_outputs(source, weights, affine.scale.astype(weights.dtype))
        kernel = source.inputs[1]
        if len(kernel.outputs) > 1:
            kernel = graph.constant(kernel.name, scaled)
        kernel.values = scaled  # frees the old array at once
        with graph.replace(node) as new:
            new.op(source.op, source.inputs[0], kernel, new_bias, **attrs)
        new.nodes[0].name = source.name


def _scale_outputs(node: gs.Node, weights: Array, scale: Array) -> Array:
    if not any(weights.strides) and not weights.flat[0]:
        return weights  # a placeholder that only has a shape
    ones = (1,) * (weights.ndim - 2)
    if node.op == "ConvTranspose":  # (in, out / groups, ...)
        groups = node.attrs.get("group", 1)
        by_group = weights.reshape(groups, -1, *weights.shape[1:])
        scaled: Array = by_group * scale.reshape(groups, 1, -1, *ones)
        return scaled.reshape(weights.shape)
    outputs_first = node.op == "Conv" or node.attrs.get("transB")
    return weights * (scale.reshape(-1, 1, *ones) if outputs_first else scale)


def fuse_pads(graph: Graph) -> None:
    """Fold a constant Pad of the spatial axes into the convolution or pool after it.

    Before:  x -> Pad -> Conv(pads=0) -> y
    After:   x -> Conv(pads=...) -> y
    """
    for node in graph.find("Conv", "AveragePool", "MaxPool", where=lambda n: len(n.outputs) == 1):
        pad = fusable_source(graph, node.inputs[0], node)
        if pad is None or not is_op(pad, "Pad") or pad.attrs.get("mode", "constant") != "constant":
            continue
        pads = constant(pad, 1)
        if pads is None or operand(pad, 3) is not None or not is_static(node.outputs[0]):
            continue
        sides, window = pads.reshape(2, -1), window_of(node)
        if sides[:, :2].any() or (sides < 0).any() or not _pads_alike(pad, node, any(window.pads)):
            continue
        total = (sides[:, 2:].ravel() + window.pads).tolist()
        if node.op != "Conv" and any(p >= k for p, k in zip(total, window.kernel * 2)):
            continue
        attrs = {**attributes(node), "pads": total}
        attrs.pop("auto_pad", None)
        if node.op == "AveragePool":
            attrs["count_include_pad"] = 1
        with graph.replace(node) as new:
            new.op(node.op, pad.inputs[0], *node.inputs[1:], **attrs)
        new.nodes[0].name = node.name


def _pads_alike(pad: gs.Node, node: gs.Node, node_pads: bool) -> bool:
    """Tell whether the node's own padding would act as the Pad's value does."""
    value = np.zeros(()) if operand(pad, 2) is None else constant(pad, 2)
    if value is None or node.attrs.get("ceil_mode"):
        return False
    if node.op == "MaxPool":  # its padding never wins, and neither does 0 after a Relu
        after_relu = is_op(producer(pad.inputs[0]), "Relu")
        lowest = value.dtype.kind == "f" and value <= np.finfo(value.dtype).min
        return bool(lowest or (after_relu and value == 0))
    counted = node.op == "Conv" or not node_pads or node.attrs.get("count_include_pad")
    return bool(value == 0 and counted)


def fusable_source(graph: Graph, tensor: gs.Tensor, node: gs.Node) -> gs.Node | None:
    """Return the node that writes a tensor, if only `node` reads it and nothing parts the two."""
    source = producer(tensor)
    if source is None or graph.sole_reader(tensor) is not node:
        return None
    return source if same_tags(source, node, STAGE, DEVICE, PRECISION) else None
