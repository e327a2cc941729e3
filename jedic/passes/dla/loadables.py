"""Count and size loadables: the connected pieces of a graph that a DLA core runs as one task."""

from __future__ import annotations

import math
from itertools import groupby
from typing import Sequence

import onnx_graphsurgeon as gs

from jedic.disjoint_sets import DisjointSets
from jedic.ir.nodes import STAGE, layer_of, producer, reads, writes
from jedic.targets import Dla

_CHANNEL_BLOCK_BYTES = 32  # CHW16 in FP16, CHW32 in INT8
_ALWAYS_FP16 = ("LRN", "Sigmoid", "Softmax", "Tanh")


def loadables(nodes: Sequence[gs.Node], *, within_stages: bool = False) -> list[list[gs.Node]]:
    """Return the connected pieces. `within_stages` lets no piece cross a cut."""
    homes = {node.name: within_stages and node.attrs[STAGE] for node in nodes}
    groups = DisjointSets()
    for node in nodes:
        sources = (source.name for source in map(producer, reads(node)) if source is not None)
        groups.merge(node.name, *(name for name in sources if homes.get(name) == homes[node.name]))
    pieces: dict[object, list[gs.Node]] = {}
    for node in nodes:
        pieces.setdefault(groups.find(node.name), []).append(node)
    return list(pieces.values())


def tensor_bytes(nodes: Sequence[gs.Node], precision: str) -> int:
    """Return the size of all that the nodes write. The limit allows for no reuse of memory."""
    total = 0
    for node in nodes:
        size = 1 if precision == "int8" and node.op not in _ALWAYS_FP16 else 2
        for batch, channels, *cells in (tensor.shape for tensor in writes(node)):
            blocks = math.ceil(channels * size / _CHANNEL_BLOCK_BYTES)
            total += batch * blocks * _CHANNEL_BLOCK_BYTES * math.prod(cells)
    return total


def within_memory(nodes: Sequence[gs.Node], precision: str, dla: Dla) -> list[list[gs.Node]]:
    """Divide sorted nodes into even runs that each fit a loadable, between layers if possible."""
    units: list[list[gs.Node]] = []
    for layer in (list(members) for _, members in groupby(nodes, layer_of)):
        fits = tensor_bytes(layer, precision) < dla.loadable_bytes
        units += [layer] if fits else [[node] for node in layer]
    sizes = [tensor_bytes(unit, precision) for unit in units]
    share = sum(sizes) / (sum(sizes) // dla.loadable_bytes + 1)

    runs: list[list[gs.Node]] = [[]]
    used = 0
    for unit, size in zip(units, sizes):
        if used and (used >= share or used + size >= dla.loadable_bytes):
            runs.append([])
            used = 0
        runs[-1] += unit
        used += size
    return runs
