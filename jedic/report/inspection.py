"""What `jedic inspect` says about a model's layers."""

from __future__ import annotations

from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, Mapping, Sequence

import numpy as np
import onnx_graphsurgeon as gs

from jedic.bundle.manifest import Stage
from jedic.bundle.reader import Bundle
from jedic.bundle.report import Report
from jedic.compiler.compilation import Extent
from jedic.compiler.opening import choose_target, open_compilation, source_graph
from jedic.compiler.provenance import settled_recipe
from jedic.compiler.recipe_files import plain_values
from jedic.ir import Graph
from jedic.ir.layers import can_cross, crossings
from jedic.ir.nodes import STAGE, elements, layer_of, producer, reads
from jedic.mapping import Assignment, Precision
from jedic.models import Model
from jedic.models.joined_stages import join_stages
from jedic.options import AUTO, Options, stage_values
from jedic.passes.dla.fitting import Verdict, layer_verdicts
from jedic.passes.int8.dequantizing import simplified_copy
from jedic.passes.outline import batch_size
from jedic.search.costs import CostModel
from jedic.search.estimate import blank_layers, on_the_gpu, record_layers
from jedic.targets import TARGETS, Target

_FLOAT_BYTES = {"fp32": 4, "fp16": 2, "int8": 1}
_SUGGESTED_CUTS = 8


@dataclass(frozen=True)
class LayerFacts:
    index: int
    type: str
    output: str
    output_shape: list[int | None] | None
    macs: int
    parameters: int
    dla: str  # "native", "rewritten" or "unsupported"; empty for a layer of a bundle
    reason: str | None
    sources: list[int]  # the layers that it reads
    cut_tensors: int  # what a cut after it hands over
    cut_bytes: int | None  # None where no cut can be made
    devices: str | None = None  # where a split puts it


@dataclass(frozen=True)
class Inspection:
    model: str
    target: str
    precision: str
    seeded_weights: bool
    layers: list[LayerFacts]
    cheapest_cuts: list[int]
    stages: list[Stage]  # none without a split
    boundaries: Mapping[str, str]
    report: Report
    graph: Graph  # whose layers these are: as it was imported, or as a bundle's stages hold it
    recipe: Mapping[str, Any] | None = None  # that `compile` would write


def inspect_model(model: Model, options: Options) -> Inspection:
    """Needs no weights file. Without a target that has a DLA in sight, it judges for an Orin."""
    target = choose_target(options)
    if options.target is None and options.split is None and not target.jetson:
        target = TARGETS["orin"]
    precision: Precision = stage_values("precision", options.first_recipe().precision)[0] or "fp16"
    if options.split is None and not (
        options.embed or options.calibration or options.batch == AUTO
    ):
        graph = source_graph(model, options, shapes_only=options.weights is None)
        return _of_the_layers(graph, target, precision, options.exact)
    with open_compilation(model, target, options) as c:
        found = _of_the_layers(c.graph.copy(), target, precision, options.exact)
        manifest = c.needs(c.run(Extent.STAGES).manifest, "describe")
    return replace(
        found,
        layers=_with_devices(found.layers, c.graph, c.assignments),
        stages=manifest.stages,
        boundaries=manifest.boundaries,
        report=c.report,
        recipe=plain_values(settled_recipe(c, model)),
    )


def _of_the_layers(graph: Graph, target: Target, precision: Precision, exact: bool) -> Inspection:
    graph.prune()
    simplified = simplified_copy(graph)
    layers = _layer_facts(graph, _verdicts(simplified, target, precision, exact), precision)
    seeded, cuts = bool(graph.metadata.get("seeded_weights")), _cheapest_cuts(layers)
    report = _on_the_gpu(simplified, target, precision) if target.gpu else Report()
    return Inspection(
        graph.name, str(target), precision, seeded, layers, cuts, [], {}, report, graph
    )


def _on_the_gpu(simplified: Graph, target: Target, precision: Precision) -> Report:
    """Estimate the mapping that `compile` takes by default."""
    estimate = on_the_gpu(simplified, precision, CostModel(target))
    fps = estimate.throughput.fps(batch_size(simplified, None))
    report = Report(estimated_gpu_only_fps=fps, layers=blank_layers(simplified))
    record_layers(report.layers, estimate, [Assignment(("gpu",), precision=precision)])
    return report


