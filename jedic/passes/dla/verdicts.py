"""Say, for each layer of a model, how it would fare on the DLA."""

from __future__ import annotations

from typing import NamedTuple

from jedic.ir import Graph
from jedic.ir.nodes import layer_of
from jedic.passes.dla.rewrites import rewrite_for_dla
from jedic.passes.dla.rules import refusal
from jedic.targets import Dla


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
