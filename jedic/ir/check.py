"""What makes a graph legal."""

from __future__ import annotations

import onnx_graphsurgeon as gs

from jedic.errors import InputError
from jedic.ir.names import all_tensors
from jedic.ir.nodes import describe, reads, walk, writes


def check_structure(graph: gs.Graph) -> None:
    """Refuse duplicate names, and any tensor that is read before exactly one node has made it."""
    for kind, items in (("nodes", walk(graph.nodes)), ("tensors", all_tensors(graph))):
        seen = {""}
        for item in items:
            if item.name and item.name in seen:
                raise InputError(f"two {kind} are named {item.name!r}.", "Rename one of them.")
            seen.add(item.name)

    known = {tensor.name for tensor in graph.inputs}
    for node in graph.nodes:
        for tensor in reads(node):
            if tensor.name not in known:
                raise InputError(
                    f"{describe(node)} reads {tensor.name!r}, which nothing before it produces.",
                    "Connect that tensor to a node, or make it an input of the model.",
                )
        for tensor in writes(node):
            if tensor.name in known:
                raise InputError(
                    f"{describe(node)} writes {tensor.name!r}, which already has a source.",
                    "Give the node an output of its own.",
                )
            known.add(tensor.name)

    if not graph.outputs:
        raise InputError("the model has no outputs.", "Add one with graph.add_output(NAME).")
    for tensor in graph.outputs:
        if tensor.name not in known:
            raise InputError(
                f"nothing produces the output {tensor.name!r}.",
                "Connect it to a node, or take it out of the model's outputs.",
            )
