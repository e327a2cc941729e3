"""Give each channel a factor of its own, and leave what the graph computes as it was.

INT8 has one scale for a tensor. A factor that a convolution puts on a channel, and that its readers
take off again, gives each channel a scale of its own at no cost. Nodes in between must commute
with it, so the channels that they join form a group with one factor.
"""

from __future__ import annotations

from typing import Collection, Iterator, Mapping, NamedTuple

import numpy as np
import onnx_graphsurgeon as gs

from jedic.arrays import Array
from jedic.ir import Graph
from jedic.ir.activation_curves import activation_ending_at
from jedic.ir.affine import as_affine, scale_and_shift
from jedic.ir.nodes import (
    PRECISION,
    attributes,
    constant,
    is_float,
    is_op,
    is_static,
    layer_of,
    operand,
    producer,
    reads,
    writes,
)
from jedic.passes.int8.layer_weights import LayerWeights, along, kernel_of
from jedic.passes.int8.scheme import DeviceOf, is_learned, trunk

FIXED = 0  # the group of channels whose factor must stay 1

_GATES = ("HardSigmoid", "Sigmoid")
_CURVES = ("Celu", "Clip", "Elu", "HardSwish", "Selu", "Softplus", "Tanh")
_POOLS = ("AveragePool", "GlobalAveragePool", "GlobalMaxPool", "MaxPool", "Resize")
_KEEP_ORDER = ("Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze")


class Wire(NamedTuple):
    """Channels of a node's input that reach its output, and take any factor along."""

    source: gs.Tensor
    taken: slice
    result: gs.Tensor
    placed: slice


def channel_axis(tensor: gs.Tensor) -> int:
    """Maps have their channels first, and tokens last."""
    return 1 if len(tensor.shape) >= 4 and not _is_tokens(tensor) else len(tensor.shape) - 1


def _is_tokens(tensor: gs.Tensor) -> bool:
    is_normalized = any(is_op(node, "LayerNormalization") for node in tensor.inputs)
    return is_normalized or any(is_op(x, "MatMul") and is_learned(x) for x in tensor.outputs)


def channel_count(tensor: gs.Tensor) -> int:
    return int(tensor.shape[channel_axis(tensor)]) if tensor.shape else 1


def has_channels(tensor: gs.Tensor) -> bool:
    return isinstance(tensor, gs.Variable) and is_float(tensor) and is_static(tensor)


def channel_tensors(graph: Graph) -> dict[str, gs.Variable]:
    computed = (t for node in graph.nodes if layer_of(node) is not None for t in writes(node))
    return {t.name: t for t in (*graph.inputs, *computed) if has_channels(t) and all(t.shape)}


def decoded_tensors(graph: Graph) -> set[str]:
    """Return those past the last learned layers. No reader can undo a factor on their channels."""
    learned = {node.name for node in graph.nodes if is_learned(node)}
    inner = learned | trunk(graph)
    return {
        t.name for node in graph.nodes if learned and node.name not in inner for t in writes(node)
    }


def wires(node: gs.Node) -> list[Wire]:
    """Return how a node hands channels on, or nothing if it does more to them than that."""
    sources, results, whole = reads(node), writes(node), slice(None)
    if not sources or not all(has_channels(t) and len(t.shape) > 1 for t in (*sources, *results)):
        return []
    x, y = sources[0], results[0]
    if len({channel_axis(tensor) for tensor in (*sources, *results)}) > 1:
        return []
    axis = node.attrs.get("axis", 0) % len(x.shape)
    if is_op(node, "Concat", "Split") and axis == channel_axis(x):
        if node.op == "Split":
            return [Wire(x, span, part, whole) for part, span in _spans(results)]
        joins_constants = any(isinstance(tensor, gs.Constant) for tensor in node.inputs)
        return [Wire(t, whole, y, span) for t, span in _spans(node.inputs * (not joins_constants))]
    if is_op(node, "Slice"):
        taken = _sliced_channels(node)
        return [] if taken is None else [Wire(x, taken, y, whole)]
    if any(channel_count(tensor) != channel_count(y) for tensor in (*sources, *results)):
        return []
    if is_op(node, "Mul") and len(sources) == 2:
        gated = sources[1] if is_op(producer(x), "Clip", *_GATES) else x
        return [Wire(gated, whole, y, whole)]
    commutes = _commutes(node, x, y)
    return [Wire(t, whole, part, whole) for t in sources for part in results if commutes]


