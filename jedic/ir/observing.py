"""See a graph's inner tensors as it runs, without holding them all at once."""

from __future__ import annotations

from typing import Any, Collection, Iterator, Mapping, NamedTuple, Sequence

import onnx_graphsurgeon as gs

from jedic.arrays import Array
from jedic.ir import order
from jedic.ir.evaluate import open_session
from jedic.ir.graph import Graph
from jedic.ir.nodes import elements, is_static, reads, writes

_PIECE_ELEMENTS = 2**25
_KEPT_PIECES = 2


class Piece(NamedTuple):
    nodes: Sequence[gs.Node]
    inputs: list[gs.Variable]
    outputs: list[gs.Variable]
    later: set[str]  # the tensors that the following pieces read


def chained(parts: Sequence[Sequence[gs.Node]], wanted: Collection[str]) -> list[Piece]:
    """Give runs of nodes the edges with which, one after another, they compute what is wanted."""
    pieces: list[Piece] = []
    later: set[str] = set()
    for nodes in reversed(parts):
        made = {t.name: t for node in nodes for t in writes(node)}
        inputs = {t.name: t for node in nodes for t in reads(node) if t.name not in made}
        outputs = [t for name, t in made.items() if name in later or name in wanted]
        pieces.insert(0, Piece(nodes, [*inputs.values()], outputs, later))
        later = (later - made.keys()) | inputs.keys()
    return pieces


class Observer:
    """Runs the graph in pieces: a rewritten YOLOv4 writes gigabytes for one frame."""

    def __init__(
        self,
        graph: Graph,
        watched: Collection[str],
        plugins: Sequence[str] = (),
        *,
        simulate: bool = False,
    ) -> None:
        self._watched = set(watched)
        wanted = [t for node in graph.nodes for t in writes(node) if t.name in self._watched]
        pieces = _pieces(order.needed(graph.nodes, wanted), self._watched)
        keep = len(pieces) <= _KEPT_PIECES  # memory that is given back must be faulted in again
        options: dict[str, Any] = {"keep_memory": keep, "plugins": plugins, "simulate": simulate}
        self._steps = [
            (open_session(*piece[:3], graph.opsets, **options), piece.later)
            for piece in chained(pieces, self._watched)
        ]

    def run(self, inputs: Mapping[str, Array]) -> Iterator[tuple[str, Array]]:
        """Yield each watched tensor's name and value."""
        yield from ((name, array) for name, array in inputs.items() if name in self._watched)
        values = dict(inputs)
        for session, needed_later in self._steps:
            results = session.run(values)
            yield from ((name, array) for name, array in results.items() if name in self._watched)
            values = {n: array for n, array in {**values, **results}.items() if n in needed_later}
            del results


def _pieces(nodes: Sequence[gs.Node], watched: Collection[str]) -> list[list[gs.Node]]:
    pieces: list[list[gs.Node]] = []
    size, divisible = _PIECE_ELEMENTS, True
    for node in nodes:
        if size >= _PIECE_ELEMENTS and divisible:
            pieces.append([])
            size = 0
        pieces[-1].append(node)
        size += sum(elements(tensor) for tensor in writes(node) if tensor.name in watched)
        divisible = divisible and all(map(is_static, writes(node)))
    return pieces


def tensor_values(
    graph: Graph, names: Collection[str], inputs: Mapping[str, Array], plugins: Sequence[str]
) -> dict[str, Array]:
    """Return the values of those of these tensors that the graph has."""
    tensors = (*graph.inputs, *(tensor for node in graph.nodes for tensor in writes(node)))
    if not (wanted := [tensor for tensor in tensors if tensor.name in names]):
        return {}
    nodes = order.needed(graph.nodes, wanted)
    return open_session(nodes, graph.inputs, wanted, graph.opsets, plugins=plugins).run(inputs)
