"""Price stages that have been cut out already."""

from __future__ import annotations

from itertools import accumulate
from typing import Collection, NamedTuple, Sequence

import numpy as np

from jedic.ir import Graph
from jedic.ir.nodes import Array, elements, layer_of
from jedic.mapping import Assignment, kind_of
from jedic.passes.dla.loadables import loadables
from jedic.search.costs import DEVICES, CostModel, Edges, Pace, Ring
from jedic.search.work import count_work, steps_of


class Estimate(NamedTuple):
    stage_ms: list[float]  # of one batch, when nothing else runs
    loads: Array  # ms for each batch, on each of DEVICES
    period: float
    pace: Pace

    @property
    def busiest(self) -> str:
        return DEVICES[int(self.loads.argmax())]


class Workload:
    """The work in a pipeline's stages, counted once so that any cost model can price it."""

    def __init__(
        self, graphs: Sequence[Graph], stages: Sequence[Assignment], in_fp16: Collection[int]
    ) -> None:
        self.stages = stages
        parts = [steps_of(g.nodes, stage.precision, in_fp16) for g, stage in zip(graphs, stages)]
        steps = [step for part in parts for step in part]
        ends = [0, *accumulate(map(len, parts))]
        kinds = {kind_of(device) for stage in stages for device in stage.devices}
        self.work = {kind: count_work(steps, kind) for kind in kinds}
        self.edges = [_edges(graph, stage) for graph, stage in zip(graphs, stages)]
        self._slices = [slice(start, end) for start, end in zip(ends, ends[1:])]

    def estimate(self, model: CostModel, ring: Ring) -> Estimate:
        step_ms = {
            (kind, precision): model.step_ms(work, kind, precision)
            for kind, work in self.work.items()
            for precision in {stage.precision for stage in self.stages}
        }
        costs = []
        for stage, steps, edges in zip(self.stages, self._slices, self.edges):
            layers_ms = {kind: step_ms[kind, stage.precision][steps].sum() for kind in self.work}
            costs.append(model.stage_cost(stage, layers_ms, edges))
        loads, stage_ms = np.sum([c.loads for c in costs], axis=0), [float(c.ms) for c in costs]
        period = float(model.period(loads))
        pace = ring.pace(self.stages, period, sum(stage_ms))
        return Estimate(stage_ms, loads, period, Pace(*map(float, pace)))


def _edges(graph: Graph, stage: Assignment) -> Edges:
    tensors = [*graph.inputs, *graph.outputs]
    computing = [node for node in graph.nodes if layer_of(node) is not None]
    pieces = len(loadables(computing)) if stage.on_dla else 0
    return Edges(len(tensors), sum(map(elements, tensors)), pieces)
