"""The cost model: from work to milliseconds, and from stages to a pipeline's throughput.

Its formulas take arrays wherever they take numbers. The search prices every possible stage at
once with the same code that prices the stages of a bundle.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from typing import Any, Collection, Mapping, NamedTuple, Sequence

import msgspec
import numpy as np

from jedic.arrays import Array
from jedic.bundle.manifest import Manifest
from jedic.mapping import Assignment, default_buffers, kind_of
from jedic.search.operations import Work
from jedic.search.profiles import Corrections
from jedic.search.rates import SPREADS, Constants, Processor, processor
from jedic.targets import Target, find_target

DEVICES = ("gpu", "dla0", "dla1", "cpu")  # the last axis of an array of loads

Numbers = Any  # a float, or an array of them

_SHORTEST_MS = 1e-3  # for a network that only reshapes its input
_REFORMAT_BYTES = 4  # an element is read and written


class Edges(NamedTuple):
    """What a stage costs besides its layers."""

    tensors: Numbers  # that enter and leave it
    elements: Numbers  # in those
    loadables: Numbers


class StageCost(NamedTuple):
    loads: Array  # the ms for which one batch occupies each device, on average
    ms: Numbers  # that one batch takes when nothing else runs, on the stage's slowest device


class Throughput(NamedTuple):
    interval: Numbers  # ms from one batch to the next; infinite where the latency is too high
    latency: Numbers  # ms, with every buffer in flight
    buffers: Numbers

    def fps(self, batch: int) -> float:
        return float(1e3 * batch / self.interval)


@dataclass(frozen=True)
class CostModel:
    target: Target
    constants: Constants = field(default_factory=Constants)
    measured: Corrections = field(default_factory=Corrections)
    measured_in: str | None = None  # the precision of the stages that `measured` applies to

    def corrected(self, found: Corrections, precision: str) -> CostModel:
        constants = self.constants
        if found.contention is not None:
            constants = replace(constants, contention=found.contention)
        return CostModel(self.target, constants, found, precision)

    def stored(self) -> dict[str, Any] | None:
        """Return the corrections as a manifest keeps them."""
        found = {"corrections": msgspec.to_builtins(self.measured), "precision": self.measured_in}
        return None if self.measured_in is None else found

    @classmethod
    def of(cls, manifest: Manifest) -> CostModel:
        model, stored = cls(find_target(manifest.target)), manifest.profile
        if stored is None:
            return model
        return model.corrected(
            msgspec.convert(stored["corrections"], Corrections), stored["precision"]
        )

    def step_ms(self, work: Work, kind: str, precision: str) -> Array:
        """Return each step's time when nothing else runs."""
        ms = _modelled_ms(work, processor(self.target, kind, self.constants))
        measured: Mapping[Any, Sequence[float]] = self.measured.layer_ms
        if precision == self.measured_in and kind in measured:
            modelled = np.bincount(work.layers, ms)[work.layers]
            ms *= np.array(measured[kind])[work.layers] / np.maximum(modelled, 1e-12)
        return ms

    def overlap_ms(self, work: Work, kind: str, precision: str) -> Array:
        """Return the part of each step's time that a second stream wins back.

        Another batch's kernels fill the GPU while one starts or drains, so small ones gain most.
        """
        if kind != "gpu":
            return np.zeros(len(work.layers))
        if self.measured.overlap is not None:
            return self.step_ms(work, kind, precision) * self.measured.overlap
        device = processor(self.target, kind, self.constants)
        idle: Array = work.kernels * device.kernel_ms * self.constants.overlap
        if self.measured.layer_ms:
            idle *= self.step_ms(work, kind, precision) / np.maximum(
                _modelled_ms(work, device), 1e-12
            )
        return idle

    def hand_over_ms(self, kind: str, edges: Edges) -> tuple[Numbers, Numbers]:
        """Return the time to launch a stage, and the GPU's to bring tensors to and from a DLA."""
        factors: Mapping[Any, tuple[float, float]] = self.measured.hand_over
        launch_factor, reformat_factor = factors.get(kind, (1.0, 1.0))
        launch = processor(self.target, kind, self.constants).launch_ms * launch_factor
        if kind != "dla":
            return launch, 0.0
        rate = self.target.peaks.gigabytes * 1e6 * self.constants.reformat_memory
        copying = edges.elements * _REFORMAT_BYTES / rate
        reformat = copying + edges.tensors * self.constants.gpu_kernel_ms
        return launch * edges.loadables, reformat * reformat_factor

    def stage_cost(
        self,
        stage: Assignment,
        layers_ms: Mapping[str, Numbers],
        edges: Edges,
        overlap_ms: Mapping[str, Numbers],
    ) -> StageCost:
        """Price a stage from its sums of `step_ms` and `overlap_ms` on each kind of its devices."""
        loads = np.zeros((*np.shape(edges.tensors), len(DEVICES)))
        slowest: Numbers = 0.0
        for device in dict.fromkeys(stage.devices):
            kind, turns = kind_of(device), stage.devices.count(device)
            launch, reformat = self.hand_over_ms(kind, edges)
            busy = layers_ms[kind] + launch
            slowest = np.maximum(slowest, busy + reformat)
            if turns * stage.streams_per_turn > 1:  # the next batch is waiting as this one ends
                busy = layers_ms[kind] - overlap_ms[kind]
            loads[..., DEVICES.index(device)] += busy * turns / len(stage.devices)
            loads[..., DEVICES.index("gpu")] += reformat * turns / len(stage.devices)
        return StageCost(loads, slowest)

    def period(self, loads: Array) -> Numbers:
        """Return the busiest device's time, plus what the others' use of the memory costs it."""
        busiest = loads.max(axis=-1)
        period = busiest + self.constants.contention * (loads.sum(axis=-1) - busiest)
        return np.maximum(period, _SHORTEST_MS)

    def spread(self, kinds: Collection[str]) -> tuple[float, float]:
        """Return the factors between which four in five true rates lie, around their estimates.

        They hold for a pipeline on these kinds of device, without a profile's corrections. Those
        of a CPU, and of a GPU that is no Jetson's, are a guess.
        """
        if "cpu" in kinds or not self.target.jetson:
            return SPREADS["cpu"]
        return SPREADS["dla" if "dla" in kinds else "gpu"]


