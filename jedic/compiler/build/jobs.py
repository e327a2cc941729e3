"""Lower a graph into the job that a back end builds."""

from __future__ import annotations

from dataclasses import replace
from typing import Mapping

import msgspec
import numpy as np
import onnx_graphsurgeon as gs

from jedic.backends.backend import Backend, Job
from jedic.bundle.manifest import Stage
from jedic.bundle.plans import Layout
from jedic.ir import Graph
from jedic.ir.nodes import PRECISION, constant, is_op, layer_of, producer
from jedic.limits import INT8_LEVELS
from jedic.mapping import kind_of
from jedic.passes.dla.rules import int8_refusal
from jedic.passes.lowering import lower
from jedic.runtime.machine import this_target


def distrusted_in_int8(graph: Graph, stage: Stage) -> list[tuple[gs.Node, str]]:
    """Return the nodes that this board's DLA should run in FP16, and why. A user's choice holds."""
    if stage.precision != "int8" or (dla := this_target().dla) is None:
        return []
    free = (node for node in graph.nodes if PRECISION not in node.attrs)
    return [(node, reason) for node in free if (reason := int8_refusal(node, dla))]


def lowered_job(
    blank: Job,
    graph: Graph,
    layouts: Mapping[str, Layout],
    boundaries: Mapping[str, str],
    backend: Backend,
) -> Job:
    """Write the lowered graph to the file that `blank` names, and fill in what follows from it."""
    io_types = {name: x.dtype for name, x in layouts.items() if x.dtype == boundaries.get(name)}
    layers = {node.name: layer_of(node) for node in graph.nodes}
    precision, dla = blank.stage.precision, kind_of(blank.device) == "dla"
    lowered = lower(
        graph,
        precision,
        strongly_typed=backend.strongly_typed(),
        dla=dla,
        io_types=io_types,
        for_tensorrt=backend.legalizes,
    )
    lowered.graph.save(blank.onnx)
    layouts = dict(layouts)
    for name in (name for name, dtype in io_types.items() if dtype == "int8"):
        scale = _int8_step(lowered.graph, lowered.ranges, name)
        layouts[name] = msgspec.structs.replace(layouts[name], scale=scale)
    return replace(
        blank,
        layers={node.name: layers.get(node.name) for node in lowered.graph.nodes},
        layouts=layouts,
        ranges=lowered.ranges,
        precisions=lowered.precisions,
        sparse=precision != "fp32" and any(map(_is_sparse, graph.nodes)),
    )


def _int8_step(graph: Graph, ranges: Mapping[str, float], name: str) -> float | None:
    """Return the scale of an INT8 edge, for `verify` to read it by. A writer always knows it."""
    if name in ranges:
        return ranges[name] / INT8_LEVELS
    node = producer(graph.tensor(name))
    scale = constant(node, 1) if is_op(node, "QuantizeLinear") else None
    return None if scale is None else float(scale.item())


def _is_sparse(node: gs.Node) -> bool:
    """Tell whether the weights were pruned 2:4. Emptier ones, as a shuffle's, only move values."""
    weights = constant(node, 1) if is_op(node, "Conv", "Gemm", "MatMul") else None
    if weights is None or weights.ndim < 2:
        return False
    inputs_first = node.op == "MatMul" or (node.op == "Gemm" and not node.attrs.get("transB"))
    rows = np.moveaxis(weights, -2 if inputs_first else 1, -1)
    if rows.shape[-1] % 4 or not weights.size / 4 < np.count_nonzero(weights) <= weights.size / 2:
        return False
    return bool(np.count_nonzero(rows.reshape(-1, 4), axis=1).max() <= 2)
