"""Write stage graphs into a bundle, and describe them for its manifest."""

from __future__ import annotations

from typing import Any, Sequence, cast

from jedic.bundle.draft import Draft
from jedic.bundle.manifest import Stage
from jedic.ir import Graph
from jedic.ir.equivalents import has_equivalents, substitute_in_file
from jedic.ir.layers import layer_span
from jedic.ir.names import all_tensors
from jedic.ir.nodes import layer_of
from jedic.ir.work import macs
from jedic.mapping import Assignment
from jedic.passes.dla.loadables import loadables
from jedic.passes.int8.qdq import WEIGHTS_ON_GRID, insert_qdq
from jedic.passes.int8.scheme import (
    RANGES,
    device_of_stage,
    int8_device,
    is_weighted,
)
from jedic.passes.outline import tensor_spec
from jedic.passes.partition.stages import StageGraph


def describe_stages(parts: Sequence[StageGraph], cut_layers: Sequence[int] = ()) -> list[Stage]:
    """Layers without nodes, such as darknet's heads, are counted to a neighbouring stage."""
    stages = [_describe(index, *part) for index, part in enumerate(parts)]
    stages[0].layers = 0, stages[0].layers[1]
    stages[-1].layers = stages[-1].layers[0], max(len(parts[-1].graph.layers) - 1, 0)
    for stage, following in zip(stages, stages[1:]):
        last, first = stage.layers[1], following.layers[0]
        if last < first:
            end = next((cut for cut in cut_layers if last <= cut < first), first - 1)
            stage.layers, following.layers = (stage.layers[0], end), (end + 1, following.layers[1])
    return stages


def _describe(index: int, graph: Graph, assignment: Assignment) -> Stage:
    device_of = device_of_stage(assignment)
    computing = [node for node in graph.nodes if layer_of(node) is not None]
    return Stage(
        devices=cast(Any, list(assignment.devices)),
        **assignment.options(),
        layers=layer_span(computing),
        macs=sum(map(macs, computing)),
        int8_macs=sum(macs(n) for n in computing if is_weighted(n) and int8_device(n, device_of)),
        loadables=len(loadables(computing)) if assignment.on_dla else 0,
        inputs=[tensor_spec(tensor) for tensor in graph.inputs],
        outputs=[tensor_spec(tensor) for tensor in graph.outputs],
        onnx=f"stages/{index}.onnx",
    )


def write_stage(draft: Draft, stage: Stage, graph: Graph) -> None:
    """Save a stage's float graph, and the one that stands in for it on the CPU, if they differ."""
    own = {tensor.name for tensor in all_tensors(graph.gs)}
    ranges = {n: value for n, value in graph.metadata.get(RANGES, {}).items() if n in own}
    # Nothing else may be in the file: a plan is rebuilt whenever its stage's bytes change.
    on_grid = {WEIGHTS_ON_GRID: True} if graph.metadata.get(WEIGHTS_ON_GRID) else {}
    graph.metadata = {RANGES: ranges, **on_grid} if ranges else {}
    graph.properties = {}
    graph.save(draft.file(stage.onnx))
    is_int8, has_plugin = stage.precision == "int8", has_equivalents(graph.nodes)
    if is_int8 or has_plugin:
        stage.reference = f"{stage.onnx[: -len('.onnx')]}.{'int8' if is_int8 else 'standard'}.onnx"
        reference = graph.copy()
        if is_int8:
            insert_qdq(reference, device_of_stage(stage.assignment))
        reference.save(draft.file(stage.reference))
        if has_plugin:
            substitute_in_file(draft.file(stage.reference))
