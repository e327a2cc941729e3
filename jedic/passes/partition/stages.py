"""Turn a graph whose nodes are tagged with stages into one graph for each, and type their edges."""

from __future__ import annotations

from typing import Literal, NamedTuple, Sequence

import numpy as np
import onnx_graphsurgeon as gs

from jedic.errors import InputError
from jedic.ir import Graph
from jedic.ir.graph import require_graph
from jedic.ir.nodes import (
    PRECISION,
    STAGE,
    constant,
    describe,
    is_op,
    is_static,
    layer_of,
    producer,
    reads,
    same_tags,
    shape_text,
    writes,
)
from jedic.mapping import Assignment, parse_split
from jedic.options import Recipe
from jedic.passes.int8.scheme import (
    RANGES,
    device_of_stage,
    int8_device,
    int8_rules,
    quantized_reads,
)
from jedic.passes.partition.cuts import equal_cuts, tag_stages
from jedic.targets import find_target


class StageGraph(NamedTuple):
    graph: Graph
    assignment: Assignment

    @property
    def devices(self) -> tuple[str, ...]:
        """With several, the stage is duplicated: frames alternate between them."""
        return self.assignment.devices


def split(graph: Graph, spec: str, target: str = "orin") -> list[StageGraph]:
    """Cut a copy of a graph into the stages that a --split text, like "dla:gpu@layer120", names."""
    require_graph(graph)
    if str(spec).strip().lower() == "auto":
        raise InputError("only a compilation can choose the cuts.", "Use jedic.compile for that.")
    mapping = Recipe(split=parse_split(str(spec))).mapping(find_target(target))
    graph = graph.copy()
    graph.refresh()
    graph.prune()
    tag_stages(graph, mapping.cuts or equal_cuts(graph, len(mapping.stages)))
    return split_stages(graph, mapping.stages)


def split_stages(graph: Graph, assignments: Sequence[Assignment]) -> list[StageGraph]:
    """Return the stages. Each reads whatever it needs from the inputs or any earlier stage."""
    _make_crossings_unsigned(graph)
    count = len(assignments)
    members = _stage_members(graph, count)
    inputs = []
    for nodes in members:
        made = {tensor.name for node in nodes for tensor in writes(node)}
        read = {t.name: t for node in nodes for t in reads(node) if t.name not in made}
        inputs.append(list(read.values()))
    crossing = {tensor.name for tensors in inputs for tensor in tensors}

    stages = []
    for index, nodes in enumerate(members):
        for tensor in inputs[index]:
            _check_can_cross(tensor, index)
        own = [t for node in nodes if _stage_of(node, count) == index for t in writes(node)]
        names = {tensor.name for tensor in own}
        outputs = [tensor for tensor in graph.outputs if tensor.name in names]
        outputs += [t for t in own if t.name in crossing and not graph.is_output(t)]
        if not outputs:
            raise InputError(
                f"stage {index} would have nothing to do, as a tensor is dequantized in the stage "
                "that reads it.",
                "Leave out one of the cuts around it.",
            )
        stage = graph.subgraph(nodes, inputs[index], outputs)
        for node in stage.nodes:
            node.attrs.pop(STAGE, None)
        stages.append(StageGraph(stage, assignments[index]))
    return stages


def _make_crossings_unsigned(graph: Graph) -> None:
    """Shift an int8 Q/DQ pair that a cut separates to uint8, which means the same.

    ONNX Runtime does so itself to reach its integer kernels, but only where it sees both nodes.
    Left alone, the layers beside a cut would run in float and round differently.
    """
    for quantize in graph.find("QuantizeLinear", where=lambda node: STAGE in node.attrs):
        undo, zero = graph.sole_reader(quantize.outputs[0]), constant(quantize, 2)
        if undo is None or not is_op(undo, "DequantizeLinear") or zero is None:
            continue
        reader = graph.sole_reader(undo.outputs[0])
        if reader is None or same_tags(reader, quantize, STAGE) or zero.dtype != np.int8:
            continue
        if zero.size == 1 and np.all(constant(undo, 2) == zero):
            for node in (quantize, undo):
                graph.set_input(node, 2, np.asarray(zero.astype(np.int16) + 128, np.uint8))
            quantize.outputs[0].dtype = np.dtype(np.uint8)


def _stage_members(graph: Graph, count: int) -> list[list[gs.Node]]:
    """Return each stage's nodes in order, with those that follow their readers."""
    homes: dict[str, set[int]] = {}
    wanted_in: dict[str, set[int]] = {}
    for node in reversed(graph.nodes):
        stages = {_stage_of(node, count)}
        if _follows_readers(node):
            readers = [wanted_in.get(tensor.name, set()) for tensor in writes(node)]
            stages = (stages if any(map(graph.is_output, node.outputs)) else set()).union(*readers)
        homes[node.name] = stages
        for tensor in reads(node):
            wanted_in.setdefault(tensor.name, set()).update(stages)
    members: list[list[gs.Node]] = [[] for _ in range(count)]
    for node in graph.nodes:
        for stage in homes[node.name]:
            members[stage].append(node)
    return members


def _stage_of(node: gs.Node, count: int) -> int:
    stage: int = node.attrs.get(STAGE, count - 1)
    return stage


def _follows_readers(node: gs.Node) -> bool:
    """Constants never cross a cut, and a quantized tensor crosses it as integers."""
    return layer_of(node) is None or is_op(node, "DequantizeLinear")


def _check_can_cross(tensor: gs.Variable, stage: int) -> None:
    source = producer(tensor)
    if source is not None and not is_static(tensor):
        raise InputError(
            f"cannot hand {tensor.name!r} to stage {stage}: {describe(source)} gives it a size "
            f"that is not known ahead of the data ({shape_text(tensor.shape)}).",
            "Cut before that node, or declare the shape if it is a custom operator's.",
        )


def boundary_types(
    stages: Sequence[StageGraph],
    model_edges: Sequence[str],
    *,
    all_have_ranges: bool = False,
) -> dict[str, Literal["float16", "int8"]]:
    """Return the narrowest type in which each tensor between stages loses nothing more."""
    votes: dict[str, set[str]] = {}
    from_dla: set[str] = set()  # already INT8 when they are written
    for graph, assignment in stages:
        device_of, ranges = device_of_stage(assignment), graph.metadata.get(RANGES, {})
        in_int8 = {(node.name, t.name) for node, t in quantized_reads(graph, device_of)}
        for tensor in (*graph.inputs, *graph.outputs):
            writer = producer(tensor)
            users = list(tensor.outputs) if writer is None else [writer]
            if writer is not None and int8_device(writer, device_of) == "dla":
                from_dla.add(tensor.name)
            lossless = (
                writer is not None
                or tensor.name in from_dla
                or all((node.name, tensor.name) in in_int8 for node in users)
            )
            wide = any(node.attrs.get(PRECISION) == "fp32" for node in users)
            if wide or assignment.precision == "fp32" or "cpu" in assignment.devices:
                vote = "float32"
            elif int8_rules(assignment) and lossless and (all_have_ranges or tensor.name in ranges):
                vote = "int8"
            else:
                vote = "float16"
            if tensor.dtype == np.float32 and tensor.name not in model_edges:
                votes.setdefault(tensor.name, set()).add(vote)
    return {
        name: "int8" if cast_votes == {"int8"} else "float16"
        for name, cast_votes in votes.items()
        if "float32" not in cast_votes
    }
