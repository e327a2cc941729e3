"""Cross-layer equalization: the channels' factors and tensors' ranges that cause the least noise.

A channel saturates at its tensor's range over its factor: its *limit*. All three lie on one
logarithmic grid, on which each channel has a curve of the noise that it causes at each limit.
"""

from __future__ import annotations

import math
from collections import defaultdict
from typing import Dict, NamedTuple

import numpy as np
import onnx_graphsurgeon as gs

from jedic.arrays import Array
from jedic.disjoint_sets import DisjointSets
from jedic.ir import Graph
from jedic.ir.nodes import elements, is_op, producer
from jedic.limits import INT8_LEVELS
from jedic.passes.int8.channel_statistics import VALUES, ChannelStatistics
from jedic.passes.int8.channels import (
    FIXED,
    ChannelGroups,
    channel_axis,
    channel_count,
    channel_kernel,
    freed_by,
    obstacles,
)
from jedic.passes.int8.importance import Curve, Importance, head_results, slopes
from jedic.passes.int8.scheme import BOUNDED, DeviceOf, is_learned, rounded_tensors, shared_scales

_OCTAVE = 6  # points of the grid
_LIMITS = 2.0 ** (np.arange(-16 * _OCTAVE, 17 * _OCTAVE) / _OCTAVE)
_EXPONENTS = np.arange(-6 * _OCTAVE, 8 * _OCTAVE + 1)  # in points
_MULTIPLES = 2.0 ** (_EXPONENTS / _OCTAVE)
_ROUNDS = 4
_FLAT_POSITIONS = 2000  # in a map of this size, rounding costs twice what independent noise does
_MOST_HEADROOM, _HEADROOM_FOR_ONE_ANSWER = 1.25, 3.0
_WAKING = 0.05  # of the frames, in which a quiet channel may be as loud as the others somewhere

# To bypass an activation is one more pass over a tensor. It must take this many budgets' worth of
# noise away, for adding as much traffic as the whole network has.
_WORTH_OF_TRAFFIC = 7.5


class Equalization(NamedTuple):
    factors: Dict[str, Array]  # by tensor, where any is not 1
    ranges: Dict[str, float]  # with the factors applied
    noise: Dict[str, float]  # that each rounded tensor is expected to cause


class _Product(NamedTuple):
    """Rounding weights adds (energies @ f^2) * (steps @ f^-2) of noise, for input factors f."""

    name: str  # of the input
    energies: Array
    steps: Array


