"""Tell a layer that computes something else from one that compiling has only rounded."""

from __future__ import annotations

import re
from collections import Counter
from typing import Sequence

import numpy as np
import onnx_graphsurgeon as gs

from jedic.comparison.layers import IN_FLOAT, Pair, leading_to
from jedic.comparison.sides import Side
from jedic.ir.nodes import layer_of
from jedic.passes.int8.cache import changed_weights
from jedic.passes.int8.scheme import is_weighted

# A layer's own SNR, in dB, stays above these unless it computes something else. docs/inspecting.md
# has the lowest that trained models were seen to give.
_IN_HALF, _APPROXIMATED, ON_INT8_WEIGHTS = 40, 25, 12

_SAME_WEIGHTS = 1e-5  # as far as float32 can move their mark
# Only the DLA's rewrites, which a bundle lists, add or take away one of these.
_CURVES = (
    "Abs", "Clip", "Elu", "Erf", "HardSigmoid", "HardSwish", "LeakyRelu", "PRelu", "Relu", "Selu",
    "Sigmoid", "Softplus", "Tanh",
)  # fmt: skip


class Parts:
    """For each pair, the nodes on either side that lead to it from the pairs before it."""

    def __init__(self, side: Side, other: Side, pairs: Sequence[Pair]) -> None:
        self._sides = side, other
        paired = {pair.own for pair in pairs}, {pair.other for pair in pairs}
        self._nodes = {
            layer.index: [
                leading_to(each.tensors[name], ends)[0]
                for each, name, ends in zip(self._sides, names, paired)
            ]
            for layer, *names in pairs
        }
        self._types = [[layer.type for layer in each.unrounded.layers] for each in self._sides]
        rewrites = [x for each in self._sides for x in each.manifest.report.rewrites]
        self._rewritten = {layer for each in rewrites for layer in each.layers}
        self.approximated = {n: x.name for x in rewrites if x.max_error for n in x.layers}

    def least_snr(self, layer: int) -> int:
        """Return the SNR of its own that the way in which a layer was compiled can explain."""
        (side, other), parts = self._sides, self._nodes[layer]
        first, second = ({(node.op, str(node.outputs[0].dtype)) for node in x} for x in parts)
        changes = " ".join(word for kind in first ^ second for word in kind)  # one side's only
        if side.is_quantized != other.is_quantized or re.search("Quant|QLinear|Integer", changes):
            return ON_INT8_WEIGHTS
        # It may read a tensor from inside an earlier layer, whose nodes then count as its own.
        spanned = {layer, *(layer_of(node) for part in parts for node in part)}
        is_same_span = len({sum(map(is_weighted, part)) for part in parts}) == 1
        is_as_written = is_same_span and spanned.isdisjoint(self._rewritten)
        if is_as_written and _curves(parts[0]) != _curves(parts[1]):
            return IN_FLOAT
        # Reconstruction changes the weights of an INT8 stage's FP16 layers too.
        if any(
            each.int8_rules(n) and is_weighted(n) for each, x in zip(self._sides, parts) for n in x
        ):
            return ON_INT8_WEIGHTS
        reads_bytes = any(t.dtype == np.uint8 for x in parts for node in x for t in node.inputs)
        if not spanned.isdisjoint(self.approximated) or (reads_bytes and changes):
            return _APPROXIMATED
        return _IN_HALF if "float16" in changes else IN_FLOAT

    def extra_layer(self, layer: int) -> tuple[Side, int, str] | None:
        """Return a layer just before this one that only one side has: its side, number and type."""
        spans = [
            sorted({number for node in nodes if (number := layer_of(node)) is not None})
            for nodes in self._nodes[layer]
        ]
        if self._types[0] == self._types[1] or len(spans[0]) == len(spans[1]):
            return None
        longer = int(len(spans[1]) > len(spans[0]))
        kinds = [Counter(types[n] for n in span) for types, span in zip(self._types, spans)]
        extra, types = kinds[longer] - kinds[1 - longer], self._types[longer]
        number = next(n for n in spans[longer] if types[n] in extra)
        return self._sides[longer], number, types[number]


def _curves(nodes: Sequence[gs.Node]) -> set[tuple[str, float]]:
    return {(x.op, round(x.attrs.get("alpha", 0), 5)) for x in nodes if x.op in _CURVES}


def retrained_layers(side: Side, other: Side) -> set[int]:
    """INT8 changes all weights, which hides a change to some. Its bundle marks them beforehand."""
    if not side.int8.sizes:
        return set()
    names = changed_weights(side.source_weights(), other.source_weights(), _SAME_WEIGHTS)
    return {layer_of(side.tensors[x].inputs[0]) or 0 for x in names & side.tensors.keys()}
