"""Compile a generated model on this board, and compare what comes of it with the predictions."""

from __future__ import annotations

import tempfile
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Iterator, Mapping

import numpy as np

from jedic.apps.benchmark import Benchmark, bench, inputs_or_synthetic
from jedic.arrays import Array, relative_error
from jedic.bundle.manifest import Manifest
from jedic.bundle.plans import Layout
from jedic.bundle.reader import Bundle
from jedic.compiler import passes, preparation
from jedic.compiler.build.layouts import choose_layouts, find_images
from jedic.compiler.build.retries import Unbuildable
from jedic.compiler.compilation import Compilation, Pass
from jedic.compiler.compiling import compile
from jedic.compiler.verification import run_stages
from jedic.doctor.probes.backends import Probing, name_of
from jedic.doctor.probes.probe import Answer, Facts, rounded
from jedic.doctor.probes.sketches import ProbeModel
from jedic.ir import Graph
from jedic.ir.nodes import STAGE, is_float, reads, writes
from jedic.passes.dla.rules import refusal
from jedic.passes.int8.range_table import RangeTable
from jedic.passes.int8.scheme import apply_scheme, choose_scheme, int8_rules
from jedic.runtime.pipeline import Pipeline

SECONDS = 1.0  # of each measurement

_SPREAD = 3  # of the inputs, to reach past a ReLU6's limit and a sigmoid's slope


@dataclass(frozen=True)
class Experiment:
    """Every layer gets the trial's precision. Calibration and the comparison use one frame."""

    model: ProbeModel
    split: str = "dla"
    precision: str = "fp16"
    as_written: bool = False  # the DLA is offered every layer, whatever the rules say
    timed: bool = False
    one_scale_for_products: bool = False
    backend: type[Probing] = Probing
    options: Mapping[str, Any] = field(default_factory=dict)  # more of `compile`'s

    def __call__(self) -> Answer:
        graph, random = self.model.graph(), np.random.default_rng(0)
        frame = {t.name: random.normal(0, _SPREAD, t.shape).astype(t.dtype) for t in graph.inputs}
        expected = graph.run(frame)
        predicted: Facts = {}

        def calibrate(c: Compilation) -> None:
            if c.uses_int8:
                set_ranges(c, _ranges(c.graph, frame, self.one_scale_for_products))

        def predict(c: Compilation) -> None:
            predicted.update(self._predict(c, frame, expected))

        fitting = () if self.as_written else (preparation.simplify, preparation.fit_to_dla)
        try:
            with compiled(
                graph,
                [*fitting, calibrate],
                [predict],
                split=self.split,
                precision=self.precision,
                backend=self.backend,
                layer_precision={f"0-{len(graph.layers) - 1}": self.precision},
                **self.options,
            ) as bundle:
                return Answer(predicted, self._observe(bundle, frame, expected))
        except Unbuildable as error:
            return Answer(predicted, {"on_dla": False, "reason": error.message})

    def _predict(
        self, c: Compilation, frame: Mapping[str, Array], expected: Mapping[str, Array]
    ) -> Facts:
        manifest, draft = c.needs(c.manifest, "describe"), c.needs(c.draft, "compile")
        facts: Facts = {}
        if on_dla := [stage for stage in manifest.stages if stage.assignment.on_dla]:
            dla = c.needs(c.target.dla, "compile")
            nodes = (n for graph, stage in c.stages if stage.on_dla for n in graph.nodes)
            if c.report.moves or any(refusal(node, dla) for node in nodes):
                return {"on_dla": False}
            images, layouts = find_images(draft.folder, manifest), {}
            for stage in on_dla:
                layouts.update(choose_layouts(manifest, stage, self.backend(), images, {}))
            facts.update(
                on_dla=True,
                loadables=sum(stage.loadables for stage in on_dla),
                formats=_formats(layouts),
                reformats="LINEAR" in _formats(layouts),
            )
        facts["error"] = _error(run_stages(draft, manifest, frame, (), quantized=True), expected)
        return {**facts, "ms": estimated_ms(manifest)} if self.timed else facts

    def _observe(
        self, bundle: Bundle, frame: Mapping[str, Array], expected: Mapping[str, Array]
    ) -> Facts:
        facts = placement(bundle.manifest) if "dla" in self.split else {}
        if facts.get("loadables") == 0:
            return facts
        with Pipeline(bundle, buffers=1, backend=name_of(self.backend)) as pipeline:
            facts["error"] = _error(pipeline.run(frame), expected)
        return {**facts, "ms": measured_ms(bundle)} if self.timed else facts


