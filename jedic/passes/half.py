"""FP16: find what would overflow, and write the types into a graph for strong typing."""

from __future__ import annotations

from typing import Collection, Iterable, Mapping, Sequence

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from jedic.ir import Graph
from jedic.ir.names import all_tensors
from jedic.ir.nodes import (
    PRECISION,
    STAGE,
    Array,
    bodies,
    elements,
    is_op,
    is_standard,
    producer,
    reads,
    walk,
    writes,
)
from jedic.ir.observing import Observer
from jedic.ir.shapes import ShapeInference, find_schema
from jedic.ir.work import macs

FP16_MAX = float(np.finfo(np.float16).max)
_LARGEST_WHOLE_NUMBER = 2048
_HEADROOM = 2  # a few frames do not show the largest value that will ever come
_STANDS_FOR_INFINITY = 1e9  # masks and open bounds, which may saturate
_FP16_SCALES_OPSET = 19


def find_overflows(
    graph: Graph,
    nodes: Sequence[gs.Node],
    frames: Iterable[Mapping[str, Array]],
    plugins: Sequence[str] = (),
) -> list[tuple[gs.Node, str, float]]:
    """Return those of `nodes` that touch a tensor too large for FP16, with its name and size."""
    watched = {t.name for n in nodes for t in (*reads(n), *writes(n)) if t.dtype == np.float32}
    largest: dict[str, float] = {}
    observer = None
    for frame in frames:
        observer = observer or Observer(graph, watched, plugins)
        for name, values in observer.run(frame):
            largest[name] = max(largest.get(name, 0), _magnitude(values) * _HEADROOM)
    found = []
    for node in nodes:
        sizes = {t.name: largest.get(t.name, 0) for t in (*node.inputs, *node.outputs)}
        constants = (t for t in node.inputs if isinstance(t, gs.Constant) and t.dtype == np.float32)
        sizes.update({tensor.name: _magnitude(tensor.values) for tensor in constants})
        name = max(sizes, key=sizes.__getitem__)
        if sizes[name] > FP16_MAX:
            found.append((node, name, sizes[name] / (_HEADROOM if name in largest else 1)))
    return found


def find_index_arithmetic(nodes: Sequence[gs.Node]) -> list[gs.Node]:
    """Return the nodes that hold indices as floats. FP16 has whole numbers only up to 2048."""
    found = []
    indices: set[str] = set()
    for node in nodes:
        if is_op(node, "ArgMax", "ArgMin", "NonMaxSuppression", "NonZero", "TopK"):
            if not 0 < elements(node.inputs[0]) <= _LARGEST_WHOLE_NUMBER:
                indices.add(node.outputs[-1].name)
            continue
        # What is looked up by an index is no index itself.
        looks_up = node.op.startswith(("Gather", "Scatter"))
        if any(t.name in indices for t in node.inputs[: 1 if looks_up else None]) and not macs(
            node
        ):
            indices.update(tensor.name for tensor in writes(node) if tensor.dtype != np.bool_)
            if any(tensor.dtype == np.float32 for tensor in (*node.inputs, *node.outputs)):
                found.append(node)
    return found


def _magnitude(values: Array) -> float:
    """Return the largest magnitude, without those that stand for infinity."""
    low, high = float(values.min(initial=0)), float(values.max(initial=0))
    if not (low > -_STANDS_FOR_INFINITY and high < np.finfo(np.float32).max):
        values = values[(values > -_STANDS_FOR_INFINITY) & (values < np.finfo(np.float32).max)]
        low, high = float(values.min(initial=0)), float(values.max(initial=0))
    return max(-low, high)


def widen_to_float32(graph: Graph) -> None:
    """Make a model that was exported in FP16 a float32 one inside, with the same edges."""
    halves = [tensor for tensor in all_tensors(graph.gs) if tensor.dtype == np.float16]
    if not halves:
        return
    inputs, outputs = (
        [t for t in edges if t.dtype == np.float16] for edges in (graph.inputs, graph.outputs)
    )
    for tensor in halves:
        if isinstance(tensor, gs.Constant):
            tensor.values = tensor.values.astype(np.float32)
        elif not any(tensor is entry for entry in inputs):
            tensor.dtype = np.dtype(np.float32)
    for node in walk(graph.nodes):
        if is_op(node, "Cast") and node.attrs["to"] == onnx.TensorProto.FLOAT16:
            node.attrs["to"] = onnx.TensorProto.FLOAT
    for tensor in (*inputs, *filter(producer, outputs)):
        readers, is_input = list(tensor.outputs), producer(tensor) is None
        with graph.insert_after(tensor) as new:
            result = new.op("Cast", tensor, to=np.float32 if is_input else np.float16)
        if is_input:
            new.nodes[0].attrs[STAGE] = min((r.attrs.get(STAGE, 0) for r in readers), default=0)
        else:
            graph.redirect(result, tensor, readers)
    graph.refresh()


