"""Make the DLA's stages fit it, by rewrites and then fallback, and say how each layer fares."""

from __future__ import annotations

from typing import Collection, Mapping, NamedTuple, Sequence

import onnx_graphsurgeon as gs

from jedic.bundle.report import Move, Rewrite
from jedic.errors import InputError, listed
from jedic.ir import Graph
from jedic.ir.graph import require_graph
from jedic.ir.nodes import DEVICE, PRECISION, STAGE, layer_of
from jedic.ir.work import macs
from jedic.mapping import Assignment
from jedic.passes.dla.fallback import fall_back
from jedic.passes.dla.rewrites import REWRITTEN, rewrite_for_dla
from jedic.passes.dla.rules import refusal
from jedic.passes.int8.qdq import WEIGHTS_ON_GRID
from jedic.passes.int8.scheme import int8_rules, output_heads, trunk
from jedic.passes.partition.cuts import tag_stages
from jedic.passes.partition.placement import read_placement, write_placement
from jedic.passes.simplify import simplify
from jedic.targets import TARGETS, Dla, find_target


class Fit(NamedTuple):
    graph: Graph
    assignments: list[Assignment]
    rewrites: list[Rewrite]
    moves: list[Move]  # layers that left the DLA, in whole or part
    left_alone: Collection[int]  # layers that were not worth rewriting


def fit_to_dla(graph: Graph, target: str = "orin", *, exact: bool = False) -> list[Move]:
    """Simplify a graph, and rewrite it for a board's DLA. Return what stays on the GPU, and why.

    With `exact`, no activation is approximated.
    """
    if (dla := find_target(target).dla) is None:
        boards = [name for name, board in TARGETS.items() if board.dla]
        raise InputError(f"target {target} has no DLA.", f"Choose from: {listed(boards)}.")
    require_graph(graph)
    graph.refresh()
    simplify(graph)
    tag_stages(whole := graph.copy(), ())
    fit = fit_stages(whole, [Assignment(("dla0",), precision="fp16")], dla, exact=exact)
    rewrite_for_dla(graph, dla, lambda node: layer_of(node) not in fit.left_alone, exact=exact)
    for node in graph.nodes:
        node.attrs.pop(REWRITTEN, None)
    return fit.moves


def fit_stages(
    graph: Graph,
    assignments: Sequence[Assignment],
    dla: Dla,
    *,
    exact: bool,
    rewrite: bool = True,
    on_gpu: Mapping[int, str] | None = None,
) -> Fit:
    """Return a copy of a tagged graph in which every DLA stage holds only what the DLA takes.

    Rewriting can create an island that then proves too small to keep. The GPU should get those
    layers as they were, so the attempt is repeated with them left alone. So are those that
    are `on_gpu` from the start, each for its reason.
    """
    moved_layers = dict(on_gpu or {})

    def moved(node: gs.Node) -> str | None:
        return moved_layers.get(layer_of(node) or 0)

    def eligible(node: gs.Node) -> bool:
        in_dla_stage = STAGE in node.attrs and assignments[node.attrs[STAGE]].on_dla
        stays = node.attrs.get(DEVICE) != "gpu" and layer_of(node) not in moved_layers
        return rewrite and in_dla_stage and stays

    while True:
        attempt = graph.copy()
        rewrites = rewrite_for_dla(attempt, dla, eligible, exact=exact)
        stages, reasons = fall_back(read_placement(attempt, assignments), dla, moved)
        in_vain = {
            layer_of(node) or 0: reasons[node.name]
            for node in attempt.nodes
            if node.attrs.pop(REWRITTEN, None) and node.name in reasons and not refusal(node, dla)
        }
        if not in_vain:
            break
        moved_layers.update(in_vain)
    applied = [Rewrite(name=r.name, layers=x, max_error=r.max_error) for r, x in rewrites.items()]
    return Fit(attempt, write_placement(stages), applied, _moves(attempt, reasons), moved_layers)


def move_to_gpu(
    graph: Graph, assignments: Sequence[Assignment], dla: Dla, reasons: Mapping[str, str]
) -> tuple[list[Assignment], list[Move]]:
    """Take these nodes, by name, off the DLA of a graph that fits it already."""
    placed = read_placement(graph, assignments)
    stages, why = fall_back(placed, dla, lambda node: reasons.get(node.name))
    return write_placement(stages), _moves(graph, why)


def slow_heads(graph: Graph, nodes: Sequence[gs.Node], dla: Dla) -> list[gs.Node]:
    """Return the heads among these INT8 nodes that would be slow in FP16, unless they are most."""
    if not dla.slow_fp16 or graph.metadata.get(WEIGHTS_ON_GRID):
        return []
    last = output_heads(graph) - trunk(graph)
    heads = [n for n in nodes if n.name in last and not {DEVICE, PRECISION} & n.attrs.keys()]
    return heads if 2 * sum(map(macs, heads)) < sum(map(macs, nodes)) else []


def heads_for_the_gpu(graph: Graph, assignments: Sequence[Assignment], dla: Dla) -> dict[int, str]:
    placed = read_placement(graph, assignments)
    nodes = [n for stage in placed if int8_rules(stage.assignment) == "dla" for n in stage.nodes]
    reason = "output head, for which FP16 is slow on this DLA"
    return {layer_of(node) or 0: reason for node in slow_heads(graph, nodes, dla)}


def _moves(graph: Graph, reasons: Mapping[str, str]) -> list[Move]:
    """List each layer once, under the first reason that one of its nodes has."""
    first: dict[int, str] = {}
    for node in graph.nodes:
        if node.name in reasons:
            first.setdefault(layer_of(node) or 0, reasons[node.name])
    moves: dict[str, list[int]] = {}
    for layer, reason in sorted(first.items()):
        moves.setdefault(reason, []).append(layer)
    return [Move(layers=layers, to="gpu", reason=reason) for reason, layers in moves.items()]


class Verdict(NamedTuple):
    dla: str  # "native", "rewritten" or "unsupported"
    reason: str | None = None


def layer_verdicts(graph: Graph, dla: Dla, *, exact: bool) -> list[Verdict]:
    """Judge a simplified graph's layers one by one, whatever their neighbours' devices."""
    rewritten = graph.copy()
    applied = rewrite_for_dla(rewritten, dla, lambda node: True, exact=exact)
    how = {layer: rewrite for rewrite, layers in applied.items() for layer in layers}
    before, after = _refusals(graph, dla), _refusals(rewritten, dla)

    verdicts = []
    for layer in rewritten.layers:
        index = layer.index
        # A layer that only ends in a Reshape for the GPU has still moved its work to the DLA.
        only_reshapes = all(n.op == "Reshape" for n in layer.nodes if refusal(n, dla))
        if index in after and not (index in how and only_reshapes):
            verdicts.append(Verdict("unsupported", after[index]))
        elif index in how:
            error = how[index].max_error
            closeness = "exact" if error is None else f"within {error:.1e}"
            verdicts.append(Verdict("rewritten", f"{how[index].name} ({closeness})"))
        elif index in before:
            verdicts.append(Verdict("rewritten", "merged into a later layer's rewrite (exact)"))
        else:
            verdicts.append(Verdict("native"))
    return verdicts


def _refusals(graph: Graph, dla: Dla) -> dict[int, str]:
    found: dict[int, str] = {}
    for node in graph.nodes:
        if (layer := layer_of(node)) is not None and (reason := refusal(node, dla)):
            found.setdefault(layer, reason)
    return found
