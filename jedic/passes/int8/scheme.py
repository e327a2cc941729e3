"""Decide which layers run in INT8 and which tensors they read quantized.

The GPU quantizes what enters a convolution or matrix product, and keeps those values in INT8
through joins, pools and skips. The DLA holds every tensor in INT8.
"""

from __future__ import annotations

from typing import Callable, Container, Mapping, NamedTuple, Optional

import onnx_graphsurgeon as gs

from jedic.disjoint_sets import DisjointSets
from jedic.ir import Graph
from jedic.ir.nodes import (
    LAYER,
    PRECISION,
    STAGE,
    is_float,
    is_op,
    layer_of,
    producer,
    reads,
    same_tags,
    writes,
)
from jedic.mapping import Assignment

# For a node of an INT8 stage, "dla" or "gpu" (which a CPU stage imitates); otherwise None.
DeviceOf = Callable[[gs.Node], Optional[str]]

NO_RANGE = "no range is known for it"
RANGES = "int8_ranges"  # the key under which a graph's metadata holds its scheme's ranges

# Operators whose results are some of their inputs' values.
MOVES_VALUES = (
    "Concat", "DepthToSpace", "Flatten", "Identity", "MaxPool", "Pad", "Reshape", "Resize", "Slice",
    "SpaceToDepth", "Split", "Squeeze", "Transpose", "Unsqueeze",
)  # fmt: skip
_CARRIERS = ("Concat", "MaxPool")
_MIXED_RATIO = 32  # the smaller of two joined tensors would be left with two bits
BOUNDED = ("Clip", "HardSigmoid", "Sigmoid", "Softmax", "Tanh")


class Scheme(NamedTuple):
    ranges: dict[str, float]  # of every tensor that is quantized, or that an INT8 DLA layer has
    in_fp16: dict[str, str]  # why a node of an INT8 stage stays in FP16, by its name


def is_weighted(node: gs.Node) -> bool:
    """Tell whether a node multiplies its first input by constant weights."""
    return (
        is_op(node, "Conv", "ConvTranspose", "Gemm", "MatMul")
        and isinstance(node.inputs[0], gs.Variable)
        and isinstance(node.inputs[1], gs.Constant)
        and is_float(node.inputs[1])
        and len(node.inputs[1].shape) >= 2
    )


def int8_device(node: gs.Node, device_of: DeviceOf) -> str | None:
    return device_of(node) if node.attrs.get(PRECISION, "int8") == "int8" else None


def quantized_reads(graph: Graph, device_of: DeviceOf) -> list[tuple[gs.Node, gs.Variable]]:
    """Return each node that reads a tensor in INT8, with that tensor."""
    pairs = []
    in_int8: set[tuple[str, str]] = set()  # node and tensor

    def carries_int8(node: gs.Node) -> bool:
        """Rounding before a Concat or MaxPool loses nothing if all that follows rounds too."""
        result = node.outputs[0]
        wanted = all((reader.name, result.name) in in_int8 for reader in result.outputs)
        return is_op(node, *_CARRIERS) and wanted and not graph.is_output(result)

    for node in reversed(graph.nodes):
        device = int8_device(node, device_of)
        for tensor in filter(is_float, reads(node)):
            source = producer(tensor)
            if source is not None and layer_of(source) is None:
                continue
            from_dla = source is not None and int8_device(source, device_of) == "dla"
            if device == "dla" or from_dla:
                quantized = not (device == "dla" and _is_fused(graph, source, node))
            elif device is None or is_weighted(node):
                quantized = device is not None and tensor is node.inputs[0]
            else:
                quantized = carries_int8(node) or tensor is _skip_input(graph, node, device_of)
            if quantized:
                pairs.append((node, tensor))
                in_int8.add((node.name, tensor.name))
    return pairs[::-1]


def _is_fused(graph: Graph, source: gs.Node | None, node: gs.Node) -> bool:
    """The DLA applies a ReLU as it writes a result, so the tensor between them never exists."""
    writers = ("Add", "BatchNormalization", "Conv", "ConvTranspose", "Gemm")
    return (
        is_op(node, "Relu", "Clip") and is_op(source, *writers) and _feeds_only(graph, source, node)
    )


