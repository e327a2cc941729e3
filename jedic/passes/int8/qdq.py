"""Write a scheme into a graph as QuantizeLinear and DequantizeLinear nodes.

Scales are symmetric with a zero point of 0, one for each tensor and one for each output channel
of the weights. Biases stay float. TensorRT refuses anything else.
"""

from __future__ import annotations

from typing import Collection

import numpy as np
import onnx_graphsurgeon as gs

from jedic.arrays import Array
from jedic.ir import Builder, Graph
from jedic.ir.nodes import is_op, producer, walk
from jedic.limits import INT8_LEVELS
from jedic.passes.int8.scheme import RANGES, DeviceOf, int8_device, is_weighted, quantized_reads

WEIGHTS_ON_GRID = "int8_weights"  # in metadata: the weights came from a quantized model


def insert_qdq(graph: Graph, device_of: DeviceOf, int8_edges: Collection[str] = ()) -> None:
    """Quantize the graph. Its inputs and outputs that are in `int8_edges` become INT8 tensors.

    Any other output of an INT8 layer on the DLA stays float, but is rounded as it would be there.

    Before:  x -> Conv(w) -> Relu -> y
    After:   x -> Q -> DQ -> Conv(w -> Q -> DQ) -> Relu -> y
    """
    round_activations(graph, device_of, int8_edges)
    quantize_weights(graph, device_of)
    graph.refresh()


def round_activations(graph: Graph, device_of: DeviceOf, int8_edges: Collection[str] = ()) -> None:
    ranges = graph.metadata.get(RANGES, {})
    pairs = [(node, t) for node, t in quantized_reads(graph, device_of) if t.name in ranges]
    arriving = {tensor.name for tensor in graph.inputs if tensor.name in int8_edges}

    rounded: dict[str, gs.Variable] = {}
    for node, tensor in pairs:
        if tensor.name in arriving:
            continue
        if tensor.name not in rounded:
            with graph.append() as new:
                rounded[tensor.name] = round_trip(new, tensor, ranges[tensor.name])
        graph.redirect(tensor, rounded[tensor.name], walk([node]))

    for tensor in (tensor for tensor in graph.inputs if tensor.name in arriving):
        parameters = _parameters(ranges[tensor.name], tensor.dtype)
        tensor.dtype = np.dtype(np.int8)
        with graph.insert_after(tensor) as new:
            new.op("DequantizeLinear", tensor, *parameters)
    for tensor in (tensor for tensor in graph.outputs if tensor.name in ranges):
        writer, value = producer(tensor), ranges[tensor.name]
        with graph.append() as new:
            if tensor.name in int8_edges:
                new.op("QuantizeLinear", tensor, *_parameters(value, tensor.dtype))
            elif writer is not None and int8_device(writer, device_of) == "dla":
                round_trip(new, tensor, value)
        if new.results:
            graph.swap_output(tensor, new.results[0])
    graph.refresh()


def quantize_weights(graph: Graph, device_of: DeviceOf) -> None:
    """Weights stay float, behind Q and DQ: TensorRT 8.5 does not read INT8 initializers."""
    for node in graph.find(
        where=lambda node: is_weighted(node) and bool(int8_device(node, device_of))
    ):
        weights = node.inputs[1]
        axis = _output_axis(node)
        scales = _weight_scales(weights.values, axis, bool(graph.metadata.get(WEIGHTS_ON_GRID)))
        if is_op(node, "ConvTranspose") and node.attrs.get("group", 1) > 1:
            scales = np.asarray(scales.max())  # its output channels lie along no one axis
        scales = scales.reshape(()) if scales.size == 1 else scales
        zeros = np.zeros(scales.shape, np.int8)
        with graph.append() as new:
            whole = new.op("QuantizeLinear", weights, scales, zeros, axis=axis)
            node.inputs[1] = new.op("DequantizeLinear", whole, scales, zeros, axis=axis)


def rounded_weights(weights: Array) -> Array:
    """Return the values that INT8 makes of the weights in a `LayerWeights`."""
    rows = weights.reshape(weights.shape[0] * weights.shape[1], -1)
    scales = _weight_scales(rows, 0, on_grid=False)[:, None]
    return np.asarray(np.round(rows / scales) * scales).reshape(weights.shape)


def round_trip(new: Builder, tensor: gs.Tensor, tensor_range: float) -> gs.Variable:
    parameters = _parameters(tensor_range, tensor.dtype)
    whole = new.op("QuantizeLinear", tensor, *parameters, name=f"{tensor.name}/int8")
    return new.op("DequantizeLinear", whole, *parameters, name=f"{tensor.name}/rounded")


def _parameters(tensor_range: float, dtype: np.dtype[np.generic]) -> tuple[Array, Array]:
    return np.array(tensor_range / INT8_LEVELS, dtype), np.array(0, np.int8)


def _output_axis(node: gs.Node) -> int:
    if node.op == "Conv" or node.attrs.get("transB"):
        return 0
    return 1 if node.op == "ConvTranspose" else len(node.inputs[1].shape) - 1


def _weight_scales(weights: Array, axis: int, on_grid: bool) -> Array:
    rows = np.moveaxis(weights, axis, 0).reshape(weights.shape[axis], -1)
    largest = np.abs(rows).max(axis=1)
    largest[largest == 0] = 1
    levels = np.full(len(rows), INT8_LEVELS)
    # Weights that were quantized before are multiples of some scale. Finding it loses nothing.
    unsolved = np.arange(len(rows) if on_grid else 0)
    for count in (INT8_LEVELS, INT8_LEVELS + 1, *range(INT8_LEVELS - 1, 0, -1)):
        if not unsolved.size:
            break
        steps = rows[unsolved] * (count / largest[unsolved, None])
        exact = ((np.abs(steps - np.round(steps)) < 1e-3) & (steps < INT8_LEVELS + 0.5)).all(axis=1)
        levels[unsolved[exact]] = count
        unsolved = unsolved[~exact]
    scales: Array = (largest / levels).astype(weights.dtype)
    return scales
