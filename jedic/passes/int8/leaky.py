"""Negate the channels that a LeakyRelu only ever shrinks.

The DLA rounds before and after the activation, with one limit for both. A channel that is never
positive so loses over three bits. Negated and shrunk by the convolution, it passes unchanged.
"""

from __future__ import annotations

from typing import Mapping, Sequence

import numpy as np
import onnx_graphsurgeon as gs

from jedic.arrays import Array
from jedic.ir import Graph
from jedic.ir.nodes import producer
from jedic.passes.int8.channel_statistics import observe
from jedic.passes.int8.channels import channel_axis, channel_count, channel_kernel
from jedic.passes.int8.samples import Sample, SampleReader
from jedic.passes.int8.scheme import DeviceOf

_HARMLESS = 0.01  # of a channel's variance, that its rare positive values may hold


def negatable(graph: Graph) -> dict[str, gs.Node]:
    """Return the LeakyRelus that have only convolutions on both sides, by their input's name."""

    def lies_between_kernels(node: gs.Node) -> bool:
        x, y, source = node.inputs[0], node.outputs[0], producer(node.inputs[0])
        alone = graph.sole_reader(x) is node and not graph.is_output(y)
        return alone and source is not None and all(map(channel_kernel, (source, *y.outputs)))

    return {n.inputs[0].name: n for n in graph.find("LeakyRelu", where=lies_between_kernels)}


def negative_channels(
    graph: Graph, device_of: DeviceOf, reader: SampleReader, frames: Sequence[Sample]
) -> dict[str, Array]:
    """Return a mask of the channels to negate, for each LeakyRelu's input on the DLA."""
    leaky = {name: node for name, node in negatable(graph).items() if device_of(node) == "dla"}
    powers = {name: np.zeros((2, channel_count(node.inputs[0]))) for name, node in leaky.items()}
    for name, values in observe(graph, leaky, reader, frames if leaky else ()):
        rows = np.moveaxis(values, channel_axis(leaky[name].inputs[0]), 0)
        rows = rows.reshape(len(rows), -1)
        powers[name] += np.square(np.maximum(rows, 0)).mean(axis=1), rows.var(axis=1)
    return {
        name: positive < _HARMLESS * _slope(leaky[name]) ** 2 * variance
        for name, (positive, variance) in powers.items()
    }


def negate_channels(graph: Graph, masks: Mapping[str, Array]) -> dict[str, Array]:
    """Change nothing but those channels' positive values. Return the factors that result."""
    factors = {}
    for name, leaky in negatable(graph).items():
        if name in masks and masks[name].any():
            result, source = leaky.outputs[0], producer(leaky.inputs[0])
            factors[name] = np.where(masks[name], -_slope(leaky), 1.0)
            factors[result.name] = np.where(masks[name], -1.0, 1.0)
            _rescale(graph, source, 1, factors[name])
            for node in list(result.outputs):
                _rescale(graph, node, factors[result.name], 1)
    return factors


def _slope(leaky: gs.Node) -> float:
    return float(leaky.attrs.get("alpha", 0.01))


def _rescale(graph: Graph, node: gs.Node, inputs: Array | int, outputs: Array | int) -> None:
    kernel = channel_kernel(node)
    assert kernel is not None
    before, after = (np.ones(channel_count(t)) for t in (node.inputs[0], node.outputs[0]))
    kernel.rescaled(inputs * before, outputs * after).store(graph, node)
