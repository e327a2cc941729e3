"""Price stages that have been cut out already."""

from __future__ import annotations

from collections import defaultdict
from itertools import accumulate
from typing import Collection, Iterator, NamedTuple, Sequence

import numpy as np

from jedic.arrays import Array
from jedic.bundle.manifest import Manifest
from jedic.bundle.report import LayerReport
from jedic.ir import Graph
from jedic.ir.nodes import elements, layer_of
from jedic.mapping import Assignment, Precision, kind_of
from jedic.passes.dla.loadables import loadables
from jedic.passes.partition.stages import StageGraph
from jedic.search.costs import DEVICES, CostModel, Edges, InFlight, Throughput
from jedic.search.operations import count_work, float_layers, steps_of
from jedic.wording import counted, layer_ranges, number_ranges

_MUCH_TIME = 0.25


class Estimate(NamedTuple):
    stage_ms: list[float]  # of one batch, when nothing else runs
    loads: Array  # ms for each batch, on each of DEVICES
    period: float
    throughput: Throughput
    steps: list[list[tuple[int, str, float]]]  # by stage: layer, precision, ms on its last device

    @property
    def busiest(self) -> str:
        return DEVICES[int(self.loads.argmax())]


class Workload:
    """The work in a pipeline's stages, counted once so that any cost model can price it."""

    def __init__(self, stage_graphs: Sequence[StageGraph], in_fp16: Collection[int]) -> None:
        self.stages = stages = [stage.assignment for stage in stage_graphs]
        parts = [steps_of(g.nodes, stage.precision, in_fp16) for g, stage in stage_graphs]
        self._steps = steps = [step for part in parts for step in part]
        ends = [0, *accumulate(map(len, parts))]
        kinds = {kind_of(device) for stage in stages for device in stage.devices}
        self.work = {kind: count_work(steps, kind) for kind in kinds}
        self.edges = [_edges(*stage) for stage in stage_graphs]
        self._slices = [slice(start, end) for start, end in zip(ends, ends[1:])]

    def estimate(self, model: CostModel, in_flight: InFlight, embedded_ms: float = 0) -> Estimate:
        """`embedded_ms` is work for the GPU that the stages are still to get."""
        step_ms = {
            (kind, precision): model.step_ms(work, kind, precision)
            for kind, work in self.work.items()
            for precision in {stage.precision for stage in self.stages}
        }
        costs, priced = [], []
        for stage, steps, edges in zip(self.stages, self._slices, self.edges):
            layers_ms = {kind: step_ms[kind, stage.precision][steps].sum() for kind in self.work}
            overlap_ms = {
                kind: model.overlap_ms(work, kind, stage.precision)[steps].sum()
                for kind, work in self.work.items()
            }
            costs.append(model.stage_cost(stage, layers_ms, edges, overlap_ms))
            kind = kind_of(stage.devices[-1])
            work, ms = self.work[kind], step_ms[kind, stage.precision][steps]
            types = (
                [x.precision for x in self._steps[steps]]
                if stage.on_cpu
                else work.precisions[steps].tolist()
            )
            priced.append([*zip(work.layers[steps].tolist(), types, ms.tolist())])
        loads, stage_ms = np.sum([c.loads for c in costs], axis=0), [float(c.ms) for c in costs]
        loads[DEVICES.index("gpu")] += embedded_ms
        period = float(model.period(loads))
        throughput = in_flight.throughput(self.stages, period, sum(stage_ms) + embedded_ms)
        return Estimate(stage_ms, loads, period, Throughput(*map(float, throughput)), priced)


def record_estimates(
    manifest: Manifest, stages: Sequence[StageGraph], model: CostModel, in_fp16: Collection[int]
) -> None:
    """Put the times of the stages and their layers in a manifest."""
    report = manifest.report
    estimate = Workload(stages, in_fp16).estimate(model, InFlight(manifest.buffers))
    for stage, ms in zip(manifest.stages, estimate.stage_ms):
        stage.estimated_ms = ms
    report.estimated_fps = estimate.throughput.fps(manifest.batch)
    spread = model.spread({kind_of(device) for stage in stages for device in stage.devices})
    report.estimated_fps_range = spread[0] * report.estimated_fps, spread[1] * report.estimated_fps
    report.estimated_loads = {d: float(ms) for d, ms in zip(DEVICES, estimate.loads) if ms}
    report.estimated_latency_ms = estimate.throughput.latency
    report.bottleneck = _bottleneck(estimate, [stage.assignment for stage in stages])
    if model.target.dla is not None and model.target.dla.slow_fp16:
        report.warnings += _slow_fp16(estimate, [stage.assignment for stage in stages])
    report.estimated_gpu_only_fps = None
    record_layers(report.layers, estimate, [stage.assignment for stage in stages])


def blank_layers(network: Graph) -> list[LayerReport]:
    return [LayerReport(index=layer.index, name=layer.name) for layer in network.layers]


def record_layers(
    layers: Sequence[LayerReport], estimate: Estimate, stages: Sequence[Assignment]
) -> None:
    """A layer goes by its slowest node. One without any goes by the layer before it."""
    parts = defaultdict(list)
    for stage, steps in zip(stages, estimate.steps):
        for index, precision, ms in steps:
            parts[index].append((ms, "+".join(stage.devices), precision))
    place = "+".join(stages[0].devices), str(stages[0].precision)
    for layer in layers:
        place = max(parts[layer.index], key=lambda part: part[0], default=(0, *place))[1:]
        layer.device, layer.precision = place
        layer.estimated_ms = float(sum(ms for ms, _, _ in parts[layer.index]))


def on_the_gpu(simplified: Graph, precision: Precision, model: CostModel) -> Estimate:
    alone = [StageGraph(simplified, Assignment(("gpu",), precision=precision))]
    return Workload(alone, float_layers(simplified)).estimate(model, InFlight())


def _slow_fp16(estimate: Estimate, stages: Sequence[Assignment]) -> Iterator[str]:
    for index, (stage, steps) in enumerate(zip(stages, estimate.steps)):
        layers = {layer for layer, precision, ms in steps if precision == "fp16" and ms}
        share = sum(ms for _, precision, ms in steps if precision == "fp16") / (
            estimate.stage_ms[index] or 1
        )
        if stage.on_dla and stage.precision == "int8" and share > _MUCH_TIME:
            pins = " ".join(f"--pin {span}=gpu" for span in number_ranges(layers))
            yield (
                f"FP16 is slow on this DLA: {layer_ranges(layers)} would take {share:.0%} of stage "
                f"{index}'s time. Keep them in INT8 with --layer-precision, or move them: {pins}"
            )


def _bottleneck(estimate: Estimate, stages: Sequence[Assignment]) -> str:
    if estimate.throughput.interval > 1.01 * estimate.period:
        return f"its {counted(round(estimate.throughput.buffers), 'buffer')}"
    own = [str(index) for index, stage in enumerate(stages) if estimate.busiest in stage.devices]
    work = f"stage{'s' * (len(own) > 1)} {', '.join(own)}" if own else "reformatting"
    return f"{estimate.busiest} ({work})"


def _edges(graph: Graph, stage: Assignment) -> Edges:
    tensors = [*graph.inputs, *graph.outputs]
    computing = [node for node in graph.nodes if layer_of(node) is not None]
    pieces = len(loadables(computing)) if stage.on_dla else 0
    return Edges(len(tensors), sum(map(elements, tensors)), pieces)
