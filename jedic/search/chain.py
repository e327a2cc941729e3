"""A network as the search sees it: places to cut, and tables of what lies between any two.

Place 0 is the input and the last place is the end. Entry `[i, j]` of a table describes the stage
from place `i` to place `j`. The graph is copied once, for the DLA's rewrites.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from typing import Collection, Sequence

import numpy as np
import onnx_graphsurgeon as gs

from jedic.arrays import Array
from jedic.disjoint_sets import DisjointSets
from jedic.ir import Graph
from jedic.ir.layers import can_cross, crossings
from jedic.ir.nodes import DEVICE, elements, layer_of, producer, reads
from jedic.mapping import Assignment, Cut, Precision, kind_of
from jedic.passes.dla.fitting import slow_heads
from jedic.passes.dla.loadables import loadables, tensor_bytes
from jedic.passes.dla.rewrites import rewrite_for_dla
from jedic.passes.dla.rules import refusal
from jedic.passes.partition.stages import StageGraph
from jedic.search.costs import CostModel, Edges, StageCost
from jedic.search.operations import Operation, Work, count_work, float_layers, steps_of
from jedic.targets import Dla

_MOST_CUTS = 320  # the tables grow with its square


class Chain:
    """Made from a simplified graph, with its pins. Without `dla`, no stage may use one.

    A stage may have any precision; `precision` is the usual one.
    """

    def __init__(self, graph: Graph, precision: Precision, dla: Dla | None, *, exact: bool) -> None:
        self.precision, self.dla, self.layer_count = precision, dla, len(graph.layers)
        rewritten = graph
        if dla is not None:
            rewritten = graph.copy()
            rewrite_for_dla(
                rewritten, dla, lambda n: n.attrs.get(DEVICE) in (None, "dla"), exact=exact
            )
        self._forms, self._in_fp16 = {False: graph, True: rewritten}, float_layers(graph)
        self._steps: dict[tuple[bool, str], list[Operation]] = {}
        self._work: dict[tuple[str, bool, str], Work] = {}
        nodes = [node for node in rewritten.nodes if layer_of(node) is not None]
        refused = [node for node in nodes if dla and _barred(node, dla)]
        heads = _layers(slow_heads(graph, graph.nodes, dla)) if dla else []
        borders = _layers(refused) + (heads if precision == "int8" else [])
        self.cuts = _choose_cuts(graph, rewritten, borders)  # the layer before each inner place
        self.places = len(self.cuts) + 2

        ordered = np.triu(np.ones((self.places, self.places), bool), 1)
        pinned = [node for node in nodes if node.attrs.get(DEVICE) == "dla"]
        self._allowed = {
            "cpu": ordered,
            "gpu": ordered & (self.totals(_layers(pinned)) == 0),
            "dla": ordered & (self.totals(_layers(refused)) == 0) & (dla is not None),
        }
        pieces = [] if dla is None else self._segments(nodes, refused)
        self._fits_the_dla: dict[str, Array] = {}  # by precision
        if dla is not None:
            for each, barred in (("int8", heads), ("fp16", [])):
                sizes = _differences(np.cumsum([0, *(tensor_bytes(x, each) for x in pieces)]))
                self._fits_the_dla[each] = (sizes < dla.loadable_bytes) & (self.totals(barred) == 0)
        self.edges = Edges(*self._handed_over(rewritten), self._count_loadables(pieces))

    def learn(self, stages: Sequence[StageGraph], moved: Collection[int]) -> None:
        """Price layers as they were really compiled, and keep the `moved` ones off the DLA."""
        parts = [steps_of(graph.nodes, x.precision, self._in_fp16) for graph, x in stages]
        homes = Counter(layer for part in parts for layer in {step.layer for step in part})
        for (_, stage), part in zip(stages, parts):
            real = [step for step in part if homes[step.layer] == 1]
            layers, form = {step.layer for step in real}, (stage.on_dla, stage.precision)
            others = [step for step in self._operations(*form) if step.layer not in layers]
            self._steps[form] = sorted(real + others, key=lambda step: step.layer)
        self._work.clear()
        self._allowed["dla"] &= self.totals(list(moved)) == 0

    def layer_ms(self, model: CostModel, kind: str, *, rewritten: bool) -> Array:
        work = self._counted(kind, rewritten, self.precision)
        ms = model.step_ms(work, kind, self.precision)
        return np.bincount(work.layers, ms, self.layer_count)

    def _operations(self, rewritten: bool, precision: str) -> list[Operation]:
        if (rewritten, precision) not in self._steps:
            nodes = self._forms[rewritten].nodes
            self._steps[rewritten, precision] = steps_of(nodes, precision, self._in_fp16)
        return self._steps[rewritten, precision]

    def _counted(self, kind: str, rewritten: bool, precision: str) -> Work:
        if (key := (kind, rewritten, precision)) not in self._work:
            self._work[key] = count_work(self._operations(rewritten, precision), kind)
        return self._work[key]

    def stage_costs(self, model: CostModel, stage: Assignment) -> StageCost:
        """Return tables for one choice of devices. `ms` is infinite where they cannot run it."""
        kinds = set(map(kind_of, stage.devices))
        work = {kind: self._counted(kind, stage.on_dla, stage.precision) for kind in kinds}
        layers_ms, overlap_ms = (
            {
                kind: self.totals(w.layers, price(w, kind, stage.precision))
                for kind, w in work.items()
            }
            for price in (model.step_ms, model.overlap_ms)
        )
        loads, ms = model.stage_cost(stage, layers_ms, self.edges, overlap_ms)
        allowed = np.logical_and.reduce([self._table_of(kind, stage.precision) for kind in kinds])
        return StageCost(loads, np.where(allowed, ms, np.inf))

    def cuts_at(self, places: Sequence[int]) -> tuple[Cut, ...]:
        """Return the cuts of a mapping whose places run from the first to the last."""
        return tuple(Cut(layer=self.cuts[place - 1]) for place in places[1:-1])

    def place_after(self, layer: int | None) -> int | None:
        """Return the place that follows a layer, if there is one. Layer -1 is the input."""
        ends = [-1, *self.cuts, self.layer_count - 1]
        return ends.index(layer) if layer in ends else None

    def allows(self, kind: str, start: int, end: int) -> bool:
        return bool(self._table_of(kind, self.precision)[start, end])

    def _table_of(self, kind: str, precision: str) -> Array:
        fits = self._fits_the_dla.get(precision, False) if kind == "dla" else True
        return np.asarray(self._allowed[kind] & fits)

    def _segment_of(self, layers: Sequence[int] | Array) -> Array:
        """Segment `k` lies between places `k` and `k + 1`."""
        return np.searchsorted(self.cuts, layers)

    def totals(self, layers: Sequence[int] | Array, amounts: Array | None = None) -> Array:
        """Return the table of sums of amounts that lie in these layers, each 1 by default."""
        each = np.bincount(self._segment_of(layers), amounts, self.places - 1)
        return _differences(np.concatenate([[0], np.cumsum(each)]))

    def _segments(
        self, nodes: Sequence[gs.Node], refused: Sequence[gs.Node]
    ) -> list[list[gs.Node]]:
        """Return the nodes of each segment that the DLA takes."""
        segments: list[list[gs.Node]] = [[] for _ in range(self.places - 1)]
        for node, index in zip(nodes, self._segment_of(_layers(nodes))):
            segments[index].append(node)
        for index in self._segment_of(_layers(refused)):
            segments[index] = []
        return segments

    def _handed_over(self, graph: Graph) -> tuple[Array, Array]:
        """Count the tensors that enter and leave each stage, and their elements."""
        steps = self._operations(True, self.precision)
        written = {tensor.name: (-1, elements(tensor)) for tensor in graph.inputs}
        readers: dict[str, set[int]] = defaultdict(set)
        for step, index in zip(steps, self._segment_of([step.layer for step in steps]).tolist()):
            written.update({name: (index, count) for name, count in step.writes.items()})
            for name in step.reads:
                readers[name].add(index)
        results = {tensor.name for tensor in graph.outputs}

        # Each tensor adds to rectangles of the table. Mark their corners, and sum up at the end.
        corners = np.zeros((self.places + 1, self.places + 1, 2))

        def add(count: int, top: int, bottom: int, left: int, right: int) -> None:
            signs = (top, left, 1), (top, right, -1), (bottom, left, -1), (bottom, right, 1)
            for row, column, sign in signs:
                corners[row, column] += sign, sign * count

        for name, (source, count) in written.items():
            later = sorted(index for index in readers[name] if index > source)
            for before, reader in zip([source, *later], later):
                add(count, before + 1, reader + 1, reader + 1, self.places)
            if source >= 0 and (later or name in results):
                end = self.places if name in results else later[-1] + 1
                add(count, 0, source + 1, source + 1, end)
        totals = corners.cumsum(0).cumsum(1)[:-1, :-1]
        return totals[..., 0], totals[..., 1]

    def _count_loadables(self, segments: Sequence[Sequence[gs.Node]]) -> Array:
        """Count each stage's connected pieces, by growing it a segment at a time."""
        piece_of: dict[str, int] = {}
        links: list[set[int]] = []  # the earlier pieces that each piece reads
        firsts = [0]  # the first piece of each segment
        for segment in segments:
            for piece in loadables(segment):
                sources = (producer(tensor) for node in piece for tensor in reads(node))
                links.append({piece_of[s.name] for s in sources if s and s.name in piece_of})
                piece_of.update({node.name: len(links) - 1 for node in piece})
            firsts.append(len(links))

        counts = np.zeros((self.places, self.places), int)
        for start in range(len(segments)):
            joined, count = DisjointSets(), 0
            for end in range(start + 1, len(firsts)):
                for newest in range(firsts[end - 1], firsts[end]):
                    inside = [other for other in links[newest] if other >= firsts[start]]
                    count += 1 - joined.merge(newest, *inside)
                counts[start, end] = count
        return counts


