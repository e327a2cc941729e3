"""Hand out names that nothing in a graph has yet."""

from __future__ import annotations

from collections import Counter
from typing import Iterable

import onnx_graphsurgeon as gs

from jedic.ir.nodes import bodies, walk


class Names:
    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken = {"", *taken}
        self._tries: Counter[str] = Counter()

    def fresh(self, hint: str) -> str:
        name = hint
        while name in self._taken:
            self._tries[hint] += 1
            name = f"{hint}_{self._tries[hint]}"
        self._taken.add(name)
        return name


def all_tensors(graph: gs.Graph) -> list[gs.Tensor]:
    """Return every named tensor once, the model's own inputs and outputs first."""
    found = [*graph.inputs, *graph.outputs]
    found += [tensor for node in graph.nodes for tensor in (*node.inputs, *node.outputs)]
    for node in graph.nodes:
        for body in bodies(node):
            found += all_tensors(body)
    return list({id(tensor): tensor for tensor in found if tensor.name}.values())


def make_names_unique(graph: gs.Graph) -> None:
    """Name unnamed nodes, and rename the later of two nodes or tensors that share a name."""
    for items in (list(walk(graph.nodes)), all_tensors(graph)):
        names = Names(item.name for item in items)
        seen = {""}
        for item in items:
            if item.name in seen:
                item.name = names.fresh(item.name or item.op)
            seen.add(item.name)
