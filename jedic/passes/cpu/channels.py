"""Widen thin tensors to whole blocks of channels."""

from __future__ import annotations

import numpy as np
import onnx_graphsurgeon as gs

from jedic.ir import Graph
from jedic.ir.nodes import is_op, operand, reads
from jedic.passes.cpu.kinds import is_channelwise, is_dense

_ALIGNMENT = 4  # above one block, ONNX Runtime pads such counts by itself


def pad_channels(graph: Graph, block: int) -> None:
    """Add channels to which no later convolution gives any weight.

    Before:  Conv 32->8  -> Relu -> depthwise Conv 8  -> Conv 8->48
    After:   Conv 32->16 -> Relu -> depthwise Conv 16 -> Conv 16->48

    A tensor that does not fill a block is converted to the plain layout, where the next
    convolution is several times slower.
    """
    seen: set[str] = set()
    for conv in graph.find("Conv", where=is_dense):
        start = conv.outputs[0]
        channels = start.shape[1]
        if start.name in seen or (channels >= block and channels % _ALIGNMENT == 0):
            continue
        tensors = _tied_to(start)
        seen.update(tensor.name for tensor in tensors)
        if all(_can_widen(graph, tensor) for tensor in tensors):
            for tensor in tensors:
                _widen(graph, tensor, -channels % block)


def _tied_to(start: gs.Variable) -> list[gs.Variable]:
    """Return the tensors that must have as many channels as this one."""
    tensors, names = [start], {start.name}
    for tensor in tensors:
        for node in filter(is_channelwise, (*tensor.inputs, *tensor.outputs)):
            fresh = [other for other in (*reads(node), *node.outputs) if other.name not in names]
            names.update(other.name for other in fresh)
            tensors += fresh
    return tensors


def _can_widen(graph: Graph, tensor: gs.Variable) -> bool:
    is_inner = bool(tensor.inputs) and not graph.is_output(tensor)
    return is_inner and all(
        is_dense(node) or is_channelwise(node) for node in (*tensor.inputs, *tensor.outputs)
    )


def _widen(graph: Graph, tensor: gs.Variable, extra: int) -> None:
    tensor.shape = [tensor.shape[0], tensor.shape[1] + extra, *tensor.shape[2:]]
    if is_op(writer := tensor.inputs[0], "Conv"):
        for index in (1, 2) if operand(writer, 2) is not None else (1,):
            _add_zeros(graph, writer, index, 0, extra)
        if writer.attrs.get("group", 1) > 1:
            writer.attrs["group"] += extra
    for reader in filter(is_dense, list(tensor.outputs)):
        _add_zeros(graph, reader, 1, 1, extra)


def _add_zeros(graph: Graph, node: gs.Node, index: int, axis: int, count: int) -> None:
    values = node.inputs[index].values
    shape = list(values.shape)
    shape[axis] = count
    graph.set_input(node, index, np.concatenate([values, np.zeros(shape, values.dtype)], axis))
