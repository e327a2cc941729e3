"""Analyses of the whole network as it is simplified, which hold however it is split."""

from __future__ import annotations

from pathlib import Path
from typing import Collection

import onnx_graphsurgeon as gs

from jedic.files import StrPath
from jedic.ir import Graph
from jedic.ir.nodes import layer_of
from jedic.mapping import Precision
from jedic.options import Recipe
from jedic.passes.dla.rewrites import rewrite_for_dla
from jedic.passes.dla.rules import refusal
from jedic.passes.embed.ends import add_ends
from jedic.passes.int8.calibration_data import CalibrationData
from jedic.passes.int8.quantizer import Quantizer
from jedic.passes.int8.range_table import RangeTable
from jedic.passes.int8.sensitivity import Sensitivity
from jedic.passes.outline import Outline
from jedic.search.costs import CostModel
from jedic.search.estimate import on_the_gpu
from jedic.search.profiles import find_study
from jedic.targets import Target


class Baseline:
    def __init__(
        self,
        simplified: Graph,
        target: Target,
        recipe: Recipe,
        profile: StrPath | None,
        precisions: Collection[str],
    ) -> None:
        self.network, self._target, self._recipe = simplified.copy(), target, recipe
        self.sensitivities: dict[str, list[Sensitivity]] = {}  # by whose rules quantize
        self.costs = CostModel(target)
        if profile is not None:
            study = find_study(Path(profile), simplified, target, precisions)
            self.costs = self.costs.corrected(study.corrections, study.precision)

    def measure_sensitivity(self, rules: str, data: CalibrationData, given: RangeTable) -> None:
        """Do so with every layer on the "gpu", or with all on the "dla" that it takes."""
        graph, dla = self.network.copy(), self._target.dla if rules == "dla" else None
        if dla is not None:
            rewrite_for_dla(graph, dla, lambda node: True, exact=self._recipe.exact)
        refused = {layer_of(node) for node in graph.nodes if dla is None or refusal(node, dla)}

        def device_of(node: gs.Node) -> str | None:
            return None if layer_of(node) is None else "gpu" if layer_of(node) in refused else "dla"

        quantizer = Quantizer(graph, device_of, data, given, self._recipe)
        self.sensitivities[rules] = quantizer.sensitivities()

    def with_ends(self, model: Outline, recipe: Recipe) -> Graph:
        """Return the network with what --embed adds to it, if that was asked for."""
        if not recipe.embed:
            return self.network
        add_ends(whole := self.network.copy(), model, recipe)
        return whole

    def embedded_ms(self, model: Outline, recipe: Recipe, precision: Precision) -> float:
        """Return what --embed adds to the GPU's work. Choosing boxes early can make it negative."""
        if not recipe.embed or not self._target.gpu:
            return 0.0
        graphs = self.with_ends(model, recipe), self.network
        after, before = (on_the_gpu(graph, precision, self.costs).period for graph in graphs)
        return after - before