def _barred(node: gs.Node, dla: Dla) -> bool:
    return node.attrs.get(DEVICE) in ("gpu", "cpu") or refusal(node, dla) is not None


def _layers(nodes: Sequence[gs.Node]) -> list[int]:
    return [layer_of(node) or 0 for node in nodes]


def _differences(running: Array) -> Array:
    table: Array = running[None, :] - running[:, None]
    return table


def _choose_cuts(plain: Graph, rewritten: Graph, refused: Sequence[int]) -> list[int]:
    """Return the layers after which to try a cut. None lies inside a pattern that is rewritten."""
    layers, other_layers = plain.layers, rewritten.layers
    crossing, other = (crossings(graph.gs, len(layers)) for graph in (plain, rewritten))
    live = [a.index for a, b in zip(layers, other_layers) if a.nodes and b.nodes]
    legal = [
        index
        for index in live[:-1]
        if can_cross(crossing[index])
        and {tensor.name for tensor in crossing[index]} == {tensor.name for tensor in other[index]}
    ]
    if len(legal) <= _MOST_CUTS:
        return legal
    # Of each run of cuts keep one: next to a layer that the DLA refuses, or else the narrowest.
    before = np.searchsorted(legal, refused)
    borders = {*before.tolist(), *(before - 1).tolist()}

    def merit(position: int) -> tuple[bool, int]:
        return position not in borders, sum(map(elements, crossing[legal[position]]))

    runs = np.array_split(np.arange(len(legal)), _MOST_CUTS)
    return [legal[min(run.tolist(), key=merit)] for run in runs]