def _feeds_only(graph: Graph, source: gs.Node | None, node: gs.Node) -> bool:
    return (
        source is not None
        and graph.sole_reader(source.outputs[0]) is node
        and same_tags(source, node, STAGE, PRECISION)
    )


def _skip_input(graph: Graph, node: gs.Node, device_of: DeviceOf) -> gs.Tensor | None:
    """TensorRT fuses a residual Add into the kernel before it if the other input is INT8."""
    if not is_op(node, "Add") or len(reads(node)) != 2:
        return None
    for main, skip in (node.inputs, node.inputs[::-1]):
        source = producer(main)
        has_int8_copy = any(is_op(n, "Conv") and int8_device(n, device_of) for n in skip.outputs)
        fuses = (has_int8_copy or is_op(source, "Conv")) and _feeds_only(graph, source, node)
        if fuses and main.shape == skip.shape:
            return skip
    return None


def rounded_tensors(graph: Graph, device_of: DeviceOf) -> dict[str, gs.Variable]:
    """Return the tensors that INT8 rounds, by name."""
    found = {tensor.name: tensor for _, tensor in quantized_reads(graph, device_of)}
    for tensor in graph.outputs:
        if (source := producer(tensor)) is not None and int8_device(source, device_of) == "dla":
            found[tensor.name] = tensor
    return found


def choose_scheme(
    graph: Graph, device_of: DeviceOf, ranges: Mapping[str, float], in_fp16: Mapping[str, str]
) -> Scheme:
    """Decide, without changing the graph. `in_fp16` gives the reason for each node, by its name.

    A user's own choice for a layer overrules everything but the lack of a range.
    """
    widened = {}
    mixed, pooled = _mixed_range_nodes(graph, ranges), pooled_layers(graph)
    for node in graph.nodes:
        if not device_of(node) or PRECISION in node.attrs or LAYER not in node.attrs:
            continue
        if node.name in in_fp16:
            widened[node.name] = in_fp16[node.name]
        elif node.name in mixed:
            widened[node.name] = "mixes very different ranges"
        elif device_of(node) == "gpu" and node.name in pooled:
            widened[node.name] = "reads a globally pooled vector, which is hardly any work"
        elif device_of(node) == "gpu" and _is_grouped_transpose(node):
            widened[node.name] = "TensorRT often fails to build a grouped ConvTranspose in INT8"

    device = without(device_of, widened)
    for node in graph.nodes:
        needs = [node.inputs[0]] if is_weighted(node) else []
        if device(node) == "dla":
            needs = [*reads(node), *writes(node)]
        if device(node) and not all(ranges.get(tensor.name) for tensor in needs):
            widened[node.name] = NO_RANGE

    used = list(rounded_tensors(graph, device).values())
    on_dla = [node for node in graph.nodes if device(node) == "dla"]
    used += [tensor for node in on_dla for tensor in (*reads(node), *writes(node))]
    own = {tensor.name: ranges[tensor.name] for tensor in used if ranges.get(tensor.name)}
    groups = shared_scales(graph, device)
    largest: dict[object, float] = {}
    for name, value in own.items():
        largest[groups.find(name)] = max(value, largest.get(groups.find(name), 0))
    return Scheme({name: largest[groups.find(name)] for name in own}, widened)


def without(device_of: DeviceOf, widened: Container[str]) -> DeviceOf:
    """Return the devices of the nodes that are still in INT8 once these, by name, are not."""
    return lambda node: None if node.name in widened else int8_device(node, device_of)


def _is_grouped_transpose(node: gs.Node) -> bool:
    return is_op(node, "ConvTranspose") and node.attrs.get("group", 1) > 1