def _modelled_ms(work: Work, device: Processor) -> Array:
    """A roofline with a rounded corner, as arithmetic and traffic never overlap fully."""
    arithmetic = np.zeros(len(work.macs))
    for precision, rate in device.macs_per_ms.items():
        ms = work.macs / rate + work.depthwise_macs / device.depthwise[precision]
        arithmetic += ms * (work.precisions == precision)
    # The smaller a kernel's activations beside the cache, the more of them are found there.
    activations = work.traffic - work.weights
    cached = activations * device.cache_bytes / np.maximum(activations + device.cache_bytes, 1)
    traffic = (work.traffic - cached) / device.bytes_per_ms + cached / device.cached_bytes_per_ms
    total: Array = np.hypot(arithmetic, traffic) + work.kernels * device.kernel_ms
    return total


@dataclass(frozen=True)
class InFlight:
    """What the user has said about the batches in flight."""

    buffers: int | None = None
    max_latency: float = math.inf

    def throughput(
        self, stages: Sequence[Assignment], period: Numbers, path: Numbers
    ) -> Throughput:
        """Apply Little's law. `path` is the time of a batch through an idle pipeline."""
        buffers: Numbers = self.buffers
        if buffers is None:
            room = np.floor(self.max_latency / period * (1 - 1e-12))  # never over by rounding
            buffers = np.clip(room, 1, default_buffers(stages))
        interval = np.maximum(period, path / buffers)
        latency = interval * buffers
        return Throughput(np.where(latency <= self.max_latency, interval, np.inf), latency, buffers)
