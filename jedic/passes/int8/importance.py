"""Estimate what an error in each channel does to the outputs, without gradients.

A channel's *importance* is the outputs' noise, as a share of their variance, that noise of
variance 1 in that channel causes. It is worked out backwards, as if all errors were independent.
"""

from __future__ import annotations

import math
from typing import Callable, NamedTuple

import numpy as np
import onnx_graphsurgeon as gs

from jedic.arrays import Array
from jedic.ir import Graph
from jedic.ir.activation_curves import sigmoid
from jedic.ir.affine import as_affine
from jedic.ir.nodes import constant, elements, is_op, producer, reads, writes
from jedic.passes.int8.channel_statistics import VALUES, ChannelStatistics
from jedic.passes.int8.channels import (
    channel_axis,
    channel_count,
    channel_kernel,
    gated_product,
    wires,
)
from jedic.passes.int8.scheme import is_learned, output_heads

Curve = Callable[[Array], Array]

_CELLS_ALIKE = 49  # of a deep map: each sees nearly all of the image, and errs as the others do


class Path(NamedTuple):
    """One way in which a tensor matters: through an activation, to channels of this importance."""

    curve: Curve | None
    importance: Array


def slopes(curve: Curve | None, values: Array) -> Array:
    if curve is None:
        return np.ones_like(values)
    nudge = 1e-3 * np.abs(values) + 1e-9
    return np.asarray((curve(values + nudge) - curve(values - nudge)) / (2 * nudge))


def head_results(graph: Graph) -> list[gs.Tensor]:
    """Return the last learned values, before any decoding mixes their units."""
    heads = output_heads(graph)
    return [n.outputs[0] for n in graph.nodes if n.name in heads and is_learned(n)] or graph.outputs


class Importance:
    """All heads count the same, so that a large one cannot drown a small one."""

    def __init__(self, graph: Graph, statistics: ChannelStatistics) -> None:
        self._statistics = statistics
        self.paths: dict[str, list[Path]] = {name: [] for name in statistics}
        heads = [tensor for tensor in head_results(graph) if tensor.name in statistics]
        for tensor in heads:
            self._spread(tensor, 1 / len(heads))
        for node in reversed(graph.nodes):
            if any(self.paths.get(tensor.name) for tensor in writes(node)):
                self._visit(node)

    def of(self, name: str) -> Array:
        shares = self._statistics[name].shares
        total = np.zeros(len(shares))
        for curve, importance in self.paths[name]:
            total += importance * (1 if curve is None else shares @ slopes(curve, VALUES) ** 2)
        return total

    def _add(self, tensor: gs.Tensor, importance: Array, curve: Curve | None = None) -> None:
        if tensor.name in self.paths:
            self.paths[tensor.name].append(Path(curve, importance))

    def _variance(self, tensor: gs.Tensor) -> Array:
        """A classifier's few values for each channel vary too little alone, so its power counts."""
        channels = self._statistics[tensor.name]
        return channels.variance + 1e-3 * channels.power + 1e-20

    def _spread(self, tensor: gs.Tensor, share: float) -> None:
        """Let noise as strong as the whole tensor cause this share at the outputs."""
        if tensor.name in self.paths:
            variance = self._variance(tensor)
            self._add(tensor, np.full(len(variance), share / variance.sum()))

    def _visit(self, node: gs.Node) -> None:
        sources, y = reads(node), node.outputs[0]
        if all(tensor.name in self.paths for tensor in (*sources, *writes(node))):
            if self._through_arithmetic(node, self.of(y.name)):
                return
            if found := wires(node):
                for source, taken, result, placed in found:
                    importance = np.zeros(channel_count(source))
                    importance[taken] = self.of(result.name)[placed] / _averaged(node)
                    self._add(source, importance)
                return
        results = [tensor for tensor in writes(node) if tensor.name in self.paths]
        share = sum(float(self.of(tensor.name) @ self._variance(tensor)) for tensor in results)
        for tensor in sources:
            self._spread(tensor, share / len(sources) if is_op(node, "Concat") else share)

    def _through_arithmetic(self, node: gs.Node, after: Array) -> bool:
        sources = reads(node)
        x = sources[0]
        if (kernel := channel_kernel(node)) is not None:
            squares = np.einsum("goit,goit->goi", kernel.weights, kernel.weights)
            self._add(x, np.einsum("goi,go->gi", squares, after.reshape(len(squares), -1)).ravel())
        elif any(channel_count(tensor) != len(after) for tensor in sources):
            return False
        elif (affine := as_affine(node)) is not None and channel_axis(x) == 1:
            self._add(x, after * affine.scale**2)
        elif (curve := _curve(node)) is not None:
            if not (is_op(node, "HardSigmoid", "Sigmoid") and gated_product(node)):
                self._add(x, after, curve)
        elif is_op(node, "Mul") and len(sources) == 2:
            for factor, other in (sources, sources[::-1]):
                gate = producer(other)
                gates = is_op(gate, "HardSigmoid", "Sigmoid") and gated_product(gate) is node
                if gates and (squash := _curve(gate)) is not None:
                    self._add(factor, after, _self_gated(squash))
                else:
                    self._add(factor, after * self._statistics[other.name].power)
        elif is_op(node, "Add", "Sub") and len(sources) == 1:
            self._add(x, after)
        else:
            return False
        return True


def _self_gated(gate: Curve) -> Curve:
    return lambda v: v * gate(v)


def _averaged(node: gs.Node) -> float:
    """Averaging weakens noise, but less than if neighbours' errors were independent."""
    if not is_op(node, "AveragePool", "GlobalAveragePool"):
        return 1.0
    alike = _CELLS_ALIKE if node.op == "GlobalAveragePool" else 1
    return math.sqrt(max(elements(node.inputs[0]) / elements(node.outputs[0]) / alike, 1))


def _curve(node: gs.Node) -> Curve | None:
    attrs = node.attrs
    if is_op(node, "LeakyRelu", "Relu"):
        slope = attrs.get("alpha", 0.01) if node.op == "LeakyRelu" else 0.0
        return lambda v: np.where(v > 0, v, slope * v)
    if is_op(node, "Clip") and len(reads(node)) == 1:
        low, high = (constant(node, index) for index in (1, 2))
        return lambda v: np.clip(
            v, -np.inf if low is None else low, np.inf if high is None else high
        )
    if is_op(node, "HardSigmoid"):
        return lambda v: np.clip(attrs.get("alpha", 0.2) * v + attrs.get("beta", 0.5), 0, 1)
    if is_op(node, "HardSwish"):
        return lambda v: v * np.clip(v / 6 + 0.5, 0, 1)
    return sigmoid if is_op(node, "Sigmoid") else np.tanh if is_op(node, "Tanh") else None
