"""Respell the operators that opset 17 has too, but that later opsets write in another way."""

from __future__ import annotations

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from jedic.ir import OPSET, Graph
from jedic.ir.nodes import attributes, constant, is_static, operand
from jedic.ir.shapes import find_schema
from jedic.ir.to_onnx import GRID_MODES, export_type

# Attributes that opset 17 lacks, and the values with which they change nothing.
_NEUTRAL = {
    "antialias": (0,),
    "block_size": (0,),
    "dilations": ([1], [1, 1], [1, 1, 1]),
    "keep_aspect_ratio_policy": ("stretch",),
    "output_dtype": (0,),
    "precision": (0,),
    "round_mode": ("up", "down", "nearest"),  # float8 only
    "saturate": (0, 1),  # float8 only
}
# Values that opset 17 lacks.
_NEW_VALUES = {
    ("Pad", "mode"): ("wrap",),
    ("Resize", "coordinate_transformation_mode"): ("half_pixel_symmetric",),
    ("ScatterElements", "reduction"): ("max", "min"),
    ("ScatterND", "reduction"): ("max", "min"),
}
_WITHOUT_REDUCING = {
    "ReduceL1": "Abs", "ReduceL2": "Abs", "ReduceLogSum": "Log", "ReduceSumSquare": "Mul",
}  # fmt: skip
_GRID_MODES = {new: old for old, new in GRID_MODES.items()}


def can_lower(node: gs.Node, opset: int) -> bool:
    tensors = [tensor for tensor in (*node.inputs, *node.outputs) if tensor.name]
    if (schema := find_schema(node.op, OPSET)) is None:
        return find_schema(node.op, opset) is None  # a plugin, which no opset has
    if not _has_old_types(node, schema):
        return False
    for key, value in attributes(node).items():
        if value in _NEW_VALUES.get((node.op, key), ()):
            return False
        handled = key in ("axes", "noop_with_empty_axes", "num_outputs")
        if key not in schema.attributes and not handled and value not in _NEUTRAL.get(key, ()):
            return False
    if _has_axes_input(node):
        return operand(node, 1) is None or constant(node, 1) is not None
    if node.op == "DFT":
        return operand(node, 2) is None or constant(node, 2) is not None
    if node.op == "Pad" and operand(node, 3) is not None:
        return is_static(node.inputs[0]) and all(constant(node, i) is not None for i in (1, 3))
    if node.op == "Resize" and "axes" in node.attrs:
        fixed = operand(node, 2) is None or constant(node, 2) is not None
        return fixed and operand(node, 1) is None and all(map(is_static, tensors))
    if "num_outputs" in node.attrs:
        return all(map(is_static, tensors))
    return node.op != "GridSample" or len(node.inputs[0].shape or ()) == 4


def lower(graph: Graph, node: gs.Node, opset: int) -> None:
    if _has_axes_input(node):
        _lower_reduction(node)
    elif node.op == "DFT" and opset >= 20:
        axis = constant(node, 2)
        node.attrs["axis"] = (-2 if axis is None else int(axis)) % len(node.inputs[0].shape)
        node.inputs = node.inputs[:2]
    elif node.attrs.pop("num_outputs", None):
        sizes = [tensor.shape[node.attrs.get("axis", 0)] for tensor in node.outputs]
        graph.set_input(node, 1, np.array(sizes, np.int64))
    elif node.op == "Pad" and (axes := constant(node, 3)) is not None:
        pads = np.zeros((2, len(node.inputs[0].shape)), np.int64)
        pads[:, axes] = node.inputs[1].values.reshape(2, -1)
        node.inputs.pop()
        graph.set_input(node, 1, pads.ravel())
    elif node.op == "Resize" and (resized := node.attrs.pop("axes", None)):
        _lower_resize(graph, node, resized)
    elif node.op == "GridSample" and "mode" in node.attrs:
        node.attrs["mode"] = _GRID_MODES.get(node.attrs["mode"], node.attrs["mode"])
    if (schema := find_schema(node.op, OPSET)) is not None:
        for key in attributes(node).keys() - schema.attributes.keys():
            del node.attrs[key]


def _has_old_types(node: gs.Node, schema: onnx.defs.OpSchema) -> bool:
    allowed = {c.type_param_str: c.allowed_type_strs for c in schema.type_constraints}
    for tensors, formals in ((node.inputs, schema.inputs), (node.outputs, schema.outputs)):
        for tensor, formal in zip(tensors, formals):
            element = export_type(tensor).tensor_type.elem_type
            name = f"tensor({onnx.TensorProto.DataType.Name(element).lower()})"
            if element and name not in allowed.get(formal.type_str, [formal.type_str]):
                return False
    whole_numbers = np.dtype(node.inputs[0].dtype).kind != "f" if node.op == "Mod" else True
    return whole_numbers or bool(node.attrs.get("fmod"))


def _has_axes_input(node: gs.Node) -> bool:
    return bool(node.op.startswith("Reduce") and node.op != "ReduceSum")


def _lower_reduction(node: gs.Node) -> None:
    axes = constant(node, 1)
    node.inputs = node.inputs[:1]
    if axes is not None and axes.size:
        node.attrs["axes"] = axes.ravel().tolist()
    elif node.attrs.get("noop_with_empty_axes"):
        node.op = _WITHOUT_REDUCING.get(node.op, "Identity")
        node.inputs = [*node.inputs] * (2 if node.op == "Mul" else 1)


def _lower_resize(graph: Graph, node: gs.Node, axes: list[int]) -> None:
    if (given := constant(node, 2)) is not None and given.size:
        scales = np.ones(len(node.inputs[0].shape), np.float32)
        scales[axes] = given
        graph.set_input(node, 2, scales)
    else:
        graph.set_input(node, 3, np.array(node.outputs[0].shape, np.int64))
