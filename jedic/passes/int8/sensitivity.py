"""Sensitivity: the noise at the network's heads that rounding each layer's results causes."""

from __future__ import annotations

from collections import defaultdict
from typing import Callable, Collection, FrozenSet, Iterable, Mapping, NamedTuple, Sequence

import numpy as np
import onnx_graphsurgeon as gs

from jedic.apps import Application
from jedic.arrays import Array
from jedic.ir import Graph, order
from jedic.ir.evaluate import open_session
from jedic.ir.nodes import is_float, is_static, layer_of, producer
from jedic.ir.observing import chained
from jedic.ir.work import effort
from jedic.passes.int8.importance import head_results
from jedic.passes.int8.qdq import round_trip
from jedic.passes.int8.scheme import RANGES, DeviceOf, int8_device, quantized_reads

_BATCHES = 1, 4  # the fewest and the most
MOST_TRIALS = 64
_EFFORT = 5e10  # between the fewest and the most, as many as this pays for
_PIECES = 12

_INPUTS = -1  # stands for the layer that writes them


class Sensitivity(NamedTuple):
    """What the rounding of one layer's results costs."""

    source: int  # that layer
    noise: float  # at the heads, as a share of their variance
    layers: FrozenSet[int]  # that must all leave INT8 for it to stop


class Trials(NamedTuple):
    """What sensitivity is measured with."""

    app: Application
    batches: Callable[[int], Iterable[Mapping[str, Array]]]  # gives about so many, as inputs
    libraries: Sequence[str]
    report: Callable[[int, int], None]  # trials done, and in all
    fewest: int = 20


def measure_sensitivity(
    graph: Graph,
    device_of: DeviceOf,
    expected: Mapping[str, float],
    trials: Trials,
) -> list[Sensitivity]:
    """Measure a graph that holds a scheme. Weights stay in float, as rounding them costs far less.

    Runs of layers are tried together, and the noisiest is halved again and again. Within a run
    that is left whole, the noise is shared out by what is `expected` of each tensor.
    """
    rounded: dict[int, dict[str, float]] = defaultdict(dict)  # ranges, by the layer that writes
    cures: dict[int, set[int]] = defaultdict(set)
    for node, tensor in quantized_reads(graph, device_of):
        if tensor.name in graph.metadata[RANGES]:
            source = _INPUTS if (writer := producer(tensor)) is None else layer_of(writer) or 0
            rounded[source][tensor.name] = graph.metadata[RANGES][tensor.name]
            writers = [writer] if writer and int8_device(writer, device_of) == "dla" else []
            cures[source].update(
                layer_of(x) or 0 for x in (node, *writers) if int8_device(x, device_of)
            )
    if not (sources := sorted(rounded)):
        return []
    affordable = _EFFORT / max(effort(graph.nodes), 1)
    count = int(np.clip(affordable // len(sources), *_BATCHES))
    parts = [tuple(x.tolist()) for x in np.array_split(sources, min(_PIECES, len(sources)))]
    trial = _trial_runner(graph, [part[-1] for part in parts[:-1]], trials, count)

    def noise_of(piece: int, run: Collection[int]) -> float:
        return trial(piece, {name: x for source in run for name, x in rounded[source].items()})

    runs = {(piece, run): noise_of(piece, run) for piece, run in enumerate(parts)}
    most = int(np.clip(2 * affordable / count, trials.fewest, MOST_TRIALS))
    most = min(most, 2 * len(sources) - len(parts))
    for done in range(len(parts), most - 1, 2):
        piece, run = max((key for key in runs if len(key[1]) > 1), key=runs.__getitem__)
        del runs[piece, run]
        halves = run[: len(run) // 2], run[len(run) // 2 :]
        runs.update({(piece, half): noise_of(piece, half) for half in halves})
        trials.report(done, most)

    found = []
    for (_, run), noise in sorted(runs.items()):
        shares = [sum(expected.get(name, 0) + 1e-30 for name in rounded[x]) for x in run]
        found += [
            Sensitivity(source, noise * share / sum(shares), frozenset(cures[source]))
            for source, share in zip(run, shares)
        ]
    return found


def _trial_runner(
    graph: Graph, cuts: Sequence[int], trials: Trials, batches: int
) -> Callable[[int, Mapping[str, float]], float]:
    """Return a function that rounds tensors of one piece, and runs only from that piece on."""
    heads = [tensor.name for tensor in comparable_heads(graph)]
    parts: list[list[gs.Node]] = [[] for _ in range(len(cuts) + 1)]
    for node in order.needed(graph.nodes, map(graph.tensor, heads)):
        parts[np.searchsorted(cuts, layer_of(node) or 0)].append(node)
    pieces = chained(parts, heads)

    def session_of(part: Graph) -> Callable[[Mapping[str, Array]], dict[str, Array]]:
        edges, plugins = (part.inputs, part.outputs, part.opsets), trials.libraries
        if not part.outputs:
            return lambda values: {}
        return open_session(part.nodes, *edges, simulate=True, plugins=plugins).run

    def run(
        values: Mapping[str, Array], sessions: Sequence[Callable[..., dict[str, Array]]]
    ) -> dict[str, Array]:
        values = dict(values)
        for session in sessions:
            values.update(session(values))
        return values

    plain = [session_of(graph.subgraph(*piece[:3])) for piece in pieces]
    exact = [run(inputs, plain) for inputs in trials.batches(batches)]

    def trial(piece: int, ranges: Mapping[str, float]) -> float:
        part = graph.subgraph(*pieces[piece][:3])
        made = (tensor for node in part.nodes for tensor in node.outputs)
        for tensor in [x for x in (*part.inputs, *made) if x.name in ranges]:
            with part.insert_after(tensor) as new:
                round_trip(new, tensor, ranges[tensor.name])
        sessions = [session_of(part), *plain[piece + 1 :]]
        found = [run(values, sessions) for values in exact]
        pairs = (
            [np.stack([what_decides(x[name], trials.app) for x in side]) for side in (found, exact)]
            for name in heads
        )
        return float(np.mean([_noise_share(*pair) for pair in pairs]))

    return trial


def what_decides(head: Array, app: Application) -> Array:
    """Take off what all classes' logits share, where a softmax ignores it. It can be most."""
    if not app.is_shift_invariant or app.classes not in head.shape[1:]:
        return head
    return np.asarray(head - head.mean(axis=head.shape.index(app.classes, 1), keepdims=True))


def _noise_share(found: Array, exact: Array) -> float:
    """Leave out the mean error of a map's channels, which correcting the biases takes away."""
    error = found - exact
    if error.ndim > 4:
        error -= error.mean(axis=(0, 1, *range(3, error.ndim)), keepdims=True)
    return float(np.nan_to_num(np.square(error).mean() / (exact.var() + 1e-20), nan=1.0))


def comparable_heads(graph: Graph) -> list[gs.Tensor]:
    """Outputs such as those of NMS change size, so use what feeds them."""
    found, waiting, seen = [], head_results(graph), set()
    while waiting:
        tensor = waiting.pop()
        if tensor.name in seen or (source := producer(tensor)) is None:
            continue
        seen.add(tensor.name)
        if is_static(tensor) and is_float(tensor):
            found.append(tensor)
        else:
            waiting += source.inputs
    return found
