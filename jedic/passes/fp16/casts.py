"""Change the float types in a graph: to FP16 for strong typing, or back to FP32."""

from __future__ import annotations

from typing import Collection

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from jedic.ir import Graph
from jedic.ir.names import all_tensors
from jedic.ir.nodes import (
    OWN_OPSET,
    PRECISION,
    STAGE,
    bodies,
    is_op,
    is_standard,
    operand,
    producer,
    reads,
    walk,
)
from jedic.ir.shapes import ShapeInference, find_schema
from jedic.ir.to_onnx import opset_for
from jedic.passes.fp16.overflows import FP16_MAX

_FP16_SCALES_OPSET = 19  # every TensorRT that is strongly typed parses it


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
    for node in graph.find("QuantizeLinear", "DequantizeLinear") if half else ():
        node.attrs.setdefault(OWN_OPSET, _FP16_SCALES_OPSET)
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
        slots = (
            _half_inputs(node, opset_for([node], graph.opsets)) if precision != "fp32" else set()
        )
        for index, tensor in enumerate(node.inputs):
            if tensor.name in floats:
                node.inputs[index] = as_type(tensor, np.float16 if index in slots else np.float32)
        if is_op(node, "Clip") and node.inputs[0].dtype == np.float16:
            _close_open_bounds(graph, node)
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


def _close_open_bounds(graph: Graph, clip: gs.Node) -> None:
    """ONNX Runtime 1.19, which simulates FP16 on JetPack 5, takes a missing bound for 0."""
    for index, bound in ((1, -FP16_MAX), (2, FP16_MAX)):
        if operand(clip, index) is None:
            graph.set_input(clip, index, np.array(bound, np.float16))


def _half_inputs(node: gs.Node, opset: int) -> set[int]:
    """Return which inputs ONNX lets be FP16. A node that is not known stays in FP32."""
    schema = find_schema(node.op, opset) if is_standard(node) and not bodies(node) else None
    if schema is None or not schema.inputs or node.op == "BitCast" or "Sequence" in node.op:
        return set()
    allowed = {c.type_param_str: c.allowed_type_strs for c in schema.type_constraints}
    formal = [schema.inputs[min(i, len(schema.inputs) - 1)] for i in range(len(node.inputs))]
    slots = {i for i, f in enumerate(formal) if "tensor(float16)" in allowed.get(f.type_str, ())}
    return slots & {0} if is_op(node, "Resize") else slots
