"""Bring a graph to opset 17, the newest that every JetPack from 5.1 parses.

ONNX's own converter cannot go down, renames tensors, and changes what an old Resize computes.
"""

from __future__ import annotations

import logging

import onnx
import onnx_graphsurgeon as gs

from jedic.errors import listed
from jedic.ir import OPSET, Graph
from jedic.ir.nodes import OWN_OPSET, is_standard, walk
from jedic.ir.shapes import ShapeInference, find_schema
from jedic.models.onnx.expansions import expansion_of
from jedic.models.onnx.newer import can_lower, lower
from jedic.models.onnx.older import can_raise, raise_node

_log = logging.getLogger(__name__)


def convert_opset(graph: Graph) -> None:
    if (opset := graph.opsets[""]) != OPSET:
        (_raise_all if opset < OPSET else _lower_each)(graph, opset)
        graph.refresh()


def _lower_each(graph: Graph, opset: int) -> None:
    """A node without a form in opset 17 keeps its own, and a tag says which that is."""
    shapes = ShapeInference(graph.opsets)
    _declare_opset(graph)
    for node in graph.nodes:
        shapes.visit(node)  # again, as an older onnx cannot see past an operator that it lacks
        if node.op.startswith(("DFT", "Pad", "Reduce", "Resize")) or _is_new(node):
            _pin_parameters(graph, node, shapes)
        if is_standard(node) and (expand := expansion_of(node)):
            with graph.replace(node) as new:
                expand(new, node)
            continue
        for each in filter(is_standard, walk([node])):
            if can_lower(each, opset):
                lower(graph, each, opset)
                each.attrs.pop(OWN_OPSET, None)
            elif schema := find_schema(each.op, opset):
                each.attrs[OWN_OPSET] = max(schema.since_version, OPSET + 1)


def _is_new(node: gs.Node) -> bool:
    return is_standard(node) and find_schema(node.op, OPSET) is None


def _raise_all(graph: Graph, opset: int) -> None:
    """Convert every node, or none. Any parser reads an older opset rightly."""
    if resizes := graph.find("Resize") if opset < 11 else ():
        shapes = ShapeInference(graph.opsets)
        shapes.visit_all(graph.nodes)
        for node in resizes:
            _pin_parameters(graph, node, shapes)
    top_level = {id(node) for node in graph.nodes}
    nodes = [node for node in walk(graph.nodes) if is_standard(node)]
    if stuck := {node.op for node in nodes if not can_raise(node, opset, id(node) in top_level)}:
        _log.warning(
            "%s stays at opset %d, as %s has no form in opset %d. TensorRT may refuse it.",
            graph.name,
            opset,
            listed(sorted(stuck)),
            OPSET,
        )
        return
    _declare_opset(graph)
    for node in nodes:
        raise_node(graph, node, opset)


def _declare_opset(graph: Graph) -> None:
    graph.gs.opset = OPSET
    graph.gs.import_domains = [onnx.helper.make_opsetid(*item) for item in graph.opsets.items()]


def _pin_parameters(graph: Graph, node: gs.Node, shapes: ShapeInference) -> None:
    """Axes, sizes and scales decide attributes. The file may compute them."""
    for index, tensor in enumerate(node.inputs):
        if index and tensor.inputs and (value := shapes.value(tensor)) is not None:
            graph.set_input(node, index, value)
