"""Build one stage for one device, giving up as little as the builder demands.

    1. the edges' formats     the image format, then every vector format
    2. the nodes to blame     those that the builder names, or the one that bisection finds
       on the DLA             they move to the GPU, inside the plan
       on the GPU             they leave INT8; if they are not in it, they are refused

Formats come first, since a DLA that cannot take one blames the whole loadable.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Mapping, Sequence

import onnx_graphsurgeon as gs

from jedic.backends.backend import Backend, BuildFailed, Built, Job, NodesRefused
from jedic.bundle.plans import Fallback, Layout
from jedic.compiler.build.jobs import distrusted_in_int8, lowered_job
from jedic.compiler.build.layouts import plainer_layouts
from jedic.errors import JedicError
from jedic.ir import Graph
from jedic.ir.nodes import PRECISION, layer_of, reads, writes
from jedic.mapping import kind_of
from jedic.passes.outline import tensor_spec

NO_FP32 = "the DLA has no FP32"


class Unbuildable(JedicError):
    """The DLA takes no part of the stage."""


class StageBuilder:
    def __init__(
        self, backend: Backend, graph: Graph, blank: Job, boundaries: Mapping[str, str]
    ) -> None:
        self.job = blank  # the latest for the whole stage
        self.lifts: list[Fallback] = []
        self._backend, self._graph, self._boundaries = backend, graph, boundaries
        self._nodes = [node for node in graph.nodes if layer_of(node) is not None]
        if kind_of(blank.device) == "dla":
            for node, reason in distrusted_in_int8(graph, blank.stage):
                self._keep_in_fp16(node, reason)
            wide = (node.name for node in self._nodes if node.attrs.get(PRECISION) == "fp32")
            self.job = replace(blank, on_gpu=dict.fromkeys(wide, NO_FP32))

    def build(self, layouts: dict[str, Layout]) -> tuple[Built, dict[str, Layout]]:
        """Return the plan, and the layouts that gave it."""
        while True:
            for choice in (layouts, *plainer_layouts(self.job.stage, layouts)):
                self.job = self._lowered(self._graph, choice)
                try:
                    return self._backend.build(self.job), choice
                except BuildFailed as error:
                    failure = error
            self._work_around(failure)

    def _work_around(self, failure: BuildFailed) -> None:
        suspects = [node for node in self._nodes if node.name not in self.job.on_gpu]
        nodes = [node for node in suspects if node.name in failure.nodes] or self._bisect()
        reasons = {node.name: failure.reason for node in nodes}
        if kind_of(self.job.device) == "dla":
            on_gpu = {**self.job.on_gpu, **reasons}
            if len(self.job.on_gpu) < len(on_gpu) < len(self._nodes):
                self.job = replace(self.job, on_gpu=on_gpu)
                return
            raise Unbuildable(failure.message, "Give this stage to the GPU, or move the cut.")
        precision = self.job.stage.precision
        if in_int8 := [node for node in nodes if node.attrs.get(PRECISION, precision) == "int8"]:
            for node in in_int8:
                self._keep_in_fp16(node, f"it does not build in INT8: {failure.reason}")
        elif nodes:
            raise NodesRefused(reasons)
        else:
            raise JedicError(
                failure.message, "Compile with a larger --workspace, or another --precision."
            )

    def _keep_in_fp16(self, node: gs.Node, reason: str) -> None:
        node.attrs[PRECISION] = "fp16"
        self.lifts.append(Fallback(name=node.name, layers=[layer_of(node) or 0], reason=reason))

    def _bisect(self) -> list[gs.Node]:
        """Return the node at which a growing part of the stage first fails. None, if all may."""
        nodes = self._nodes
        good, bad = 0, len(nodes)  # so many of the first nodes build, and so many do not
        while bad - good > 1:
            middle = (good + bad) // 2
            good, bad = (middle, bad) if self._builds(nodes[:middle]) else (good, middle)
        if good == 0 and len(nodes) > 1:  # nothing has built yet, so the builder may be at fault
            others = nodes[1 :: max(len(nodes) // 3, 1)]
            if not any(self._builds([node]) for node in others):
                return []
        return nodes[good:bad]

    def _builds(self, nodes: Sequence[gs.Node]) -> bool:
        """Try these nodes alone, with plain edges."""
        inside = {id(node) for node in nodes}
        outside = [node for node in self._nodes if id(node) not in inside]
        wanted = {t.name for node in outside for t in reads(node)}
        wanted.update(tensor.name for tensor in self._graph.outputs)
        inputs = [*self._graph.inputs, *(t for node in outside for t in writes(node))]
        outputs = [t for node in nodes for t in writes(node) if t.name in wanted]
        part = self._graph.extract(inputs, outputs)
        layouts = {
            spec.name: Layout(self._backend.plan_type(spec.dtype), "LINEAR", spec.nbytes)
            for spec in map(tensor_spec, (*part.inputs, *part.outputs))
        }
        try:
            self._backend.build(self._lowered(part, layouts))
        except BuildFailed:
            return False
        return True

    def _lowered(self, graph: Graph, layouts: Mapping[str, Layout]) -> Job:
        return lowered_job(self.job, graph, layouts, self._boundaries, self._backend)
