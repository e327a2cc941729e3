"""Layer-wise reconstruction: refit each layer to give its float results from its quantized inputs.

It is a regression in closed form, with bias correction, at some positions of each frame.
"""

from __future__ import annotations

import math
from pathlib import Path
from typing import Callable, Dict, Sequence

import cv2
import numpy as np
import onnx_graphsurgeon as gs

from jedic.arrays import Array
from jedic.ir import Graph
from jedic.ir.digests import content_digest
from jedic.ir.frontier import Frontier
from jedic.ir.nodes import is_op, is_static, layer_of, producer, reads, writes
from jedic.ir.observing import Observer
from jedic.ir.windows import window_of
from jedic.passes.int8.layer_weights import LayerWeights, kernel_of
from jedic.passes.int8.qdq import round_activations, rounded_weights
from jedic.passes.int8.samples import Sample, SampleReader, identities
from jedic.passes.int8.scheme import RANGES, DeviceOf, int8_device, is_learned, rounded_tensors
from jedic.progress import Step

Kernels = Dict[str, LayerWeights]  # by node

_RIDGE = 0.01  # towards the old weights, as a share of the inputs' mean variance
_POSITIONS = 400  # of each frame
_MOST_VALUES = 2**25  # that one layer reads at all of those together
_MOST_UNKNOWNS = 5000  # of one output; with more, or fewer positions, only the bias is corrected
_SPARSE = 0.5  # a kernel with this share of zeros selects channels, or was pruned to be fast
_WHEN_OFF = 0.03  # how much an error counts where the activation that follows shuts it out
_CONVINCING = 2 / 3  # a change that explains this share of the error is taken whole
_RECTIFIERS = ("Clip", "HardSwish", "LeakyRelu", "Mish", "PRelu", "Relu", "Softplus")


def reconstruct(
    graph: Graph, device_of: DeviceOf, reader: SampleReader, frames: Sequence[Sample], step: Step
) -> Kernels:
    """Return new weights for a graph that holds a scheme. It stays as it is."""

    def analyse() -> Kernels:
        with reader.scratch_folder() as folder:
            return _sweep(graph, device_of, reader, frames, folder, reader.progress.begin(step))

    scheme = graph.metadata[RANGES], [*map(device_of, graph.nodes)]
    key = "reconstruction", content_digest(graph), scheme, identities(frames)
    return reader.cache.remember(key, Kernels, analyse) if _fittable(graph, device_of) else {}


def _sweep(
    graph: Graph,
    device_of: DeviceOf,
    reader: SampleReader,
    frames: Sequence[Sample],
    folder: Path,
    report: Callable[[int, int], None],
) -> Kernels:
    """Note each layer's float results first. Then fit one after another, each behind the last."""
    batches, nodes = math.ceil(len(frames) / reader.batch), _fittable(graph, device_of)
    layers = {
        node.outputs[0].name: _Layer(node, batches, reader.batch, folder / f"{index}.results")
        for index, node in enumerate(nodes)
    }
    round_activations(rounding := graph.copy(), device_of)
    twins = {node.name: node for node in rounding.nodes}
    exact = Observer(graph, layers, reader.libraries)
    rounded = Frontier(rounding, batches, folder, reader.libraries)
    for batch, (inputs, _) in enumerate(reader.batches(frames)):
        rounded.put(batch, inputs)
        for name, results in exact.run(inputs):
            layers[name].note_results(batch, results)
        report(batch, 5 * batches)  # this is a fifth of the work

    kernels = {}
    for done, (node, layer) in enumerate(zip(nodes, layers.values())):
        kernel, twin = layer.kernel, twins[node.name]
        regression = _Regression(kernel, layer.inputs(rounded, twin), layer.results(), node)
        fitted = applied = kernel._replace(weights=regression.weights())
        if int8_device(node, device_of):
            applied = fitted._replace(weights=rounded_weights(fitted.weights))
        bias = regression.bias(applied.weights)
        applied._replace(bias=bias).store(rounding, twin)
        kernels[node.name] = fitted._replace(bias=bias)
        report(len(nodes) + 4 * done, 5 * len(nodes))
    return kernels


