"""From samples or a table to an equalized graph, with the range of each tensor."""

from __future__ import annotations

from functools import cached_property, partial, reduce
from itertools import chain
from typing import Collection, Dict, Mapping, NamedTuple, Sequence

import numpy as np

from jedic.arrays import Array, partwise_error
from jedic.errors import InputError, JedicError, listed
from jedic.ir import Graph
from jedic.ir.digests import content_digest
from jedic.ir.evaluate import exactness
from jedic.ir.observing import tensor_values
from jedic.ir.probes import fragile_tensors
from jedic.ir.work import macs
from jedic.passes.int8.accuracy import noise_budget
from jedic.passes.int8.channel_statistics import ChannelStatistics, gather, observe, require_finite
from jedic.passes.int8.channels import FIXED, ChannelGroups, freed_by, obstacles, scale_channels
from jedic.passes.int8.equalization import Equalization, Equalizer
from jedic.passes.int8.histograms import METHODS, Histogram
from jedic.passes.int8.importance import head_results
from jedic.passes.int8.leaky import negate_channels, negative_channels
from jedic.passes.int8.range_table import SIGMOID_RANGE, RangeTable, with_derived_ranges
from jedic.passes.int8.samples import Sample, SampleReader, augmented, identities, spread
from jedic.passes.int8.scheme import DeviceOf, rounded_tensors

_FRAMES = 8, 80  # the fewest and most, with augmentations, that weights are reconstructed on
_MACS = 1e11  # between those, as many as this work pays for


class Calibrated(NamedTuple):
    graph: Graph
    ranges: dict[str, float]  # of its tensors, which have their factors. 0 if one was always zero
    factors: dict[str, Array]
    noise: Mapping[str, float] = {}  # that each rounded tensor is expected to cause
    frames: Sequence[Sample] = ()  # to reconstruct the weights on

    def table(self) -> RangeTable:
        """Describe it in terms of the graph without factors, for which the ranges then hold too."""
        least = {name: float(np.abs(factors).min()) for name, factors in self.factors.items()}
        ranges = {name: value / least.get(name, 1) for name, value in self.ranges.items() if value}
        return RangeTable(ranges, factors=self.factors)


