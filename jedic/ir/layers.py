"""Layers: the numbered groups of nodes that cuts and reports refer to.

Numbers are given once, at import, and never fall along an edge. So the nodes up to any layer
form a stage that needs nothing from later ones.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Iterable, Mapping, NamedTuple, Sequence

import onnx_graphsurgeon as gs

from jedic.ir.constants import constant_nodes
from jedic.ir.nodes import LAYER, is_static, layer_of, producer, reads, shape_text, writes
from jedic.ir.work import macs, parameters

MERGED = "merged_layers"  # in a graph's metadata: by an emptied layer, the one that has its nodes


class LayerInfo(NamedTuple):
    """What the nodes cannot tell about a layer."""

    type: str
    alias: int | None = None  # for a layer without nodes: the one that it passes on


@dataclass(frozen=True, repr=False)
class Layer:
    index: int
    type: str
    nodes: Sequence[gs.Node]  # none for a darknet head, a dropout or a route with one source
    output: gs.Tensor

    def __repr__(self) -> str:
        return (
            f"<Layer {self.index} {self.type}: {self.output.name} {shape_text(self.output_shape)}>"
        )

    @property
    def name(self) -> str:
        return str(self.nodes[0].name if self.nodes else self.output.name)

    @property
    def output_shape(self) -> list[int | None] | None:
        if self.output.shape is None:
            return None
        return [size if isinstance(size, int) else None for size in self.output.shape]

    @property
    def macs(self) -> int:
        return sum(map(macs, self.nodes))

    @property
    def parameters(self) -> int:
        return sum(map(parameters, self.nodes))


def group_layers(graph: gs.Graph, table: Sequence[LayerInfo]) -> list[Layer]:
    members: list[list[gs.Node]] = [[] for _ in table]
    for node in graph.nodes:
        if (index := layer_of(node)) is not None:
            members[index].append(node)
    layers: list[Layer] = []
    for index, (info, nodes) in enumerate(zip(table, members)):
        source = index - 1 if info.alias is None else info.alias
        if nodes:
            output = writes(nodes[-1])[0]
        else:
            output = layers[source].output if 0 <= source < index else graph.inputs[0]
        layers.append(Layer(index, info.type, nodes, output))
    return layers


ELEMENTWISE = frozenset({
    "Abs", "Add", "And", "BatchNormalization", "Cast", "Ceil", "Celu", "Clip", "Cos",
    "DequantizeLinear", "Div", "Dropout", "Elu", "Equal", "Erf", "Exp", "Floor", "Gelu", "Greater",
    "GreaterOrEqual", "HardSigmoid", "HardSwish", "Identity", "LeakyRelu", "Less", "LessOrEqual",
    "Log", "Max", "Mean", "Min", "Mish", "Mod", "Mul", "Neg", "Not", "Or", "Pow", "PRelu",
    "QLinearLeakyRelu", "QLinearSigmoid", "QuantizeLinear", "Reciprocal", "Relu", "Round", "Selu",
    "Sigmoid", "Sign", "Sin", "Softplus", "Softsign", "Sqrt", "Sub", "Sum", "Swish", "Tanh",
    "ThresholdedRelu", "Where", "Xor",
})  # fmt: skip


def number_layers(nodes: Sequence[gs.Node], table: list[LayerInfo]) -> None:
    """Give sorted nodes their layers, and extend the table to match.

    In a graph without numbers, an elementwise node whose variable inputs all come from one layer
    joins it, and any other node opens a layer. In a numbered graph, a new node joins the latest
    layer that it reads, so that existing numbers keep their meaning.
    """
    first_numbering = not table
    constants = constant_nodes(nodes)
    fixed = {id(node) for node in constants}
    for node in constants:
        node.attrs.pop(LAYER, None)
    for node in nodes:
        if id(node) in fixed:
            continue
        sources = [producer(tensor) for tensor in reads(node)]
        layers = {-1 if s is None else s.attrs[LAYER] for s in sources if id(s) not in fixed}
        latest = max(layers, default=-1)
        if not first_numbering:
            node.attrs[LAYER] = min(max(latest, node.attrs.get(LAYER, 0)), len(table) - 1)
        elif node.op in ELEMENTWISE and len(layers) == 1 and latest >= 0:
            node.attrs[LAYER] = latest
        else:
            node.attrs[LAYER] = len(table)
            table.append(LayerInfo(node.op))


def after_merging(metadata: Mapping[str, Any], numbers: Iterable[int]) -> list[int]:
    """Return the layers that now hold the nodes of these."""
    return [metadata.get(MERGED, {}).get(str(number), number) for number in numbers]


def layer_span(nodes: Sequence[gs.Node]) -> tuple[int, int]:
    """Return the first and last layer that any of these nodes belongs to."""
    layers = [layer for layer in map(layer_of, nodes) if layer is not None]
    return min(layers, default=0), max(layers, default=0)


def crossings(graph: gs.Graph, count: int) -> list[list[gs.Variable]]:
    """Return, for each of `count` layers, the tensors that a cut after it would hand over."""
    last_read: dict[str, tuple[gs.Variable, int]] = {}
    for node in graph.nodes:
        if (layer := layer_of(node)) is not None:
            for tensor in reads(node):
                last_read[tensor.name] = tensor, max(layer, last_read.get(tensor.name, (0, 0))[1])
    crossing: list[list[gs.Variable]] = [[] for _ in range(count)]
    for tensor, last in last_read.values():
        source = producer(tensor)
        first = 0 if source is None else layer_of(source)
        for layer in () if first is None else range(first, last):
            crossing[layer].append(tensor)
    return crossing


def can_cross(tensors: Sequence[gs.Variable]) -> bool:
    """Tell whether a cut is legal: buffers between stages are allocated ahead of the data."""
    return bool(tensors) and all(map(is_static, tensors))
