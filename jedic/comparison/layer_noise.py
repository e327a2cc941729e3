"""Pair the tensors of two sides layer by layer, and measure the noise between them."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass
from fractions import Fraction
from typing import Container, Iterable, Iterator, NamedTuple, Sequence

import numpy as np
import onnx_graphsurgeon as gs

from jedic.arrays import Array
from jedic.comparison.sides import SampleBatch, Side, same_layers
from jedic.ir import Layer, order
from jedic.ir.evaluate import open_session
from jedic.ir.nodes import elements, is_float, producer, reads, writes
from jedic.ir.observing import Observer

SAME = 140.0  # dB: float32's own rounding. JSON has no infinity to give for equal values.
IN_FLOAT = 80  # dB, above which two tensors differ only by rounding that has added up


@dataclass
class Noise:
    """The difference between two tensors, summed over frames."""

    signal: float = 0.0
    noise: float = 0.0

    def add(self, found: Array, exact: Array) -> Noise:
        """Matching infinities and NaNs agree. Any other is noise without limit."""
        found, exact = (
            np.asarray(x, np.result_type(x, np.float32)).ravel() for x in (found, exact)
        )
        with np.errstate(all="ignore"):
            noise, signal = _power(found - exact), _power(exact)
            if not math.isfinite(noise + signal):
                differs = (found != exact) & ~(np.isnan(found) & np.isnan(exact))
                noise = _power(found[differs].astype(float) - exact[differs])
                signal = _power(exact[np.isfinite(exact)].astype(float))
        self.signal += signal
        self.noise += math.inf if math.isnan(noise) else noise
        return self

    @property
    def snr_db(self) -> float:
        ratio = self.signal / self.noise if self.noise else math.inf
        return max(-SAME, min(10 * math.log10(ratio or 1e-300), SAME))


def _power(values: Array) -> float:
    return float(values @ values)


class Pair(NamedTuple):
    """A layer, and the name of its result on each side."""

    layer: Layer
    own: str  # on the side whose layer it is
    other: str


def pair_layers(side: Side, other: Side) -> list[Pair]:
    """Leave out a layer whose result the other side never computes, as where passes merged it."""
    # A quantized model spreads a layer's work over several, and --embed adds work to some.
    are_twins = side.is_quantized == other.is_quantized and same_layers(
        side.unrounded, other.unrounded
    )
    is_embedded = any(each.app.task.embedding for each in (side, other))
    twins, pairs = other.unrounded.layers, []
    for layer in (layer for layer in side.unrounded.layers if layer.nodes):
        names = [(t.name, t.name) for node in reversed(layer.nodes) for t in writes(node)]
        if are_twins and (twin := twins[layer.index]).nodes:
            own, theirs = layer.output.name, twin.output.name
            is_edited = not (is_embedded or (own in other.tensors and theirs in side.tensors))
            is_edited = is_edited and _last_result(side, layer) != _last_result(other, layer)
            names.insert(0, (own if is_edited else theirs, theirs))
        if found := next((x for x in names if are_alike(side, x[0], other, x[1])), None):
            pairs.append(Pair(layer, *map(_as_handed_on, (side, other), found)))
    return pairs


def _last_result(side: Side, layer: Layer) -> str | None:
    """Compiling alone may change where a layer ends, so look at both sides after that."""
    simplified = side.simplified.layers[layer.index]
    return simplified.output.name if simplified.nodes else None


def _as_handed_on(side: Side, name: str) -> str:
    """A model's quantizer may stand in for a ReLU, whose name the tensor before it then has."""
    return side.rounded.get(name, name) if side.is_quantized else name


def are_alike(side: Side, own: str, other: Side, theirs: str) -> bool:
    """Tell whether both sides have these tensors, of one kind and of one shape for a frame."""
    one, two = side.tensors.get(own), other.tensors.get(theirs)
    if one is None or two is None or not (elements(one) and elements(two)):
        return False
    is_same_kind = one.dtype == two.dtype or (is_float(one) and is_float(two))
    return is_same_kind and _frame_shape(one, side) == _frame_shape(two, other)


def _frame_shape(tensor: gs.Tensor, side: Side) -> list[object]:
    first, *rest = tensor.shape or [1]
    return [Fraction(first, side.manifest.batch), *rest]


