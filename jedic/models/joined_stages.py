"""A bundle's stages, joined into one graph again."""

from __future__ import annotations

import copy

import onnx

from jedic.bundle.reader import Bundle
from jedic.ir import Graph
from jedic.ir.cloning import Cloner
from jedic.ir.names import make_names_unique
from jedic.ir.nodes import DEVICE, PRECISION, STAGE
from jedic.models.calibration_cache import read_cache, read_factors, record_factors
from jedic.models.onnx import load_onnx


def load_bundle(bundle: Bundle) -> Graph:
    """Return what its reference run computes, with its task, and with no layer placed."""
    with bundle.held():
        bundle.check()
        graph = join_stages(bundle, quantized=True)
        graph.metadata = copy.deepcopy(bundle.manifest.metadata)
        if (cache := bundle.manifest.calibration_cache) is not None:
            record_factors(graph, read_factors(read_cache(bundle.file(cache))))
    for node in graph.nodes:
        for tag in (DEVICE, PRECISION, STAGE):
            node.attrs.pop(tag, None)
    return graph


def join_stages(bundle: Bundle, *, quantized: bool) -> Graph:
    """Return the stages' nodes, each tagged with its stage, and their INT8 ranges as metadata.

    With `quantized`, those of an INT8 stage are the ones with Q/DQ.
    """
    manifest = bundle.manifest
    with bundle.held():
        files = (
            stage.reference if quantized and stage.precision == "int8" else stage.onnx
            for stage in manifest.stages
        )
        parts = [load_onnx(bundle.file(str(file)), {}, None, None) for file in files]
    whole, cloner = parts[0].subgraph([], [], []), Cloner()
    whole.name, whole.metadata = manifest.model, {}
    edges = {
        t.name: whole.add_input(t.name, t.static_shape or (), t.dtype) for t in manifest.inputs
    }
    for index, part in enumerate(parts):
        for tensor in part.inputs:
            cloner.substitute(tensor, edges[tensor.name])
        for node in map(cloner.node, part.nodes):
            node.attrs[STAGE] = index
            whole.gs.nodes.append(node)
        edges.update({tensor.name: cloner.tensor(tensor) for tensor in part.outputs})
        for key, value in part.metadata.items():
            is_table = isinstance(value, dict)
            whole.metadata[key] = {**whole.metadata.get(key, {}), **value} if is_table else value
    domains = {domain: version for part in parts for domain, version in part.opsets.items()}
    whole.gs.import_domains = [onnx.helper.make_opsetid(*item) for item in domains.items()]
    whole.gs.outputs = [*edges.values()]  # first, so that they keep their names
    make_names_unique(whole.gs)  # constants and quantizers that stages share come twice
    whole.gs.outputs = [edges[tensor.name] for tensor in manifest.outputs]
    return whole
