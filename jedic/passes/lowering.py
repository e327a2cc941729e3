"""Put a stage's precision into the form that the back end at hand understands.

A bundle keeps float graphs and ranges, because that form is only known on the board.
"""

from __future__ import annotations

from typing import Mapping, NamedTuple

from jedic.ir import Graph
from jedic.ir.nodes import PRECISION
from jedic.passes.fp16.casts import convert_types
from jedic.passes.int8.qdq import insert_qdq
from jedic.passes.int8.scheme import RANGES
from jedic.passes.legalization import constant_ranges, legalize


class Lowered(NamedTuple):
    graph: Graph
    ranges: dict[str, float]  # implicit INT8 ranges; none when the graph carries Q/DQ
    precisions: dict[str, str]  # by node name, for the layers that weak typing must pin


def lower(
    graph: Graph,
    precision: str,
    *,
    strongly_typed: bool,
    dla: bool,
    io_types: Mapping[str, str],
    for_tensorrt: bool = True,
) -> Lowered:
    """Return a lowered copy. `io_types` has the inputs and outputs that are "float16" or "int8".

    Under weak typing the builder sets the types of the edges, except that a graph with Q/DQ
    states its INT8 edges itself: TensorRT does not take ranges beside Q/DQ.
    """
    graph = graph.copy()
    if for_tensorrt:
        legalize(graph, dla=dla)
    edges = {kind: {n for n, t in io_types.items() if t == kind} for kind in ("float16", "int8")}
    pins = {node.name: node.attrs.get(PRECISION, precision) for node in graph.nodes}
    implicit = precision == "int8" and dla and not strongly_typed
    ranges = dict(graph.metadata.get(RANGES, {})) if implicit else {}
    ranges.update(constant_ranges(graph, ranges))
    if precision == "int8" and not implicit:
        insert_qdq(graph, lambda node: "dla" if dla else "gpu", edges["int8"])
        # There a layer is INT8 only between Q and DQ, so FP16 needs no pin.
        pins = {name: pin for name, pin in pins.items() if pin == "fp32"}
    if strongly_typed:
        convert_types(graph, half=precision != "fp32", half_edges=edges["float16"])
        pins = {}
    return Lowered(graph, ranges, {name: pin for name, pin in pins.items() if pin != precision})
