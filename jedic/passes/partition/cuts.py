"""Resolve cuts, and tag each node with its stage.

This comes before any simplification, so that a cut means what it means in the file as given.
"""

from __future__ import annotations

from bisect import bisect_left
from itertools import accumulate
from typing import Sequence

import onnx_graphsurgeon as gs

from jedic.errors import InputError
from jedic.ir import Graph
from jedic.ir.layers import can_cross, crossings
from jedic.ir.nodes import STAGE, elements, layer_of, producer, shape_text
from jedic.mapping import Cut


def equal_cuts(graph: Graph, stages: int) -> tuple[Cut, ...]:
    """Return the legal cuts that come closest to giving each stage the same multiply-adds."""
    if stages == 1:
        return ()
    layers = graph.layers
    work = [layer.macs for layer in layers]
    done = list(accumulate(work if any(work) else (elements(x.output) for x in layers)))
    crossing = crossings(graph.gs, len(layers))
    live = [layer.index for layer in layers if layer.nodes]
    legal = [index for index in live[:-1] if can_cross(crossing[index])]
    if len(legal) < stages - 1:
        raise InputError(
            f"{graph.name} has room for only {len(legal) + 1} stage(s), not {stages}.",
            "Use fewer devices in --split.",
        )
    cuts: list[Cut] = []
    for stage in range(1, stages):
        share = done[-1] * stage / stages
        choices = legal[: len(legal) - (stages - 1 - stage)]  # leave one for each later cut
        best = min(choices, key=lambda i: (abs(done[i] - share), sum(map(elements, crossing[i]))))
        cuts.append(Cut(layer=best))
        legal = legal[legal.index(best) + 1 :]
    return tuple(cuts)


def tag_stages(graph: Graph, cuts: Sequence[Cut]) -> list[str]:
    """Tag every node that depends on the input. Return what each cut resolved to, in words."""
    nodes = [node for node in graph.nodes if layer_of(node) is not None]
    places = {node.name: (layer_of(node) or 0, index) for index, node in enumerate(nodes)}
    ends = [_end_of(graph, cut, places) for cut in cuts]
    for first, second, end, next_end in zip(cuts, cuts[1:], ends, ends[1:]):
        if next_end <= end:
            raise InputError(
                f"the cut at {second} does not come after the one at {first}.",
                "List the cuts in the order of the network, each once.",
            )
    for node in nodes:
        node.attrs[STAGE] = bisect_left(ends, places[node.name])

    used = {node.attrs[STAGE] for node in nodes}
    for stage in range(len(cuts) + 1 if cuts else 0):
        if stage not in used:
            cut = cuts[min(stage, len(cuts) - 1)]
            raise InputError(
                f"cannot split at {cut}: that leaves stage {stage} with nothing to compute.",
                "A cut names the end of its stage. List the layers with: jedic inspect MODEL --all",
            )
    layers = graph.layers
    words = []
    for cut, (index, _) in zip(cuts, ends):
        tensor = layers[index].output if cut.tensor is None else graph.tensor(cut.tensor)
        where = "" if cut.tensor is None else f"layer {index}, "
        words.append(
            f"{cut} ({where}{layers[index].type}) ends at {tensor.name}, {shape_text(tensor.shape)}"
        )
    return words


def _end_of(graph: Graph, cut: Cut, places: dict[str, tuple[int, int]]) -> tuple[int, int]:
    if cut.tensor is None:
        count = len(graph.layers)
        if cut.layer is None or cut.layer >= count:
            raise InputError(
                f"cannot split at {cut}: {graph.name} has layers 0 to {count - 1}.",
                "JEDI configs count activations as layers, so their cut points run higher.",
                "List this model's layers with: jedic inspect MODEL --all",
            )
        return cut.layer, len(places)
    tensor = graph.tensor(cut.tensor)
    source = producer(tensor)
    if source is None or source.name not in places:
        what = "a constant" if source or isinstance(tensor, gs.Constant) else "an input"
        raise InputError(
            f"cannot split at {cut}: it is {what}, so no stage can end there.",
            "Name a tensor that a layer computes. List them with: jedic inspect MODEL --all",
        )
    return places[source.name]
