"""What values each channel of each tensor takes, in memory that no number of images enlarges."""

from __future__ import annotations

from typing import Dict, Iterable, Iterator, NamedTuple, Sequence

import numpy as np

from jedic.arrays import Array
from jedic.errors import InputError
from jedic.ir import Graph
from jedic.ir.digests import content_digest
from jedic.ir.nodes import describe, producer
from jedic.ir.observing import Observer
from jedic.passes.int8.channels import channel_axis, channel_count, channel_tensors, decoded_tensors
from jedic.passes.int8.samples import Sample, SampleReader, identities
from jedic.progress import Step

# A value's bin is read off its bits: the sign, the exponent, and two bits of the fraction.
_SHIFT = 21
_FIRST = int(np.float32(2.0**-16).view(np.uint32)) >> _SHIFT  # below that, a value counts as 0
_SIDE = 128
_CODES = np.arange(1 << (32 - _SHIFT))
_BIN_OF = np.clip(_CODES % (len(_CODES) // 2) - _FIRST, 0, _SIDE - 1)
_BIN_OF += _SIDE * (len(_CODES) // 2 <= _CODES)
_EDGES = ((_FIRST + np.arange(_SIDE + 1)) << _SHIFT).astype(np.uint32).view(np.float32)
_MIDDLES = np.append(0, (_EDGES[1:-1] + _EDGES[2:]) / 2)
VALUES = np.concatenate([_MIDDLES, -_MIDDLES])  # that the bins stand for

# Of a channel: the fewest and most in one frame, and the aim for all. Its extremes always count.
_POSITIONS, _IN_ALL = (128, 512), 6000
_OF_A_WHOLE = 2**13


class Channels(NamedTuple):
    """Each array has a row for each channel of a tensor."""

    counts: Array  # of the values near each of VALUES
    sums: Array  # of 1, of the values, and of their squares
    peaks: Array  # the largest magnitude

    @classmethod
    def empty(cls, count: int) -> Channels:
        return cls(
            np.zeros((count, len(VALUES)), np.float32), np.zeros((count, 3)), np.zeros(count)
        )

    def add(self, values: Array, axis: int, most: int, rng: np.random.Generator) -> None:
        rows = np.atleast_1d(values).swapaxes(axis, 0).reshape(len(self.peaks), -1)
        lowest, highest = rows.min(axis=1), rows.max(axis=1)
        np.maximum(self.peaks, np.maximum(highest, -lowest), out=self.peaks)
        if rows.shape[1] > most:
            rows = rows.take(np.sort(rng.integers(rows.shape[1], size=most)), axis=1)
        rows = np.ascontiguousarray(rows, np.float32)
        self.sums[:, 0] += rows.shape[1]
        self.sums[:, 1] += rows.sum(axis=1)
        self.sums[:, 2] += np.einsum("ij,ij->i", rows, rows)
        starts, counts = np.arange(len(rows))[:, None] * len(VALUES), self.counts.reshape(-1)
        counts += np.bincount((_bins(rows) + starts).ravel(), minlength=counts.size)
        extremes = np.stack([lowest, highest], axis=1).astype(np.float32)
        counts[_bins(extremes) + starts] += rows.shape[1] * len(rows) / values.size

    def merged(self, other: Channels) -> Channels:
        peaks = np.maximum(self.peaks, other.peaks)
        return Channels(self.counts + other.counts, self.sums + other.sums, peaks)

    @property
    def shares(self) -> Array:
        return np.asarray(self.counts / self.counts.sum(axis=1, keepdims=True))

    @property
    def power(self) -> Array:
        return np.asarray(self.sums[:, 2] / self.sums[:, 0])

    @property
    def variance(self) -> Array:
        return np.asarray(np.maximum(self.power - (self.sums[:, 1] / self.sums[:, 0]) ** 2, 0))


ChannelStatistics = Dict[str, Channels]  # by tensor


def _bins(values: Array) -> Array:
    return _BIN_OF.take(values.view(np.uint32) >> _SHIFT)


def observe(
    graph: Graph, names: Iterable[str], reader: SampleReader, frames: Sequence[Sample]
) -> Iterator[tuple[str, Array]]:
    """Yield the values of these tensors, one batch after another."""
    observer = Observer(graph, set(names), reader.libraries)
    for inputs, _ in reader.batches(frames, Step.CALIBRATE):
        yield from observer.run(inputs)


def gather(graph: Graph, reader: SampleReader, frames: Sequence[Sample]) -> ChannelStatistics:
    def analyse() -> ChannelStatistics:
        tensors, rng = channel_tensors(graph), np.random.default_rng(0)
        whole = decoded_tensors(graph)  # each counts as one channel; some have thousands
        counts = {name: 1 if name in whole else channel_count(t) for name, t in tensors.items()}
        found = {name: Channels.empty(count) for name, count in counts.items()}
        positions = int(np.clip(_IN_ALL // len(frames), *_POSITIONS))
        with np.errstate(all="ignore"):
            for name, values in observe(graph, tensors, reader, frames):
                most = reader.batch * (_OF_A_WHOLE if name in whole else positions)
                found[name].add(values, channel_axis(tensors[name]), most, rng)
        return found

    key = "statistics", content_digest(graph), identities(frames)
    return reader.cache.remember(key, ChannelStatistics, analyse)


def require_finite(graph: Graph, statistics: ChannelStatistics, names: Iterable[str]) -> None:
    for name in (name for name in names if name in statistics):
        if not np.isfinite(statistics[name].peaks.max() + statistics[name].sums.sum()):
            raise InputError(
                f"tensor {name!r}, from {describe(producer(graph.tensor(name)))}, holds NaN or "
                "infinity on the calibration samples, so it has no range.",
                "Check the weights and the pre-processing, or keep that layer out of INT8 with "
                "--layer-precision.",
            )