def pooled_layers(graph: Graph) -> set[str]:
    """Return the learned nodes that read only what a global pool gave, as in squeeze-and-excite.

    A frame shows one value of each of their channels, which is too few to find a range by.
    """
    found = set()
    vectors: set[str] = set()
    for node in graph.nodes:
        is_pool = is_op(node, "GlobalAveragePool", "GlobalMaxPool")
        follows = reads(node) and all(tensor.name in vectors for tensor in reads(node))
        if is_pool or (follows and not is_op(node, "ConvTranspose", "Expand", "Resize", "Tile")):
            vectors.update(tensor.name for tensor in writes(node))
            found.update([node.name] * is_learned(node))
    return found


def output_heads(graph: Graph) -> set[str]:
    """Return the last learned node before each output, and everything after it."""
    found = set()
    outward = {tensor.name for tensor in graph.outputs}
    inner = trunk(graph)
    for node in reversed(graph.nodes):
        if any(tensor.name in outward for tensor in node.outputs):
            found.add(node.name)
            # A residual path bypasses the weights; following it would take in the whole trunk.
            sources = (t.name for t in reads(node) if node.op != "Add" or not _leads_into(t, inner))
            outward.update(() if is_learned(node) else sources)
    return found


def trunk(graph: Graph) -> set[str]:
    """Return the nodes on which some learned node depends."""
    found: set[str] = set()
    for node in reversed(graph.nodes):
        if any(_leads_into(tensor, found) for tensor in node.outputs):
            found.add(node.name)
    return found


def _leads_into(tensor: gs.Tensor, nodes: Container[str]) -> bool:
    return any(reader.name in nodes or is_learned(reader) for reader in tensor.outputs)


def is_learned(node: gs.Node) -> bool:
    """Leave out the fixed weights that take a Softmax's expected value, as in YOLOv8's boxes."""
    if not is_weighted(node):
        return False
    source = producer(node.inputs[0])
    while source is not None and is_op(source, "Reshape", "Transpose"):
        source = producer(source.inputs[0])
    return not is_op(source, "Softmax")


def _mixed_range_nodes(graph: Graph, ranges: Mapping[str, float]) -> set[str]:
    """Return each Concat of tensors such as boxes and scores, and the nodes that read the mix."""
    found = set()
    mixes: set[str] = set()
    for node in graph.nodes:
        parts = [ranges[t.name] for t in reads(node) if ranges.get(t.name)] or [1.0]
        joins = is_op(node, "Concat") and max(parts) > _MIXED_RATIO * min(parts)
        if joins or any(tensor.name in mixes for tensor in reads(node)):
            found.add(node.name)
            if is_op(node, *MOVES_VALUES):
                mixes.update(tensor.name for tensor in writes(node))
    return found


def shared_scales(graph: Graph, device_of: DeviceOf) -> DisjointSets:
    """Group the names of tensors that need one scale, or cost a conversion without."""
    groups = DisjointSets()
    reading = {node.name for node, _ in quantized_reads(graph, device_of)}
    for node in graph.nodes:
        device = int8_device(node, device_of)
        carries = device == "gpu" and node.name in reading and is_op(node, *_CARRIERS)
        if carries or (device == "dla" and is_op(node, "AveragePool", *MOVES_VALUES)):
            groups.merge(*(tensor.name for tensor in (*reads(node), *writes(node))))
        elif device == "dla" and is_op(node, "Add", "Max", "Sub", "Sum") and reads(node):
            groups.merge(*(tensor.name for tensor in reads(node)))
    return groups


def apply_scheme(graph: Graph, scheme: Scheme) -> None:
    for node in graph.nodes:
        if node.name in scheme.in_fp16:
            node.attrs[PRECISION] = "fp16"
    graph.metadata[RANGES] = scheme.ranges


def int8_rules(assignment: Assignment) -> str | None:
    """Return whose rules quantize a stage: the "dla"'s, the "gpu"'s, or None if it is not INT8."""
    if assignment.precision != "int8":
        return None
    return "dla" if assignment.on_dla else "gpu"


def device_of_stage(assignment: Assignment) -> DeviceOf:
    return lambda node: int8_rules(assignment)