def _fittable(graph: Graph, device_of: DeviceOf) -> list[gs.Node]:
    """Return the layers that rounding reaches, up to any tensor whose rows no longer pair up."""
    nodes = []
    unpaired: set[str] = set()
    noisy = set(rounded_tensors(graph, device_of))
    for node in graph.nodes:
        picks = node.op in ("ArgMax", "TopK") or not all(map(is_static, writes(node)))
        if picks or any(tensor.name in unpaired for tensor in reads(node)):
            unpaired.update(tensor.name for tensor in writes(node))
        elif any(tensor.name in noisy for tensor in reads(node)):
            noisy.update(tensor.name for tensor in writes(node))
            is_ours = node.op != "ConvTranspose" and layer_of(node) is not None and device_of(node)
            nodes += [node] if is_ours and is_learned(node) and kernel_of(node) else []
    return nodes


def _is_rectified(node: gs.Node) -> bool:
    """A product of two tensors is a gate, as in SiLU and the DLA's forms of Mish."""
    readers = node.outputs[0].outputs
    return any(is_op(x, *_RECTIFIERS) or (is_op(x, "Mul") and len(reads(x)) == 2) for x in readers)


class _Layer:
    """What a node reads and writes at some positions, as groups x channels x positions."""

    def __init__(self, node: gs.Node, batches: int, batch: int, file: Path) -> None:
        kernel, shape = kernel_of(node), node.outputs[0].shape
        assert kernel is not None
        self.kernel, self._node, self._file = kernel, node, file
        self._grid = [shape[0], *shape[2:]] if node.op == "Conv" else [*shape[:-1]]
        total, rng = math.prod(self._grid), np.random.default_rng(0)
        affordable = _MOST_VALUES // (batches * kernel.weights[:, 0].size)
        count = min(max(affordable, 1), _POSITIONS * batch, total)
        self._chosen = np.sort([rng.choice(total, count, replace=False) for _ in range(batches)])

    def note_results(self, batch: int, values: Array) -> None:
        with self._file.open("ab") as file:
            file.write(self._rows(values)[:, self._chosen[batch]].T.astype(np.float32).tobytes())

    def results(self) -> Array:
        groups, outputs = self.kernel.weights.shape[:2]
        stored = np.fromfile(self._file, np.float32).reshape(-1, groups * outputs)
        return np.ascontiguousarray(stored.T).reshape(groups, outputs, -1)

    def inputs(self, frontier: Frontier, twin: gs.Node) -> Array:
        """A quantized input is picked from as integers, which is several times quicker."""
        source, scale = twin.inputs[0], np.ones((), np.float32)
        if (undo := producer(source)) is not None and is_op(undo, "DequantizeLinear"):
            source, scale = undo.inputs[0], undo.inputs[1].values
        groups, _, channels, taps = self.kernel.weights.shape
        columns = np.empty((groups * channels, taps, *self._chosen.shape), np.float32)

        index, factors = self._chosen[None], np.broadcast_to(scale, (1, *self._chosen.shape))
        if twin.op == "Conv":
            index, inside = _taps(twin, np.unravel_index(self._chosen, self._grid))
            factors = inside * scale

        def pick(batch: int, values: Array) -> None:
            picked = self._rows(values).take(index[:, batch], 1)
            np.multiply(picked, factors[:, batch], out=columns[:, :, batch])

        frontier.advance(source, pick)
        return columns.reshape(groups, channels * taps, -1)

    def _rows(self, values: Array) -> Array:
        if self._node.op == "Conv":
            return values.swapaxes(0, 1).reshape(values.shape[1], -1)
        return values.reshape(math.prod(self._grid), -1).T