class Equalizer:
    def __init__(self, graph: Graph, device_of: DeviceOf, statistics: ChannelStatistics) -> None:
        self._graph, self._device_of, self._statistics = graph, device_of, statistics
        # A sample then shows one thing, where it shows a detector dozens.
        self._gives_one_answer = all(_positions(head) == 1 for head in head_results(graph))
        importance = Importance(graph, statistics)
        self._rounded = {
            name: tensor
            for name, tensor in rounded_tensors(graph, device_of).items()
            if name in statistics and statistics[name].peaks.any()
        }
        self._curves = {name: self._curve(t, importance) for name, t in self._rounded.items()}
        shared = shared_scales(graph, device_of)
        self._sharing_a_scale: dict[object, list[str]] = defaultdict(list)
        for name in self._rounded:
            self._sharing_a_scale[shared.find(name)].append(name)
        products = (self._product(node, importance) for node in graph.nodes if device_of(node))
        self._products = list(filter(None, products))

    def worth_bypassing(self, budget: float) -> set[str]:
        """Return the activations that gain enough from it. `budget` is for noise at the heads."""
        found = obstacles(self._graph, self._device_of)
        if not found:
            return set()
        groups = ChannelGroups(self._graph, {node.name for node in found})
        before, after = self.equalize(ChannelGroups(self._graph)).noise, self.equalize(groups).noise
        freed = [tensor for tensor in map(freed_by, found) if tensor.name in groups]
        # Those that a residual Add joins gain only together. One that is concatenated gains alone.
        families, owners = DisjointSets(), np.full(groups.count, -1)
        for number, tensor in enumerate(freed):
            own = groups[tensor.name]
            families.merge(number, *(set(owners[own[own != FIXED]].tolist()) - {-1}))
            owners[own] = number
        owners[FIXED] = -1
        saved: dict[object, float] = defaultdict(float)
        for name in before:
            for number in set(owners[groups[name]].tolist()) - {-1}:
                share = np.mean(owners[groups[name]] == number)
                saved[families.find(number)] += share * (before[name] - after[name])
        price = _WORTH_OF_TRAFFIC * budget**2 / (sum(map(elements, self._rounded.values())) or 1)
        # Over the budget, the GPU's other cure is FP16, which moves as many more bytes.
        is_needed = sum(after.values()) > budget**2
        on_dla = {freed_by(node).name for node in found if self._device_of(node) == "dla"}
        for number, tensor in enumerate(freed):
            is_fused = channel_axis(tensor) != 1  # as TensorRT does with all arithmetic on tokens
            if tensor.name in on_dla or not (is_needed or is_fused):
                saved[families.find(number)] -= price * elements(tensor)
        gaining = {x.name for number, x in enumerate(freed) if saved[families.find(number)] > 0}
        return {node.name for node in found if freed_by(node).name in gaining}

    def equalize(self, groups: ChannelGroups, *, frozen: bool = False) -> Equalization:
        """Take turns: the best range for each tensor, then the best factor for each group."""
        factors = np.zeros(groups.count, int)
        for _ in range(0 if frozen else _ROUNDS):
            factors = self._best_factors(groups, factors, self._best_ranges(groups, factors))
        points = self._best_ranges(groups, factors)
        multiples = {name: 2.0 ** (factors[groups[name]] / _OCTAVE) for name in groups}
        ranges = {}
        for name, channels in self._statistics.items():
            peak = float((channels.peaks * multiples[name]).max())
            if name not in points:
                ranges[name] = peak * self._headroom(self._graph.tensor(name))
            elif self._headroom(self._rounded[name]) == 1:
                ranges[name] = min(float(_LIMITS[points[name]]), peak)
            else:
                ranges[name] = float(_LIMITS[points[name]])
        noise = {
            name: float(self._noise(name, point - factors[groups[name]][:, None]).sum())
            for name, point in points.items()
        }
        return Equalization(
            {n: own for n, own in multiples.items() if (own != 1).any()}, ranges, noise
        )

    def _noise(self, name: str, limits: Array) -> Array:
        """Return each channel's noise at each of its row of limits."""
        return np.take_along_axis(self._curves[name], limits.clip(0, len(_LIMITS) - 1), axis=1)

    def _best_ranges(self, groups: ChannelGroups, factors: Array) -> dict[str, int]:
        points, everywhere = {}, np.arange(len(_LIMITS))
        for names in self._sharing_a_scale.values():
            shifts = {name: factors[groups[name]][:, None] for name in names}
            noise = sum(
                self._noise(n, everywhere - shift).sum(axis=0) for n, shift in shifts.items()
            )
            points.update(dict.fromkeys(names, int(np.argmin(noise))))
        return points

    def _best_factors(self, groups: ChannelGroups, factors: Array, points: dict[str, int]) -> Array:
        noise = np.zeros((groups.count, len(_EXPONENTS)), np.float32)

        def add(name: str, rows: Array) -> None:
            own = groups[name]
            if len(np.unique(own[own != FIXED])) == np.count_nonzero(own):
                noise[own] += rows
            else:
                np.add.at(noise, own, rows)

        for name, point in points.items():
            add(name, self._curves[name][:, (point - _EXPONENTS).clip(0, len(_LIMITS) - 1)])
        for name, energies, steps in self._products:
            squares = 4.0 ** (factors[groups[name]] / _OCTAVE)
            rising = np.outer(energies * (steps @ (1 / squares)), _MULTIPLES**2)
            add(name, rising + np.outer(steps * (energies @ squares), _MULTIPLES**-2))
        noise *= 1 + 1e-4 * np.abs(_EXPONENTS)  # of equals, the one nearest to 1
        best = np.where(noise.any(axis=1), _EXPONENTS[noise.argmin(axis=1)], 0)
        best[FIXED] = 0
        return best

    def _curve(self, tensor: gs.Tensor, importance: Importance) -> Array:
        shares, values = self._statistics[tensor.name].shares, VALUES * self._headroom(tensor)
        paths = importance.paths[tensor.name]
        # A channel that seems not to matter, or a tensor within a head, still gets a fair range.
        mean = importance.of(tensor.name).mean()
        plain = sum((path.importance for path in paths if path.curve is None), 1e-3 * mean or 1e-12)
        weighted = [(None, plain), *(path for path in paths if path.curve is not None)]
        noise = sum(
            np.reshape(w, (-1, 1)) * (shares @ _errors(f, values, _coherence(tensor)))
            for f, w in weighted
        )
        waking = self._waking(tensor, plain) if self._gives_one_answer else 0
        return np.asarray(noise + waking, np.float32)

    def _headroom(self, tensor: gs.Tensor) -> float:
        """Unseen images go beyond what was seen, the more so the fewer positions a channel has."""
        if (source := producer(tensor)) is None or is_op(source, *BOUNDED):
            return 1.0
        most = _HEADROOM_FOR_ONE_ANSWER if self._gives_one_answer else _MOST_HEADROOM
        return min(1 + 6.5 / math.sqrt(_positions(tensor)), most)

    def _waking(self, tensor: gs.Tensor, importance: Array | float) -> Array:
        """Return the noise of clipping what no sample has shown.

        A deep channel that stands for something absent from the samples is quiet in all of them.
        To fit its limit to that would cut it off in just the images where it decides.
        """
        peaks, headroom = self._statistics[tensor.name].peaks, self._headroom(tensor)
        weights = np.sqrt(importance) * np.ones_like(peaks)
        loud = headroom * np.sqrt(np.mean(np.square(weights * peaks))) * (headroom > 1)
        cut_off = np.maximum(loud - np.outer(weights, _LIMITS), 0)
        return np.asarray(_WAKING / _positions(tensor) * cut_off**2)

    def _product(self, node: gs.Node, importance: Importance) -> _Product | None:
        kernel, name = channel_kernel(node), node.inputs[0].name if node.inputs else ""
        if (
            kernel is None
            or len(kernel.weights) > 1
            or name not in self._rounded
            or not is_learned(node)
        ):
            return None
        if node.outputs[0].name not in self._statistics:
            return None
        squares = np.square(kernel.weights[0])
        by_input = squares.sum(axis=2)
        # A row's step follows its largest weight, which is taken to keep its share of the row.
        largest = squares.max(axis=(1, 2)) / np.maximum(by_input.sum(axis=1), 1e-30)
        steps = (importance.of(node.outputs[0].name) * largest) @ by_input / (12 * INT8_LEVELS**2)
        energies = self._statistics[name].power * squares.shape[2] * _coherence(node.outputs[0])
        return _Product(name, energies, steps)


def _errors(curve: Curve | None, values: Array, coherence: float) -> Array:
    """Return the squared error, after an activation, of each value at each limit."""
    column, activate = values[:, None], curve or (lambda v: v)
    rounding = np.minimum((_LIMITS / INT8_LEVELS) ** 2 / 12, column**2) * slopes(curve, column) ** 2
    clipping = (activate(column) - activate(column.clip(-_LIMITS, _LIMITS))) ** 2
    return np.asarray(coherence * rounding + clipping, np.float32)


def _coherence(tensor: gs.Tensor) -> float:
    """Where an image is flat, neighbours round alike, and their errors add up downstream."""
    return 1 + _positions(tensor) / _FLAT_POSITIONS


def _positions(tensor: gs.Tensor) -> float:
    return elements(tensor) / channel_count(tensor)