@contextmanager
def compiled(
    graph: Graph,
    before_split: list[Pass],
    after_write: list[Pass],
    *,
    backend: type[Probing] = Probing,
    **options: Any,
) -> Iterator[Bundle]:
    """Yield a passing bundle, made with no more of the passes than every bundle needs."""
    steps = [
        preparation.place,
        preparation.pin,
        *before_split,
        passes.split,
        passes.describe,
        passes.write,
    ]
    with tempfile.TemporaryDirectory() as folder:
        yield compile(
            graph,
            passes=[*steps, *after_write],
            output=Path(folder, "probe.jedic"),
            app="tensors",
            backend=name_of(backend),
            verify=False,
            **{"streams": 1, **options},
        )


def set_ranges(c: Compilation, ranges: Mapping[str, float]) -> None:
    """Quantize with these ranges, and with none of the fitting that could hide a board's fault."""
    rules = [int8_rules(stage) for stage in c.assignments]
    scheme = choose_scheme(c.graph, lambda node: rules[node.attrs[STAGE]], ranges, {})
    apply_scheme(c.graph, scheme)
    c.table = RangeTable(ranges)


def placement(manifest: Manifest) -> Facts:
    plans = [stage.plans["dla"] for stage in manifest.stages if "dla" in stage.plans]
    moved = [part for plan in plans for part in plan.fallbacks]
    reasons = [move.reason for move in manifest.report.moves if move.to == "cpu"]
    reasons += [f"{part.name}: {part.reason}" for part in moved]
    loadables = sum(plan.loadables for plan in plans)
    facts = {
        "on_dla": loadables > 0 and not reasons,
        "loadables": loadables,
        "formats": _formats({name: x for plan in plans for name, x in plan.layouts.items()}),
        "reformats": any(plan.reformats for plan in plans),
    }
    return {**facts, "reason": "; ".join(reasons)} if reasons else facts


def measure(bundle: Bundle, buffers: int | None) -> Benchmark:
    with inputs_or_synthetic((), bundle.manifest, None) as inputs:
        return bench(
            bundle,
            inputs,
            seconds=SECONDS,
            warm_up=SECONDS / 4,
            buffers=buffers,
            backend=bundle.manifest.backend,
        )


def measured_ms(bundle: Bundle) -> float:
    """Return the devices' time for one frame, while nothing else runs."""
    return rounded(sum(step.ms for step in measure(bundle, 1).steps[1:-1]))


def estimated_ms(manifest: Manifest) -> float:
    return rounded(sum(stage.estimated_ms or 0 for stage in manifest.stages))


def _ranges(graph: Graph, frame: Mapping[str, Array], share: bool) -> dict[str, float]:
    tensors = [tensor for node in graph.nodes for tensor in writes(node) if is_float(tensor)]
    ranges = {n: float(np.abs(x).max()) for n, x in {**frame, **graph.run(frame, tensors)}.items()}
    for product in graph.find("Mul")[::-1] if share else ():
        factors = [tensor.name for tensor in reads(product)]
        ranges.update(dict.fromkeys(factors, max(ranges[name] for name in factors)))
    return ranges


def _formats(layouts: Mapping[str, Layout]) -> list[str]:
    return sorted({layout.format for layout in layouts.values()})


def _error(found: Mapping[str, Array], expected: Mapping[str, Array]) -> float:
    return rounded(max(relative_error(found[name], value) for name, value in expected.items()))
