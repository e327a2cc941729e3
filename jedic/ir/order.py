"""Put nodes in an order in which they can run."""

from __future__ import annotations

from typing import Iterable, Sequence

import onnx_graphsurgeon as gs

from jedic.errors import InputError
from jedic.ir.nodes import describe, producer, reads


def sort(nodes: Sequence[gs.Node]) -> list[gs.Node]:
    """Sort topologically, without recursion, and leave an order that is already valid alone."""
    waiting = {id(node) for node in nodes}
    on_path: set[int] = set()
    ordered = []
    for root in nodes:
        path = [root] if id(root) in waiting else []
        while path:
            node = path[-1]
            on_path.add(id(node))
            sources = (producer(tensor) for tensor in reads(node))
            source = next((source for source in sources if id(source) in waiting), None)
            if source is None:
                waiting.remove(id(node))
                ordered.append(path.pop())
            elif id(source) in on_path:
                raise InputError(
                    f"the graph has a cycle through {describe(source)}.",
                    "A node cannot read its own result; check the last edit.",
                )
            else:
                path.append(source)
    return ordered


def needed(
    nodes: Sequence[gs.Node], outputs: Iterable[gs.Tensor], given: Iterable[gs.Tensor] = ()
) -> list[gs.Node]:
    """Return, of sorted nodes, those that it takes to compute `outputs` from `given`."""
    available = {tensor.name for tensor in given}
    wanted = {tensor.name for tensor in outputs} - available
    kept = []
    for node in reversed(nodes):
        if any(tensor.name in wanted for tensor in node.outputs):
            kept.append(node)
            wanted.update(t.name for t in reads(node) if t.name not in available)
    return kept[::-1]