def joined(side: Side, name: str, values: Sequence[Array], frames: int) -> Array:
    """Return one tensor of several batches as the model has it, less the rows that pad the last."""
    whole, batch = np.atleast_1d(values[0]), side.manifest.batch
    rows = -(-frames * len(whole) // batch)
    return side.unscaled(name, (np.concatenate(values) if values[1:] else whole)[:rows])


class LazyTensors:
    """A run's tensors, each computed when it is first taken and dropped when it is last."""

    def __init__(self, tensors: Iterator[tuple[str, Array]], uses: Iterable[str]) -> None:
        self._tensors, self._uses = tensors, Counter(uses)
        self._held: dict[str, Array] = {}

    def take(self, name: str) -> Array:
        while name not in self._held:
            key, self._held[key] = next(self._tensors)
        self._uses[name] -= 1
        return self._held[name] if self._uses[name] else self._held.pop(name)


class Watch:
    """Runs a side on ONNX Runtime, to see some of its tensors as they pass, and keep others."""

    def __init__(
        self, side: Side, seen: Iterable[str], kept: Iterable[str], libraries: Sequence[str]
    ) -> None:
        self._side, self._kept = side, set(kept)
        self._seen = {side.rounded.get(name, name): name for name in seen}
        self._observer = Observer(side.graph, {*self._seen, *self._kept}, libraries, simulate=True)

    def run(
        self, batches: Sequence[SampleBatch], kept: Sequence[dict[str, Array]]
    ) -> Iterator[tuple[str, Array]]:
        """Yield the tensors to be seen, for all frames at once. Fill `kept` for each batch."""
        frames = sum(len(batch.contexts) for batch in batches)
        for found in zip(*(self._observer.run(batch.inputs) for batch in batches)):
            name, values = found[0][0], [value for _, value in found]
            for own, value in zip(kept, values) if name in self._kept else ():
                own[name] = value
            if name in self._seen:
                yield self._seen[name], joined(self._side, self._seen[name], values, frames)


def own_errors(
    side: Side,
    other: Side,
    pairs: Sequence[Pair],
    suspects: Sequence[Pair],
    content: object,
    libraries: Sequence[str],
) -> Iterator[tuple[Pair, float]]:
    """Yield each suspect's SNR on one frame, when both sides' layers read the same values.

    Neither side rounds here, and no error comes from earlier layers. What is left is the layer's.
    The values are those of `side`, since its weights may have been fitted to them.
    """
    twins = {pair.other: pair.own for pair in pairs}
    parts = [leading_to(other.tensors[pair.other], twins) for pair in suspects]
    uses = [twins[t.name] for _, inputs in parts for t in inputs if t.name in twins]
    uses += [pair.own for pair in suspects]
    (batch,), (others,) = side.batches([content]), other.batches([content])
    values = Observer(side.unrounded, set(uses), libraries, simulate=True).run(batch.inputs)
    given = LazyTensors(((name, joined(side, name, [x], 1)) for name, x in values), uses)

    def as_input(tensor: gs.Variable) -> Array:
        if tensor.name not in twins:
            return others.inputs[tensor.name]
        value, factors = given.take(twins[tensor.name]), other.factors(tensor.name)
        value = value if factors is None else value * factors
        return np.resize(value, tensor.shape).astype(tensor.dtype)  # each row has the one frame

    for pair, (nodes, edges) in zip(suspects, parts):
        ends, opsets = [other.tensors[pair.other]], other.unrounded.opsets
        session = open_session(nodes, edges, ends, opsets, simulate=True, plugins=libraries)
        (exact,) = session.run({tensor.name: as_input(tensor) for tensor in edges}).values()
        yield pair, Noise().add(given.take(pair.own), joined(other, pair.other, [exact], 1)).snr_db


def leading_to(end: gs.Variable, paired: Container[str]) -> tuple[list[gs.Node], list[gs.Variable]]:
    """Return the nodes that lead to a tensor from the paired ones before it, and what they read."""
    nodes, inputs, waiting = {}, {}, [end]
    for tensor in waiting:
        if (node := producer(tensor)) is None or (tensor.name in paired and tensor is not end):
            inputs[tensor.name] = tensor
        elif node.name not in nodes:
            nodes[node.name] = node
            waiting += reads(node)
    # One output of a node may be paired and another not, and a graph cannot be given what it makes.
    made = {tensor.name for node in nodes.values() for tensor in writes(node)}
    return order.sort([*nodes.values()]), [x for name, x in inputs.items() if name not in made]