def convert_types(graph: Graph, *, half: bool, half_edges: Collection[str]) -> None:
    """Compute in FP16 if `half`, but for nodes tagged otherwise, with casts where types meet.

    Inputs and outputs stay FP32, unless they are in `half_edges`.
    """
    floats = {t.name for node in walk(graph.nodes) for t in node.inputs if t.dtype == np.float32}
    outputs = [tensor for tensor in graph.outputs if tensor.dtype == np.float32]
    if half and graph.find("QuantizeLinear", "DequantizeLinear"):
        _allow_half_scales(graph)
    for tensor in graph.inputs:
        if tensor.name in half_edges:
            tensor.dtype = np.dtype(np.float16)

    versions: dict[tuple[str, type], gs.Tensor] = {}

    def as_type(tensor: gs.Tensor, dtype: type) -> gs.Tensor:
        if tensor.dtype == dtype:
            return tensor
        if (tensor.name, dtype) not in versions:
            versions[tensor.name, dtype] = _converted(graph, tensor, dtype)
        return versions[tensor.name, dtype]

    shapes = ShapeInference(graph.opsets)
    for node in graph.nodes:
        precision = node.attrs.get(PRECISION, "fp16" if half else "fp32")
        slots = _half_inputs(node, graph.opsets[""]) if precision != "fp32" else set()
        for index, tensor in enumerate(node.inputs):
            if tensor.name in floats:
                node.inputs[index] = as_type(tensor, np.float16 if index in slots else np.float32)
        for tensor in reads(node) if bodies(node) else ():
            if tensor.name in floats:
                graph.redirect(tensor, as_type(tensor, np.float32), walk([node]))
        shapes.visit(node)

    for tensor in outputs:
        dtype = np.float16 if tensor.name in half_edges else np.float32
        if tensor.dtype != dtype:
            graph.swap_output(tensor, as_type(tensor, dtype))
    graph.refresh()


def _converted(graph: Graph, tensor: gs.Tensor, dtype: type) -> gs.Tensor:
    if not isinstance(tensor, gs.Constant):
        with graph.append() as new:
            return new.op("Cast", tensor, to=dtype, name=f"{tensor.name}/{np.dtype(dtype).name}")
    values = np.clip(tensor.values, -FP16_MAX, FP16_MAX).astype(dtype)
    if tensor.values.ndim <= 1:  # an epsilon or a scale must not become 0
        tiny = np.copysign(2.0**-24, tensor.values).astype(dtype)
        values = np.where((values == 0) & (tensor.values != 0), tiny, values)
    return graph.constant(f"{tensor.name}/float16", np.asarray(values))


def _half_inputs(node: gs.Node, opset: int) -> set[int]:
    """Return which inputs ONNX lets be FP16. A node that is not known stays in FP32."""
    schema = find_schema(node.op, opset) if is_standard(node) and not bodies(node) else None
    if schema is None or not schema.inputs or node.op.startswith(("BitCast", "Sequence")):
        return set()
    allowed = {c.type_param_str: c.allowed_type_strs for c in schema.type_constraints}
    formal = [schema.inputs[min(i, len(schema.inputs) - 1)] for i in range(len(node.inputs))]
    slots = {i for i, f in enumerate(formal) if "tensor(float16)" in allowed.get(f.type_str, ())}
    return slots & {0} if is_op(node, "Resize") else slots


def _allow_half_scales(graph: Graph) -> None:
    """Raise the opset to 19. Every TensorRT that is strongly typed parses it."""
    opset = graph.opsets[""]
    for node in walk(graph.nodes) if opset < 18 else ():
        if node.op.startswith("Reduce") and "axes" in node.attrs:
            graph.set_input(node, 1, np.array(node.attrs.pop("axes"), np.int64))
        elif is_op(node, "Split") and len(node.inputs) == 1:
            node.attrs["num_outputs"] = len(node.outputs)
    graph.gs.opset = max(opset, _FP16_SCALES_OPSET)
    graph.gs.import_domains = [onnx.helper.make_opsetid(*item) for item in graph.opsets.items()]