def _taps(conv: gs.Node, places: Sequence[Array]) -> tuple[Array, Array]:
    """Return where each tap reads for each place of the result, and whether that is no padding."""
    window, sizes = window_of(conv), conv.inputs[0].shape[2:]
    offsets = np.indices(window.kernel).reshape(len(sizes), -1, 1, 1)
    index, inside = places[0][None], np.ones(1, bool)
    for axis, size in enumerate(sizes):
        start = places[axis + 1] * window.strides[axis] - window.before[axis]
        at = start + offsets[axis] * window.dilations[axis]
        index, inside = index * size + at.clip(0, size - 1), inside & (at >= 0) & (at < size)
    return index, inside


class _Regression:
    """The change of weights and bias that cancels the error in a layer's inputs, where it matters.

    Most positions are background, at which a rectified channel is off. A plain fit serves those at
    the cost of the few at objects, and lowers every score. So errors count by whether their
    channel is on, and a channel changes only as far as the change explains its error.
    """

    def __init__(self, kernel: LayerWeights, inputs: Array, results: Array, node: gs.Node) -> None:
        self._kernel, self._inputs, self._targets = kernel, inputs, results
        self._old = kernel.weights.reshape(*kernel.weights.shape[:2], -1)
        self._counts = np.ones_like(results)
        if kernel.bias is not None:
            if _is_rectified(node):
                self._counts[results <= 0] = _WHEN_OFF
            self._means = inputs.mean(axis=2, keepdims=True)
            self._inputs -= self._means
        self._shares = self._counts / self._counts.sum(axis=2, keepdims=True)

    def weights(self) -> Array:
        _, unknowns, positions = self._inputs.shape
        if unknowns > min(positions, _MOST_UNKNOWNS) or np.mean(self._old == 0) >= _SPARSE:
            return self._kernel.weights
        inputs = self._inputs
        gram = inputs @ inputs.swapaxes(1, 2)
        diagonal = np.einsum("gii->gi", gram)
        # With few positions for each unknown, a free fit would learn their noise.
        ridge = _RIDGE + unknowns / positions / 2
        diagonal += ridge * diagonal.mean(axis=1, keepdims=True) + 1e-20
        # All outputs share the one matrix, which makes this a safe step towards each one's optimum.
        errors = self._centred(self._targets - self._old @ inputs)
        change = _solve(gram, inputs @ (errors * self._counts).swapaxes(1, 2)).swapaxes(1, 2)
        effect = self._centred(change @ inputs)
        both = self._mean(effect * effect).astype(float) * self._mean(errors * errors)
        explained = np.square(self._mean(effect * errors), dtype=float) / (both + 1e-60)
        by_chance = unknowns / positions  # is what so many unknowns explain of mere noise
        change *= ((explained - by_chance) / _CONVINCING).clip(0, 1)
        return np.asarray(self._old + change, np.float32).reshape(self._kernel.weights.shape)

    def bias(self, weights: Array) -> Array | None:
        """Return the bias with which these weights give the float result on average."""
        if self._kernel.bias is None:
            return None
        weights = weights.reshape(self._old.shape)
        missing = self._mean(self._targets - weights @ self._inputs) - weights @ self._means
        return np.asarray(missing.ravel(), self._kernel.bias.dtype)

    def _mean(self, values: Array) -> Array:
        return np.asarray(np.einsum("gop,gop->go", values, self._shares)[..., None])

    def _centred(self, values: Array) -> Array:
        """Take off what a bias can."""
        return values if self._kernel.bias is None else values - self._mean(values)


def _solve(grams: Array, sides: Array) -> Array:
    """NumPy has no Cholesky solver, which is five times as quick on one large matrix."""
    if len(grams) > 1:
        return np.asarray(np.linalg.solve(grams, sides))
    size = grams[0].diagonal().mean()  # OpenCV's test for a singular matrix is not relative
    return np.asarray(
        cv2.solve(grams[0] / size, sides[0] / size, flags=cv2.DECOMP_CHOLESKY)[1][None]
    )
