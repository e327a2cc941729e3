"""What the two ends of a graph show of its meaning: a scaled input, and what the outputs hold."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_graphsurgeon as gs
from msgspec.structs import replace

from jedic.apps.tasks.evidence import INDEX, Evidence
from jedic.arrays import Array
from jedic.ir import Graph, order
from jedic.ir.layers import ELEMENTWISE
from jedic.ir.nodes import constant, elements, is_float, is_op, producer, reads
from jedic.passes.int8.scheme import is_learned

_ROUNDING = ("Identity", "Cast", "QuantizeLinear", "DequantizeLinear")
_MOVES = (*_ROUNDING, "Transpose", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Slice", "Gather")
_KEEP_RANGE = (*_MOVES, "Compress", "GatherElements", "GatherND", "Split", "Resize", "Upsample")
_KEEP_AXES = (*_KEEP_RANGE, *ELEMENTWISE, "AveragePool", "Concat", "MaxPool", "Pad")


def read_evidence(graph: Graph) -> Evidence:
    outputs, told = graph.outputs, Evidence.of_metadata(graph.metadata, graph.properties)
    weightless = [n for n in range(1, len(outputs)) if _is_weightless(graph, n)]
    derived = [outputs[n].name for n in weightless if _is_derived(graph, n)]
    own = order.needed(graph.nodes, [t for t in outputs if t.name not in derived])
    inner = {t.name for node in own for t in reads(node)}
    return replace(
        told,
        rescales=(_input_range(graph) or 0) if graph.inputs else 0,
        ends_in={t.name: ending for t in outputs if (ending := _ending(t))},
        runs={t.name: runs for t in outputs if (runs := _runs(t))},
        channel_axes={t.name: axis for t in outputs if (axis := _channel_axis(t))},
        derived=derived,
        taps=[t.name for t in outputs if t.name in inner],
        weightless=[outputs[n].name for n in weightless],
    )


def _input_range(graph: Graph) -> int | None:
    """Return 255 or 1 if the first nodes normalise pixels that run up to that."""
    x, levels = graph.inputs[0], np.array([[0.0], [1.0]])  # what becomes of these, in each channel
    while (node := graph.sole_reader(x)) and elements(node.outputs[0]) == elements(x):
        if not is_op(node, *_MOVES):
            if (after := _apply(node, levels)) is None:
                break
            levels = after
        x = node.outputs[0]
    if not (gain := float(np.mean(levels[1] - levels[0]))) > 0:
        return None
    mean = -np.mean(levels[0]) / gain
    if 40 < 1 / gain < 300 or 50 < mean < 200:
        return 255
    return 1 if (0.3 < mean < 0.7 and gain > 1.5) or 200 < gain < 300 else None


def _apply(node: gs.Node, levels: Array) -> Array | None:
    """Return what a node that scales or shifts each channel makes of `levels`."""
    given = (constant(node, index) for index in range(len(node.inputs)))
    values: list[Any] = [None if value is None else value.ravel() for value in given]
    constants = [value for value in values if value is not None]
    if len(constants) != len(values) - 1 or any(len(value) not in (1, 3) for value in constants):
        return None
    operands = [levels if value is None else value for value in values]
    if is_op(node, "BatchNormalization"):
        x, scale, shift, mean, variance = operands
        return np.asarray((x - mean) / np.sqrt(variance + 1e-5) * scale + shift)
    if not is_op(node, "Add", "Sub", "Mul", "Div") or (node.op == "Div" and not operands[1].all()):
        return None
    functions = {"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Div": np.divide}
    return np.asarray(functions[node.op](*operands))


def _ending(tensor: gs.Tensor) -> str:
    """Return "Sigmoid", "Softmax" or INDEX if all of a tensor's values come from one of those."""
    node = producer(tensor)
    while node is not None and is_op(node, *_KEEP_RANGE):
        if node.op == "Cast" and is_float(tensor) and node.inputs[0].dtype in (np.int32, np.int64):
            return INDEX
        node = producer(node.inputs[0])
    if node is not None and is_op(node, "Concat"):
        first, *others = map(_ending, node.inputs)
        return first if all(other == first for other in others) else ""
    return node.op if node is not None and is_op(node, "Sigmoid", "Softmax") else ""


def _runs(output: gs.Tensor) -> list[tuple[int, str]]:
    """Return the width and ending of each part that a table of boxes is joined from."""
    rank = len(output.shape or ())
    for axis in (rank - 1, rank - 2)[: rank - 1] if rank in (2, 3) else ():
        node, own = _maker_of_axis(output, axis)
        if node is not None and is_op(node, "Concat"):
            widths = [part.shape and part.shape[own] for part in node.inputs]
            if all(isinstance(width, int) for width in widths) and widths[0] in (1, 2, 4):
                return [*zip(widths, map(_ending, node.inputs))]
    return []


def _channel_axis(output: gs.Tensor) -> int | None:
    """Return the axis of a map that a convolution's channels, or a softmax's classes, end up on."""
    for axis in (1, 3) if len(output.shape or ()) == 4 else ():
        node, own = _maker_of_axis(output, axis)
        if node is not None and is_op(node, "Softmax", "LogSoftmax"):
            if node.attrs.get("axis", -1) % len(node.inputs[0].shape) == own:
                return axis
        elif is_op(node, "Conv", "ConvTranspose") and own == 1:
            return axis
    return None


def _maker_of_axis(tensor: gs.Tensor, axis: int) -> tuple[gs.Node | None, int]:
    """Follow an axis back through the nodes that leave it alone, to the one that does not."""
    size = tensor.shape[axis]
    while (node := producer(tensor)) is not None and is_op(node, *_KEEP_AXES) and reads(node):
        before = max(reads(node), key=elements) if node.op in ELEMENTWISE else node.inputs[0]
        shape = tensor.shape
        places = [place for place, each in enumerate(before.shape or ()) if each == size]
        if node.op == "Transpose":
            places = [node.attrs.get("perm", range(len(shape))[::-1])[axis]]
        elif len(before.shape or ()) == len(shape) and node.op != "Reshape":
            places = [place for place in places if place == axis]
        if len(places) != 1:
            break
        tensor, axis = before, places[0]
    return node, axis


def _is_weightless(graph: Graph, index: int) -> bool:
    """Tell whether an output needs no learned layer beyond those of the outputs before it."""
    earlier = {node.name for node in order.needed(graph.nodes, graph.outputs[:index])}
    own = order.needed(graph.nodes, [graph.outputs[index]])
    return not any(is_learned(node) for node in own if node.name not in earlier)


def _is_derived(graph: Graph, index: int) -> bool:
    """Tell whether the outputs before one are all that it takes to compute it."""
    own = order.needed(graph.nodes, [graph.outputs[index]], graph.outputs[:index])
    given = {tensor.name for tensor in graph.inputs}
    return not any(tensor.name in given for node in own for tensor in reads(node))
