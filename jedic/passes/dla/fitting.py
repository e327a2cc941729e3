"""Make the DLA's stages fit it: rewrite, then fall back."""

from __future__ import annotations

from typing import Mapping, NamedTuple, Sequence

import onnx_graphsurgeon as gs

from jedic.ir import Graph
from jedic.ir.nodes import DEVICE, STAGE, layer_of
from jedic.mapping import Assignment
from jedic.passes.dla.fallback import fall_back
from jedic.passes.dla.rewrites import REWRITTEN, Rewrite, rewrite_for_dla
from jedic.passes.dla.rules import refusal
from jedic.passes.placement import read_placement, write_placement
from jedic.targets import Dla


class Fit(NamedTuple):
    graph: Graph
    assignments: list[Assignment]
    rewrites: dict[Rewrite, list[int]]  # with the layers that each changed
    moves: dict[str, list[int]]  # layers that left the DLA, in whole or part, by the reason


def fit_to_dla(
    graph: Graph, assignments: Sequence[Assignment], dla: Dla, *, exact: bool, rewrite: bool = True
) -> Fit:
    """Return a copy of a tagged graph in which every DLA stage holds only what the DLA takes.

    Rewriting can create an island that then proves too small to keep. The GPU should get those
    layers as they were, so the attempt is repeated with them left alone.
    """
    moved_layers: dict[int, str] = {}

    def eligible(node: gs.Node) -> bool:
        in_dla_stage = STAGE in node.attrs and assignments[node.attrs[STAGE]].on_dla
        stays = node.attrs.get(DEVICE) != "gpu" and layer_of(node) not in moved_layers
        return rewrite and in_dla_stage and stays

    while True:
        attempt = graph.copy()
        rewrites = rewrite_for_dla(attempt, dla, eligible, exact=exact)
        stages, reasons = fall_back(read_placement(attempt, assignments), dla, moved_layers)
        in_vain = {
            layer_of(node) or 0: reasons[node.name]
            for node in attempt.nodes
            if node.attrs.pop(REWRITTEN, None) and node.name in reasons and not refusal(node, dla)
        }
        if not in_vain:
            return Fit(attempt, write_placement(stages), rewrites, _by_reason(attempt, reasons))
        moved_layers.update(in_vain)


def _by_reason(graph: Graph, reasons: Mapping[str, str]) -> dict[str, list[int]]:
    """List each layer once, under the first reason that one of its nodes has."""
    first: dict[int, str] = {}
    for node in graph.nodes:
        if node.name in reasons:
            first.setdefault(layer_of(node) or 0, reasons[node.name])
    moves: dict[str, list[int]] = {}
    for layer, reason in sorted(first.items()):
        moves.setdefault(reason, []).append(layer)
    return moves
