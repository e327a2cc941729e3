"""What it costs on a board to take layers out of INT8, and where they then run best."""

from __future__ import annotations

from typing import Collection, Iterable, Sequence

import onnx_graphsurgeon as gs

from jedic.ir import Graph
from jedic.ir.nodes import DEVICE, STAGE, elements, layer_of, producer, reads, writes
from jedic.mapping import Assignment
from jedic.passes.dla.loadables import loadables
from jedic.passes.int8.fp16_fallback import Prices
from jedic.passes.partition.placement import kind_of_stage
from jedic.search.costs import CostModel, Edges
from jedic.search.operations import count_work, steps_of
from jedic.targets import Dla


class BoardPrices(Prices):
    """Nothing leaves the DLA if it must stay `fixed`."""

    def __init__(
        self,
        graph: Graph,
        assignments: Sequence[Assignment],
        model: CostModel,
        dla: Dla | None,
        *,
        fixed: bool,
    ) -> None:
        self._assignments, self._model, self._dla, self._fixed = assignments, model, dla, fixed
        self._nodes = graph.find(where=lambda node: layer_of(node) is not None)
        self._ms = {
            (kind, precision): self._times(kind, precision)
            for kind in ("gpu", "dla")[: 1 + (self._dla is not None)]
            for precision in ("int8", "fp16")
        }
        self._total = sum(self._own_ms(node, "int8") for node in self._nodes)

    def cost(self, layers: Collection[int]) -> float:
        nodes = [node for node in self._nodes if layer_of(node) in layers]
        leaving, ms = self._leaving(nodes)
        staying = (node for node in nodes if node.name not in leaving)
        return (ms + sum(map(self._slowdown, staying))) / (self._total or 1)

    def _is_slow(self, node: gs.Node) -> bool:
        return self._dla is not None and self._dla.slow_fp16 and self._kind(node) == "dla"

    def stays_slow(self, layers: Collection[int]) -> bool:
        nodes = [node for node in self._nodes if layer_of(node) in layers]
        leaving, _ = self._leaving(nodes)
        return any(self._is_slow(node) and node.name not in leaving for node in nodes)

    def cheaper_on_the_gpu(self, in_fp16: Collection[str]) -> set[str]:
        """Return those of these nodes, by name, that should leave the DLA."""
        return self._leaving([node for node in self._nodes if node.name in in_fp16])[0]

    def _times(self, kind: str, precision: str) -> dict[str, float]:
        work = count_work(steps_of(self._nodes, precision, ()), kind)
        ms = self._model.step_ms(work, kind, precision)
        return dict(zip((node.name for node in self._nodes), ms.tolist()))

    def _kind(self, node: gs.Node) -> str:
        """A CPU stage imitates the GPU's INT8, so it is priced like that too."""
        on_dla = (
            STAGE in node.attrs and kind_of_stage(self._assignments[node.attrs[STAGE]]) == "dla"
        )
        return "dla" if on_dla else "gpu"

    def _own_ms(self, node: gs.Node, precision: str) -> float:
        return self._ms[self._kind(node), precision][node.name]

    def _slowdown(self, node: gs.Node) -> float:
        return max(self._own_ms(node, "fp16") - self._own_ms(node, "int8"), 0)

    def _leaving(self, nodes: Iterable[gs.Node]) -> tuple[set[str], float]:
        """Return which of these FP16 nodes are cheaper on the GPU, and their time there."""
        movable = [n for n in nodes if self._is_slow(n) and n.attrs.get(DEVICE) != "dla"]
        leaving: set[str] = set()
        total = 0.0
        for run in () if self._fixed else loadables(movable, within_stages=True):
            moved = sum(self._ms["gpu", "fp16"][node.name] for node in run) + self._hand_over(run)
            if moved < sum(self._own_ms(node, "fp16") for node in run):
                leaving.update(node.name for node in run)
                total += moved
        return leaving, total

    def _hand_over(self, run: Sequence[gs.Node]) -> float:
        """At either end of a stage only its cut moves. In the middle, the DLA stops and starts."""
        own, stage = {node.name for node in run}, run[0].attrs[STAGE]

        def is_beyond(node: gs.Node | None) -> bool:
            return node is not None and node.name not in own and node.attrs.get(STAGE) == stage

        before = {t.name: t for node in run for t in reads(node) if is_beyond(producer(t))}
        after = [t for node in run for t in writes(node) if any(map(is_beyond, t.outputs))]
        if not before or not after:
            return 0.0
        edges = [*before.values(), *after]
        return float(
            sum(self._model.hand_over_ms("dla", Edges(len(edges), sum(map(elements, edges)), 2)))
        )