def inspect_any(subject: Graph | Bundle) -> Inspection:
    return (
        inspect_bundle(subject)
        if isinstance(subject, Bundle)
        else inspect_model(subject, Options())
    )


def inspect_bundle(bundle: Bundle) -> Inspection:
    """Describe a bundle's layers as they are in its stages, after any rewrites."""
    with bundle.held():
        bundle.check()
        manifest, graph = bundle.manifest, join_stages(bundle, quantized=False)
    verdicts = [Verdict("")] * len(graph.layers)  # its report says what the DLA made of each
    precision = manifest.stages[0].precision
    assignments = [stage.assignment for stage in manifest.stages]
    layers = _with_devices(_layer_facts(graph, verdicts, precision), graph, assignments)
    if "darknet" not in manifest.metadata:  # whose heads and routes never have nodes
        layers = [facts for facts, layer in zip(layers, graph.layers) if layer.nodes]
    return Inspection(
        manifest.model,
        manifest.target,
        precision,
        manifest.seeded,
        layers,
        [],
        manifest.stages,
        manifest.boundaries,
        manifest.report,
        graph,
    )


def _verdicts(graph: Graph, target: Target, precision: str, exact: bool) -> list[Verdict]:
    if target.dla is None or not target.tensorrt_has_dla:
        return [Verdict("unsupported", f"target {target} has no usable DLA")] * len(graph.layers)
    if precision == "fp32":
        return [Verdict("unsupported", "the DLA has no FP32")] * len(graph.layers)
    return layer_verdicts(graph, target.dla, exact=exact)


def _layer_facts(graph: Graph, verdicts: Sequence[Verdict], precision: str) -> list[LayerFacts]:
    layers = graph.layers
    last = max((layer.index for layer in layers if layer.nodes), default=0)
    facts = []
    for layer, verdict, crossing in zip(layers, verdicts, crossings(graph.gs, len(layers))):
        tensors = [t for node in layer.nodes for t in reads(node)] or [layer.output]
        sources = {layer_of(source) for source in map(producer, tensors) if source is not None}
        legal = layer.index < last and can_cross(crossing)
        facts.append(
            LayerFacts(
                index=layer.index,
                type=layer.type,
                output=layer.output.name,
                output_shape=layer.output_shape,
                macs=layer.macs,
                parameters=layer.parameters,
                dla=verdict.dla,
                reason=verdict.reason,
                sources=sorted(s for s in sources if s is not None and s != layer.index),
                cut_tensors=len(crossing),
                cut_bytes=sum(_bytes(t, precision) for t in crossing) if legal else None,
            )
        )
    return facts


def _bytes(tensor: gs.Variable, precision: str) -> int:
    dtype = np.dtype(tensor.dtype)
    return elements(tensor) * (_FLOAT_BYTES[precision] if dtype.kind == "f" else dtype.itemsize)


def _with_devices(
    layers: Sequence[LayerFacts], graph: Graph, stages: Sequence[Assignment]
) -> list[LayerFacts]:
    """A layer without nodes shows its predecessor's devices, and a divided one shows both."""
    placed, devices = [], "+".join(stages[0].devices)
    for facts, layer in zip(layers, graph.layers):
        names = ("+".join(stages[node.attrs[STAGE]].devices) for node in layer.nodes)
        devices = ", ".join(dict.fromkeys(names)) or devices
        placed.append(replace(facts, devices=devices))
    return placed


def _cheapest_cuts(layers: Sequence[LayerFacts]) -> list[int]:
    """Return the cut with the fewest bytes in each eighth of the work."""
    total = sum(layer.macs for layer in layers)
    best: dict[int, LayerFacts] = {}
    for layer, done in zip(layers, accumulate(layer.macs for layer in layers)):
        if layer.cut_bytes is not None and 0 < done < total:
            part = _SUGGESTED_CUTS * done // total
            if layer.cut_bytes < (best.setdefault(part, layer).cut_bytes or 0):
                best[part] = layer
    return [layer.index for layer in best.values()]
