"""Name a graph by its content."""

from __future__ import annotations

import hashlib

import numpy as np
import onnx_graphsurgeon as gs

from jedic.ir.graph import Graph
from jedic.ir.nodes import DEVICE, LAYER, PRECISION, is_op, layer_of, producer, reads, walk
from jedic.ir.to_onnx import export_node

_WINDOW = "strides", "dilations"


def content_digest(graph: Graph) -> str:
    """Cover all that it computes, with its layers and pins. Its stages do not enter."""
    edges = [(t.name, t.shape, str(t.dtype)) for t in (*graph.inputs, *graph.outputs)]
    digest = hashlib.sha256(ascii([edges, graph.opsets]).encode())
    for node in walk(graph.nodes):
        digest.update(export_node(node).SerializeToString())
        digest.update(ascii([node.attrs.get(tag) for tag in (LAYER, DEVICE, PRECISION)]).encode())
        for values in (tensor.values for tensor in node.inputs if isinstance(tensor, gs.Constant)):
            digest.update(f"{values.shape}{values.dtype}".encode())
            if values.dtype == object:  # texts
                digest.update(ascii(values.tolist()).encode())
            else:
                digest.update(values.ravel().view(np.uint8).data)
    return digest.hexdigest()


def architecture_digest(graph: Graph) -> str:
    """Cover the layers, how they are joined, and the shapes of their kernels.

    Training changes none of those, and neither does another batch or input size.
    """
    layers = []
    for layer in graph.layers:
        sources = (producer(tensor) for node in layer.nodes for tensor in reads(node))
        inputs = {layer_of(source) for source in sources if source is not None} - {None}
        kernels = [
            (tuple(node.inputs[1].shape), *map(tuple, (node.attrs.get(x, ()) for x in _WINDOW)))
            for node in layer.nodes
            if is_op(node, "Conv", "ConvTranspose", "Gemm", "MatMul")
            and isinstance(node.inputs[1], gs.Constant)
        ]
        layers.append(([node.op for node in layer.nodes], sorted(map(str, inputs)), kernels))
    return hashlib.sha256(ascii(layers).encode()).hexdigest()[:16]