def _spans(parts: list[gs.Tensor]) -> Iterator[tuple[gs.Tensor, slice]]:
    start = 0
    for part in parts:
        yield part, slice(start, start + channel_count(part))
        start += channel_count(part)


def _sliced_channels(node: gs.Node) -> slice | None:
    if len(reads(node)) > 1:
        return None
    x, (starts, ends, axes, steps) = node.inputs[0], (constant(node, i) for i in range(1, 5))
    assert starts is not None
    assert ends is not None
    for index, axis in enumerate(range(len(starts)) if axes is None else axes):
        if axis % len(x.shape) == channel_axis(x):
            return slice(starts[index], ends[index], 1 if steps is None else steps[index])
    return slice(None)


def _commutes(node: gs.Node, x: gs.Tensor, y: gs.Tensor) -> bool:
    if is_op(node, "Add", "Concat", "Max", "Min", "Sub", "Sum"):
        return not any(isinstance(tensor, gs.Constant) for tensor in node.inputs)
    if len(reads(node)) > 1 or x is not node.inputs[0]:
        return False
    if is_op(node, "Pad"):
        pads, fill = constant(node, 1), constant(node, 2)
        unmoved = pads is not None and not pads.reshape(2, -1)[:, channel_axis(x)].any()
        return unmoved and operand(node, 3) is None and (fill is None or not fill.any())
    if is_op(node, *_POOLS, *_KEEP_ORDER):
        crops = node.attrs.get("coordinate_transformation_mode") == "tf_crop_and_resize"
        return channel_axis(x) == 1 and x.shape[0] == y.shape[0] and not crops
    return is_op(node, "LeakyRelu", "PRelu", "Relu", "Split")


class ChannelGroups:
    """Numbers the channels of each tensor, so that those that must share a factor share a number.

    An activation that does not commute fixes them at 1, unless it is among the `bypassed`.
    """

    def __init__(self, graph: Graph, bypassed: Collection[str] = ()) -> None:
        self._groups: dict[str, Array] = {}
        self.count = FIXED + 1
        self._decoded = decoded_tensors(graph)
        for name, tensor in channel_tensors(graph).items():
            count = 1 if name in self._decoded else channel_count(tensor)
            self._groups[name] = self.count + np.arange(count)
            self.count += count
        self._pairs = [np.zeros((2, 0), int)]
        for tensor in (*graph.inputs, *graph.outputs):
            self._fix(tensor)
        for node in graph.nodes:
            self._visit(node, node.name in bypassed)
        self._merge()

    def __getitem__(self, name: str) -> Array:
        return self._groups[name]

    def __contains__(self, name: str) -> bool:
        return name in self._groups

    def __iter__(self) -> Iterator[str]:
        return iter(self._groups)

    def _visit(self, node: gs.Node, is_bypassed: bool) -> None:
        loose: list[gs.Tensor] = []
        known = all(tensor.name in self._groups for tensor in (*reads(node), *writes(node)))
        known = known and not any(tensor.name in self._decoded for tensor in writes(node))
        if not known or node.attrs.get(PRECISION) == "fp32":  # whose values FP16 cannot hold
            pass
        elif is_bypassed:
            loose = [freed_by(node)]
        elif _scales_freely(node):
            loose = [*writes(node), *([] if node.op == "LayerNormalization" else reads(node))]
        else:
            for source, taken, result, placed in wires(node):
                self._pairs.append(np.stack([self[source.name][taken], self[result.name][placed]]))
                loose += [source, result]
            if is_op(node, "Mul") and node.inputs[0] is node.inputs[1]:
                loose = []
        for tensor in (*reads(node), *writes(node)):
            if not any(tensor is each for each in loose):
                self._fix(tensor)

    def _fix(self, tensor: gs.Tensor) -> None:
        if (own := self._groups.get(tensor.name)) is not None:
            self._pairs.append(np.stack([own, np.full_like(own, FIXED)]))

    def _merge(self) -> None:
        """Spread the lowest number over each connected set of channels."""
        first, second = np.concatenate(self._pairs, axis=1)
        lowest = np.arange(self.count)
        while (lowest[first] != lowest[second]).any():
            np.minimum.at(lowest, first, lowest[second])
            np.minimum.at(lowest, second, lowest[first])
            lowest = lowest[lowest]
        kinds, numbers = np.unique(lowest, return_inverse=True)
        self._groups = {name: numbers[own] for name, own in self._groups.items()}
        self.count = len(kinds)


