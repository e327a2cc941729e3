"""Divide a stage that is already written, when a back end refuses some of its nodes."""

from __future__ import annotations

import logging
from itertools import count
from typing import Mapping, Sequence

import onnx_graphsurgeon as gs

from jedic.bundle.draft import Draft
from jedic.bundle.manifest import Manifest
from jedic.bundle.report import Move
from jedic.compiler.stage_files import describe_stages, write_stage
from jedic.compiler.verification import record_self_test, run_stages
from jedic.errors import JedicError
from jedic.ir.nodes import layer_of
from jedic.models import load
from jedic.passes.partition.placement import as_stages, into_phases, kind_of_stage, write_placement
from jedic.passes.partition.stages import StageGraph, split_stages
from jedic.search.costs import CostModel
from jedic.search.estimate import record_estimates
from jedic.wording import layer_ranges

_log = logging.getLogger(__name__)


def move_to_cpu(
    draft: Draft,
    manifest: Manifest,
    index: int,
    backend: str,
    reasons: Mapping[str, str],
    plugins: Sequence[str],
) -> None:
    """Run the nodes that `reasons` names in cpu stages, and update the draft and its manifest."""
    old = manifest.stages[index]
    graph, parent = load(draft.folder / old.onnx), old.assignment
    refused = _with_readers_of_constants(graph.nodes, reasons)
    nodes = [node for node in graph.nodes if layer_of(node) is not None]
    if not any(node.name in refused for node in nodes):
        raise JedicError(
            f"{backend} refuses stage {index}: {next(iter(reasons.values()), 'no reason')}",
            "Try another --precision, or put the stage on the cpu.",
        )
    kinds = {node.name: "cpu" if node.name in refused else kind_of_stage(parent) for node in nodes}
    assignments = write_placement(as_stages(parent, into_phases(nodes, kinds)))

    for file in (old.onnx, old.reference, *(plan.file for plan in old.plans.values())):
        if file is not None:
            (draft.folder / file).unlink(missing_ok=True)
    parts = split_stages(graph, assignments)
    stages = describe_stages(parts)
    stages[0].layers = old.layers[0], stages[0].layers[1]
    stages[-1].layers = stages[-1].layers[0], old.layers[1]
    taken = {stage.onnx for stage in manifest.stages if stage is not old}
    free = (name for number in count() if (name := f"stages/{number}.onnx") not in taken)
    for stage, part, name in zip(stages, parts, free):
        stage.onnx = name
        write_stage(draft, stage, part.graph)
    manifest.stages[index : index + 1] = stages
    for stage in (stage for stage in stages if "cpu" in stage.devices):
        for tensor in (*stage.inputs, *stage.outputs):
            manifest.boundaries.pop(tensor.name, None)
    _estimate_again(draft, manifest)

    by_reason: dict[str, list[int]] = {}
    for node in (node for node in nodes if node.name in refused):
        reason = f"{backend} refuses {node.op}: {refused[node.name]}"
        by_reason.setdefault(reason, []).append(layer_of(node) or 0)
    for reason, layers in by_reason.items():
        manifest.report.moves.append(Move(layers=sorted(set(layers)), to="cpu", reason=reason))
        _log.warning(
            "%s: falling back to ONNX Runtime on the CPU. %s", layer_ranges(layers), reason
        )

    if (test := manifest.self_test) is not None:
        stored = test.read(draft.folder)
        inputs = {tensor.name: stored[tensor.name] for tensor in manifest.inputs}
        tensors = run_stages(draft, manifest, inputs, plugins, quantized=True)
        graphs = (load(draft.folder / stage.onnx) for stage in manifest.stages)
        record_self_test(draft, manifest, tensors, graphs)


def _estimate_again(draft: Draft, manifest: Manifest) -> None:
    """The GPU alone would fall back too, so the comparison with it is dropped."""
    stages = [StageGraph(load(draft.folder / s.onnx), s.assignment) for s in manifest.stages]
    record_estimates(manifest, stages, CostModel.of(manifest), ())


def _with_readers_of_constants(
    nodes: Sequence[gs.Node], reasons: Mapping[str, str]
) -> dict[str, str]:
    """A constant node goes wherever its readers go, so to move it is to move them."""
    refused = dict(reasons)
    for node in nodes:
        if node.name in refused and layer_of(node) is None:
            readers = (reader for tensor in node.outputs for reader in tensor.outputs)
            refused.update({reader.name: refused[node.name] for reader in readers})
    return refused