class Calibrator:
    """Observes two halves of the samples apart, so that each can be judged by the other.

    It keeps `graph`, which must not change. `given` ranges overrule measured ones.
    """

    def __init__(
        self,
        graph: Graph,
        device_of: DeviceOf,
        reader: SampleReader,
        frames: Sequence[Sample],
        given: Mapping[str, float],
        method: str,
        *,
        exact: bool,
        augment: bool = True,
    ) -> None:
        self._source, self._device_of, self._reader = graph, device_of, reader
        self._frames, self._given, self._method, self._exact = frames, given, method, exact
        work = max(sum(map(macs, graph.nodes)) / reader.batch, 1)
        self._count = int(np.clip(_MACS / work, *_FRAMES)) if augment else len(frames)
        self.is_heavy = self._count < _FRAMES[1]
        self.halves = [half for half in (frames[::2], frames[1::2]) if half]
        self._shown = [augmented(half, self._count // len(self.halves)) for half in self.halves]
        rules = [*map(device_of, graph.nodes)]
        self._budget = noise_budget(reader.app)
        samples = identities(frames), self._count
        self._key = content_digest(graph), rules, samples, exact, self._budget

    def calibrate(self, graph: Graph, device_of: DeviceOf, half: int | None = None) -> Calibrated:
        """Equalize a graph like ours, whose layers may have changed devices."""
        frames = [*chain(*self._shown)] if half is None else self._shown[half]
        signs = negate_channels(graph, self._negative)
        rules = [*map(device_of, graph.nodes)]
        key = "ranges", self._key, content_digest(graph), rules, self._given, self._method, half
        equalize = partial(self._equalize, graph, device_of, frames, half)
        factors, ranges, noise = self._reader.cache.remember(key, Equalization, equalize)
        added = scale_channels(graph, factors, device_of)
        ranges = {**dict.fromkeys(added, SIGMOID_RANGE), **ranges, **self._given}
        factors = _combined(signs, factors)
        # A half is only judged, and more frames hardly change its score.
        fitted_on = spread(frames, self._count if half is None else max(self._count // 4, 4))
        return Calibrated(graph, ranges, factors, noise, fitted_on)

    def peaks(self) -> dict[str, float]:
        return {name: float(each.peaks.max()) for name, each in self._whole.items()}

    @cached_property
    def _negative(self) -> dict[str, Array]:
        shown = spread(augmented(self._frames, self._count), self._count)
        find = partial(negative_channels, self._source, self._device_of, self._reader, shown)
        key = "negative channels", self._key
        return {} if self._exact else self._reader.cache.remember(key, Dict[str, Array], find)

    @cached_property
    def _graph(self) -> Graph:
        negate_channels(graph := self._source.copy(), self._negative)
        return graph

    @cached_property
    def _statistics(self) -> list[ChannelStatistics]:
        return [gather(self._graph, self._reader, shown) for shown in self._shown]

    @cached_property
    def _whole(self) -> ChannelStatistics:
        graph, whole = self._graph, reduce(_merged, self._statistics)
        require_finite(graph, whole, rounded := rounded_tensors(graph, self._device_of))
        _refuse_all_zeros(whole, [t.name for t in graph.inputs if t.name in rounded] or rounded)
        return whole

    @cached_property
    def _bypassed(self) -> set[str]:
        """With `given` ranges the graph must keep its own scale, so nothing needs bypassing."""
        equalizer = Equalizer(self._graph, self._device_of, self._whole)
        return set() if self._given else equalizer.worth_bypassing(self._budget)

    def _equalize(
        self, graph: Graph, device_of: DeviceOf, frames: Sequence[Sample], half: int | None
    ) -> Equalization:
        groups = ChannelGroups(graph, self._bypassed)
        statistics = self._whole if half is None else self._statistics[half]
        found = Equalizer(graph, device_of, statistics).equalize(groups, frozen=bool(self._given))
        if self._method in METHODS or half is None:
            scale_channels(scaled := graph.copy(), found.factors, device_of)
        if half is None and found.factors:
            self._require_the_same(graph, scaled, found.factors, frames[0])
        if self._method in METHODS:
            seen = {name: Histogram() for name in rounded_tensors(scaled, device_of)}
            originals = [frame for frame in frames if not frame.augmentation]
            for name, values in observe(scaled, seen, self._reader, originals):
                seen[name].add(values)
            found.ranges.update({name: each.range(self._method) for name, each in seen.items()})
        return found

    def _require_the_same(
        self, before: Graph, after: Graph, factors: Mapping[str, Array], frame: Sample
    ) -> None:
        """Equalization must change nothing. The heads show that even where outputs are empty."""
        ((inputs, _),) = self._reader.batches([frame])
        names = {t.name for t in (*head_results(before), *before.outputs) if t.name in self._whole}
        names -= factors.keys() | fragile_tensors(before)
        limits = exactness(before.nodes)
        old, new = (
            tensor_values(x, names, inputs, self._reader.libraries) for x in (before, after)
        )
        for name, expected in old.items():
            if (error := partwise_error(new[name], expected, limits.noise)) > limits.tolerance:
                raise JedicError(
                    f"equalizing the channels for INT8 changed {name!r} by {error:.2%}.",
                    "This is a fault in jedic. --precision fp16 compiles without that step.",
                )


def from_table(graph: Graph, device_of: DeviceOf, table: RangeTable, *, exact: bool) -> Calibrated:
    """Give a graph those of a table's factors that it can take: its stages may be other ones."""
    bypassed = {x.name for x in obstacles(graph, device_of) if freed_by(x).name in table.factors}
    groups = ChannelGroups(graph, bypassed)
    stored = {
        n: factors
        for n, factors in table.factors.items()
        if n in groups and len(groups[n]) == len(factors)
    }
    signs = (
        {} if exact else negate_channels(graph, {n: factors < 0 for n, factors in stored.items()})
    )
    by_group = np.full(groups.count, np.inf)
    for name in (name for name in groups if name in table.ranges):
        np.minimum.at(by_group, groups[name], np.abs(stored.get(name, 1) / signs.get(name, 1)))
    by_group[np.isinf(by_group) | (np.arange(groups.count) == FIXED)] = 1
    factors = {
        name: by_group[groups[name]] for name in groups if (by_group[groups[name]] != 1).any()
    }
    added, factors = scale_channels(graph, factors, device_of), _combined(signs, factors)
    ranges = dict(table.ranges)
    for name in ranges.keys() & (stored.keys() | factors.keys()):
        old = np.abs(stored.get(name, np.ones(1)))
        ranges[name] *= float((old.min() / old * np.abs(factors.get(name, 1))).max())
    ranges.update(dict.fromkeys(added, SIGMOID_RANGE))
    return Calibrated(graph, with_derived_ranges(graph, ranges), factors)


def _combined(first: Mapping[str, Array], second: Mapping[str, Array]) -> dict[str, Array]:
    return {**first, **{name: factors * first.get(name, 1) for name, factors in second.items()}}


def _merged(first: ChannelStatistics, second: ChannelStatistics) -> ChannelStatistics:
    return {name: channels.merged(second[name]) for name, channels in first.items()}


def _refuse_all_zeros(statistics: ChannelStatistics, names: Collection[str]) -> None:
    if names and not any(statistics[name].peaks.any() for name in names if name in statistics):
        raise InputError(
            f"the calibration samples give only zeros in {listed(names, 3)}.",
            "Calibrate on real images, like those that the model will see.",
        )