def channel_kernel(node: gs.Node) -> LayerWeights | None:
    """Return a node's weights, if they lead from its input's channels to its output's."""
    kernel = kernel_of(node)
    if kernel is None or not all(map(has_channels, (node.inputs[0], node.outputs[0]))):
        return None
    axes = {channel_axis(tensor) for tensor in (node.inputs[0], node.outputs[0])}
    return kernel if axes == {kernel.data_axis} else None


def _scales_freely(node: gs.Node) -> bool:
    if is_op(node, "LayerNormalization"):
        gamma = constant(node, 1)
        return len(reads(node)) == len(writes(node)) == 1 and gamma is not None and gamma.ndim == 1
    affine = as_affine(node)
    if affine is not None:
        return channel_axis(affine.x) == channel_axis(node.outputs[0]) == 1
    return channel_kernel(node) is not None


def obstacles(graph: Graph, device_of: DeviceOf) -> list[gs.Node]:
    """Return the activations that factors can bypass, at the price of one more multiplication.

    It takes them off before a sigmoid that multiplies its own input, as in SiLU. After any other
    it puts them on, which helps only on the GPU, where nothing is rounded in between.
    """
    return graph.find(
        where=lambda node: (
            (is_op(node, *_GATES) and gated_product(node) is not None)
            or (device_of(node) == "gpu" and _ends_an_activation(node))
        )
    )


def _ends_an_activation(node: gs.Node) -> bool:
    """Arithmetic on tokens counts too: it ends a layer norm that is spelt out."""
    if not is_op(node, "Add", "Div", "Mul", *_CURVES) or not has_channels(node.outputs[0]):
        return False
    return not _scales_freely(node) and (not wires(node) or bool(activation_ending_at(node)))


def freed_by(obstacle: gs.Node) -> gs.Tensor:
    """Return the tensor whose channels get factors when this is bypassed."""
    return obstacle.inputs[0] if is_op(obstacle, *_GATES) else obstacle.outputs[0]


def gated_product(gate: gs.Node) -> gs.Node | None:
    readers = gate.outputs[0].outputs
    if len(readers) == 1 and is_op(readers[0], "Mul") and has_channels(gate.inputs[0]):
        return readers[0] if any(t is gate.inputs[0] for t in readers[0].inputs) else None
    return None


def scale_channels(graph: Graph, factors: Mapping[str, Array], device_of: DeviceOf) -> list[str]:
    """Fold factors that respect the groups into the weights. Return the sigmoids' new inputs.

    Before:  Conv(w, b) -> Relu -> Conv(v)           z -> Sigmoid -> Mul(z, .)
    After:   Conv(g w, g b) -> Relu -> Conv(v / g)   g z -> Mul(1 / g) -> Sigmoid -> Mul(g z, .)
    """
    added = []
    for node in graph.nodes:
        if not any(tensor.name in factors for tensor in (*reads(node), *writes(node))):
            continue
        x, y = reads(node)[0], node.outputs[0]
        before, after = (factors.get(t.name, np.ones(channel_count(t))) for t in (x, y))
        if (kernel := channel_kernel(node)) is not None:
            kernel.rescaled(1 / before, after).store(graph, node)
        elif is_op(node, "LayerNormalization"):
            for index in (i for i in (1, 2) if operand(node, i) is not None):
                values = node.inputs[index].values
                graph.set_input(node, index, (values * after).astype(values.dtype))
        elif y.name in factors and _ends_an_activation(node):
            factor = along(after, channel_axis(y), len(y.shape)).astype(y.dtype)
            with graph.replace(node) as new:
                new.op("Mul", new.op(node.op, *node.inputs, **attributes(node)), factor)
        elif (affine := as_affine(node)) is not None:
            with graph.replace(node) as new:
                scale_and_shift(new, x, affine.scale * after / before, affine.shift * after)
        elif is_op(node, *_GATES):
            with graph.replace(node) as new:
                if device_of(node) == "dla":
                    plain = scale_and_shift(new, x, 1 / before)
                else:  # TensorRT fuses a Mul with the rest of the activation
                    undo = along(1 / before, channel_axis(x), len(x.shape))
                    plain = new.op("Mul", x, undo.astype(x.dtype))
                new.op(node.op, plain, **attributes(node))
            added.append(plain.name)
    graph.refresh()
    return added


def without_factors(tensor: gs.Tensor, values: Array, factors: Mapping[str, Array]) -> Array:
    """Return what a tensor's values would be in the graph as it was before."""
    if tensor.name not in factors:
        return values
    return np.asarray(values / along(factors[tensor.name], channel_axis(tensor), values.ndim))
