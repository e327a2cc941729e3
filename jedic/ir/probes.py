"""Choose inner tensors to compare, where a model's outputs would prove too little."""

from __future__ import annotations

from typing import Callable, Iterable, Mapping, Sequence

import numpy as np
import onnx_graphsurgeon as gs

from jedic.arrays import Array, is_blank, is_uniform
from jedic.ir.equivalents import EFFICIENT_NMS
from jedic.ir.graph import Graph
from jedic.ir.nodes import is_float, is_op, is_static, layer_of, producer, reads, walk, writes
from jedic.ir.work import macs

Run = Callable[[Sequence[gs.Tensor]], Mapping[str, Array]]

# After one of these, a difference in the last bit can grow to any size.
_DISCONTINUOUS = (
    "ArgM", "Bernoulli", "Ceil", "DynamicQuantize", EFFICIENT_NMS, "Equal", "Floor", "Greater",
    "Hardmax", "Less", "Multinomial", "NonMaxSuppression", "NonZero", "QLinear", "Quantize",
    "Random", "Round", "Sign", "TopK",
)  # fmt: skip
# What these write may lose its name when the graph is simplified.
_RELABELLING = ("Cast", "Dropout", "Expand", "Flatten", "Identity", "Pad", "Reshape")
_DEEPEST = 3  # layers with weights, each of which costs a run


def fragile_tensors(graph: Graph) -> set[str]:
    """Return the tensors that depend on how a tie falls."""
    found: set[str] = set()
    for node in graph.nodes:
        jumps = any(map(_is_discontinuous, walk([node])))
        if layer_of(node) is not None and (jumps or any(t.name in found for t in reads(node))):
            found.update(tensor.name for tensor in writes(node))
    return found


def add_picked(graph: Graph, picked: set[str]) -> None:
    """Add what follows from the place of a largest value. A TopK's sorted values do not."""
    for node in graph.nodes:
        if any(tensor.name in picked for tensor in reads(node)):
            picked.update(tensor.name for tensor in writes(node))
        elif is_op(node, "ArgMax", "ArgMin", "TopK"):
            picked.add(node.outputs[-1].name)


def _is_discontinuous(node: gs.Node) -> bool:
    if is_op(node, "Cast") and is_float(node.inputs[0]):
        return node.outputs[0].dtype not in (np.float16, np.float32, np.float64)
    return bool(node.op.startswith(_DISCONTINUOUS))


def find_probes(graph: Graph, outputs: Mapping[str, Array], run: Run) -> dict[str, Array]:
    """Return the last tensors, before each blank or fragile output, that are neither."""
    fragile = fragile_tensors(graph)

    def is_candidate(tensor: gs.Tensor) -> bool:
        sound = is_float(tensor) and is_static(tensor) and tensor.name not in fragile
        return sound and not is_op(producer(tensor), *_RELABELLING) and not graph.is_output(tensor)

    def is_head(tensor: gs.Tensor) -> bool:
        return is_candidate(tensor) and macs(tensor.inputs[0]) > 0

    doubtful = [t for t in graph.outputs if t.name in fragile or is_blank(outputs[t.name])]
    probes = {}
    for _ in range(_DEEPEST):
        if not (candidates := list(filter(is_candidate, _upstream(doubtful, is_head)))):
            break
        values = run(candidates)
        telling = {name for name, value in values.items() if not is_blank(value)}
        reached = _upstream(doubtful, lambda t: t.name in telling or is_head(t))  # noqa: B023
        doubtful = [t for t in reached if is_head(t) and t.name not in telling]
        useful = telling | {t.name for t in doubtful if not is_uniform(values[t.name])}
        # The heads too, as a large offset after one would hide a fault in it.
        chosen = (*reached, *filter(is_head, candidates))
        probes.update({t.name: values[t.name] for t in chosen if t.name in useful})
    return probes


def _upstream(ends: Iterable[gs.Tensor], stop: Callable[[gs.Tensor], bool]) -> list[gs.Tensor]:
    """Return the computed tensors that lead to `ends`, as far back as those that `stop`."""
    found: dict[str, gs.Tensor] = {}
    waiting = list(ends)
    for tensor in waiting:
        for earlier in (t for node in tensor.inputs for t in reads(node) if t.name not in found):
            if (source := producer(earlier)) is not None and layer_of(source) is not None:
                found[earlier.name] = earlier
                waiting += [] if stop(earlier) else [earlier]
    return list(found.values())
