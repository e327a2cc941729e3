"""Widen thin tensors to whole blocks of channels.

ONNX Runtime's x86 convolutions keep channels in blocks of one vector. For a tensor with fewer
channels it converts the layout there and back, and takes a kernel that is several times slower.
"""

from __future__ import annotations

import numpy as np
import onnx_graphsurgeon as gs

from jedic.ir import Graph
from jedic.ir.nodes import constant, is_op, is_static, operand, producer
from jedic.passes.cpu.convolutions import is_dense, is_depthwise

_ALIGNMENT = 4  # above one block, ONNX Runtime pads such counts by itself
# Each treats channels apart, and gives a finite value for zeros.
_CHANNELWISE = (
    "Add", "AveragePool", "Clip", "HardSigmoid", "HardSwish", "LeakyRelu", "MaxPool", "Mul", "Relu",
    "Sigmoid", "Tanh",
)  # fmt: skip


def pad_channels(graph: Graph, block: int) -> None:
    """Add channels that no later convolution gives any weight.

    Before:  Conv 32->8 -> Relu -> depthwise Conv 8 -> Conv 8->48
    After:   Conv 32->16 -> Relu -> depthwise Conv 16 -> Conv 16->48
    """
    seen: set[str] = set()
    for conv in graph.find("Conv", where=is_dense):
        start = conv.outputs[0]
        channels = start.shape[1]
        if start.name in seen or (channels >= block and channels % _ALIGNMENT == 0):
            continue
        tensors = _tied_to(start)
        seen.update(tensor.name for tensor in tensors)
        if all(_can_widen(graph, tensor, channels) for tensor in tensors):
            for tensor in tensors:
                _widen(graph, tensor, -channels % block)


def _tied_to(start: gs.Variable) -> list[gs.Variable]:
    """Return the tensors that must have as many channels as this one."""
    tensors, names = [start], {start.name}
    for tensor in tensors:
        for node in filter(_keeps_channels, (*tensor.inputs, *tensor.outputs)):
            for other in (*node.inputs, *node.outputs):
                if isinstance(other, gs.Variable) and other.name and other.name not in names:
                    names.add(other.name)
                    tensors.append(other)
    return tensors


def _keeps_channels(node: gs.Node) -> bool:
    if not is_op(node, *_CHANNELWISE):
        return is_depthwise(node)
    constants = (t.values for t in node.inputs if isinstance(t, gs.Constant))
    return len(node.outputs) == 1 and all(values.size == 1 for values in constants)


def _can_widen(graph: Graph, tensor: gs.Variable, channels: int) -> bool:
    if producer(tensor) is None or graph.is_output(tensor) or not is_static(tensor):
        return False
    neighbours = (*tensor.inputs, *tensor.outputs)
    return (
        len(tensor.shape) == 4
        and tensor.shape[1] == channels
        and all(is_dense(node) or _keeps_channels(node) for node in neighbours)
    )


def _widen(graph: Graph, tensor: gs.Variable, extra: int) -> None:
    tensor.shape = [tensor.shape[0], tensor.shape[1] + extra, *tensor.shape[2:]]
    writer = tensor.inputs[0]
    if is_op(writer, "Conv"):
        for index in (1, 2) if operand(writer, 2) is not None else (1,):
            _pad_constant(graph, writer, index, 0, extra)
        if writer.attrs.get("group", 1) > 1:
            writer.attrs["group"] += extra
    for reader in filter(is_dense, list(tensor.outputs)):
        _pad_constant(graph, reader, 1, 1, extra)


def _pad_constant(graph: Graph, node: gs.Node, index: int, axis: int, extra: int) -> None:
    values = constant(node, index)
    assert values is not None
    widths = [(0, extra * (each == axis)) for each in range(values.ndim)]
    graph.set_input(node, index, np.pad(values, widths))
